"""Heads: from pooled vectors to an output, its loss, its distance to another output, and a prediction."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunesemble.core.config.recipe import LINEAR, Recipe
from tunesemble.core.config.sources import fold
from tunesemble.core.config.task import Kind, Task
from tunesemble.core.config.user_units import is_cosine
from tunesemble.core.errors import InputError, nearest
from tunesemble.core.models.minbert.dropout import Dropout
from tunesemble.core.models.minbert.encoder import Dense
from tunesemble.core.registry import HEADS


class Head(nn.Module):
    """`forward` takes [sides, rows, width]; there are two sides for a pair that is encoded apart."""

    # True promises pure tensor operations: no `.item()`, no branch on a tensor's value, no tensor made from
    # Python data. A GPU can then record the step once and replay it. A subclass does not inherit the promise.
    capturable = False
    # The defaults of the `recipe.options` that it reads.
    options: ClassVar[Mapping[str, Any]] = {}
    # For `dropout`. Each further use in one head takes the next lower number, to get a mask of its own.
    SITE = -1

    def __init_subclass__(cls) -> None:
        cls.capturable = vars(cls).get("capturable", False)

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__()
        self.task, self.recipe = task, recipe

    def features(self, pooled: Tensor) -> Tensor:
        """What a linear head reads, [rows, inputs]."""
        if len(pooled) == 1 or self.recipe.pairs != "siamese":
            return pooled.transpose(0, 1).flatten(1)
        # As in InferSent. At this scale all four parts have entries of about 1.
        first, second = F.normalize(pooled, dim=-1) * pooled.shape[-1] ** 0.5
        return torch.cat([first, second, (first - second).abs(), first * second], dim=1)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Labels as `loss` takes them.

        Scores are rescaled here, in float64, because float32 cannot tell apart values such as timestamps.
        """
        return labels

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """[rows]"""
        raise NotImplementedError

    def divergence(self, output: Tensor, other: Tensor) -> Tensor:
        """How far apart two outputs are, as SMART and Bregman measure it."""
        return F.mse_loss(output, other)

    def predict(self, output: Tensor) -> Tensor:
        """Probabilities [rows, classes], or scores [rows] in the labels' units."""
        raise NotImplementedError

    def inherit(self, old: Task, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Starting values, from those that a head of this class had for an earlier version of the task."""
        shapes = {name: value.shape for name, value in self.named_parameters()}
        fits = old.classes == self.task.classes and shapes == {name: v.shape for name, v in weights.items()}
        return weights if fits else {}

    def old_places(self, old: Task) -> Tensor:
        """Where each class was among the old ones, by name; -1 for a new class."""
        places = {fold(name): place for place, name in enumerate(old.classes)}
        return torch.tensor([places.get(fold(name), -1) for name in self.task.classes])


def register_head[H: type[Head]](
    name: str, kind: Kind, options: Mapping[str, Any] | None = None
) -> Callable[[H], H]:
    """A class decorator. One name may have a class for each kind of task."""
    if kind not in get_args(Kind):
        raise InputError(f"{kind!r} is no kind of task. {nearest(str(kind), get_args(Kind))}")

    def register(head: H) -> H:
        if not issubclass(head, Head):
            raise InputError(f"{head.__name__} must be a subclass of Head.")
        if name not in HEADS.added_here() or kind in HEADS.added_here()[name]:
            HEADS.add(name, {})
        HEADS.added_here()[name][kind] = head
        head.options = {**head.options, **(options or {})}
        return head

    return register


def _cosine(pooled: Tensor) -> Tensor:
    return F.cosine_similarity(pooled[0], pooled[1])


def _two_classes(logit: Tensor) -> Tensor:
    """Softmax over (0, logit) is the sigmoid, so cross-entropy and KL need no case for one logit."""
    return F.pad(logit, (1, 0))


class ClassHead(Head):
    """`forward` gives logits [rows, classes]."""

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(output, labels, reduction="none", label_smoothing=self.recipe.label_smoothing)

    def divergence(self, output: Tensor, other: Tensor) -> Tensor:
        log_p, log_q = output.log_softmax(-1), other.log_softmax(-1)
        return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1).mean()  # KL(p, q) + KL(q, p)

    def predict(self, output: Tensor) -> Tensor:
        return output.softmax(-1)


@register_head("linear", "classification")
class LinearClasses(ClassHead):
    capturable = True

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__(task, recipe, inputs)
        self.dense = Dense(inputs, len(task.classes) if len(task.classes) > 2 else 1)

    def forward(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        logits = self.dense(dropout(self.features(pooled), self.SITE))
        return logits if logits.shape[1] > 1 else _two_classes(logits)

    def inherit(self, old: Task, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        places, inherited = self.old_places(old), {}
        if (is_new := places < 0).all():
            return {}
        for name, stored in weights.items():
            # Of two classes only the second has a row, which is relative to the first's.
            rows = (stored if len(stored) > 1 else torch.cat([0 * stored, stored]))[places]
            rows[is_new] = rows[~is_new].mean(0)  # So at first a new class never wins.
            inherited[name] = rows if len(rows) > 2 else rows[1:] - rows[:1]
        return inherited


class ScoreHead(Head):
    """`forward` gives standardised scores [rows], so that the labels' unit changes nothing."""

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels - self.task.mean) / self.task.std

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return (output - labels).square()

    def predict(self, output: Tensor) -> Tensor:
        return output * self.task.std + self.task.mean


@register_head("linear", "regression")
class LinearScore(ScoreHead):
    capturable = True

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__(task, recipe, inputs)
        self.dense = Dense(inputs, 1)

    def forward(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        return self.dense(dropout(self.features(pooled), self.SITE))[:, 0]

    def inherit(self, old: Task, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        scale, shift = old.std / self.task.std, (old.mean - self.task.mean) / self.task.std
        return {
            "dense.weight": weights["dense.weight"] * scale,
            "dense.bias": weights["dense.bias"] * scale + shift,
        }


class LabelSetHead(Head):
    """`forward` gives logits [rows, labels]. `prior` has the log odds of each label's share."""

    shares: Tensor
    prior: Tensor
    emphasis: Tensor

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__(task, recipe, inputs)
        shares = torch.tensor(task.shares)
        # The logarithm of the weight on a label's own rows. Weighing them equally with all the others, at
        # hundreds to one, would let a single row swing a step, so `balanced` takes the root of that.
        emphasis = (-shares.logit() / 2).relu() * (recipe.class_weights == "balanced")
        for name, value in (("shares", shares), ("prior", shares.logit()), ("emphasis", emphasis)):
            self.register_buffer(name, value, persistent=False)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        # Towards each label's share: towards one half, the smoothing would outweigh a rare label's rows.
        targets = torch.lerp(labels.to(output.dtype), self.shares, self.recipe.label_smoothing)
        # A weight multiplies the best odds. Adding it here leaves the output a true probability.
        logits = output + self.emphasis
        losses = F.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=self.emphasis.exp(), reduction="none"
        )
        return losses.sum(-1)

    def divergence(self, output: Tensor, other: Tensor) -> Tensor:
        return ((output.sigmoid() - other.sigmoid()) * (output - other)).sum(-1).mean()  # KL both ways

    def predict(self, output: Tensor) -> Tensor:
        return output.sigmoid()


@register_head("linear", "multilabel")
class LinearLabels(LabelSetHead):
    """A logit for each label, measured from the log odds of its share, so that a new head starts there."""

    capturable = True

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__(task, recipe, inputs)
        self.dense = Dense(inputs, len(task.classes))

    def forward(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        return self.dense(dropout(self.features(pooled), self.SITE)) + self.prior

    def inherit(self, old: Task, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        places = self.old_places(old)
        weight = weights["dense.weight"][places]
        bias = (weights["dense.bias"] + torch.tensor(old.shares).logit())[places] - self.prior
        weight[places < 0], bias[places < 0] = 0, 0
        return {"dense.weight": weight, "dense.bias": bias}


@register_head("cosine_standard", "classification")
class CosineClasses(ClassHead):
    """The cosine as a logit. The slope is fixed, since at an encoder's learning rate it would not move."""

    capturable = True
    SLOPE = 10.0
    midpoint = 0.5

    def forward(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        return _two_classes(self.SLOPE * (_cosine(pooled) - self.midpoint)[:, None])


# name -> (cosine, low, high) -> (the prediction as a share of the labels' range, that range in the loss)
SCALINGS: dict[str, Callable[[Tensor, float, float], tuple[Tensor, float]]] = {
    "none": lambda cos, low, high: ((cos - low) / (high - low), high - low),
    "stretch": lambda cos, low, high: (cos, high - low),
    "sigmoid": lambda cos, low, high: (cos.sigmoid(), high - low),
    "shift": lambda cos, low, high: ((cos + 1) / 2, high - low),
    "labels_signed": lambda cos, low, high: ((cos + 1) / 2, 2.0),
    "labels_unit": lambda cos, low, high: (cos, 1.0),
}


@register_head("cosine_standard", "regression")
class CosineScore(Head):
    """The output is the bare cosine; the loss scaling says how it is compared with labels."""

    capturable = True

    def _scale(self, cos: Tensor) -> tuple[Tensor, float]:
        return SCALINGS[self.recipe.loss_scaling](cos, self.task.low, self.task.high)

    def forward(self, pooled: Tensor, dropout: Dropout) -> Tensor:
        return _cosine(pooled)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels - self.task.low) / (self.task.high - self.task.low)

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        share, span = self._scale(output)
        return (span * (share - labels)).square()

    def divergence(self, output: Tensor, other: Tensor) -> Tensor:
        share, span = self._scale(output)
        return (span * (share - self._scale(other)[0])).square().mean()

    def predict(self, output: Tensor) -> Tensor:
        return self.task.low + self._scale(output)[0] * (self.task.high - self.task.low)


def _embedding_loss(cos: Tensor, alike: Tensor, margin: float) -> Tensor:
    return torch.where(alike, 1 - cos, F.relu(cos - margin))


@register_head("cosine_embedding", "classification")
class EmbeddingClasses(CosineClasses):
    capturable = True

    def __init__(self, task: Task, recipe: Recipe, inputs: int) -> None:
        super().__init__(task, recipe, inputs)
        self.midpoint = (1 + recipe.cosine.margin) / 2

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        alike = labels == 1 if labels.ndim == 1 else labels[:, 1] > 0.5  # A teacher gives probabilities.
        return _embedding_loss(output[:, 1] / self.SLOPE + self.midpoint, alike, self.recipe.cosine.margin)


@register_head("cosine_embedding", "regression")
class EmbeddingScore(CosineScore):
    """Labels above the middle of their range count as alike. The margin stands for the lowest label."""

    capturable = True

    def _scale(self, cos: Tensor) -> tuple[Tensor, float]:
        margin = self.recipe.cosine.margin
        return (cos - margin) / (1 - margin), 1 - margin

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return _embedding_loss(output, labels > 0.5, self.recipe.cosine.margin)


def build_head(task: Task, recipe: Recipe, width: int, plugin: str | None = None) -> Head:
    """`plugin` is the checksum of the file that has the recipe's head."""
    apart = task.is_pair and recipe.pairs != "cross"
    vectors = 1 if not apart else 4 if recipe.pairs == "siamese" else 2
    if is_cosine(recipe, task):
        by_kind = HEADS[f"cosine_{recipe.cosine.loss}"]
    else:
        by_kind = HEADS[LINEAR] | (HEADS.by_origin[plugin][recipe.head] if plugin else {})
    return by_kind[task.kind](task, recipe, vectors * width)
