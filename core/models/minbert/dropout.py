"""Dropout that draws no random numbers during a step.

Drawing them is a fifth of a CPU step. Here one long random mask is drawn per trial, and each use reads
a stretch of it whose start depends on the step and on the place in the model. So every pass within a
step sees the same masks, which SMART and Bregman need in order to measure anything but dropout, and a
resumed trial has no random state to restore.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

PERIOD = 4_194_301  # A prime, so that the mask never lines up with a tensor's rows.
SITE_STRIDE = 2_592_221  # PERIOD over the golden ratio spreads any number of sites evenly.
ALIGNMENT = 64  # A GPU reads several numbers at a time only from round addresses.


class Dropout:
    """The base class drops nothing: it is what evaluation and a rate of 0 use."""

    # Stands for the step's masks. An encoder that draws its own uses it as their seed.
    start = 0

    def advance(self, start: int) -> None:
        """Switch to new masks."""

    def static(self) -> "Dropout":
        """The same masks at addresses that never change, as a CUDA graph needs."""
        return self

    def factors(self, like: Tensor, site: int) -> Tensor | None:
        """What the values at that place are multiplied by, if anything."""
        return None

    def __call__(self, values: Tensor, site: int) -> Tensor:
        return values

    def add(self, residual: Tensor, values: Tensor, site: int) -> Tensor:
        """residual + dropout(values)"""
        return residual + values


NO_DROPOUT = Dropout()


class _AddMasked(torch.autograd.Function):
    """addcmul, whose own backward pass first multiplies the mask by 1."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        ctx.mask = mask
        return torch.addcmul(residual, values, mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient * ctx.mask, None


class MaskDropout(Dropout):
    def __init__(self, rate: float, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        kept = np.random.default_rng(seed).random(PERIOD, dtype=np.float32) >= rate
        self.mask = (torch.from_numpy(kept) / (1 - rate)).to(device, dtype)
        self.start = 0

    def advance(self, start: int) -> None:
        self.start = start

    def static(self) -> Dropout:
        return StaticDropout(self.mask)

    def _read(self, offset: int, count: int) -> Tensor:
        start = (self.start + offset) % PERIOD
        if start + count > len(self.mask):
            self.mask = self.mask[:PERIOD].repeat((start + count) // PERIOD + 1)
        return self.mask[start : start + count]

    def factors(self, like: Tensor, site: int) -> Tensor:
        return self._read(site * SITE_STRIDE % PERIOD // ALIGNMENT * ALIGNMENT, like.numel()).view(like.shape)

    def __call__(self, values: Tensor, site: int) -> Tensor:
        return values * self.factors(values, site)

    def add(self, residual: Tensor, values: Tensor, site: int) -> Tensor:
        return _AddMasked.apply(residual, values, self.factors(values, site))


class StaticDropout(MaskDropout):
    """Reads from fixed places, and moves the mask past them."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        # The mask from `start` on. One that has become too short stays, since earlier graphs read it.
        self.windows: list[Tensor] = []

    def advance(self, start: int) -> None:
        super().advance(start)
        for window in self.windows:
            window.copy_(super()._read(0, len(window)))

    def _read(self, offset: int, count: int) -> Tensor:
        if not self.windows or offset + count > len(self.windows[-1]):
            self.windows.append(super()._read(0, PERIOD + 2 * count).clone())
        return self.windows[-1][offset : offset + count]
