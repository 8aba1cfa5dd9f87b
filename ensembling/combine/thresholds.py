"""The probability above which a two-class ensemble answers "class 1", and how any threshold is applied."""

import numpy as np

from tunesemble.core.metrics import Metric
from tunesemble.ensembling.combine.answers import recentre
from tunesemble.ensembling.combine.sample import Sample

MOST_CUTS = 200  # for a metric that must score each cut on every row


def needs_threshold(sample: Sample) -> bool:
    return sample.classes == 2 and sample.metric.threshold


def best_threshold(metric: Metric, probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The best cut between two neighbouring probabilities; among equals, the nearest to one half."""
    distinct = np.unique(probabilities[:, 1].clip(0, 1))
    cuts = (distinct[1:] + distinct[:-1]) / 2
    if metric.of_counts:
        cuts = np.append(cuts, 0.5)
        scores = metric.sign * metric.of_counts(*_counts(probabilities[:, 1], labels, cuts))
    else:
        cuts = np.append(_likeliest_cuts(cuts, probabilities[:, 1], labels), 0.5)
        scores = metric.sign * np.array([metric.score(recentre(probabilities, cut), labels) for cut in cuts])
    best = cuts[scores >= scores.max() - 1e-12]
    return float(best[abs(best - 0.5).argmin()])


def _likeliest_cuts(cuts: np.ndarray, positive: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Evenly spaced among the rows of each class, so that a rare class has as many as a common one."""
    if len(cuts) <= MOST_CUTS:
        return cuts
    shares = np.linspace(0, 1, MOST_CUTS // 2)
    marks = [np.quantile(positive[labels == label], shares) for label in np.unique(labels)]
    return cuts[np.unique((np.searchsorted(cuts, marks) - 1).clip(0))]


def _counts(positive: np.ndarray, labels: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Hits and predictions [cuts, 2], and the rows of each class."""
    order = np.argsort(positive)
    below = np.searchsorted(positive[order], cuts, side="right")
    positives_below = np.append(0.0, labels[order].cumsum())[below]
    hits = np.stack([below - positives_below, labels.sum() - positives_below], axis=1)
    predicted = np.stack([below, len(labels) - below], axis=1) * 1.0
    return hits, predicted, np.bincount(labels, minlength=2) * 1.0
