"""Keeps checkpoints' weights within the disk budget. Records and predictions always stay."""

from collections.abc import Callable
from contextlib import suppress

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import (
    Checkpoint,
    Trial,
    first_baseline,
    kept_checkpoints,
    signed_score,
    stored_bytes,
)
from tunesemble.core.store.storage import Damaged

# Clearing a little more than is needed spares choosing an ensemble at every new checkpoint.
CLEARED_TO = 0.85
LAST_NEEDED = "retention.json"


def enforce_budget(folder: StudyFolder, needed: Callable[[], set[str]]) -> None:
    """`needed` names the checkpoints that an ensemble uses or would use. They stay even past the budget."""
    trials = folder.trials()
    kept, budget = kept_checkpoints(trials), folder.study.search.disk
    size = stored_bytes(kept)
    if size <= budget:
        return
    places = _best_places(folder, kept)
    safe = {name for name, place in places.items() if place == 0} | _baselines_and_latest(folder, trials)
    # Choosing an ensemble is slow, and would only protect the same weights again.
    if {checkpoint.name for checkpoint in kept} <= safe | _last_needed(folder):
        return
    members = needed()
    safe |= members
    for checkpoint in sorted(kept, key=lambda checkpoint: -places[checkpoint.name]):
        if size > CLEARED_TO * budget and checkpoint.name not in safe:
            folder.drop_weights(checkpoint)
            size -= checkpoint.weights_bytes
    folder.storage.write_json(LAST_NEEDED, sorted(members))


def _last_needed(folder: StudyFolder) -> set[str]:
    with suppress(FileNotFoundError, Damaged):
        return set(folder.storage.read_json(LAST_NEEDED))
    return set()


def _best_places(folder: StudyFolder, kept: list[Checkpoint]) -> dict[str, int]:
    """Each checkpoint's place in the task where it stands highest; 0 is a task's expert."""
    places: dict[str, int] = {}
    for task in folder.tasks.values():
        ranked = sorted((c for c in kept if task.name in c.scores), key=lambda c: -signed_score(c, task))
        for place, checkpoint in enumerate(ranked):
            places[checkpoint.name] = min(place, places.get(checkpoint.name, place))
    return places


def _baselines_and_latest(folder: StudyFolder, trials: list[Trial]) -> set[str]:
    baselines = [first_baseline(trials, task) for task in folder.tasks.values()]
    latest = [t.checkpoints[-1] for t in trials if t.checkpoints and (t.is_baseline or not t.outcome)]
    return {checkpoint.name for checkpoint in (*baselines, *latest) if checkpoint}
