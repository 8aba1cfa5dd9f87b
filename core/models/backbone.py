"""What models, training and inference need from an encoder, whichever code computes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from tunesemble.core.data.tokens import Sequences
from tunesemble.core.models.minbert.dropout import Dropout
from tunesemble.core.models.pretrained import Pretrained

# A batch's width is rounded up to a multiple of this, so that a few shapes recur.
WIDTH_STEP = 8

# (layer number, the layer's input) -> a term to add before that layer's last norm.
Branch = Callable[[int, Tensor], Tensor]


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def paddings(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """What each length is padded to: with one size, and then with whichever further size saves the most."""
    sizes, places, counts = np.unique(
        -(-lengths // WIDTH_STEP) * WIDTH_STEP, return_inverse=True, return_counts=True
    )
    padded, below = np.full_like(sizes, sizes[-1]), np.cumsum(counts)
    for _ in sizes:
        yield padded[places]
        moved = below - (below - counts)[np.searchsorted(padded, padded)]
        best = np.argmax(moved * (padded - sizes))
        padded[: best + 1] = np.minimum(padded[: best + 1], sizes[best])


def like_length_batches(lengths: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
    """Places in `lengths`, in batches of one padded width and at most that many tokens, or of one row."""
    widths = -(-lengths // WIDTH_STEP) * WIDTH_STEP
    for width in np.unique(widths):
        alike = np.flatnonzero(widths == width)
        size = max(1, tokens // width)
        yield from np.split(alike, range(size, len(alike), size))


@dataclass(frozen=True)
class Role:
    """How a parameter is trained and stored. The defaults are those of a head."""

    # 1 for the encoder's top layer, and one more for each below it. `layer_decay` is raised to this power.
    depth: int = 0
    in_encoder: bool = False
    is_embedding: bool = False
    # Whether it belongs to the bulk of the work, which is done in the recipe's precision.
    runs_in_half: bool = False


class Collated:
    """A batch of sequences on a device, in the layout of the backbone that made it."""

    # One for each vector that `embed` gives. Padding has 0.
    ids: Tensor


class Backbone[Inputs: Collated](nn.Module, ABC):
    """Parameters are created empty, because each is about to be replaced by a pretrained or stored value."""

    # [vocabulary, width of a word]. Training swaps in the rows that it uses, and renumbers ids to match.
    words: nn.Parameter
    # Whether a pass is the same kernels for all batches of one shape, so that a CUDA graph can repeat it.
    capturable: ClassVar[bool] = False

    @abstractmethod
    def collate(
        self, sides: Sequence[Sequences], rows: np.ndarray, device: torch.device, share_rows: bool = True
    ) -> Inputs:
        """The given rows of each side, side after side. Without `share_rows`, no two lie in one grid row."""

    def fixed_collator(
        self, sides: Sequence[Sequences], batches: np.ndarray, device: torch.device
    ) -> Callable[[np.ndarray], Inputs]:
        """For a capturable backbone: a `collate` that gives these [batches, rows] only a few shapes."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, inputs: Inputs) -> Tensor:
        """A float32 vector for each token, in the last dimension. SMART perturbs these."""

    def lower(self, values: Tensor, inputs: Inputs, start: int, stop: int) -> Tensor:
        """For a divisible encoder: each token's state after `stop` layers, without dropout.

        `values` are the states after `start` layers or, for 0, what `embed` gave.
        """
        raise NotImplementedError

    @abstractmethod
    def pool(
        self,
        pooling: str,
        values: Tensor,
        inputs: Inputs,
        dropout: Dropout,
        branch: Branch | None,
        start: int = 0,
    ) -> Tensor:
        """[sequences, width] in float32, from `values` as in `lower`.

        Until `dropout` advances, every call must use the same masks.
        """

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """Of every parameter, by name."""

    @abstractmethod
    def read_pretrained(self, pretrained: Pretrained) -> dict[str, Tensor]:
        """Every parameter's float32 value, by name."""

    @abstractmethod
    def prepack(self, rows: int) -> None:
        """Prepares bfloat16 weights for prediction on a CPU, in batches of about that many tokens."""
