"""What a study takes over from earlier work: recipes to try first, and the rows that it may not score on."""

import os
from dataclasses import dataclass

from tunesemble.core.config.exported import EXPORT_MANIFEST, SEEN
from tunesemble.core.config.study import Study
from tunesemble.core.data.seen import Record, checksum_of, union
from tunesemble.core.errors import InputError
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.pretrained import find_export
from tunesemble.core.store.folder import MANIFEST, StudyFolder
from tunesemble.core.store.storage import Storage, same_file
from tunesemble.ensembling.export.seen_rows import (
    inherited_by,
    may_be_chosen_on_holdout,
    read_record,
    seen_by_export,
    seen_by_study,
)
from tunesemble.reports.terminal import counted
from tunesemble.search.earlier_recipes import Earlier
from tunesemble.search.space import Space

# A job's bundle has this and a record, in place of the whole earlier study.
PACKED = "earlier.json"


@dataclass(frozen=True)
class Inheritance:
    earlier: Earlier | None
    seen: Record

    @classmethod
    def of(cls, study: Study, storage: Storage, source: str | os.PathLike[str] | None) -> "Inheritance":
        """From `source`, from each export that the study names as an encoder, and from its own last run."""
        earlier, records = None, []
        if storage.exists(MANIFEST):
            folder = StudyFolder(storage.url())
            earlier, records = Earlier.stored_in(folder), [inherited_by(folder)]
        if source is not None:
            given = _read(study, storage, source)
            earlier, records = given.earlier, [*records, given.seen]
        exports = filter(None, map(find_export, _named_encoders(study)))
        return cls(earlier, union([*records, *map(seen_by_export, exports)]))

    def pack(self, target: Storage) -> None:
        if self.earlier:
            target.write(SEEN, self.seen.tobytes())
            target.write_json(PACKED, {"earlier": self.earlier.model_dump(), "seen": checksum_of(self.seen)})


def inheritance_notes(space: Space) -> list[str]:
    """What a search takes from an earlier study, and from each export among its encoders."""
    notes = []
    if space.earlier:
        count = counted(len(space.earlier_points()), "recipe")
        notes.append(f"From the study {space.earlier.name!r}: {count} to try first.")
    for encoder in space.encoders():
        if member := encoder.source.member:
            tasks = ", ".join(task.name for task in member.tasks)
            notes.append(f"From {encoder.source.name}: the weights of {member.name}, trained on {tasks}.")
    return notes


def _named_encoders(study: Study) -> set[str]:
    searched = getattr((study.dimensions or {}).get("encoder"), "values", [])
    given = (str(recipe["encoder"]) for recipe in study.search.recipes if "encoder" in recipe)
    return {study.fixed.encoder, *searched, *given}


def _read(study: Study, own: Storage, source: str | os.PathLike[str]) -> Inheritance:
    storage = Storage(source)
    if same_file(storage.url(), own.url()):
        raise InputError(f"--from {source} is this study's own folder. Name a new one with --out.")
    if storage.exists(EXPORT_MANIFEST):
        raise InputError(
            f"--from takes a study folder, and {source} is an export. To start from its weights, "
            "name it as recipe.encoder."
        )
    if storage.exists(PACKED) and not storage.exists(MANIFEST):
        packed = storage.read_json(PACKED)
        return Inheritance(Earlier(**packed["earlier"]), read_record(storage, SEEN, packed["seen"]))
    folder = StudyFolder(source)
    if any(task.metric not in METRICS for task in folder.tasks.values()):
        folder.with_plugins()  # Only that code says which way its scores run.
    with_holdout = storage.exists(f"refit/{EXPORT_MANIFEST}") or may_be_chosen_on_holdout(folder)
    return Inheritance(Earlier.of(folder, study.tasks), seen_by_study(folder, with_holdout))
