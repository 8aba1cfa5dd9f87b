"""The probability above which a two-class ensemble answers "class 1"."""

import numpy as np

from tunesemble.core.metrics import macro_f1_of_counts, matthews_of_counts
from tunesemble.ensembling.combine.sample import Sample

# Accuracy is absent: one half is already its best threshold for calibrated probabilities, and stacking's
# bias competes to mend those that are not.
FORMULAS = {"macro_f1": macro_f1_of_counts, "matthews": matthews_of_counts}


def needs_threshold(sample: Sample) -> bool:
    return sample.classes == 2 and sample.metric.name in FORMULAS


def best_threshold(metric: str, probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The best cut between two neighbouring probabilities; among equals, the nearest to one half."""
    order = np.argsort(probabilities[:, 1])
    ascending, positives = probabilities[order, 1], labels[order]
    distinct = np.unique(ascending.clip(0, 1))
    cuts = np.append((distinct[1:] + distinct[:-1]) / 2, 0.5)
    below = np.searchsorted(ascending, cuts, side="right")
    positives_below = np.append(0.0, positives.cumsum())[below]
    hits = np.stack([below - positives_below, positives.sum() - positives_below], axis=1)
    predicted = np.stack([below, len(labels) - below], axis=1) * 1.0
    scores = FORMULAS[metric](hits, predicted, np.bincount(labels, minlength=2) * 1.0)
    best = cuts[scores >= scores.max() - 1e-12]
    return float(best[abs(best - 0.5).argmin()])


def recentre(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Scale the odds so that `threshold` lands on one half, where argmax and every metric expect it."""
    if threshold is None:
        return probabilities
    positive = probabilities[:, 1].clip(0, 1)
    scaled = np.stack([(1 - positive) * threshold, positive * (1 - threshold)], axis=1)
    return scaled / np.maximum(scaled.sum(1, keepdims=True), np.finfo(float).tiny)
