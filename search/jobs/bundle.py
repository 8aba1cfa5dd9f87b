"""A study with its files and encoder folders, in pieces small enough for Ray's Jobs API."""

import json
import shutil
import tarfile
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from tunesemble.core.config.study import Study
from tunesemble.core.config.study_file import FILE_KEYS
from tunesemble.core.data.files import open_bytes
from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import locate
from tunesemble.core.user_code import remember, run_listed
from tunesemble.search.jobs.entry import EARLIER, ENCODER_INDEX, PIECE, STUDY

# Ray's dashboard takes at most 100 MiB in one request.
PIECE_BYTES = 64 * 2**20
BUCKETS = ("s3://", "gs://", "gcs://", "az://", "hdfs://")


def may_hold_secret(url: str) -> bool:
    return "://" in url and ("@" in url or "?" in url)


def pack(study: Study, frames: Mapping[str, Any], encoders: Iterable[str], scratch: Path) -> list[Path]:
    """Returns a folder for each piece. Files in a bucket and encoders on the hub are left to the cluster.

    What `--from` gave goes along, if it has been put in `scratch / EARLIER`.
    """
    contents, settings = scratch / "contents", study.model_dump(mode="json")
    contents.mkdir()
    sent: dict[str, str] = {}
    for task in settings["tasks"].values():
        for key in FILE_KEYS:
            source = task[key]
            if source and (may_hold_secret(source) or not source.startswith(BUCKETS)):
                if source not in sent:
                    sent[source] = f"table-{len(sent)}"
                    _copy_table(source, frames, contents / sent[source])
                task[key] = sent[source]
    plugins = run_listed(study.plugins)
    remember(plugins)  # For the folder that will be pulled.
    settings["plugins"] = [f"plugin-{place}/{plugin.name}" for place, plugin in enumerate(plugins)]
    for file, plugin in zip(settings["plugins"], plugins, strict=True):
        (contents / file).parent.mkdir()
        (contents / file).write_bytes(plugin.source)
    folders = {name: f"encoder-{place}" for place, name in enumerate(encoders) if Path(name).is_dir()}
    (contents / STUDY).write_text(json.dumps(settings, ensure_ascii=False), encoding="utf-8")
    (contents / ENCODER_INDEX).write_text(json.dumps(folders))
    archive = scratch / "bundle.tar.gz"
    # The hub's cache is made of links.
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        tar.add(contents, ".")
        if (scratch / EARLIER).is_dir():
            tar.add(scratch / EARLIER, EARLIER)
        for name, folder in folders.items():
            source = locate(name)
            for file, _, _ in source.stamps:
                tar.add(source.folder / file, f"{folder}/{file}")
    return _cut(archive)


def _copy_table(source: str, frames: Mapping[str, Any], target: Path) -> None:
    if source in frames:
        try:
            frames[source].to_parquet(target, index=False)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise InputError(f"{source} cannot be sent as Parquet: {error}") from None
        return
    with open_bytes(source) as file, target.open("wb") as copy:
        shutil.copyfileobj(file, copy)


def _cut(archive: Path) -> list[Path]:
    pieces = []
    with archive.open("rb") as whole:
        for number in count():
            if not (data := whole.read(PIECE_BYTES)):
                break
            pieces.append(archive.with_name(PIECE.format(number)))
            pieces[-1].mkdir()
            (pieces[-1] / "bytes").write_bytes(data)
    return pieces
