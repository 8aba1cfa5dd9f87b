"""Greedy ensemble selection (Caruana et al., 2004), with a limit on the number of distinct members."""

from typing import NamedTuple

import numpy as np

from tunesemble.ensembling.combine.losses import Loss

ROUNDS = 25
TIE = 1e-6  # losses that differ by less than this fraction differ only by rounding


class Selection(NamedTuple):
    picks: list[int]  # with repeats: a member's weight is its share of the picks
    loss: float


def select(loss: Loss, candidates: np.ndarray, limit: int, *, sorted_start: int = 0) -> Selection:
    """Add, with replacement, the candidate that helps most; then keep the best prefix.

    The first `sorted_start` picks are instead the best single candidates, and are always kept.
    """
    picks: list[int] = []
    if sorted_start:
        leaders = np.argsort(loss([], candidates), kind="stable")[: min(sorted_start, limit)]
        *picks, last = candidates[leaders].tolist()
        best = Selection([*picks, last], float(loss(picks, np.array([last]))[0]))
        picks.append(last)

    while len(picks) < ROUNDS:
        members = sorted(set(picks))
        if len(members) == limit:
            candidates = np.array(members)
        losses = loss(picks, candidates)
        lowest = float(losses.min())
        tied = candidates[losses <= lowest + TIE * abs(lowest)].tolist()
        # A tie goes to a present member, which costs nothing more to serve.
        picks.append(next((model for model in tied if model in members), tied[0]))
        if len(picks) == 1 or lowest < best.loss - TIE * abs(best.loss):
            best = Selection(picks.copy(), lowest)
    return best
