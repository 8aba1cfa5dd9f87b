"""Tasks with one label a row: a class, or a number."""

from collections.abc import Collection

import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds.base import LabelReader, refuse_constant, refuse_too_many
from tunesemble.core.data.labels import (
    are_numbers,
    class_indices,
    name_classes,
    parse_classes,
    parse_numbers,
    refuse_other_labels,
)
from tunesemble.core.data.multilabel import refuse_multilabel
from tunesemble.core.errors import InputError
from tunesemble.core.metrics import METRICS


class Classes(LabelReader):
    def settle(self, task: Task, written: pd.Series, name: str) -> Task:
        if not task.single_label:
            refuse_multilabel(written, name)
        return super().settle(task, written, name)

    def parse(self, written: pd.Series, task: Task, missing: Collection[str], name: str) -> pd.Series:
        return parse_classes(written, missing, name, task.single_label)

    def names(self, written: pd.Series, task: Task) -> tuple[str, ...]:
        return name_classes(written, task.single_label)

    def describe(self, task: Task, train: pd.DataFrame, name: str) -> Task:
        refuse_constant(task, train, name, "two classes or more")
        distinct = train["label"].nunique()
        refuse_too_many(distinct, len(train), task, train, name, "a regression")
        if distinct > 2 and METRICS[task.metric].two_classes_only:
            raise InputError(f"{name}: {task.metric} needs two classes, but {task.label!r} has {distinct}.")
        if distinct > 2 and METRICS[task.metric].ordered and not are_numbers(train["label"].unique()):
            raise InputError(
                f"{name}: {task.metric} needs classes in order, but those of {task.label!r} are not all "
                "numbers. Write them as 1, 2, 3 and so on."
            )
        return task.model_copy(update={"classes": self.names(train["written"], task)})

    def by_class(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows

    def refuse_other_labels(self, rows: pd.DataFrame, known: Collection[str], task: Task, name: str) -> None:
        refuse_other_labels(rows, list(known), name, task.single_label)

    def encode(self, parsed: pd.Series, task: Task) -> pd.Series:
        return class_indices(parsed, task)

    def has_unknown(self, encoded: pd.Series, task: Task) -> pd.Series:
        return encoded == len(task.classes)

    def facts(self, encoded: dict[str, pd.Series], task: Task) -> dict[str, dict]:
        def counts(labels: pd.Series) -> list[int]:
            return labels.value_counts().reindex(range(len(task.classes)), fill_value=0).tolist()

        return {"balance": {r: dict(zip(task.classes, counts(v), strict=True)) for r, v in encoded.items()}}


class Numbers(LabelReader):
    def parse(self, written: pd.Series, task: Task, missing: Collection[str], name: str) -> pd.Series:
        return parse_numbers(written, missing, name)

    def names(self, written: pd.Series, task: Task) -> tuple[str, ...]:
        return ()

    def describe(self, task: Task, train: pd.DataFrame, name: str) -> Task:
        refuse_constant(task, train, name, "labels that vary")
        values = train["label"].sort_values().to_numpy()  # so that even rounding does not depend on row order
        moments = {"low": values[0], "high": values[-1], "mean": values.mean(), "std": values.std()}
        return task.model_copy(update={key: float(value) for key, value in moments.items()})

    def by_class(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows.iloc[:0]

    def refuse_other_labels(self, rows: pd.DataFrame, known: Collection[str], task: Task, name: str) -> None:
        """Any number can be scored."""

    def facts(self, encoded: dict[str, pd.Series], task: Task) -> dict[str, dict]:
        return {"range": {role: [float(v.min()), float(v.max())] for role, v in encoded.items()}}
