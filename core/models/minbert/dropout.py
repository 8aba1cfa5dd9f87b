"""Dropout that draws no random numbers during a step.

Drawing them is a fifth of a CPU step. Here one long random mask is drawn per trial, and each use reads
a stretch of it whose start depends on the step and on the place in the model. So every pass within a
step sees the same masks, which SMART and Bregman need in order to measure anything but dropout, and a
resumed trial has no random state to restore.
"""

import numpy as np
import torch
from torch import Tensor

PERIOD = 4_194_301  # A prime, so that the mask never lines up with a tensor's rows.
SITE_STRIDE = 2_592_221  # PERIOD over the golden ratio spreads any number of sites evenly.


class Dropout:
    """The base class drops nothing: it is what evaluation and a rate of 0 use."""

    # Stands for the step's masks. An encoder that draws its own uses it as their seed.
    start = 0

    def advance(self, start: int) -> None:
        """Switch to new masks."""

    def __call__(self, values: Tensor, site: int) -> Tensor:
        return values

    def add(self, residual: Tensor, values: Tensor, site: int) -> Tensor:
        """residual + dropout(values)"""
        return residual + values


NO_DROPOUT = Dropout()


class MaskDropout(Dropout):
    def __init__(self, rate: float, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        kept = np.random.default_rng(seed).random(PERIOD, dtype=np.float32) >= rate
        self.mask = (torch.from_numpy(kept) / (1 - rate)).to(device, dtype)
        self.start = 0

    def advance(self, start: int) -> None:
        self.start = start

    def _stretch(self, like: Tensor, site: int) -> Tensor:
        start = (self.start + site * SITE_STRIDE) % PERIOD
        end = start + like.numel()
        if end > len(self.mask):
            self.mask = self.mask[:PERIOD].repeat(end // PERIOD + 1)
        return self.mask[start:end].view(like.shape)

    def __call__(self, values: Tensor, site: int) -> Tensor:
        return values * self._stretch(values, site)

    def add(self, residual: Tensor, values: Tensor, site: int) -> Tensor:
        return torch.addcmul(residual, values, self._stretch(values, site))
