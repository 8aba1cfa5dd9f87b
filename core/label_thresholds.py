"""For multi-label tasks: the probability above which each label is predicted.

The best cut for a label with ten rows is mostly luck. So the labels first share a line, along which the
cut's log odds follow those of the label's share. Each then moves from it as far as its own rows justify.
"""

from dataclasses import dataclass

import numpy as np

from tunesemble.core.metrics import METRICS, Metric
from tunesemble.core.probabilities import log_odds, shift_odds, sigmoid

STEP = 0.125
CUTS = np.arange(-12, 8 + STEP, STEP)  # in log odds
SLOPES = np.array([0.0, 0.25, 0.5, 0.75, 1.0])  # from one cut for all, to one in proportion to the share
# A label's cut is its mean under weights of exp(EVIDENCE x rows gained), times a Gaussian around the line.
EVIDENCE, SPREAD = 1.0, 1.0
FOLDS = 5


@dataclass(frozen=True)
class Counts:
    """What each of `CUTS` would give for each label."""

    hits: np.ndarray  # [cuts, labels]
    predicted: np.ndarray  # [cuts, labels]
    support: np.ndarray  # [labels]
    rows: int

    @classmethod
    def of(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Counts":
        rows, width = probabilities.shape
        places = (log_odds(probabilities.astype(np.float32, copy=False)) - np.float32(CUTS[0])) / STEP
        cells = np.ceil(places).clip(0, len(CUTS)).astype(np.intp)  # how many cuts lie below
        cells += np.arange(width) * (len(CUTS) + 1)

        def at_least(chosen: np.ndarray) -> np.ndarray:
            counts = np.bincount(chosen, minlength=width * (len(CUTS) + 1)).reshape(width, -1)
            return counts[:, ::-1].cumsum(1)[:, ::-1].T * 1.0

        hits = at_least(cells[labels[:, :width] > 0])
        return cls(hits[1:], at_least(cells.ravel())[1:], hits[0], rows)

    def best_cuts(self, metric: Metric) -> np.ndarray:
        """In log odds [labels]. They serve micro F1 if that is the metric, and otherwise macro F1."""
        is_micro = metric.name == "micro_f1"
        line, score = self._shared_line(METRICS["micro_f1" if is_micro else "macro_f1"])
        if is_micro:  # A prediction pays if it is right more often than half the F1.
            gains = self.hits - score / 2 * self.predicted
        else:
            gains = self.support * 2 * self.hits / np.maximum(self.predicted + self.support, 1)
        exponents = EVIDENCE * gains - ((CUTS[:, None] - line) / SPREAD) ** 2 / 2
        weights = np.exp(exponents - exponents.max(0))
        return CUTS @ weights / weights.sum(0)

    def score_at(self, cuts: np.ndarray, metric: Metric) -> np.ndarray:
        """At the nearest of `CUTS` to each of `cuts` [..., labels]."""
        assert metric.of_counts
        places = np.rint((cuts - CUTS[0]) / STEP).clip(0, len(CUTS) - 1).astype(np.intp)
        cells = places, np.arange(len(self.support))
        return metric.of_counts(self.hits[cells], self.predicted[cells], self.support)

    def _shared_line(self, metric: Metric) -> tuple[np.ndarray, float]:
        """Among equals, the nearest to one half."""
        rarity = log_odds((self.support + 0.5) / (self.rows + 1))
        lines = (CUTS[::2, None, None] + SLOPES[:, None] * (rarity - rarity.mean())).reshape(-1, len(rarity))
        scores = self.score_at(lines, metric)
        best = lines[scores >= scores.max() - 1e-12]
        return best[np.square(best).sum(1).argmin()], float(scores.max())


def has_fitted_thresholds(metric: Metric) -> bool:
    """Any other metric may compare a row's labels or read their probabilities, which must stay unshifted."""
    return metric.threshold or metric.ranks_each_label


def fit_thresholds(metric: Metric, probabilities: np.ndarray, labels: np.ndarray) -> list[float]:
    if not has_fitted_thresholds(metric):
        return [0.5] * probabilities.shape[1]
    return sigmoid(Counts.of(probabilities, labels).best_cuts(metric)).tolist()


def checkpoint_score(metric: Metric, predictions: np.ndarray, labels: np.ndarray) -> float:
    """One model's dev score. With sets of labels, each fold has the thresholds of the other folds.

    At one half, a model that ranks a rare label well may never predict it, and the search would drop it.
    """
    if labels.ndim == 1 or not metric.suited_to(labels).threshold:
        return metric.score(predictions, labels)
    folds, shifted = np.arange(len(labels)) * FOLDS // len(labels), np.empty(predictions.shape)
    for fold in np.unique(folds):
        rows = folds == fold
        shifted[rows] = shift_odds(
            predictions[rows], fit_thresholds(metric, predictions[~rows], labels[~rows])
        )
    return metric.score(shifted, labels)
