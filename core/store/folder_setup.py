"""Creates a study folder, or reopens one for a study that may have changed since."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.config.exported import FROZEN
from tunesemble.core.config.schema import Section
from tunesemble.core.config.study import Study
from tunesemble.core.config.study_file import FILE_KEYS
from tunesemble.core.config.task import LATEST_DATA_RULES, DataRules
from tunesemble.core.data.dataset import Dataset, TaskData
from tunesemble.core.data.seen import checksum_of
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import FORMAT, MANIFEST, StudyFolder
from tunesemble.core.store.ownership import RESULT_FILES, is_study_record
from tunesemble.core.store.storage import Storage, canonical, file_name
from tunesemble.core.user_code import Plugin, plugin_file, remember

# What an interrupted creation may have left, always beside a lease.
EARLY_ENTRIES = {"leases", "data", "sealed", "plugins"}


def inherited_file(checksum: str) -> str:
    """The record of the rows that earlier models saw. It can grow, and the manifest commits each version."""
    return f"data/seen-{checksum[:16]}.bin"


def data_rules(storage: Storage) -> DataRules:
    """A study keeps the rules that it was started with, or its trials could not be compared."""
    if not storage.exists(MANIFEST):
        return LATEST_DATA_RULES
    return next(iter(StudyFolder(storage.url()).tasks.values())).data_rules


def refuse_unusable(storage: Storage, study: Study, dataset: Dataset) -> None:
    """Raises unless the place is empty or holds this very data. Writes nothing."""
    _refuse_inputs_in_the_way(storage, study)
    if not storage.exists(MANIFEST):
        entries = {name for name in storage.list() if not name.startswith(".")}
        if storage.fs.isfile(storage.url()) or (
            entries and not ("leases" in entries and entries <= EARLY_ENTRIES)
        ):
            raise InputError(
                f"{storage.url()} already exists and is not a study folder. Choose another with --out."
            )
        return
    if change := _data_change(StudyFolder(storage.url()), study, dataset):
        raise InputError(
            f"{change} since {storage.url()} was started, so old and new trials could not be compared. "
            "Undo the change, or start another folder with --out."
        )


def _refuse_inputs_in_the_way(storage: Storage, study: Study) -> None:
    root = canonical(storage.url())
    taken = {*RESULT_FILES, *(f"predictions/{file_name(name)}.csv" for name in study.tasks)}
    for name, task in study.tasks.items():
        for key in FILE_KEYS:
            if (source := getattr(task, key)) and (place := canonical(source)).startswith(f"{root}/"):
                file = place.removeprefix(f"{root}/")
                if (
                    file in taken
                    or is_study_record(file)
                    or file.startswith(("report/", "export/", "distilled/", "refit/"))
                ):
                    raise InputError(
                        f"tasks.{name}.{key} is {place}, where the study writes its own files. "
                        "Move it out of the study folder, or choose another with --out."
                    )


def _data_change(folder: StudyFolder, study: Study, dataset: Dataset) -> str | None:
    if set(folder.tasks) != set(dataset.tasks):
        return f"The tasks have changed (from {', '.join(folder.tasks)} to {', '.join(dataset.tasks)})"
    if folder.study.split != study.split:
        return "The split has changed"
    for name, data in dataset.tasks.items():
        for key in ("kind", "metric", "text", "label", "group", "time", "weight"):
            if getattr(data.task, key) != getattr(folder.tasks[name], key):
                return f"The {key} of task {name!r} has changed"
        for split, digest in data.fingerprint.items():
            if digest != folder.manifest["fingerprint"][name][split]:
                if len(dataset.seen) and checksum_of(dataset.seen) != folder.manifest.get("seen"):
                    return "The rows that earlier models saw, by --from or by an export, have changed"
                return f"The data of task {name!r} has changed in its {split} split"
    return None


def set_up(
    storage: Storage,
    study: Study,
    dataset: Dataset,
    space: Mapping[str, Dimension] | None,
    encoders: Sequence[str] = (),
    earlier: Section | None = None,
    plugins: Sequence[Plugin] = (),
) -> tuple[StudyFolder, list[str]]:
    """The folder, now holding this study, and what differs from the last run. Needs the lease."""
    refuse_unusable(storage, study, dataset)
    storage.sweep()
    storage.sweep(FROZEN)
    is_new = not storage.exists(MANIFEST)
    if is_new:
        manifest: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "tasks": [data.task.model_dump(mode="json") for data in dataset.tasks.values()],
            "fingerprint": {name: data.fingerprint for name, data in dataset.tasks.items()},
        }
    else:
        manifest = storage.read_json(MANIFEST)
    for place, task in enumerate(manifest["tasks"]):
        data = dataset.tasks[task["name"]]
        has_new_ids = task["id"] != data.task.id  # No trial depends on ids.
        # These may change where the fingerprints do not.
        task |= data.task.model_dump(mode="json", include={"id", "missing", "single_label"})
        for file, rows in (
            (f"data/{place}-train.parquet", data.train),
            (f"data/{place}-dev.parquet", data.dev),
            (f"sealed/{place}-holdout.parquet", data.holdout),
        ):
            # The fingerprints match, so a file that was deleted as damaged gets the same rows again.
            if is_new or has_new_ids or not storage.exists(file):
                storage.write_table(file, rows)
        # No choice depends on a test file, so one may be added or replaced at any time.
        if data.test is not None:
            storage.write_table(f"sealed/{place}-test.parquet", data.test)
        else:
            storage.remove(f"sealed/{place}-test.parquet")
    settings = _without_secrets(study)
    # Through the schema, so that a key which the last release lacked is no change.
    changes = [] if is_new else _differences(_without_secrets(StudyFolder(storage.url()).study), settings)
    changes += (
        []
        if is_new
        else [f"plugins: {p.name}" for p in plugins if p.record not in manifest.get("plugins", ())]
    )
    manifest["plugins"] = _store_plugins(storage, manifest.get("plugins", []), plugins)
    facts = {name: describe_rows(data) for name, data in dataset.tasks.items()}
    if encoders:  # What `auto` stands for.
        manifest["encoders"] = list(encoders)
    if earlier:
        manifest["earlier"] = earlier.model_dump(mode="json")
    if len(dataset.seen):
        manifest["seen"] = checksum_of(dataset.seen)
        if not storage.exists(file := inherited_file(manifest["seen"])):
            storage.write(file, dataset.seen.tobytes())
    if space is not None:  # As searched, which for the default space the study does not say.
        manifest["space"] = {
            key: d.values if isinstance(d, Choices) else d.model_dump() for key, d in space.items()
        }
    storage.write_json(MANIFEST, manifest | {"format": FORMAT, "study": settings, "data": facts})
    return StudyFolder(storage.url()).with_plugins(), changes


def _store_plugins(
    storage: Storage, earlier: list[dict[str, str]], plugins: Sequence[Plugin]
) -> list[dict[str, str]]:
    remember(plugins)
    for plugin in plugins:
        storage.write(plugin_file(plugin.sha256), plugin.source)
    trials = StudyFolder(storage.url()).trials() if earlier else []
    needed = {code for trial in trials for code in trial.spec.code.values()} - {p.sha256 for p in plugins}
    return [record for record in earlier if record["sha256"] in needed] + [p.record for p in plugins]


def describe_rows(data: TaskData) -> dict[str, Any]:
    splits = {"train": data.train, "dev": data.dev, "holdout": data.holdout, "test": data.test}
    rows = {name: 0 if frame is None else len(frame) for name, frame in splits.items()}
    return {**data.facts, "rows": rows, "classes": list(data.task.classes), "skipped": data.skipped}


def _without_secrets(study: Study) -> dict[str, Any]:
    """A data URL may carry a password or a signature."""
    settings = study.model_dump(mode="json")
    for task in settings["tasks"].values():
        for key in FILE_KEYS:
            if task[key] and "://" in task[key]:
                task[key] = re.sub(r"(?<=://)[^/]*@|\?.*", "", task[key])
    return settings


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict) and key.count(".") < 1:
        return [
            line
            for name in old | new
            for line in _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
        ]
    return [] if old == new or key.startswith(("tasks", "plugins")) else [f"{key}: {old} -> {new}"]
