"""The files behind the record: the export, so that its model loads from the registry, and the report.

On a disk they are hard links, which take no space and outlive the next export.
"""

import filecmp
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModel
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from tunesemble.core.config.exported import EXPORT_MANIFEST
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.ownership import export_record
from tunesemble.core.store.storage import Storage, StorageError
from tunesemble.reports.terminal import say
from tunesemble.reports.tracking.tracker import DATABASE, PATIENCE_SECONDS, artifact_root, chosen_uri
from tunesemble.reports.tracking.view import REPORT

# Each table's column of absolute addresses.
LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def follow_move(home: Path) -> None:
    """Points a study's own database at the artifacts beside it. MLflow has no call for that."""
    new = artifact_root(home)
    with closing(sqlite3.connect(home / DATABASE, timeout=PATIENCE_SECONDS)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        found = {old for (old,) in connection.execute(query, [f"file:%/{new.rpartition('/')[2]}"])}
        for old in found - {new}:
            for table, column in LOCATIONS:
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, new])


def attach_export(client: MlflowClient, model: LoggedModel, folder: StudyFolder) -> None:
    """Only the files that the export lists, never the user's own. Its manifest goes last and commits them."""
    storage = folder.storage
    listed = export_record(storage, "export").keys() & storage.files("export")
    names = sorted(listed, key=lambda name: name == EXPORT_MANIFEST)
    if is_local_uri(model.artifact_location):
        target = _path(model.artifact_location)
        if (target / EXPORT_MANIFEST).exists():
            _share_space(storage, names, target)
        else:
            _gather(storage, names, target)
    elif EXPORT_MANIFEST not in {file.path for file in client.list_logged_model_artifacts(model.model_id)}:
        say("Uploading the export to MLflow. Set tracking.upload to false to leave it out.", stderr=True)
        with storage.drafting() as draft:
            _gather(storage, names, draft / "export")
            manifest = (draft / "export" / EXPORT_MANIFEST).rename(draft / EXPORT_MANIFEST)
            client.log_model_artifacts(model.model_id, str(draft / "export"))
            client.log_model_artifact(model.model_id, str(manifest))


def release_export(client: MlflowClient, model: LoggedModel) -> None:
    """Frees the space of a replaced export in the study's own record, unless it is registered."""
    if (target := _path(model.artifact_location)).exists():
        versions = client.search_model_versions()
        in_use = {client.get_model_version_download_uri(each.name, each.version) for each in versions}
        if not any(model.model_id in location for location in in_use):
            shutil.rmtree(target)


def attach_report(client: MlflowClient, run_id: str, folder: StudyFolder) -> None:
    """The study's own record has the whole page. Any other gets one that quotes no example."""
    if chosen_uri(folder):
        from tunesemble.reports.html.page import render

        page = render(folder, with_rows=False)[0]
    else:
        page = folder.storage.read(REPORT)
    # The client would go by the address that it first saw, even after the folder has moved.
    if is_local_uri(location := client.get_run(run_id).info.artifact_uri):
        Storage(_path(location)).write(REPORT, page)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, REPORT).write_bytes(page)
            client.log_artifacts(run_id, scratch)


def _path(location: str) -> Path:
    return Path(local_file_uri_to_path(location))


def _gather(storage: Storage, names: list[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).unlink(missing_ok=True)  # From an attempt that was cut short.
        try:
            (target / name).hardlink_to(storage.url(f"export/{name}"))
        except OSError:  # A bucket, another disk, or one without hard links.
            with Storage(target).creating(name) as draft:
                storage.download(f"export/{name}", draft)


def _share_space(storage: Storage, names: list[str], target: Path) -> None:
    """Copying the folder, or exporting the same ensemble again, leaves the same weights there twice."""
    for name in names if storage.is_local else ():
        ours, theirs = Path(storage.url(f"export/{name}")), target / name
        with suppress(OSError, StorageError):
            is_weights = name.endswith(".safetensors")
            if is_weights and not ours.samefile(theirs) and filecmp.cmp(ours, theirs, False):
                with storage.drafting() as draft:
                    (draft / "link").hardlink_to(ours)
                    (draft / "link").replace(theirs)
