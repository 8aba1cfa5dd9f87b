"""A logistic regression for each of many labels, fitted together by Newton's method with conjugate gradients.

Each label takes its own steps, but all share every pass over the features. scikit-learn would make those
passes once for each label.
"""

from typing import Any

import numpy as np

from tunesemble.core.probabilities import sigmoid

NEWTON_STEPS, CONJUGATE_STEPS, HALVINGS = 30, 20, 10
# A label is fitted once a step gains less log likelihood than this for each of its rows.
TOLERANCE = 1e-3
# Only so that a label without rows keeps a finite bias.
BIAS_PENALTY = 1e-2


def fit_one_vs_rest(
    features: Any,
    labels: np.ndarray,
    row_weights: np.ndarray,
    offset: np.ndarray,
    penalty: float,
    start: np.ndarray,
) -> np.ndarray:
    """Minimises the weighted log loss plus `penalty` times half the weights' squared norm.

    `features` is dense or sparse, `offset` is added to the logits, and `row_weights` is [rows, 1]. The
    result, like `start`, is [features + 1, labels], with the biases last.
    """
    features, row_weights = features.astype(np.float32), row_weights.astype(np.float32)
    penalties = np.append(np.full(features.shape[1], penalty), BIAS_PENALTY).astype(np.float32)[:, None]
    mean_square = (features.power(2) if hasattr(features, "power") else features**2).mean()

    def forward(weights: np.ndarray) -> np.ndarray:
        return features @ weights[:-1] + weights[-1]

    def backward(errors: np.ndarray) -> np.ndarray:
        return np.vstack([features.T @ errors, errors.sum(0)])

    def objective(logits: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> np.ndarray:
        losses = np.maximum(logits, 0) + np.log1p(np.exp(-abs(logits))) - truth * logits
        return (row_weights * losses).sum(0, np.float64) + (penalties * weights**2).sum(0, np.float64) / 2

    def newton_step(gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Solves Hessian x step = -gradient, until the residual is a tenth as long."""
        diagonal = penalties + mean_square * curvature.sum(0)
        diagonal[-1] = BIAS_PENALTY + curvature.sum(0)
        step, residual = np.zeros_like(gradient), -gradient
        direction = residual / diagonal
        first = size = _dot(residual, direction)
        for _ in range(CONJUGATE_STEPS):
            product = backward(curvature * forward(direction)) + penalties * direction
            length = size / (_dot(direction, product) + 1e-30)
            step += length * direction
            residual -= length * product
            scaled = residual / diagonal
            size, before = _dot(residual, scaled), size
            if (size <= 0.01 * first).all():
                break
            direction = scaled + size / (before + 1e-30) * direction
        return step

    fitted, active = start.astype(np.float32), np.arange(labels.shape[1])
    logits = forward(fitted) + offset.astype(np.float32)
    for _ in range(NEWTON_STEPS):
        weights, truth = fitted.take(active, 1), labels.take(active, 1).astype(np.float32)
        chances = sigmoid(logits)
        gradient = backward(row_weights * (chances - truth)) + penalties * weights
        step = newton_step(gradient, row_weights * chances * (1 - chances))
        change, before = forward(step), objective(logits, weights, truth)
        lengths = np.ones(len(active), np.float32)
        for _ in range(HALVINGS):
            if not (
                worse := objective(logits + lengths * change, weights + lengths * step, truth) > before
            ).any():
                break
            lengths[worse] /= 2
        fitted[:, active] = weights + lengths * step
        going = -_dot(gradient, step) / 2 > TOLERANCE * np.maximum((row_weights * truth).sum(0), 1)
        active, logits = active[going], (logits + lengths * change).compress(going, 1)
        if not len(active):
            break
    return fitted


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("fl,fl->l", first, second)
