"""How much of a time budget must be left for choosing, exporting and scoring the ensemble."""

import time
from functools import partial
from heapq import nlargest
from statistics import median

from tunesemble.core.config.training_length import RETRAINING_SHARE, is_small
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint, Trial, signed_score
from tunesemble.core.training.cost import retraining_seconds
from tunesemble.search.cluster_use import trains_on_cluster_gpus

FIXED_SECONDS = 10.0
# On a cluster the export goes to a GPU, and so runs at the checkpoints' speed. But a worker must first start.
HANDOVER_SECONDS = 30.0
# A member's weights are read, checked, copied and loaded.
EXPORTED_BYTES_A_SECOND = 100e6
# Before a first checkpoint has shown how fast prediction is.
BLIND_SHARE = 0.1
LARGEST_SHARE = 0.4


def is_late(folder: StudyFolder, trials: list[Trial], budget_end: float) -> bool:
    """However small the budget, one trial starts, so that there is something to export."""
    return time.time() > budget_end - reserved_seconds(folder, trials) and any(
        trial.checkpoints for trial in trials if not trial.is_baseline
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
    seconds = FIXED_SECONDS + HANDOVER_SECONDS * trains_on_cluster_gpus(folder, trials)
    likely: dict[str, Checkpoint] = {}
    for name, facts in folder.manifest["data"].items():
        # Members are mostly among the best, which with several encoders are mostly the slowest.
        candidates = (checkpoint for checkpoint in checkpoints if name in checkpoint.scores)
        best = nlargest(
            folder.study.ensemble.max_members, candidates, partial(signed_score, task=folder.tasks[name])
        )
        if best:
            rows = facts["rows"]
            work = (
                rows["dev"] + len(best) * (rows["dev"] + rows["holdout"] + rows["test"]) + 2 * rows["holdout"]
            )
            seconds += work * median(checkpoint.row_seconds[name] for checkpoint in best)
            seconds += sum(checkpoint.weights_bytes for checkpoint in best) / EXPORTED_BYTES_A_SECOND
            likely |= {checkpoint.name: checkpoint for checkpoint in best}
    if folder.study.ensemble.learn_dev:
        train = {name: facts["rows"]["train"] for name, facts in folder.manifest["data"].items()}
        if is_small(train):
            seconds += min(retraining_seconds(folder, trials, [*likely.values()]), RETRAINING_SHARE * budget)
        # The baselines learn from dev too. Those after the first two spent their time on vectors, now cached.
        baselines = [trial for trial in trials if trial.is_baseline]
        seconds += sum(c.train_seconds for trial in baselines[:2] for c in trial.checkpoints)
    return min(seconds, LARGEST_SHARE * budget)
