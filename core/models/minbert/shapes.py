"""A few fixed shapes that hold all the batches of a trial, so that each can have a CUDA graph."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from tunesemble.core.models.backbone import WIDTH_STEP, paddings, round_up

MOST_SHAPES = 8
# Fillers as a share of the real tokens. Another shape costs a capture, so below this none is added.
ENOUGH_PADDING = 0.08


class Shape(NamedTuple):
    """Of a packed batch: its tokens, fillers included, and the grid that attention lays them on."""

    tokens: int
    rows: int
    width: int


def plan_shapes(lengths: np.ndarray) -> list[Shape]:
    """For batches [batches, sequences], smallest first. A batch fits the first with room for a filler."""
    real = lengths.sum(1)
    for padded in islice(paddings(real + 1), MOST_SHAPES):
        if padded.sum() <= (1 + ENOUGH_PADDING) * real.sum():
            break
    shapes = []
    for tokens in np.unique(padded).tolist():
        held = lengths[padded == tokens]
        width = round_up(int(held.max()), WIDTH_STEP)
        shapes.append(Shape(tokens, max(_most_rows(held, width), -(-tokens // width)), width))
    return shapes


def _most_rows(lengths: np.ndarray, width: int) -> int:
    """By next fit, which is quick for all batches at once and never needs fewer rows than first fit."""
    rows, used = np.ones(len(lengths), int), np.zeros(len(lengths), int)
    for length in np.sort(lengths).T[::-1]:
        overflows = used + length > width
        rows += overflows
        used = np.where(overflows, length, used + length)
    return int(rows.max())
