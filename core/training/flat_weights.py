"""All trainable parameters in one float32 vector, with their gradient in another.

The optimiser, the teacher, perturbations and gradient surgery are then a few vector operations each,
at addresses that never change. The layers compute from a half-precision copy that is refreshed once
a step; updates go to the float32 values, where they do not vanish.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tunesemble.core.models.model import Model


def param_group(model: Model, name: str) -> tuple[float, float]:
    """A parameter's share of the learning rate, and its weight decay."""
    recipe, role = model.spec.recipe, model.roles[name]
    decays = model.get_parameter(name).ndim > 1 and not role.is_embedding
    return recipe.layer_decay**role.depth, recipe.weight_decay if decays else 0.0


def _is_halved(model: Model, name: str, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and model.roles[name].runs_in_half


def has_odd_size(parameter: Tensor) -> bool:
    """Such parameters go last, since whatever followed would be misaligned for a GPU's fastest kernels."""
    return parameter.numel() % 8 > 0


def parameter_order(model: Model, dtype: torch.dtype) -> list[str]:
    """The trainable parameters: those in half precision first, and each group of the optimiser together."""
    names = [name for name in model.roles if model.frozen_depth(name) is None]
    return sorted(names, key=lambda name: (not _is_halved(model, name, dtype), param_group(model, name)))


class FlatWeights:
    def __init__(self, model: Model, initial: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """The trainable parameters of `model` become views of the vector."""
        self.names = sorted(
            parameter_order(model, dtype),
            key=lambda name: (not _is_halved(model, name, dtype), has_odd_size(model.get_parameter(name))),
        )
        halved = [name for name in self.names if _is_halved(model, name, dtype)]
        self.parameters = [model.get_parameter(name) for name in self.names]
        self.bounds = [0, *accumulate(parameter.numel() for parameter in self.parameters)]
        device = self.parameters[0].device
        self.values = torch.cat([initial[name].flatten() for name in self.names]).to(device, torch.float32)
        self.half = self.values[: self.bounds[len(halved)]].to(dtype)
        for index, parameter in enumerate(self.parameters):
            source = self.half if index < len(halved) else self.values
            parameter.data = source[self.bounds[index] : self.bounds[index + 1]].view(parameter.shape)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a vector like `values`, one in the shape of each parameter."""
        pieces = vector.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(parameter.shape) for piece, parameter in zip(pieces, self.parameters, strict=True)]

    def reordered(self, vectors: Tensor, names: Sequence[str]) -> Tensor:
        """Vectors [..., values] whose parameters lie in the order of `names`, in the order of ours."""
        if list(names) == self.names:
            return vectors
        sizes = {name: parameter.numel() for name, parameter in zip(self.names, self.parameters, strict=True)}
        pieces = dict(zip(names, vectors.split([sizes[name] for name in names], -1), strict=True))
        return torch.cat([pieces[name] for name in self.names], -1)

    def publish(self) -> None:
        """Call after changing `values`."""
        self.half.copy_(self.values[: len(self.half)])


class Gradient:
    def __init__(self, weights: FlatWeights) -> None:
        self.parameters = [parameter.requires_grad_() for parameter in weights.parameters]
        self.vector = torch.zeros_like(weights.values)
        self.pieces = weights.split(self.vector)
        # Small gradients underflow in float16, so its losses are scaled up; the optimiser tunes the factor.
        self.scaled = weights.half.dtype == torch.float16
        self.loss_scale = torch.tensor(1024.0 if self.scaled else 1.0, device=self.vector.device)

    def compute(self, loss: Tensor, accumulate: bool = False) -> None:
        """Put the gradient of `loss` in `vector`, or add it."""
        if self.scaled:
            loss = loss * self.loss_scale
            if accumulate:
                self.vector *= self.loss_scale
        gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        pairs = list(zip(self.pieces, gradients, strict=True))
        if not accumulate and (empty := [piece for piece, new in pairs if new is None or new.is_sparse]):
            torch._foreach_zero_(empty)
        # A list is one kernel only if all its tensors have one type.
        dense: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
        for piece, gradient in pairs:
            if gradient is not None and gradient.is_sparse:
                piece.add_(gradient)
            elif gradient is not None:
                dense.setdefault(gradient.dtype, []).append((piece, gradient))
        for alike in dense.values():
            targets, sources = zip(*alike, strict=True)
            (torch._foreach_add_ if accumulate else torch._foreach_copy_)(targets, sources)
        if self.scaled:
            self.vector /= self.loss_scale
