"""Multi-head self-attention within each sequence of a packed batch."""

from typing import Any

import torch
from torch import Tensor

from tunesemble.core.dropout import Dropout
from tunesemble.core.packing import Packed


class _Rearrange(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, not autograd's scatter into fresh zeros.

    That is exact although the grid has more cells than there are tokens, because every spare cell
    is tied to a filler token, whose gradient is zero.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.contiguous().index_select(0, ctx.inverse), None, None


def _indices(packed: Packed, heads: int) -> tuple[Tensor, Tensor]:
    """Gathers from [tokens * heads] rows to [heads * cells] rows, and back."""
    if ("to grid", heads) not in packed.derived:
        head = torch.arange(heads, device=packed.ids.device)
        packed.derived["to grid", heads] = (packed.token_of_cell * heads + head[:, None]).flatten()
        packed.derived["to flat", heads] = (
            packed.cell_of_token[:, None] + head * packed.owners.numel()
        ).flatten()
    return packed.derived["to grid", heads], packed.derived["to flat", heads]


def _bias(packed: Packed, dtype: torch.dtype) -> Tensor:
    """[rows, width, width]: 0 between cells of one sequence, else minus infinity."""
    if dtype not in packed.derived:
        strangers = packed.owners[:, :, None] != packed.owners[:, None, :]
        packed.derived[dtype] = torch.zeros_like(strangers, dtype=dtype).masked_fill_(strangers, -torch.inf)
    return packed.derived[dtype]


def attend(qkv: Tensor, packed: Packed, heads: int, dropout: Dropout, site: int) -> Tensor:
    """[tokens, 3 * size] queries, keys and values -> [tokens, size].

    Plain matrix products: on a CPU in bfloat16 they train several times faster than torch's fused attention.
    """
    rows, width = packed.owners.shape
    head_size = qkv.shape[1] // (3 * heads)
    grid = _Rearrange.apply(qkv.view(-1, head_size), *_indices(packed, 3 * heads))
    query, key, value = grid.view(3, heads * rows, width, head_size)
    scores = torch.bmm(query, key.mT).view(heads, rows, width, width)
    weights = torch.add(_bias(packed, qkv.dtype), scores, alpha=head_size**-0.5).softmax(-1)
    context = torch.bmm(dropout(weights, site).view(-1, width, width), value)
    to_grid, to_flat = _indices(packed, heads)
    return _Rearrange.apply(context.view(-1, head_size), to_flat, to_grid).view(len(qkv), -1)
