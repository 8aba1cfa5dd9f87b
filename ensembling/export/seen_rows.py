"""The record of the rows that a study's models, or an export, learned from or were chosen on."""

import hashlib
from pathlib import Path

import numpy as np

from tunesemble.core.config.exported import SEEN
from tunesemble.core.data.seen import NOTHING, Record, record_of, union
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.folder_setup import inherited_file
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.storage import Damaged, Storage
from tunesemble.ensembling.export.manifest import read_manifest


def inherited_by(folder: StudyFolder) -> Record:
    """What the studies and exports that it started from had seen."""
    checksum = folder.manifest.get("seen")
    return read_record(folder.storage, inherited_file(checksum), checksum) if checksum else NOTHING


def seen_by_study(folder: StudyFolder, with_holdout: bool) -> Record:
    """The holdout is only turned into digests here, so this opens nothing."""
    splits = ("train", "dev", "holdout") if with_holdout else ("train", "dev")
    frames = (folder.read_split(task, split) for task in folder.tasks for split in splits)
    own = record_of(frames, has_groups=any(task.group for task in folder.tasks.values()))
    return union([own, inherited_by(folder)])


def held_out_by(folder: StudyFolder) -> Record:
    """The rows that no student may learn on. As above, they are only turned into digests."""
    splits = ("dev", "holdout", "test")
    frames = (folder.read_split(t, s) for s in splits for t, count in folder.row_counts(s).items() if count)
    return record_of(frames, has_groups=any(task.group for task in folder.tasks.values()))


def may_be_chosen_on_holdout(folder: StudyFolder, next_model: str | None = None) -> bool:
    """Once two models have been scored on it, either may have been kept for its score."""
    return len({*(opening.digest for opening in read_openings(folder.storage)), next_model} - {None}) > 1


def seen_by_export(export: Path) -> Record:
    storage = Storage(export)
    if not (checksum := read_manifest(storage).get("files", {}).get(SEEN)):
        raise InputError(
            f"{export} is from a release that kept no record of the rows that a model saw, so a new holdout "
            "could include them. To add the record, run `export` (or `distill`) on its study folder."
        )
    return read_record(storage, SEEN, checksum)


def read_record(storage: Storage, file: str, checksum: str) -> Record:
    data = storage.read(file) if storage.exists(file) else b""
    if hashlib.sha256(data).hexdigest() != checksum:
        raise Damaged(
            f"{storage.url(file)} is missing or damaged, so the rows that an earlier model saw are not "
            "known. Restore it."
        )
    return np.frombuffer(data, NOTHING.dtype)
