"""Arithmetic on probabilities, with NumPy alone."""

import numpy as np
from numpy.typing import ArrayLike

# Log loss clips here, whatever the precision, so that one confident mistake costs 16 and not infinity.
SMALLEST_PROBABILITY = 1e-7


def log_odds(probabilities: ArrayLike, edge: float = SMALLEST_PROBABILITY) -> np.ndarray:
    inside = np.clip(probabilities, edge, 1 - edge)
    return np.log(inside / (1 - inside))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def shift_odds(probabilities: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """Scales each label's odds so that its threshold lands on one half, where the metrics expect it."""
    cuts, inside = np.asarray(thresholds), probabilities.clip(0, 1)
    raised = inside * (1 - cuts)
    return raised / (raised + (1 - inside) * cuts)


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = logits - logits.max(-1, keepdims=True)
    np.exp(odds, out=odds)
    odds /= odds.sum(-1, keepdims=True)
    return odds


def confidences(probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    return probabilities[np.arange(len(decisions)), decisions]
