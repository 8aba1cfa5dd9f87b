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
        to_grid = torch.add(head[:, None], packed.token_of_cell, alpha=heads)
        to_flat = torch.add(packed.cell_of_token[:, None], head, alpha=packed.owners.numel())
        packed.derived |= {("to grid", heads): to_grid.flatten(), ("to flat", heads): to_flat.flatten()}
    return packed.derived["to grid", heads], packed.derived["to flat", heads]


def _bias(packed: Packed, dtype: torch.dtype) -> Tensor:
    """[rows, width, width]: 0 between cells of one sequence, else minus infinity."""
    if dtype not in packed.derived:
        strangers = packed.owners[:, :, None] != packed.owners[:, None, :]
        packed.derived[dtype] = torch.zeros_like(strangers, dtype=dtype).masked_fill_(strangers, -torch.inf)
    return packed.derived[dtype]


class _Attention(torch.autograd.Function):
    """On the grid, [3, heads * rows, width, head size]. Autograd would scale and stack in extra passes."""

    @staticmethod
    def forward(ctx: Any, grid: Tensor, bias: Tensor, dropout: Dropout, site: int) -> Tensor:
        query, key, value = grid
        ctx.scale, ctx.zero = grid.shape[3] ** -0.5, bias[0, 0, 0]  # A cell is no stranger to itself.
        scores = torch.add(bias, torch.bmm(query, key.mT).view(-1, *bias.shape), alpha=ctx.scale)
        # On a CPU, half-precision softmax is slow unless the width is a multiple of 32.
        weights = scores.flatten(0, 1).softmax(-1, torch.float32 if scores.is_cpu else None)
        ctx.mask, kept = dropout.factors(weights, site), dropout(weights.to(grid.dtype), site)
        ctx.save_for_backward(grid, weights, kept)
        return torch.bmm(kept, value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        grid, weights, kept = ctx.saved_tensors
        (query, key, value), result = grid, torch.empty_like(grid)
        of_kept = torch.bmm(gradient, value.mT)
        if ctx.mask is None:
            of_kept *= ctx.scale
        else:  # Both factors in one pass.
            torch.addcmul(ctx.zero, of_kept, ctx.mask, value=ctx.scale, out=of_kept)
        of_scores = torch.ops.aten._softmax_backward_data(
            of_kept.to(weights.dtype), weights, -1, weights.dtype
        )
        of_scores = of_scores.to(grid.dtype)
        torch.bmm(of_scores, key, out=result[0])
        torch.bmm(of_scores.mT, query, out=result[1])
        torch.bmm(kept.mT, gradient, out=result[2])
        return result, None, None, None


def attend(qkv: Tensor, packed: Packed, heads: int, dropout: Dropout, site: int) -> Tensor:
    """[tokens, 3 * size] queries, keys and values -> [tokens, size].

    Plain matrix products: on a CPU in bfloat16 they train several times faster than torch's fused attention.
    """
    width, head_size = packed.owners.shape[1], qkv.shape[1] // (3 * heads)
    grid = _Rearrange.apply(qkv.view(-1, head_size), *_indices(packed, 3 * heads))
    context = _Attention.apply(grid.view(3, -1, width, head_size), _bias(packed, qkv.dtype), dropout, site)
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
