"""What a model needs to know about a task. Everything about labels comes from the train split alone."""

from typing import Literal

from tunesemble.core.config.schema import Section

Kind = Literal["classification", "regression", "multilabel"]
DataRules = Literal[1, 2]
LATEST_DATA_RULES: DataRules = 2


class Task(Section):
    name: str
    kind: Kind
    metric: str
    # Column names in the user's files.
    text: tuple[str, ...]
    label: str | tuple[str, ...]
    id: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    # The labels that mean "no label", as class keys. None in a task of format 1, which did not record them.
    missing: tuple[str, ...] | None = None
    single_label: bool = False
    separator: str | None = None
    # How rows are read and split. A task of format 1 has no such key, and keeps that release's rules.
    data_rules: DataRules = 1
    # Classification and multilabel: labels are indices into this.
    classes: tuple[str, ...] = ()
    # Multilabel: the share of the rows that has each.
    shares: tuple[float, ...] = ()
    # Regression: the range and moments of the labels.
    low: float = 0.0
    high: float = 1.0
    mean: float = 0.0
    std: float = 1.0

    @property
    def is_pair(self) -> bool:
        return len(self.text) == 2

    @property
    def label_columns(self) -> tuple[str, ...]:
        return as_columns(self.label)


def as_columns(label: str | tuple[str, ...]) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label
