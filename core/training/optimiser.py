"""Fused AdamW on flat weights, with clipping, layer-wise rates and float16's overflow handling."""

from itertools import groupby

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tunesemble.core.models.model import Model
from tunesemble.core.training.flat_weights import FlatWeights, Gradient, has_odd_size, param_group

LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # Doubles in 500 steps without an overflow.
# Gradients that never pass through float16, as with a frozen encoder, would let it grow for ever.
LARGEST_LOSS_SCALE = 2.0**24


def _kind(model: Model, weights: FlatWeights, index: int) -> tuple[float, float, bool]:
    return *param_group(model, weights.names[index]), has_odd_size(weights.parameters[index])


class Optimiser:
    def __init__(self, model: Model, weights: FlatWeights, gradient: Gradient) -> None:
        self.weights, self.gradient, self.clip = weights, gradient, model.spec.recipe.clip
        # Neighbours that are treated alike are one stretch. By (share of the rate, decay): their numbers.
        self.stretches: list[slice] = []
        self.groups: dict[tuple[float, float], list[int]] = {}
        for alike, run in groupby(range(len(weights.names)), lambda i: _kind(model, weights, i)):
            indices = list(run)
            self.groups.setdefault(alike[:2], []).append(len(self.stretches))
            self.stretches.append(slice(weights.bounds[indices[0]], weights.bounds[indices[-1] + 1]))
        device = weights.values.device
        # A tensor, like everything else that varies between steps, so that a graph of the step stays valid.
        self.rate = torch.zeros((), device=device if device.type == "cuda" else "cpu")
        # How many of the latest steps have overflowed, one after another.
        self.skipped = torch.zeros((), device=device)
        self.state = {
            "mean": torch.zeros_like(weights.values),
            "variance": torch.zeros_like(weights.values),
            "steps": torch.zeros(len(self.stretches), device=device),
            "loss_scale": gradient.loss_scale,
        }

    def update(self, task_weight: Tensor) -> None:
        """The task's weight applies after clipping, which would otherwise undo it on most steps."""
        vector = self.gradient.vector
        norm = vector.dot(vector).sqrt()
        divisor = ((norm / self.clip).clamp(min=1) if self.clip else 1) / task_weight
        overflowed = None
        if self.gradient.scaled:
            overflowed = norm.isfinite().logical_not().float()
            self.skipped.add_(1).mul_(overflowed)
            scale = self.gradient.loss_scale
            grown = (scale * LOSS_SCALE_GROWTH).clamp(max=LARGEST_LOSS_SCALE)
            torch.where(overflowed > 0, (scale / 2).clamp(min=1), grown, out=scale)
        if vector.is_mps:  # In torch 2.11 its kernel accepts grad_scale and found_inf, and ignores both.
            if not overflowed:
                vector /= divisor
                self._adamw(None, None)
        else:
            self._adamw(divisor, overflowed)
        self.weights.publish()

    def _adamw(self, divisor: Tensor | None, overflowed: Tensor | None) -> None:
        vectors = (self.weights.values, self.gradient.vector, self.state["mean"], self.state["variance"])
        for (share, decay), numbers in self.groups.items():
            values, gradients, means, variances = (
                [vector[self.stretches[number]] for number in numbers] for vector in vectors
            )
            adamw(
                values,
                gradients,
                means,
                variances,
                [],
                [self.state["steps"][number] for number in numbers],
                fused=True,
                grad_scale=divisor,
                found_inf=overflowed,
                lr=self.rate if share == 1 else self.rate * share,
                weight_decay=decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
