"""What differs between kinds of task once models have predicted: how to combine, decide and calibrate."""

from dataclasses import replace
from typing import Any

import numpy as np

from tunesemble.core.label_thresholds import fit_thresholds, has_fitted_thresholds
from tunesemble.core.metrics import class_report, label_report
from tunesemble.core.reliability import label_reliability, reliability
from tunesemble.core.scores import Reliability
from tunesemble.ensembling.combine.answers import (
    Calibration,
    ClassAnswers,
    LabelSetAnswers,
    ScoreAnswers,
    Threshold,
)
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.ensembling.combine.stacking import stack_classes, stack_labels, stack_scores
from tunesemble.ensembling.combine.temperature import fit_calibration, fit_label_calibration
from tunesemble.ensembling.combine.thresholds import best_threshold, needs_threshold


class Scores(ScoreAnswers):
    """Regression, which has least to do. `scorable` predictions have any threshold applied."""

    smooth_loss = "squared_error"  # unless the metric names one

    def stack(self, sample: Sample, start: Blend) -> Blend:
        return stack_scores(sample, start)

    def vote(self, sample: Sample, mean: Blend) -> Blend:
        """The same members and weights, voting."""
        return mean

    def fit_threshold(self, sample: Sample, combined: np.ndarray, labels: np.ndarray) -> Threshold:
        """On some of the sample's rows. None if the task needs none."""
        return None

    def report(self, scorable: np.ndarray, labels: np.ndarray) -> dict[str, Any] | None:
        """The scores of each class."""
        return None

    def reliability(
        self, combined: np.ndarray, scorable: np.ndarray, labels: np.ndarray
    ) -> Reliability | None:
        return None

    def fit_calibration(
        self, sample: Sample, combined: np.ndarray, labels: np.ndarray, start: Calibration | None = None
    ) -> Calibration:
        raise NotImplementedError("Scores have no probabilities.")


class Classes(ClassAnswers, Scores):
    smooth_loss = "log_loss"

    def stack(self, sample: Sample, start: Blend) -> Blend:
        return stack_classes(sample, start)

    def vote(self, sample: Sample, mean: Blend) -> Blend:
        # Shares of a few votes among many classes are too coarse to calibrate. A threshold cuts the shares.
        return replace(mean, rule="vote" if sample.classes == 2 else "voted_mean")

    def fit_threshold(self, sample: Sample, combined: np.ndarray, labels: np.ndarray) -> Threshold:
        return best_threshold(sample.metric, combined, labels) if needs_threshold(sample) else None

    def report(self, scorable: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return class_report(scorable, labels)

    def reliability(self, combined: np.ndarray, scorable: np.ndarray, labels: np.ndarray) -> Reliability:
        return reliability(combined, self.decide(scorable), labels)

    def fit_calibration(
        self, sample: Sample, combined: np.ndarray, labels: np.ndarray, start: Calibration | None = None
    ) -> Calibration:
        shifted, every_class = needs_threshold(sample), sample.metric.name == "log_loss"
        return fit_calibration(combined, labels, shifted=shifted, every_class=every_class, start=start)


class LabelSets(LabelSetAnswers, Scores):
    smooth_loss = "brier"

    def stack(self, sample: Sample, start: Blend) -> Blend:
        return stack_labels(sample, start)

    def vote(self, sample: Sample, mean: Blend) -> Blend:
        """At one half, no member might ever vote for a rare label. So each votes at the mean's thresholds."""
        cuts = self.fit_threshold(sample, mean.apply(sample.predictions), sample.labels)
        return replace(mean, rule="label_vote", bias=cuts)

    def fit_threshold(self, sample: Sample, combined: np.ndarray, labels: np.ndarray) -> list[float]:
        return fit_thresholds(sample.metric, combined, labels)

    def report(self, scorable: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        return label_report(scorable, labels)

    def reliability(
        self, combined: np.ndarray, scorable: np.ndarray, labels: np.ndarray
    ) -> Reliability | None:
        return label_reliability(combined, self.decide(scorable), labels)

    def fit_calibration(
        self, sample: Sample, combined: np.ndarray, labels: np.ndarray, start: Calibration | None = None
    ) -> Calibration:
        return fit_label_calibration(combined, labels, has_fitted_thresholds(sample.metric), start)


KINDS: dict[str, Scores] = {"regression": Scores(), "classification": Classes(), "multilabel": LabelSets()}
