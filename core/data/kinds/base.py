"""What a kind of task must say about its labels.

A label has three forms, each one value a row: as `written`, `parsed` so that all its spellings are equal,
and `encoded` once the training rows have settled the task's classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.missing import missing_marks, refuse_new_sentinels
from tunesemble.core.errors import InputError

MAX_CLASSES = 5_000


class LabelReader(ABC):
    """`name` is always the file's, for messages."""

    holds_lists = False  # whether a cell of JSON, Parquet or a DataFrame may be a list

    def written(self, table: pd.DataFrame, task: Task, name: str) -> pd.Series:
        return table[task.label]

    def settle(self, task: Task, written: pd.Series, name: str) -> Task:
        """With all that the training file decides about how every file is read."""
        if task.missing is not None:
            return task
        return task.model_copy(update={"missing": missing_marks(written, task.kind, name)})

    def refuse_new_marks(self, written: pd.Series, train: pd.Series, task: Task, name: str) -> None:
        """For a dev or holdout file, if `missing` was only inferred."""
        refuse_new_sentinels(written, train, task.missing or (), task.kind, name)

    @abstractmethod
    def parse(self, written: pd.Series, task: Task, missing: Collection[str], name: str) -> pd.Series:
        """NaN where a row is not labelled."""

    @abstractmethod
    def names(self, written: pd.Series, task: Task) -> tuple[str, ...]:
        """The classes in these labels, in order, each in its commonest spelling."""

    @abstractmethod
    def describe(self, task: Task, train: pd.DataFrame, name: str) -> Task:
        """With the classes or range of the rows left for training."""

    @abstractmethod
    def by_class(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row once for every class that it has, with that class's key as its `label`."""

    @abstractmethod
    def refuse_other_labels(self, rows: pd.DataFrame, known: Collection[str], task: Task, name: str) -> None:
        """Raises if a file to be scored plainly has other classes than those so named."""

    def encode(self, parsed: pd.Series, task: Task) -> pd.Series:
        return parsed

    def has_unknown(self, encoded: pd.Series, task: Task) -> pd.Series:
        """Whether each row has a class that the task lacks."""
        return pd.Series(False, encoded.index)

    def without_unknown(self, encoded: pd.Series, task: Task) -> pd.Series:
        """Takes such classes from the rows that can do without them."""
        return encoded

    def to_array(self, encoded: pd.Series, task: Task) -> np.ndarray:
        return encoded.to_numpy()

    def to_bytes(self, encoded: pd.Series) -> bytes:
        """For a fingerprint."""
        return encoded.to_numpy("<f8").tobytes()

    @abstractmethod
    def facts(self, encoded: dict[str, pd.Series], task: Task) -> dict[str, dict]:
        """What `check` says of the labels, by role."""


def refuse_constant(task: Task, train: pd.DataFrame, name: str, needs: str) -> None:
    if train["label"].nunique() < 2:
        raise InputError(
            f"{name}: {task.label!r} is {train['written'].iloc[0]!r} in every row left for training; "
            f"{task.kind} needs {needs}."
        )


def refuse_too_many(classes: int, uses: int, task: Task, train: pd.DataFrame, name: str, doubt: str) -> None:
    if classes > min(MAX_CLASSES, max(uses // 2, 20)):
        raise InputError(
            f"{name}: {task.label!r} has {classes:,} classes in {len(train):,} training rows. The limit is "
            f"{MAX_CLASSES:,}, with two rows a class on average. Is it the right column, or {doubt}?"
        )
