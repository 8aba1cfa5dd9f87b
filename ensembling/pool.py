"""Which checkpoints several tasks should share, when their total number is limited."""

from collections import defaultdict
from functools import cache

import numpy as np

from tunesemble.core.errors import InputError
from tunesemble.ensembling.combine.greedy import Selection, select
from tunesemble.ensembling.combine.losses import smooth_loss
from tunesemble.ensembling.combine.sample import Sample


def choose_pool(
    samples: dict[str, Sample], names: dict[str, list[str]], max_members: int, max_total: int
) -> set[str]:
    """Start from each task's own greedy choice, and drop the member that is missed least until they fit.

    Tasks are weighed by the logarithm of their smooth loss, so that a tenth more loss counts alike in each.
    """
    losses = {task: smooth_loss(sample) for task, sample in samples.items()}
    served: dict[str, frozenset[str]] = defaultdict(frozenset)
    alone: dict[str, float] = defaultdict(float)
    for task, loss in losses.items():
        for name, value in zip(names[task], loss([], np.arange(len(names[task]))), strict=True):
            served[name] |= {task}
            alone[name] += _log(value)

    @cache
    def selection(task: str, candidates: tuple[int, ...]) -> Selection:
        return select(losses[task], np.array(candidates), max_members)

    def selections(pool: set[str]) -> dict[str, Selection]:
        return {
            task: selection(task, tuple(index for index, name in enumerate(names[task]) if name in pool))
            for task in samples
        }

    def members(pool: set[str]) -> set[str]:
        return {names[task][index] for task, (picks, _) in selections(pool).items() for index in picks}

    def total_loss(pool: set[str]) -> float:
        return sum(_log(each.loss) for each in selections(pool).values())

    def needed(pool: set[str]) -> float:
        return _smallest_cover(frozenset(samples), frozenset(served[name] for name in pool))

    if (fewest := needed(set(served))) > max_total:
        raise InputError(
            f"A total of {max_total} cannot serve all {len(samples)} tasks: that takes {fewest} checkpoints."
        )
    # The best model for each combination of tasks waits in reserve, since no task may have chosen one itself.
    reserve = {served[name]: name for name in sorted(served, key=lambda name: -alone[name])}
    pool = members(set(served)) | set(reserve.values())
    while len(used := members(pool)) > max_total:
        smaller = [pool - {name} for name in sorted(used) if needed(pool - {name}) <= max_total]
        pool = min(smaller, key=total_loss)
    # An all-rounder is missed least while the specialists remain, so each has a second chance at the end.
    for spare in reserve.values():
        swaps = [used - {name} | {spare} for name in sorted(used)]
        used = min((pool for pool in [used, *swaps] if needed(pool) <= max_total), key=total_loss)
    return used


def _log(loss: float) -> float:
    return float(np.log(max(loss, 1e-12)))


def _smallest_cover(tasks: frozenset[str], offers: frozenset[frozenset[str]]) -> float:
    """How many of the offers it takes to serve every task; infinity if they cannot."""

    @cache
    def cover(unserved: frozenset[str]) -> float:
        if not unserved:
            return 0
        first = min(unserved)
        return 1 + min((cover(unserved - offer) for offer in offers if first in offer), default=np.inf)

    return cover(tasks)
