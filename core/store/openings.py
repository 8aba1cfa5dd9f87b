"""Each scoring of the holdout. The count is kept in a second place, so that losing a file cannot lower it."""

import re
from contextlib import suppress
from typing import Any

from pydantic import Field, RootModel, model_serializer, model_validator

from tunesemble.core.scores import Comparison, Record, Score, omitted_if_none
from tunesemble.core.store.results import read_result
from tunesemble.core.store.storage import Damaged, Storage

OPENINGS, LEDGER = "openings", "opened.json"


class TaskScores(Record):
    """In the file, each baseline's name is a key beside `holdout`."""

    holdout: Score
    baselines: dict[str, Comparison] = Field(default_factory=dict)
    # What was scored: the export under "holdout", and each baseline under its name. Format 1 has none.
    digests: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "baselines" in given:
            return given
        return given | {"baselines": {key: given[key] for key in given if key not in cls.model_fields}}

    @model_serializer(mode="wrap")
    def _spread(self, dump: Any) -> dict[str, Any]:
        fields = dump(self)
        baselines = fields.pop("baselines")
        return fields | baselines


class Opening(Record):
    """Without `tasks`, it was interrupted or its file is lost. It counts all the same."""

    digest: str
    created: float | None
    tasks: dict[str, TaskScores] | None = omitted_if_none()


_Ledger = RootModel[list[Opening]]


def read_openings(storage: Storage) -> list[Opening]:
    """Oldest first."""
    ledger = read_result(storage, LEDGER, _Ledger, f"the files in {OPENINGS}/ are counted instead")
    openings = dict(enumerate(ledger.root if ledger else []))
    for name in storage.list(OPENINGS):
        if found := re.fullmatch(r"([0-9]{4})\.json", name):
            then = "the opening still counts, and `export` or `distill` scores its model again"
            if opening := read_result(storage, f"{OPENINGS}/{name}", Opening, then):
                openings[int(found[1])] = opening
    count = max(max(openings, default=-1) + 1, 0 if ledger else _count_in_results(storage))
    return [openings.get(place) or Opening(digest=f"lost-{place}", created=None) for place in range(count)]


def _count_in_results(storage: Storage) -> int:
    """Format 1 has no ledger, but its results repeat the count."""
    count = 0
    for name in ("summary.json", "distilled.json"):
        with suppress(FileNotFoundError, Damaged, LookupError, TypeError, ValueError):
            count = max(count, int(storage.read_json(name)["holdout_openings"]))
    return count


def record_opening(storage: Storage, opening: Opening) -> None:
    """A model keeps its place, so recording it again is no new opening."""
    openings = read_openings(storage)
    place = [*(each.digest for each in openings), opening.digest].index(opening.digest)
    _write_ledger(storage, [*openings, opening][: max(len(openings), place + 1)])
    storage.write_json(f"{OPENINGS}/{place:04d}.json", opening.to_dict())


def secure_count(storage: Storage) -> None:
    """Call it before replacing a result that repeats the count. It also finds damage before any work."""
    if (openings := read_openings(storage)) and not storage.exists(LEDGER):
        _write_ledger(storage, openings)


def _write_ledger(storage: Storage, openings: list[Opening]) -> None:
    storage.write_json(LEDGER, [each.model_dump(exclude={"tasks"}) for each in openings])
