"""How much of a time budget must be left for choosing, exporting and scoring the ensemble."""

import time
from statistics import median

from tunesemble.core.folder import StudyFolder
from tunesemble.core.records import Trial

FIXED_SECONDS = 10.0
# Before a first checkpoint has shown how fast prediction is.
BLIND_SHARE = 0.1
LARGEST_SHARE = 0.4


def is_late(folder: StudyFolder, trials: list[Trial], budget_end: float) -> bool:
    """However small the budget, one trial starts, so that there is something to export."""
    return time.time() > budget_end - reserved_seconds(folder, trials) and any(
        trial.checkpoints for trial in trials
    )


def reserved_seconds(folder: StudyFolder, trials: list[Trial]) -> float:
    """Every member predicts dev, the holdout and the test file; two baselines predict the holdout."""
    budget, members = folder.study.search.time or 0.0, folder.study.ensemble.max_members
    checkpoints = [checkpoint for trial in trials for checkpoint in trial.checkpoints]
    if not checkpoints:
        return BLIND_SHARE * budget
    seconds = FIXED_SECONDS
    for name, facts in folder.manifest["data"].items():
        speeds = [checkpoint.row_seconds[name] for checkpoint in checkpoints if name in checkpoint.scores]
        rows = facts["rows"]
        work = (
            min(members, len(speeds)) * (rows["dev"] + rows["holdout"] + rows["test"]) + 2 * rows["holdout"]
        )
        seconds += work * median(speeds or [0.0])
    return min(seconds, LARGEST_SHARE * budget)
