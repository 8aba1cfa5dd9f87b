"""Fused AdamW on flat weights, with clipping, layer-wise rates and float16's overflow handling."""

from itertools import groupby

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tunesemble.core.models.model import Model
from tunesemble.core.training.flat_weights import FlatWeights, Gradient, param_group

LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # Doubles in 500 steps without an overflow.


class Optimiser:
    def __init__(self, model: Model, weights: FlatWeights, gradient: Gradient) -> None:
        self.weights, self.gradient, self.clip = weights, gradient, model.spec.recipe.clip
        # Neighbours that are treated alike are updated as one tensor: (stretch, share of the rate, decay).
        self.groups = []
        for alike, run in groupby(range(len(weights.names)), lambda i: param_group(model, weights.names[i])):
            indices = list(run)
            self.groups.append((slice(weights.bounds[indices[0]], weights.bounds[indices[-1] + 1]), *alike))
        device = weights.values.device
        # A tensor, like everything else that varies between steps, so that a graph of the step stays valid.
        self.rate = torch.zeros((), device=device if device.type == "cuda" else "cpu")
        self.state = {
            "mean": torch.zeros_like(weights.values),
            "variance": torch.zeros_like(weights.values),
            "steps": torch.zeros(len(self.groups), device=device),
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
            self.gradient.loss_scale *= torch.where(overflowed > 0, 0.5, LOSS_SCALE_GROWTH)
        if vector.is_mps:  # In torch 2.11 its kernel accepts grad_scale and found_inf, and ignores both.
            if not overflowed:
                vector /= divisor
                self._adamw(None, None)
        else:
            self._adamw(divisor, overflowed)
        self.weights.publish()

    def _adamw(self, divisor: Tensor | None, overflowed: Tensor | None) -> None:
        for (stretch, share, decay), steps in zip(self.groups, self.state["steps"], strict=True):
            adamw(
                [self.weights.values[stretch]],
                [self.gradient.vector[stretch]],
                [self.state["mean"][stretch]],
                [self.state["variance"][stretch]],
                [],
                [steps],
                fused=True,
                grad_scale=divisor,
                found_inf=overflowed,
                lr=self.rate * share,
                weight_decay=decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
