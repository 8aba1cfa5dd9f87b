"""Multi-head self-attention within each sequence of a packed batch."""

from typing import Any

import torch
from torch import Tensor

from tunesemble.core.models.minbert.dropout import Dropout
from tunesemble.core.models.minbert.packing import Packed


class _Rearrange(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, not autograd's scatter into fresh zeros.

    That is exact although the grid has more cells than there are tokens, because spare cells and
    filler tokens have no gradient, and are all that is gathered twice or from elsewhere.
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
    scores = torch.add(_bias(packed, qkv.dtype), scores, alpha=head_size**-0.5)
    # On a CPU, half-precision softmax is slow unless the width is a multiple of 32.
    weights = scores.softmax(-1, torch.float32 if scores.is_cpu else None).to(qkv.dtype)
    context = torch.bmm(dropout(weights, site).view(-1, width, width), value)
    to_grid, to_flat = _indices(packed, heads)
    return _Rearrange.apply(context.view(-1, head_size), to_flat, to_grid).view(len(qkv), -1)


def _row_each(hidden: Tensor, packed: Packed) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens in a row of its own, [sequences, width, size], and which cells are spare."""
    width = packed.owners.shape[1]
    tokens = packed.starts[:-1, None] + torch.arange(width, device=hidden.device)
    spare = tokens >= packed.starts[1:, None]
    owner = packed.owners.flatten()[packed.cell_of_token]
    cells = torch.where(owner < 0, spare.flatten().int().argmax(), owner * width + packed.positions)
    rows = _Rearrange.apply(hidden, tokens.masked_fill(spare, 0).flatten(), cells)
    return rows.view(len(tokens), width, -1), spare


def attend_from_first(
    hidden: Tensor, weight: Tensor, bias: Tensor, packed: Packed, heads: int, dropout: Dropout, site: int
) -> Tensor:
    """What `attend` gives for each sequence's first token, without making any key or value.

    q . (K h) is (K'q) . h, and the weighted sum of V h is V times the weighted sum of h. So the weights
    meet one vector a head, not every token. The keys' bias shifts all scores alike and drops out.
    """
    size = hidden.shape[1]
    to_query, to_key, to_value = weight.view(3, heads, -1, size)
    query_bias, _, value_bias = bias.view(3, heads, 1, -1)
    rows, spare = _row_each(hidden, packed)
    first = hidden.index_select(0, packed.starts[:-1])
    query = torch.baddbmm(query_bias, first.expand(heads, -1, -1), to_query.mT)  # [heads, sequences, head]
    probe = torch.bmm(query * query.shape[2] ** -0.5, to_key).transpose(0, 1)  # [sequences, heads, size]
    scores = torch.bmm(probe, rows.mT).masked_fill(spare[:, None], -torch.inf)
    weights = dropout(scores.softmax(-1), site)
    mixed = torch.bmm(weights, rows).transpose(0, 1)
    # After dropout the weights no longer add up to 1.
    context = torch.baddbmm(weights.sum(-1).T[..., None] * value_bias, mixed, to_value.mT)
    return context.transpose(0, 1).flatten(1)
