"""Heads fitted to convergence on a pretrained encoder's vectors. The study folder caches both."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tunesemble.core.config.recipe_rules import has_fitted_head
from tunesemble.core.data.tokens import Encoded, Sequences
from tunesemble.core.models.inference import load_model, pool_all
from tunesemble.core.models.linear import fit_cross_validated
from tunesemble.core.models.model import Model, initial_weights
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.cache import cached_arrays
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.study_encoders import StudyEncoders

# A linear head gains little from more. Train is in random order, so its first rows are a fair sample.
MOST_ROWS, ROWS_PER_CLASS = 10_000, 20
# Under a time budget, embedding train stops at this share of what is left, after a whole chunk.
TIME_SHARE = 0.3
CHUNK_ROWS = 1_000


class StartingPoint:
    """The weights that a recipe starts from."""

    def __init__(self, folder: StudyFolder, spec: ModelSpec, device: torch.device) -> None:
        self.folder, self.spec, self.device = folder, spec, device
        self.pretrained = initial_weights(spec, StudyEncoders(folder.storage).find(spec.recipe.encoder))

    @cached_property
    def rounded(self) -> dict[str, Tensor]:
        return {name: value.half() for name, value in self.pretrained.items()}

    @cached_property
    def model(self) -> Model:
        """Rounded as a checkpoint is, so that its vectors are those that an export computes."""
        return load_model(self.spec, self.rounded, self.device)

    def weights(
        self, train: Sequence[Encoded], extra: Sequence[Encoded] = (), deadline: float = math.inf
    ) -> dict[str, Tensor]:
        return self.pretrained | self.heads(train, extra, deadline)

    def heads(
        self, train: Sequence[Encoded], extra: Sequence[Encoded] = (), deadline: float = math.inf
    ) -> dict[str, Tensor]:
        """Those that the recipe fits. Each task may have `extra` rows to learn from, which are not cached."""
        seconds = TIME_SHARE * (deadline - time.time()) / len(train)
        return {
            f"heads.{place}.dense.{name}": torch.tensor(array, dtype=torch.float32)
            for place, task in enumerate(self.spec.tasks)
            if has_fitted_head(self.spec.recipe, task)
            for name, array in self._head(
                place, train[place], extra[place] if extra else None, seconds
            ).items()
        }

    def _head(
        self, place: int, train: Encoded, extra: Encoded | None, seconds: float
    ) -> dict[str, np.ndarray]:
        task, weighting = self.spec.tasks[place], self.spec.recipe.class_weights

        def fit() -> dict[str, np.ndarray]:
            pooled = self._cached(place, "vectors", lambda: self._embed(place, train, seconds))["pooled"]
            labels = train.labels[: pooled.shape[1]]
            weights = None if train.weights is None else train.weights[: len(labels)]
            if extra is not None:
                pooled = np.concatenate([pooled, self._pool(place, extra.sides)], axis=1)
                labels = np.concatenate([labels, extra.labels])
                weights = None if weights is None else np.append(weights, extra.weights)  # type: ignore[arg-type]
            features = self.model.head(place).features(torch.tensor(pooled).float()).numpy()
            linear = fit_cross_validated(features, labels, task, weighting == "balanced", weights)
            return {"weight": linear.weight, "bias": linear.bias, "sharpness": np.array([linear.sharpness])}

        head = self._cached(place, f"linear-{weighting}", fit) if extra is None else fit()
        # Fine-tuning makes a head confident. Without it, a timid one would get too little weight in a blend.
        sharpness = 1.0 if self.spec.recipe.epochs else head["sharpness"].item()
        return {name: sharpness * head[name] for name in ("weight", "bias")}

    def _embed(self, place: int, train: Encoded, seconds: float) -> dict[str, np.ndarray]:
        enough = max(MOST_ROWS, ROWS_PER_CLASS * len(self.spec.tasks[place].classes))
        rows = min(len(train.labels), enough, self.spec.recipe.max_rows or enough)
        until, chunks = time.time() + seconds, []
        for start in range(0, rows, CHUNK_ROWS):
            chunks.append(
                self._pool(place, [side.rows(start, min(start + CHUNK_ROWS, rows)) for side in train.sides])
            )
            if time.time() > until:
                break
        return {"pooled": np.concatenate(chunks, axis=1)}

    def _pool(self, place: int, sides: Sequence[Sequences]) -> np.ndarray:
        return pool_all(self.model, place, sides).half().cpu().numpy()

    def _cached(
        self, place: int, kind: str, make: Callable[[], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        recipe, task = self.spec.recipe, self.spec.tasks[place]
        # The study pins each encoder's files, so its name stands for its weights.
        inputs = [recipe.encoder, recipe.max_length, recipe.max_rows, task.is_pair and recipe.pairs]
        key = hashlib.sha256(json.dumps([*inputs, self.spec.pooling(task)]).encode()).hexdigest()[:16]
        return cached_arrays(self.folder.storage, f"{key}/{self.folder.place(task.name)}-{kind}", make)
