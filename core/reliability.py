"""How well confidence matches accuracy. A row's confidence is the probability of its predicted class."""

import numpy as np

from tunesemble.core.probabilities import confidences
from tunesemble.core.scores import Bin, Cutoff, Reliability

BINS = 10
CUTOFFS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
FEWEST_ANSWERED = 10  # the accuracy of fewer rows would mislead whoever picks a cutoff


def reliability(probabilities: np.ndarray, decisions: np.ndarray, labels: np.ndarray) -> Reliability:
    return _binned(confidences(probabilities, decisions).clip(0, 1), decisions == labels)


def label_reliability(
    probabilities: np.ndarray, decisions: np.ndarray, labels: np.ndarray
) -> Reliability | None:
    """Each predicted label counts as a row. The many that are rightly left out would hide any error."""
    right = labels[:, : decisions.shape[1]][decisions] > 0
    return _binned(probabilities[decisions].clip(0, 1), right) if len(right) else None


def _binned(confidence: np.ndarray, right: np.ndarray) -> Reliability:
    """Over `BINS` bins of equal width."""
    places = np.minimum((confidence * BINS).astype(int), BINS - 1)
    in_bins = [places == place for place in np.unique(places)]
    # The mean absolute value of a normal variable, with the variance of each bin's count of right rows.
    luck = np.sqrt(2 / np.pi * np.bincount(places, confidence * (1 - confidence))).sum()
    return Reliability(
        error=np.abs(np.bincount(places, confidence - right)).sum() / len(right),
        error_by_luck=luck / len(right),
        bins=[
            Bin(confidence=confidence[rows].mean(), accuracy=right[rows].mean(), rows=int(rows.sum()))
            for rows in in_bins
        ],
        cutoffs=[
            Cutoff(
                abstain_below=least, coverage=rows.mean(), accuracy=right[rows].mean(), rows=int(rows.sum())
            )
            for least in CUTOFFS
            if (rows := confidence >= least).sum() >= FEWEST_ANSWERED
        ],
    )
