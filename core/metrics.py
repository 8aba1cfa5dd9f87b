"""The metrics, on plain arrays.

Predictions are probabilities [rows, classes] or scores [rows]; labels are class indices or floats. Each
metric is written once, as a function of row weights, so that a fold, a resample and the whole set share one
definition and the sorting or thresholding is done once for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

Scorer = Callable[[np.ndarray], float]  # row weights [rows] -> the score

# Log loss clips here, whatever the precision, so that one confident mistake costs 16 and not infinity.
SMALLEST_PROBABILITY = 1e-7
SCALE_BLIND = ("pearson", "spearman")


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["classification", "regression"]
    prepare: Callable[[np.ndarray, np.ndarray], Scorer]
    bounds: tuple[float, float]
    sign: int = 1  # +1 if higher is better, else -1
    two_classes_only: bool = False
    uses_decisions: bool = False  # only the predicted class matters, so a threshold can change the score

    def scorer(self, predictions: ArrayLike, labels: ArrayLike) -> Scorer:
        label_type = np.intp if self.kind == "classification" else np.float64
        return self.prepare(np.asarray(predictions, np.float64), np.asarray(labels, label_type))

    def score(self, predictions: ArrayLike, labels: ArrayLike) -> float:
        return self.scorer(predictions, labels)(np.ones(np.shape(labels)))


def _mean_of(values: np.ndarray) -> Scorer:
    return lambda weights: float(weights @ values / weights.sum())


def _accuracy(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    return _mean_of((probabilities.argmax(1) == labels).astype(np.float64))


def _log_loss(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    of_truth = probabilities[np.arange(len(labels)), labels]
    return _mean_of(-np.log(of_truth.clip(SMALLEST_PROBABILITY, 1)))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.inf)


# These two take counts per class [..., classes], so that many candidates are scored in one call.
def macro_f1_of_counts(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
    """As in scikit-learn, a class that is neither present nor predicted is left out of the mean."""
    seen = predicted + support
    return _ratio(2 * hits, seen).sum(-1) / (seen > 0).sum(-1)


def matthews_of_counts(hits: np.ndarray, predicted: np.ndarray, support: np.ndarray) -> np.ndarray:
    rows = support.sum(-1)
    covariance = hits.sum(-1) * rows - (predicted * support).sum(-1)
    variances = (rows**2 - (predicted**2).sum(-1)) * (rows**2 - (support**2).sum(-1))
    return _ratio(covariance, np.sqrt(np.maximum(variances, 0)))


def _from_counts(formula: Callable[..., np.ndarray]) -> Callable[[np.ndarray, np.ndarray], Scorer]:
    def prepare(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
        classes = probabilities.shape[1]
        decisions = probabilities.argmax(1)
        cells = 2 * decisions + (decisions == labels)

        def score(weights: np.ndarray) -> float:
            misses, hits = np.bincount(cells, weights, 2 * classes).reshape(classes, 2).T
            return float(formula(hits, hits + misses, np.bincount(labels, weights, classes)))

        return score

    return prepare


def tie_levels(values: np.ndarray) -> np.ndarray:
    """Each value's position among the distinct values, so that ties share a level."""
    return np.unique(values, return_inverse=True)[1]


def _average_precision(probabilities: np.ndarray, labels: np.ndarray) -> Scorer:
    levels = tie_levels(-probabilities[:, 1])

    def score(weights: np.ndarray) -> float:
        positives = np.bincount(levels, weights * labels)
        precision = _ratio(positives.cumsum(), np.bincount(levels, weights).cumsum())
        return float(_ratio(positives @ precision, positives.sum()))

    return score


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float:
    # Measuring from a row that counts makes a constant exactly zero, where its mean would leave rounding.
    anchor = weights.argmax()
    first, second = first - first[anchor], second - second[anchor]
    total = weights.sum()
    first -= weights @ first / total
    second -= weights @ second / total
    weighted = weights * first
    spread = np.sqrt(weighted @ first) * np.sqrt((weights * second) @ second)
    return 0.0 if spread == 0 else float(min(max(weighted @ second / spread, -1.0), 1.0))


def _pearson(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    return lambda weights: _correlation(scores, labels, weights)


def mid_ranks(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    tied = np.bincount(levels, weights)
    return (tied.cumsum() - tied / 2)[levels]


def _spearman(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    first, second = tie_levels(scores), tie_levels(labels)
    return lambda weights: _correlation(mid_ranks(first, weights), mid_ranks(second, weights), weights)


def _rmse(scores: np.ndarray, labels: np.ndarray) -> Scorer:
    squared_error = _mean_of((scores - labels) ** 2)
    return lambda weights: squared_error(weights) ** 0.5


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "classification", _accuracy, (0, 1), uses_decisions=True),
        Metric("macro_f1", "classification", _from_counts(macro_f1_of_counts), (0, 1), uses_decisions=True),
        Metric("matthews", "classification", _from_counts(matthews_of_counts), (-1, 1), uses_decisions=True),
        Metric("average_precision", "classification", _average_precision, (0, 1), two_classes_only=True),
        Metric("log_loss", "classification", _log_loss, (0, np.inf), sign=-1),
        Metric("pearson", "regression", _pearson, (-1, 1)),
        Metric("spearman", "regression", _spearman, (-1, 1)),
        Metric("rmse", "regression", _rmse, (0, np.inf), sign=-1),
    )
}


def class_report(predictions: ArrayLike, labels: ArrayLike) -> dict[str, Any]:
    """Lists indexed by class, and `confusion[true class][predicted class]`."""
    probabilities = np.asarray(predictions)
    classes = probabilities.shape[1]
    cells = np.asarray(labels, np.intp) * classes + probabilities.argmax(1)
    confusion = np.bincount(cells, minlength=classes**2).reshape(classes, classes)
    hits, predicted, support = confusion.diagonal(), confusion.sum(0), confusion.sum(1)
    return {
        "precision": _ratio(hits, predicted).tolist(),
        "recall": _ratio(hits, support).tolist(),
        "f1": _ratio(2 * hits, predicted + support).tolist(),
        "support": support.tolist(),
        "confusion": confusion.tolist(),
    }
