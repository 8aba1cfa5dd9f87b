"""What the frozen lower layers made of each token, kept so that no row goes through them twice."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tunesemble.core.data.tokens import Ragged, Sequences
from tunesemble.core.models.backbone import Backbone, Collated, like_length_batches
from tunesemble.core.models.spec import ModelSpec

# The float32 numbers that training holds for a weight, besides the weight, if it is not frozen.
SAVED_VECTORS = 5
# Training fills the table a block of rows at a time. The first step may need a block for each of its rows.
CPU_BLOCK_TOKENS = 384
ACCELERATOR_BLOCK_TOKENS = 16384


class States:
    """The hidden states of some sequences after `depth` layers, in a table with a row for each token."""

    def __init__(self, sides: Sequence[Sequences], depth: int) -> None:
        self.depth, self.size = depth, 1  # Row 0 is for padding.
        # The sequences with each token's row as its id. Collating them gives the rows in a batch's layout.
        self.places = []
        for side in sides:
            rows = np.arange(self.size, self.size + len(side.tokens.ids))
            self.places.append(replace(side, tokens=Ragged(rows, side.tokens.lengths)))
            self.size += len(rows)
        self.known = np.zeros((len(sides), len(sides[0].tokens)), bool)
        self.table = torch.empty(0)

    def put(self, side: int, rows: np.ndarray, places: Tensor, hidden: Tensor) -> None:
        if not len(self.table):
            self.table = hidden.new_empty(self.size, hidden.shape[1])
        self.table[places] = hidden
        self.table[0] = 0
        self.known[side, rows] = True


def states_within(splits: Sequence[Sequence[Sequences]], spec: ModelSpec) -> dict[int, States]:
    """By place, empty tables for as many of these splits as there is room for, in their order.

    The room is what `cost` allows for the frozen weights' gradients and moments, so its estimates hold.
    """
    shape, kept = spec.architecture, {}
    trained = shape.products_per_token * (1 - spec.fixed_layers / shape.layers)
    room = SAVED_VECTORS * (shape.parameters - trained) / shape.width if spec.fixed_layers else 0
    for place, sides in enumerate(splits):
        if (tokens := sum(len(side.tokens.ids) for side in sides)) <= room:
            kept[place], room = States(sides, spec.fixed_layers), room - tokens
    return kept


@torch.no_grad()
def through_frozen(
    encoder: Backbone, kept: Sequence[States], side: int, rows: np.ndarray, inputs: Collated
) -> Tensor:
    """The states at the last depth of `kept`, going on from the deepest that has these rows.

    `inputs` are those rows of that side, collated without `share_rows`.
    """
    places = encoder.collate([kept[0].places[side]], rows, inputs.ids.device, share_rows=False).ids
    known = [states for states in kept if states.known[side, rows].all()]
    values, depth = (known[-1].table[places], known[-1].depth) if known else (encoder.embed(inputs), 0)
    for states in kept:
        if states.depth > depth:
            values, depth = encoder.lower(values, inputs, depth, states.depth), states.depth
            states.put(side, rows, places, values)
    return values


class Filler:
    """Computes rows when they are first asked for, always in the same blocks.

    So a row's rounding does not depend on which trial asked first, nor on where a trial was resumed.
    """

    def __init__(self, encoder: Backbone, sides: Sequence[Sequences], states: States) -> None:
        self.encoder, self.sides, self.states = encoder, sides, states
        budget = CPU_BLOCK_TOKENS if encoder.words.is_cpu else ACCELERATOR_BLOCK_TOKENS
        self.blocks: list[Mapping[int, np.ndarray]] = [
            {
                row: block
                for block in like_length_batches(side.tokens.lengths, budget)
                for row in block.tolist()
            }
            for side in sides
        ]

    def table_with(self, rows: np.ndarray) -> Tensor:
        for number, (side, known) in enumerate(zip(self.sides, self.states.known, strict=True)):
            for row in rows.tolist():
                if not known[row]:
                    block = self.blocks[number][row]
                    inputs = self.encoder.collate([side], block, self.encoder.words.device, share_rows=False)
                    through_frozen(self.encoder, [self.states], number, block, inputs)
        return self.states.table
