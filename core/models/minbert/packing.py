"""A batch of sequences laid out without padding.

Everything but attention runs on one flat list of tokens. For attention the same tokens are gathered
into a grid whose rows hold as many whole sequences as fit. The grid's width is rounded up, and so is
the token count as far as the grid has spare cells, so that a few shapes recur: kernels are cached by
shape. CUDA graphs need fewer still, and give their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tunesemble.core.data.tokens import Sequences, spans
from tunesemble.core.hardware import to_device
from tunesemble.core.models.backbone import WIDTH_STEP, Collated, round_up
from tunesemble.core.models.minbert.shapes import Shape

TOKEN_STEP = 32


@dataclass
class Packed(Collated):
    # [tokens]. The last few are fillers: nothing real attends to them, so their gradient is zero.
    ids: Tensor
    positions: Tensor
    segments: Tensor
    cell_of_token: Tensor
    # [rows * width]. Empty cells point at a filler.
    token_of_cell: Tensor
    # [rows, width]: which sequence each cell belongs to; -1 where none.
    owners: Tensor
    # [sequences + 1]: where each sequence begins, and last where the fillers do.
    starts: Tensor
    fixed_shape: bool = False
    # What attention derives from the fields above, shared by all layers.
    derived: dict[object, Tensor] = field(default_factory=dict, init=False)


def lengths_of(sides: Sequence[Sequences], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([side.tokens.lengths[rows] for side in sides], axis=-1)


def pack(
    sides: Sequence[Sequences],
    rows: np.ndarray,
    device: torch.device,
    share_rows: bool = True,
    shapes: Sequence[Shape] = (),
) -> Packed:
    """The given rows of each side, side after side, filled up to the first of `shapes` that is larger."""
    lengths = lengths_of(sides, rows)
    boundaries = np.concatenate([side.boundaries[rows] for side in sides])
    ids = np.concatenate([s.tokens.ids[spans(s.tokens.starts[rows], s.tokens.lengths[rows])] for s in sides])
    positions = spans(np.zeros_like(lengths), lengths)
    segments = positions >= np.repeat(boundaries, lengths)

    least = next((shape for shape in shapes if shape.tokens > len(ids)), Shape(0, 0, 0))
    width = max(least.width, round_up(int(lengths.max()), WIDTH_STEP))
    first_cells = _first_fit(lengths, width) if share_rows else np.arange(len(lengths)) * width
    cells = spans(first_cells, lengths)
    owners = np.full(max(least.rows * width, round_up(int(cells.max()) + 1, width)), -1)
    owners[cells] = np.repeat(np.arange(len(lengths)), lengths)

    tokens = least.tokens or round_up(len(ids) + 1, TOKEN_STEP)
    cell_of_token = np.concatenate([cells, np.flatnonzero(owners < 0)[: tokens - len(ids)]])
    token_of_cell = np.full(len(owners), len(cell_of_token) - 1)
    token_of_cell[cell_of_token] = np.arange(len(cell_of_token))

    per_token = np.zeros((3, len(cell_of_token)), np.int64)
    per_token[:, : len(ids)] = ids, positions, segments
    arrays = (*per_token, cell_of_token, token_of_cell, owners, np.concatenate([[0], np.cumsum(lengths)]))
    # One transfer, since each has a fixed cost.
    *flat, grid, starts = to_device(np.concatenate(arrays), device).split([len(array) for array in arrays])
    return Packed(*flat, grid.view(-1, width), starts, bool(least.tokens))  # type: ignore[call-arg]


def _first_fit(lengths: np.ndarray, width: int) -> np.ndarray:
    """Each sequence's first cell: longest first, into the first row with room."""
    first_cells = np.empty_like(lengths)
    used: list[int] = []
    sizes = lengths.tolist()
    for index in np.argsort(-lengths, kind="stable").tolist():
        most = width - sizes[index]
        row = next((row for row, taken in enumerate(used) if taken <= most), len(used))
        if row == len(used):
            used.append(0)
        first_cells[index] = row * width + used[row]
        used[row] += sizes[index]
    return first_cells
