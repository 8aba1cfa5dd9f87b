"""Gradient surgery: what to do when tasks pull the shared weights in opposite directions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Surgery:
    """The base class leaves the gradient alone."""

    # Whether a step takes one batch of every task instead of one batch.
    joint = False

    def __init__(self, gradient: Tensor, tasks: int, unshared: Sequence[slice] = ()) -> None:
        """`unshared` are the places of the weights that belong to one task: heads and adapters."""
        self.gradient, self.unshared = gradient, unshared
        self.state: dict[str, Tensor] = {}

    def observe(self, task: int) -> None:
        """`gradient` now holds this task's gradient."""

    def combine(self, weights: Tensor) -> None:
        """Leave the step's direction in `gradient`. `weights` has one entry for each batch observed."""


class GradientMemory(Surgery):
    """Keeps each task's last gradient and their inner products. The projections need only the latter."""

    def __init__(self, gradient: Tensor, tasks: int, unshared: Sequence[slice] = ()) -> None:
        super().__init__(gradient, tasks, unshared)
        self.memory, self.gram = gradient.new_zeros(tasks, len(gradient)), gradient.new_zeros(tasks, tasks)
        self.state = {"memory": self.memory, "gram": self.gram}

    def remember(self, task: int) -> None:
        self.memory[task] = self.gradient

    def observe(self, task: int) -> None:
        self.remember(task)
        self.gram[task] = self.gram[:, task] = torch.stack([row.dot(self.gradient) for row in self.memory])


class Gem(GradientMemory):
    """The nearest direction with no negative inner product with any other task's last gradient."""

    def remember(self, task: int) -> None:
        """Only the shared weights' part. Nothing would oppose the rest, so Adam would move an idle task's
        head along one old batch's gradient at every step.
        """
        super().remember(task)
        for places in self.unshared:
            self.memory[task, places].zero_()

    def observe(self, task: int) -> None:
        super().observe(task)
        gram = self.gram.cpu().double().numpy()
        # A task not seen yet has a zero gradient, and an overflow in float16 leaves an infinite one.
        usable = np.isfinite(gram.diagonal()) & (gram.diagonal() > 0)
        others = [other for other in np.flatnonzero(usable) if other != task]
        if usable[task] and (gram[task, others] < 0).any():
            for other, amount in zip(
                others, gem_dual(gram[np.ix_(others, others)], gram[task, others]), strict=True
            ):
                if amount > 0:
                    self.gradient.add_(self.memory[other], alpha=amount)


def gem_dual(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """argmin over v >= 0 of v.gram.v / 2 + products.v, as non-negative least squares."""
    from scipy.optimize import nnls

    norms = np.sqrt(gram.diagonal())
    # The ridge covers the rounding in float32 inner products when two gradients are parallel.
    root = np.linalg.cholesky(gram / np.outer(norms, norms) + 1e-5 * np.eye(len(gram)))
    return nnls(root.T, -np.linalg.solve(root, products / norms))[0] / norms


class PcGrad(GradientMemory):
    """Each task's gradient loses its component against each other task's original gradient; then they add."""

    joint = True

    def combine(self, weights: Tensor) -> None:
        # Row i is task i's projected gradient, as coefficients of the original ones.
        mixes = torch.eye(len(self.gram), device=self.gram.device)
        for other, products in enumerate(self.gram):
            conflict = (mixes @ products).clamp(max=0) / products[other].clamp(min=1e-30)
            conflict[other].zero_()  # Assigning a number would be a copy from the host, which waits.
            mixes[:, other] -= conflict
        torch.mv(self.memory.T, (weights / weights.mean()) @ mixes, out=self.gradient)


SURGERIES: dict[str, type[Surgery]] = {"none": Surgery, "gem": Gem, "pcgrad": PcGrad}
