"""Regularisers. Each is one registered class; one whose strength is 0 is never built."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.step_cost import StepCost
from tunesemble.core.errors import InputError
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.registry import OURS, REGULARISERS
from tunesemble.core.training.learner import ForwardOutput, Learner


class Regulariser:
    # Whether a CUDA graph can repeat `penalty` and `adjust_gradient`: they read nothing back from the
    # device, use no Python value that varies, and change nothing but the gradient.
    capturable = False
    # What a user's regulariser adds to a step, for estimates of time and memory. Ours say so in the recipe.
    cost = StepCost()
    # The defaults of the `recipe.options` that it reads.
    options: ClassVar[Mapping[str, Any]] = {}
    strength_in: ClassVar[Callable[[Recipe], float]]

    def __init_subclass__(cls) -> None:
        cls.capturable = vars(cls).get("capturable", False)  # A parent cannot vouch for its child's code.

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        """`generator` is seeded anew at every step, and nothing else in training draws from it."""
        self.learner, self.generator = learner, generator
        self.recipe = learner.spec.recipe
        self.strength = type(self).strength_in(self.recipe)
        # Tensors to keep for a resume. Make them in `__init__`, and change them in place.
        self.state: dict[str, Tensor] = {}

    def penalty(self, clean: ForwardOutput) -> Tensor | float:
        """A term to add to the batch's loss."""
        return 0.0

    def adjust_gradient(self, clean: ForwardOutput) -> None:
        """Change the batch's gradient in place."""

    def before_update(self) -> None:
        """Called once a step, just before the weights move."""


def register_regulariser[R: type[Regulariser]](
    name: str, options: Mapping[str, Any] | None = None, strength: Callable[[Recipe], float] | None = None
) -> Callable[[R], R]:
    """A class decorator. Its strength is `recipe.regularisers.NAME`; ours have keys of their own."""

    def register(unit: R) -> R:
        if not issubclass(unit, Regulariser):
            raise InputError(f"{unit.__name__} must be a subclass of Regulariser.")
        unit.strength_in = strength or (lambda recipe: recipe.regularisers[name])
        unit.options = {**unit.options, **(options or {})}
        return REGULARISERS.add(name, unit)

    return register


def regularisers_of(spec: ModelSpec) -> list[type[Regulariser]]:
    """Ours in the order below, in which perturbation reads the gradient before Bregman adds to it."""
    ours = [unit for unit in REGULARISERS.by_origin[OURS].values() if unit.strength_in(spec.recipe)]
    plugins = {key.partition(".")[2]: code for key, code in spec.code.items() if key != "head"}
    return ours + [REGULARISERS.by_origin[code][name] for name, code in plugins.items()]


def _bregman(form: str) -> Callable[[Recipe], float]:
    return lambda recipe: recipe.bregman.ratio * (recipe.bregman.form == form)


@register_regulariser("smart", strength=lambda recipe: recipe.smart.strength)
class Smoothness(Regulariser):
    """SMART: the output should not change when the embeddings move by up to epsilon."""

    capturable = True
    START = 0.1  # The first noise as a share of epsilon. The divergence has no gradient at zero.

    def worst_shift(self, clean: ForwardOutput) -> Tensor:
        assert clean.embedded is not None
        settings, head = self.recipe.smart, self.learner.model.head(clean.batch.task)
        embedded, target = clean.embedded.detach(), clean.output.detach()
        start = self.START * settings.epsilon
        shift = torch.empty_like(embedded).uniform_(-start, start, generator=self.generator)
        for _ in range(settings.steps):
            shifted = (embedded + shift).requires_grad_()
            divergence = head.divergence(self.learner.output(clean.batch, shifted), target)
            (ascent,) = torch.autograd.grad(divergence * self.learner.gradient.loss_scale, shifted)
            # The largest entry is taken per token, as in the authors' code. Where there is none, stay put.
            direction = (ascent / ascent.abs().amax(-1, keepdim=True)).nan_to_num_(0.0)
            shift = shift.add_(direction, alpha=settings.eta).clamp_(-settings.epsilon, settings.epsilon)
        return shift

    def penalty(self, clean: ForwardOutput) -> Tensor:
        assert clean.embedded is not None
        shifted = self.learner.output(clean.batch, clean.embedded + self.worst_shift(clean))
        return self.strength * self.learner.model.head(clean.batch.task).divergence(shifted, clean.output)


@register_regulariser("perturbation", strength=lambda recipe: recipe.perturbation.strength)
class ParameterPerturbation(Regulariser):
    """Adds the gradient of the loss at theta + epsilon sign(gradient)."""

    capturable = True

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        super().__init__(learner, generator)
        self.saved = torch.empty_like(learner.weights.values)

    def adjust_gradient(self, clean: ForwardOutput) -> None:
        weights, gradient, settings = self.learner.weights, self.learner.gradient, self.recipe.perturbation
        self.saved.copy_(weights.values)  # Subtracting the step again would not give back the same bits.
        torch.sign(gradient.vector, out=weights.values)
        torch.add(self.saved, weights.values, alpha=settings.epsilon, out=weights.values)
        weights.publish()
        gradient.compute(self.strength * self.learner.forward(clean.batch).loss, accumulate=True)
        weights.values.copy_(self.saved)
        weights.publish()


class Bregman(Regulariser):
    """Stays near a teacher, which follows the weights one step behind."""

    def before_update(self) -> None:
        self.state["teacher"].lerp_(self.learner.weights.values, 1 - (self.recipe.bregman.beta or 0.0))


@register_regulariser("bregman_outputs", strength=_bregman("outputs"))
class BregmanOutputs(Bregman):
    capturable = True

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        super().__init__(learner, generator)
        self.teacher, self.teacher_weights = learner.twin()
        self.state["teacher"] = self.teacher_weights.values

    def penalty(self, clean: ForwardOutput) -> Tensor:
        self.teacher_weights.publish()
        taught = self.learner.output(clean.batch, model=self.teacher)
        return self.strength * self.teacher.head(clean.batch.task).divergence(clean.output, taught)


class BregmanParameters(Bregman):
    """Both distances have closed-form gradients, so autograd never walks the weights."""

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        super().__init__(learner, generator)
        self.state["teacher"] = learner.weights.values.clone()


@register_regulariser("bregman_euclidean", strength=_bregman("euclidean"))
class BregmanEuclidean(BregmanParameters):
    capturable = True

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        super().__init__(learner, generator)
        self.difference = torch.empty_like(learner.weights.values)

    def adjust_gradient(self, clean: ForwardOutput) -> None:
        difference = torch.sub(self.learner.weights.values, self.state["teacher"], out=self.difference)
        distance = difference.dot(difference).sqrt()
        # The root has no gradient at zero; 0 is a subgradient there.
        self.learner.gradient.vector.addcmul_(
            difference, torch.where(distance > 0, self.strength / distance, 0)
        )


@register_regulariser("bregman_kl", strength=_bregman("kl"))
class BregmanKl(BregmanParameters):
    """KL(p, q) between the softmaxes of each tensor. Its gradient is p (d - p.d), d = theta - teacher."""

    capturable = True

    def __init__(self, learner: Learner, generator: torch.Generator) -> None:
        super().__init__(learner, generator)
        weights = learner.weights
        vectors = (weights.values, self.state["teacher"], learner.gradient.vector)
        # Shared by all tensors: mapping fresh memory for each would cost more than the arithmetic.
        scratch = weights.values.new_empty(2, max(parameter.numel() for parameter in weights.parameters))
        self.tensors = [
            (values, teacher, gradient, *scratch[:, : len(values)])
            for values, teacher, gradient in zip(
                *(vector.tensor_split(weights.bounds[1:-1]) for vector in vectors), strict=True
            )
        ]

    def adjust_gradient(self, clean: ForwardOutput) -> None:
        for values, teacher, gradient, shares, difference in self.tensors:
            torch.softmax(values, 0, out=shares)
            torch.sub(values, teacher, out=difference)
            difference -= shares.dot(difference)
            gradient.addcmul_(shares, difference, value=self.strength)
