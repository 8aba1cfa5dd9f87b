"""A model set up for training, its batches, and one forward pass: what the loop and regularisers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunesemble.core.data.tokens import Encoded, Ragged
from tunesemble.core.hardware import compute_dtype, to_device
from tunesemble.core.models.backbone import Collated
from tunesemble.core.models.frozen.states import Filler, States
from tunesemble.core.models.inference import pool_all
from tunesemble.core.models.minbert.dropout import NO_DROPOUT, Dropout, MaskDropout
from tunesemble.core.models.model import WORDS, Model
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.flat_weights import FlatWeights, Gradient


@dataclass(frozen=True)
class Batch:
    task: int
    # The tokens; or, where the encoder never changes, its pooled vectors [sides, rows, width].
    inputs: Collated | Tensor
    labels: Tensor
    row_weights: Tensor
    # If kept: each token's state after the fixed layers. The ids in `inputs` are then not those of words.
    states: Tensor | None = None


@dataclass(frozen=True)
class ForwardOutput:
    batch: Batch
    embedded: Tensor | None
    output: Tensor
    loss: Tensor


class Learner:
    def __init__(
        self, spec: ModelSpec, initial: Mapping[str, Tensor], used_words: np.ndarray, device: torch.device
    ) -> None:
        """`initial` has a CPU tensor for every parameter, as a checkpoint does. It is never changed.

        Only the embeddings of `used_words` are held, since no other row can get a gradient. Token ids in
        batches are places in that array.
        """
        self.spec, self.device = spec, device
        recipe = spec.recipe
        self.dtype = compute_dtype(recipe.precision, device)
        self.used_words = torch.from_numpy(used_words).long()
        self.all_words = initial[WORDS]
        initial = {**initial, WORDS: self.all_words[self.used_words]}
        self.model = Model(spec).adopt(initial, device, self.dtype)
        self.weights = FlatWeights(self.model, initial, self.dtype)
        self.gradient = Gradient(self.weights)
        self.fixed = {name: initial[name] for name in self.model.roles if name not in self.weights.names}
        self.dropout: Dropout = NO_DROPOUT
        if recipe.dropout:
            self.dropout = MaskDropout(recipe.dropout, recipe.seed, self.dtype, device)

    def _named_values(self) -> dict[str, Tensor]:
        return self.fixed | dict(
            zip(self.weights.names, self.weights.split(self.weights.values), strict=True)
        )

    def twin(self) -> tuple[Model, FlatWeights]:
        """A second model with the same values, which gets no gradients."""
        values = self._named_values()
        model = Model(self.spec).adopt(values, self.device, self.dtype)
        return model, FlatWeights(model, values, self.dtype)

    def output(self, batch: Batch, embedded: Tensor | None = None, model: Model | None = None) -> Tensor:
        model = model or self.model
        pooled = batch.inputs
        if isinstance(pooled, Collated):
            values, start = (embedded, 0) if batch.states is None else (batch.states, self.spec.fixed_layers)
            pooled = model.pool(batch.task, pooled, self.dropout, values, start)
            pooled = pooled.unflatten(0, (-1, len(batch.labels)))
        return model.output(batch.task, pooled, self.dropout)

    def forward(self, batch: Batch) -> ForwardOutput:
        embedded = None
        if isinstance(batch.inputs, Collated) and batch.states is None:
            embedded = self.model.encoder.embed(batch.inputs)
        output = self.output(batch, embedded)
        losses = self.model.head(batch.task).loss(output, batch.labels)
        return ForwardOutput(batch, embedded, output, (losses * batch.row_weights).mean())

    def stored_weights(self) -> dict[str, Tensor]:
        """The whole model as a checkpoint holds it: float16, with every word's embedding."""
        stored = {name: value.to("cpu", torch.float16) for name, value in self._named_values().items()}
        stored[WORDS] = self.all_words.half().index_copy(0, self.used_words, stored[WORDS])
        return stored


class Batcher:
    """Turns rows of a train split into a batch on the device."""

    def __init__(
        self, learner: Learner, data: Sequence[Encoded], used_words: np.ndarray, states: Mapping[int, States]
    ) -> None:
        """`states` is for the tasks whose rows go through the fixed layers only once."""
        spec, self.device, self.encoder = learner.spec, learner.device, learner.model.encoder
        place = np.zeros(spec.architecture.vocabulary, np.int32)
        place[used_words] = np.arange(len(used_words))
        self.sides = [
            [
                replace(side, tokens=Ragged(place[side.tokens.ids], side.tokens.lengths))
                for side in split.sides
            ]
            for split in data
        ]
        self.labels, self.row_weights = [], []
        for number, (task, split) in enumerate(zip(spec.tasks, data, strict=True)):
            head = learner.model.head(number)
            targets = head.targets(split.labels if split.targets is None else split.targets)
            self.labels.append(targets.astype(np.float32) if targets.dtype.kind == "f" else targets)
            weights = np.ones(len(split.labels), np.float32) if split.weights is None else split.weights
            # A row with several labels has no one class, so there the head weighs each label.
            if task.kind == "classification" and spec.recipe.class_weights == "balanced":
                totals = np.bincount(split.labels, weights)[split.labels]
                weights = (weights * weights.sum(dtype=float) / (len(task.classes) * totals)).astype(
                    np.float32
                )
            self.row_weights.append(weights)
        self.pooled = []
        if spec.trains_on_pooled:
            self.pooled = [pool_all(learner.model, task, sides) for task, sides in enumerate(self.sides)]
        self.fillers = {task: Filler(self.encoder, self.sides[task], own) for task, own in states.items()}
        for number, own in states.items():
            self.sides[number] = own.places
        self.collators: list[Callable[[np.ndarray], Collated]] = [
            partial(self.encoder.collate, sides, device=self.device) for sides in self.sides
        ]

    def fix_shapes(self, planned: Sequence[tuple[int, np.ndarray]]) -> None:
        """From now on, these batches come in only a few shapes for each task."""
        for task, sides in enumerate(self.sides):
            if batches := [rows for owner, rows in planned if owner == task]:
                self.collators[task] = self.encoder.fixed_collator(sides, np.stack(batches), self.device)

    def batch(self, task: int, rows: np.ndarray) -> Batch:
        labels, weights = (to_device(a[task][rows], self.device) for a in (self.labels, self.row_weights))
        if self.pooled:
            return Batch(task, self.pooled[task][:, to_device(rows, self.device)], labels, weights)
        inputs, filler = self.collators[task](rows), self.fillers.get(task)
        return Batch(task, inputs, labels, weights, filler.table_with(rows)[inputs.ids] if filler else None)
