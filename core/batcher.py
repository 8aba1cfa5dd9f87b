"""Turns rows of a train split into a batch on the device."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunesemble.core.hardware import to_device
from tunesemble.core.inference import pool_all
from tunesemble.core.learner import Batch, Learner
from tunesemble.core.packing import pack
from tunesemble.core.tokens import Encoded, Ragged


class Batcher:
    def __init__(self, learner: Learner, data: Sequence[Encoded], used_words: np.ndarray) -> None:
        spec, self.device = learner.spec, learner.device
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
        for task, split in zip(spec.tasks, data, strict=True):
            targets = split.labels if split.targets is None else split.targets
            self.labels.append(targets.astype(np.float32) if targets.dtype.kind == "f" else targets)
            weights = np.ones(len(split.labels), np.float32)
            if task.classes and spec.recipe.class_weights == "balanced":
                weights *= len(weights) / (len(task.classes) * np.bincount(split.labels)[split.labels])
            self.row_weights.append(weights)
        self.pooled = []
        if spec.has_fixed_features and not spec.recipe.smart.strength:  # SMART needs the embeddings.
            self.pooled = [pool_all(learner.model, task, sides) for task, sides in enumerate(self.sides)]

    def batch(self, task: int, rows: np.ndarray) -> Batch:
        inputs = self.pooled[task][:, rows] if self.pooled else pack(self.sides[task], rows, self.device)
        labels, weights = (to_device(a[task][rows], self.device) for a in (self.labels, self.row_weights))
        return Batch(task, inputs, labels, weights)
