"""Logistic and ridge regression fitted to convergence, as the weight and bias of one dense layer."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunesemble.core.config.task import Task
from tunesemble.core.metrics import SMALLEST_PROBABILITY
from tunesemble.core.models.one_vs_rest import fit_one_vs_rest
from tunesemble.core.probabilities import log_odds, sigmoid

# scikit-learn's alpha, for features whose mean squared norm is 1.
PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
FOLDS = 5
# Folds are held out in turn until this many rows have been; more would not change the choice.
ENOUGH_HELD_OUT = 500
# A weaker penalty must lower the loss by this share. On many rows a warm start may take no step, and tie.
LEAST_GAIN = 1e-3
# A penalty leaves logits too small, most of all with many classes. These are the factors that may undo that.
SHARPNESSES = (1.0, 1.15, 1.3, 1.5, 1.75)
# Without training rows, a class gets a logit that never wins, and that float16 can hold.
ABSENT_CLASS_BIAS = -30.0

# How much each row counts; None if all alike.
type Weights = np.ndarray | None


@dataclass(frozen=True)
class Linear:
    """Gives a logit for each class, or only the second's if there are two; or a standardised score.

    For a multi-label task it gives each label's logit, less the log odds of that label's share.
    """

    weight: np.ndarray  # [outputs, features]
    bias: np.ndarray  # [outputs]
    sharpness: float = 1.0  # The logits, times this, did best on held-out rows. `predict` does not apply it.

    def predict(self, features: Any, task: Task) -> np.ndarray:
        from scipy.special import softmax

        output = (features @ self.weight.T).astype(np.float64) + self.bias
        if task.kind == "multilabel":
            return sigmoid(output + log_odds(task.shares))
        if task.kind == "regression":
            return output[:, 0] * task.std + task.mean
        return softmax(output if output.shape[1] > 1 else np.pad(output, ((0, 0), (1, 0))), axis=1)


def fit_linear(
    features: Any, labels: np.ndarray, task: Task, balanced: bool, penalty: float, weights: Weights = None
) -> Linear:
    """`features` is [rows, features], dense or sparse."""
    return next(_path(features, labels, task, balanced, [penalty], weights))


def fit_cross_validated(
    features: np.ndarray, labels: np.ndarray, task: Task, balanced: bool, weights: Weights = None
) -> Linear:
    """Chooses the regularisation on these rows alone, so that a dev score owes nothing to that choice."""
    mean = features.mean(0)
    scale = np.sqrt(features.var(0).sum()) or 1.0
    scaled = (features - mean) / scale
    penalty, sharpness = _cross_validate(scaled, labels, task, weights)
    fitted = fit_linear(scaled, labels, task, balanced, penalty, weights)
    weight = fitted.weight / scale
    return Linear(weight, fitted.bias - weight @ mean, sharpness)


def _cross_validate(
    features: np.ndarray, labels: np.ndarray, task: Task, weights: Weights
) -> tuple[float, float]:
    """The best penalty, and then the best sharpness."""
    # Dealt in order of label, so that every fold has its share of each class.
    order = np.argsort(labels, kind="stable") if labels.ndim == 1 else np.lexsort(labels.T)
    folds = np.argsort(order, kind="stable") % FOLDS
    held_out = [folds == fold for fold in range(min(FOLDS, -(-ENOUGH_HELD_OUT * FOLDS // len(labels))))]
    weights = np.ones(len(labels), np.float32) if weights is None else weights
    paths = [
        _path(features[~rows], labels[~rows], task, False, PENALTIES, weights[~rows]) for rows in held_out
    ]

    def loss_of(fits: list[Linear], sharpness: float = 1.0) -> float:
        sharpened = (Linear(sharpness * fit.weight, sharpness * fit.bias) for fit in fits)
        return sum(
            weights[rows] @ _losses(fit.predict(features[rows], task), labels[rows])
            for fit, rows in zip(sharpened, held_out, strict=True)
        )

    best, best_fits, lowest = PENALTIES[0], [], np.inf
    for penalty, *fits in zip(PENALTIES, *paths, strict=True):
        if (loss := loss_of(fits)) > (1 - LEAST_GAIN) * lowest:
            break
        best, best_fits, lowest = penalty, fits, loss
    if task.kind != "classification":
        return best, 1.0
    return best, min(SHARPNESSES, key=lambda sharpness: loss_of(best_fits, sharpness))


def _losses(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if predictions.ndim == 1:
        return np.square(predictions - labels)
    if labels.ndim == 2:
        of_truth = np.where(labels, predictions, 1 - predictions)
    else:
        of_truth = predictions[np.arange(len(labels)), labels]
    return -np.log(of_truth.clip(SMALLEST_PROBABILITY)).reshape(len(labels), -1).sum(1)


def _path(
    features: Any, labels: np.ndarray, task: Task, balanced: bool, penalties: Any, weights: Weights
) -> Iterator[Linear]:
    """A fit for each penalty. For classes and labels, each starts from the one before."""
    if weights is not None and not weights.all():  # A class of only such rows could not be balanced.
        features, labels, weights = features[weights > 0], labels[weights > 0], weights[weights > 0]
    if task.kind == "multilabel":  # Its thresholds do for rare labels what balancing would.
        return _path_of_labels(features, labels, task, penalties, weights)
    return _path_of_one(features, labels, task, balanced, penalties, weights)


def _path_of_labels(
    features: Any, labels: np.ndarray, task: Task, penalties: Any, weights: Weights
) -> Iterator[Linear]:
    fitted = np.zeros((features.shape[1] + 1, labels.shape[1]))
    row_weights = np.ones((len(labels), 1)) if weights is None else weights[:, None]
    for penalty in penalties:
        fitted = fit_one_vs_rest(features, labels, row_weights, log_odds(task.shares), penalty, fitted)
        yield Linear(np.ascontiguousarray(fitted[:-1].T), fitted[-1])


def _path_of_one(
    features: Any, labels: np.ndarray, task: Task, balanced: bool, penalties: Any, weights: Weights
) -> Iterator[Linear]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge
    from threadpoolctl import threadpool_limits

    outputs = len(task.classes) if len(task.classes) > 2 else 1
    logistic = LogisticRegression(
        warm_start=True, max_iter=200, class_weight="balanced" if balanced else None
    )
    for penalty in penalties:
        weight, bias = np.zeros((outputs, features.shape[1]), np.float32), np.zeros(outputs, np.float32)
        if not task.classes:
            ridge = Ridge(penalty).fit(features, (labels - task.mean) / task.std, weights)
            weight[0], bias[0] = ridge.coef_, ridge.intercept_
        elif len(present := np.unique(labels)) > 1:
            # The products are small, so threads would mostly wait for each other.
            with threadpool_limits(1), warnings.catch_warnings():
                warnings.filterwarnings("ignore", category=ConvergenceWarning)
                warnings.filterwarnings("ignore", "The number of unique classes")
                logistic.set_params(alpha=penalty).fit(features, labels, weights)
            if outputs > 1:
                bias[:], bias[present] = ABSENT_CLASS_BIAS, 0.0
            # Of two classes, scikit-learn fits only the second's logit.
            fitted = present[-len(logistic.coef_) :] if outputs > 1 else [0]
            weight[fitted], bias[fitted] = logistic.coef_, logistic.intercept_
        yield Linear(weight, bias)
