"""How much of a time budget must be left for choosing, exporting and scoring the ensemble."""

import time
from statistics import median

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Trial

FIXED_SECONDS = 10.0
# A member's weights are read, checked, copied and loaded.
EXPORTED_BYTES_A_SECOND = 100e6
# Before a first checkpoint has shown how fast prediction is.
BLIND_SHARE = 0.1
LARGEST_SHARE = 0.4


def is_late(folder: StudyFolder, trials: list[Trial], budget_end: float) -> bool:
    """However small the budget, one trial starts, so that there is something to export."""
    return time.time() > budget_end - reserved_seconds(folder, trials) and any(
        trial.checkpoints for trial in trials
    )


def reserved_seconds(folder: StudyFolder, trials: list[Trial]) -> float:
    """Running trials predict dev for a last checkpoint. Then every member is copied and predicts dev, the
    holdout and the test file, and two baselines predict the holdout."""
    budget = folder.study.search.time
    if budget is None:
        return 0.0
    checkpoints = [checkpoint for trial in trials for checkpoint in trial.checkpoints]
    if not checkpoints:
        return BLIND_SHARE * budget
    seconds = FIXED_SECONDS
    for name, facts in folder.manifest["data"].items():
        candidates = [checkpoint for checkpoint in checkpoints if name in checkpoint.scores]
        if candidates:
            rows, members = facts["rows"], min(folder.study.ensemble.max_members, len(candidates))
            work = (
                rows["dev"] + members * (rows["dev"] + rows["holdout"] + rows["test"]) + 2 * rows["holdout"]
            )
            seconds += work * median(checkpoint.row_seconds[name] for checkpoint in candidates)
            seconds += members * median(c.weights_bytes for c in candidates) / EXPORTED_BYTES_A_SECOND
    return min(seconds, LARGEST_SHARE * budget)
