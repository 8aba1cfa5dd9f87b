"""How much of a time budget must be left for choosing, exporting and scoring the ensemble."""

import time
from statistics import median

from tunesemble.core.config.exported import PROOF_ROWS
from tunesemble.core.config.training_length import RETRAINING_SHARE, is_small
from tunesemble.core.models.spec import TfidfSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint, Trial, signed_score, stored_bytes
from tunesemble.core.training.cost import HEAD_SECONDS, retraining_seconds
from tunesemble.search.cluster_use import trains_on_cluster_gpus

FIXED_SECONDS = 8.0
# On a cluster the export goes to a GPU, and so runs at the checkpoints' speed. But a worker must first start.
HANDOVER_SECONDS = 30.0
# A member's weights are read, checked, copied and loaded.
EXPORTED_BYTES_A_SECOND = 100e6
# Before a first checkpoint has shown how fast prediction is.
BLIND_SHARE = 0.1
LARGEST_SHARE = 0.6
# A trial has a share of the cores, and the export all. Speed grows as this power of them, up to that many.
THREAD_SCALING, MOST_THREADS = 0.75, 8


def is_late(folder: StudyFolder, trials: list[Trial], budget_end: float) -> bool:
    """However small the budget, one trial starts, so that there is something to export."""
    return time.time() > budget_end - reserved_seconds(folder, trials) and any(
        trial.checkpoints for trial in trials if not trial.is_baseline
    )


def reserved_seconds(folder: StudyFolder, trials: list[Trial]) -> float:
    """Running trials predict dev for a last checkpoint. Then every member learns dev, is copied, and predicts
    some of dev, the holdout and the test file; and two baselines predict the holdout."""
    budget = folder.study.search.time
    if budget is None:
        return 0.0
    if not any(trial.checkpoints for trial in trials):
        return BLIND_SHARE * budget
    seconds = FIXED_SECONDS + HANDOVER_SECONDS * trains_on_cluster_gpus(folder, trials)
    likely: dict[str, Checkpoint] = {}
    for name in folder.tasks:
        if members := _likely_members(folder, trials, name):
            dev, holdout, test = (folder.row_counts(split)[name] for split in ("dev", "holdout", "test"))
            each = [member.row_seconds[name] / _speed_up(member) for member in members]
            seconds += dev * median(member.row_seconds[name] for member in members)
            seconds += (min(dev, PROOF_ROWS) + holdout + test) * sum(each) + 2 * holdout * median(each)
            likely |= {member.name: member for member in members}
    seconds += stored_bytes(likely.values()) / EXPORTED_BYTES_A_SECOND
    if folder.study.ensemble.learn_dev:
        seconds += _learning_dev_seconds(folder, trials, [*likely.values()], RETRAINING_SHARE * budget)
    return min(seconds, LARGEST_SHARE * budget)


def _likely_members(folder: StudyFolder, trials: list[Trial], task: str) -> list[Checkpoint]:
    """Ensembles gain from variety, so each encoder's best comes first, however slow. Then the other best."""
    made = [(c, trial.spec.recipe.encoder) for trial in trials for c in trial.checkpoints if task in c.scores]
    made.sort(key=lambda pair: -signed_score(pair[0], folder.tasks[task]))
    leaders = {encoder: checkpoint.name for checkpoint, encoder in reversed(made)}
    made.sort(key=lambda pair: pair[0].name != leaders[pair[1]])
    return [checkpoint for checkpoint, _ in made[: folder.study.ensemble.max_members]]


def _learning_dev_seconds(
    folder: StudyFolder, trials: list[Trial], members: list[Checkpoint], allowance: float
) -> float:
    seconds, dev = 0.0, folder.row_counts("dev")
    if is_small(folder.row_counts("train")):
        seconds += min(
            retraining_seconds(folder, trials, members) / median(map(_speed_up, members)), allowance
        )
    for trial in trials:
        for fitted in trial.checkpoints if trial.is_baseline else ():
            # Dev is read to learn from and to score. An encoder's vectors of train are cached by now.
            seconds += sum(2 * dev[task] * each for task, each in fitted.row_seconds.items()) / _speed_up(
                fitted
            )
            seconds += fitted.train_seconds if isinstance(trial.spec, TfidfSpec) else HEAD_SECONDS
    return seconds


def _speed_up(checkpoint: Checkpoint) -> float:
    if checkpoint.device != "cpu" or not checkpoint.threads:
        return 1.0
    from joblib import cpu_count  # Unlike Python's own, it respects a container's quota, as Ray does.

    return max(1.0, min(cpu_count(), MOST_THREADS) / checkpoint.threads) ** THREAD_SCALING
