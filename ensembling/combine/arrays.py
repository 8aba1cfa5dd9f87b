"""Reads a caller's predictions and labels into the one layout that the combiners use, or refuses them."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tunesemble.core.errors import InputError

if TYPE_CHECKING:
    from tunesemble.core.metrics import Metric

SUM_TOLERANCE = 0.02  # loose enough for half precision, or for probabilities printed to a few places


def as_numbers(values: ArrayLike, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers, the same size for every model.") from None
    if array.dtype.kind not in "biufO":
        raise InputError(f"{what} must be numbers, not {array.dtype.name}. Give classes as indices from 0.")
    try:
        # Half precision overflows in sums; float32 is kept, since a wider copy would double the memory.
        return array.astype(np.float32 if array.dtype in (np.float16, np.float32) else np.float64, copy=False)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be numbers. Give classes as indices from 0.") from None


def read_problem(
    predictions: ArrayLike, labels: ArrayLike, metric: "Metric"
) -> tuple[np.ndarray, np.ndarray]:
    """Predictions as [models, rows, classes] or [models, rows], and labels as indices, floats or flags."""
    given, truth = as_numbers(predictions, "predictions"), as_numbers(labels, "labels")
    if metric.suited_to(truth).kind == "multilabel":
        if truth.ndim != 2 or not truth.size or not ((truth == 0) | (truth == 1)).all():
            raise InputError(f"For a multi-label {metric.name}, labels must be rows x labels of 0 and 1.")
        if given.shape[1:] != truth.shape or not given.size:
            raise InputError(
                f"predictions must be models x {len(truth)} rows x {truth.shape[1]} labels, as the labels "
                f"are, not of shape {given.shape}."
            )
        return read_label_predictions(given, truth.shape[1]), truth.astype(np.uint8)
    if truth.ndim != 1 or not np.isfinite(truth).all():
        raise InputError(
            "labels must be a flat list of finite numbers, one for each row. For sets of labels, choose the "
            "metric macro_f1, micro_f1 or mean_average_precision."
        )
    if given.ndim not in (2, 3) or given.shape[1] != len(truth) or not given.size:
        raise InputError(
            f"predictions must be models x rows (x classes), with the {len(truth)} rows of the labels "
            f"and none of them empty, not of shape {given.shape}."
        )
    if metric.kind == "regression":
        return read_predictions(given, None), truth.astype(np.float64)

    if (truth % 1).any() or truth.min() < 0:
        raise InputError(
            f"{metric.name} needs labels that are class indices (0, 1, ...). "
            "For scores, choose the metric pearson, spearman, rmse or mae."
        )
    if given.ndim == 3 and given.shape[2] > 1:
        classes = given.shape[2]
        if truth.max() >= classes:
            raise InputError(f"labels must be from 0 to {classes - 1}, as predicted, not {truth.max():g}.")
    else:
        classes = max(2, int(truth.max()) + 1)
    if metric.two_classes_only and classes != 2:
        raise InputError(f"{metric.name} needs two classes, not {classes}.")
    return read_predictions(given, classes), truth.astype(np.intp)


def read_predictions(given: np.ndarray, classes: int | None) -> np.ndarray:
    """`classes` is None for scores. NaN and infinity pass through, for the caller to judge."""
    if given.ndim == 3 and given.shape[2] == 1:
        given = given[..., 0]
    if classes == 2 and given.ndim == 2:
        given = np.stack([1 - given, given], axis=-1)
    if given.ndim < 2 or given.shape[2:] != ((classes,) if classes else ()):
        wanted = f"rows x {classes} class probabilities" if classes else "rows of scores for this metric"
        raise InputError(f"predictions must be models x {wanted}, not of shape {given.shape}.")
    if classes:
        for index in finite_models(given):
            _require_probabilities(given[index])
    return given


def read_label_predictions(given: np.ndarray, labels: int) -> np.ndarray:
    if given.shape[2:] != (labels,):
        raise InputError(f"predictions must be models x rows x {labels} labels, not of shape {given.shape}.")
    for index in finite_models(given):
        if given[index].min(initial=0) < -1e-6 or given[index].max(initial=0) > 1 + 1e-6:
            raise InputError("predictions for labels must be from 0 to 1. Apply a sigmoid to logits first.")
    return given


def finite_models(predictions: np.ndarray) -> np.ndarray:
    return np.flatnonzero([np.isfinite(model).all() for model in predictions])


def _require_probabilities(model: np.ndarray) -> None:
    if (model < -1e-6).any() or (abs(np.einsum("rc->r", model) - 1) > SUM_TOLERANCE).any():
        raise InputError(
            "predictions for classes must be probabilities, from 0 to 1 and summing to 1 in each row. "
            "Apply a softmax or a sigmoid to logits first."
        )
