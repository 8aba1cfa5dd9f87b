"""Which members are trained again with the dev rows, once dev has done its job of choosing them."""

import math
from collections.abc import Mapping, Sequence

from tunesemble.core.config.study import Ensembling
from tunesemble.core.config.training_length import RETRAINING_SHARE, is_small
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.training.cost import retraining_seconds

# Fewer dev rows than this share of train would teach too little.
LEAST_DEV_SHARE = 0.05


def members_to_retrain(
    folder: StudyFolder, settings: Ensembling, weights: Sequence[tuple[Checkpoint, float]]
) -> list[str]:
    """Under `auto`, linear models always; fine-tuned ones on small data, heaviest first, as time allows."""
    if settings.learn_dev != "auto":
        return sorted({member.name for member, _ in weights}) if settings.learn_dev else []
    if any(task.data_rules == 1 for task in folder.tasks.values()):  # Its exports stay as they were.
        return []
    allowance = RETRAINING_SHARE * (folder.study.search.time or math.inf)
    trials = folder.trials()
    chosen: dict[str, Checkpoint] = {}
    for member, _ in sorted(weights, key=lambda pair: -pair[1]):
        train, dev = (_rows(folder, member, split) for split in ("train", "dev"))
        if sum(dev.values()) < LEAST_DEV_SHARE * sum(train.values()) or (member.step and not is_small(train)):
            continue
        tried = chosen | {member.name: member}
        if retraining_seconds(folder, trials, [*tried.values()]) <= allowance:
            chosen = tried
    return sorted(chosen)


def _rows(folder: StudyFolder, member: Checkpoint, split: str) -> Mapping[str, int]:
    return {task: folder.row_counts(split)[task] for task in member.scores}
