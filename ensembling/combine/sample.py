"""The rows that a combiner may learn from: all of dev, or dev without one fold."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tunesemble.core.label_thresholds import Counts, fit_thresholds, shift_odds
from tunesemble.core.metrics import SMALLEST_PROBABILITY, Metric
from tunesemble.ensembling.combine.work import Work


@dataclass(frozen=True, eq=False)
class Sample:
    predictions: np.ndarray  # [models, rows, classes] or [models, rows]
    labels: np.ndarray  # [rows], or [rows, labels]
    metric: Metric  # the one suited to those
    groups: np.ndarray  # [rows], whole numbers; rows that share one are resampled together
    seed: int = 0
    work: Work | None = None  # in multiples of the best single model's; None if predicting is free
    cascades: bool = False

    @property
    def models(self) -> int:
        return len(self.predictions)

    @property
    def classes(self) -> int | None:
        return self.predictions.shape[2] if self.predictions.ndim == 3 else None

    @property
    def scores_one_class(self) -> bool:
        """Whether the metric reads only each row's class, which later members rarely change."""
        metric = self.metric
        return metric.kind == "classification" and (metric.threshold or metric.name == "accuracy")

    def of_rows(self, rows: np.ndarray) -> "Sample":
        predictions = self.predictions.take(rows, axis=1)
        return replace(self, predictions=predictions, labels=self.labels[rows], groups=self.groups[rows])

    def of_models(self, models: np.ndarray) -> "Sample":
        """`models` is ascending, so that asking for them all needs no copy."""
        if len(models) == self.models:
            return self
        return replace(
            self, predictions=self.predictions[models], work=self.work and self.work.of_models(models)
        )

    def signed_score(self, predictions: np.ndarray) -> float:
        """The metric of one set of predictions, signed so that higher is better."""
        if self._ranks_at_thresholds and self.metric.of_counts:  # The counts that fit them also score them.
            counts = Counts.of(predictions, self.labels)
            return self.metric.sign * float(counts.score_at(counts.best_cuts(self.metric), self.metric))
        return self.metric.sign * self.metric.score(self.as_ranked(predictions), self.labels)

    def as_ranked(self, predictions: np.ndarray) -> np.ndarray:
        """With the thresholds that `signed_score` gives them, if any."""
        if not self._ranks_at_thresholds:
            return predictions
        return shift_odds(predictions, fit_thresholds(self.metric, predictions, self.labels))

    @property
    def _ranks_at_thresholds(self) -> bool:
        """At one half, a model that ranks a rare label well may never predict it."""
        return self.metric.kind == "multilabel" and self.metric.threshold

    def resample(self, random: np.random.Generator) -> np.ndarray:
        """How many times each row appears in one bootstrap draw of the groups."""
        count = self._dense_groups.max() + 1
        return np.bincount(random.integers(count, size=count), minlength=count)[self._dense_groups] * 1.0

    @cached_property
    def _dense_groups(self) -> np.ndarray:
        return np.unique(self.groups, return_inverse=True)[1]

    @cached_property
    def true_class_probability(self) -> np.ndarray:
        """[models, rows]: all that log loss needs. Above zero, so that its logarithm is finite."""
        cells = np.arange(len(self.labels)) * self.predictions.shape[2] + self.labels
        picked = self.predictions.reshape(self.models, -1).take(cells, axis=1)
        return np.maximum(picked, SMALLEST_PROBABILITY, dtype=np.float32)

    @cached_property
    def ranking(self) -> np.ndarray:
        """Models from best to worst by the metric. Log loss settles ties, which accuracy often has."""
        signed_scores = np.array([self.signed_score(model) for model in self.predictions])
        likelihood = np.zeros(self.models)
        if self.metric.kind == "classification":
            likelihood = np.log(self.true_class_probability).sum(1)
        return np.lexsort((-likelihood, -signed_scores))
