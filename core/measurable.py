"""Whether labelled rows can measure a metric at all. Only labels and groups decide, never a model."""

from collections.abc import Callable

import numpy as np

# Up to this many classes, each weighs too much in a macro average to be left out of it.
FEW_CLASSES = 10
# Beyond that a long tail may be absent, but this share of the classes must be there.
LEAST_CLASSES_PRESENT = 0.25
# With fewer groups that differ in label, one of them decides a correlation.
FEWEST_VARIED = 5

# (labels [rows, ...], group codes [rows], the model's classes) -> what the rows lack, if anything.
# It names no class and gives no count, so that `check` can say it of a sealed holdout.
Need = Callable[[np.ndarray, np.ndarray, int], str | None]


def occurrences(labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row and the class of each label. Sets of labels have any number a row."""
    return labels.nonzero() if labels.ndim == 2 else (np.arange(len(labels)), labels.astype(np.int64))


def groups_of_each_class(labels: np.ndarray, groups: np.ndarray, classes: int) -> np.ndarray:
    """How many groups have a row of each class. A label of `classes`, which the model lacks, is ignored."""
    count, (rows, found) = int(groups.max()) + 1, occurrences(labels)
    pairs = np.unique(found * count + groups[rows])
    return np.bincount(pairs // count, minlength=classes)[:classes]


def nothing(labels: np.ndarray, groups: np.ndarray, classes: int) -> None:
    """A mean over rows holds for any labels, and its interval shows how little a few rows say."""


def two_classes(labels: np.ndarray, groups: np.ndarray, classes: int) -> str | None:
    if (groups_of_each_class(labels, groups, classes) >= 2).sum() < 2:
        return "at least two classes with two or more rows each, in different groups"
    return None


def some_labels(labels: np.ndarray, groups: np.ndarray, classes: int) -> str | None:
    if len(np.unique(groups[labels.any(1)])) < FEWEST_VARIED:
        return f"{FEWEST_VARIED} or more rows, in different groups, that have a label"
    return None


def enough_classes(labels: np.ndarray, groups: np.ndarray, classes: int) -> str | None:
    present = np.count_nonzero(groups_of_each_class(labels, groups, classes))
    if classes <= FEW_CLASSES and present < classes:
        return "rows of every class"
    if present < (least := min(classes, max(FEW_CLASSES, round(LEAST_CLASSES_PRESENT * classes)))):
        return f"rows of at least {least:,} of the {classes:,} classes"
    # In a long tail most classes may have one row. Among a few, such a row would decide the score.
    return two_classes(labels, groups, classes) if classes <= FEW_CLASSES else None


def varied_labels(labels: np.ndarray, groups: np.ndarray, classes: int) -> str | None:
    values, counts = np.unique(labels, return_counts=True)
    if len(np.unique(groups[labels != values[counts.argmax()]])) < FEWEST_VARIED:
        return f"{FEWEST_VARIED} or more rows, in different groups, that do not have the commonest label"
    return None
