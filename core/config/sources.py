"""The `tasks` and `split` sections of the study file: where the data is and how to divide it."""

import unicodedata
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tunesemble.core.config.schema import Section
from tunesemble.core.config.task import Kind, as_columns
from tunesemble.core.errors import nearest
from tunesemble.core.metrics import METRICS
from tunesemble.core.texts import JOINER

DEFAULT_METRICS = {"classification": "accuracy", "regression": "pearson", "multilabel": "macro_f1"}
# The context in which to validate settings that were checked before they were stored.
STORED = "stored"

Size = Literal["auto"] | int | float


def fold(text: str) -> str:
    """The form in which column names, labels, groups and examples are compared."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file: the task keys of the same names. None leaves the choice to the reader."""

    encoding: str = "utf-8"
    header: bool | None = None
    quotes: bool | None = None
    sheet: str | None = None


DEFAULT_READING = ReadOptions()


class TaskSource(Section):
    kind: Kind = Field(
        description="Whether the label is one of several classes, a number, or a set of labels."
    )
    text: tuple[str, ...] = Field(description="The text column, or a list of two for a pair.")
    label: str | tuple[str, ...] = Field(
        description="The label column. For `multilabel` it holds lists or joined names; or list 0/1 columns."
    )
    separator: str | None = Field(
        None,
        min_length=1,
        description="For `multilabel`, what joins the names in a cell. By default the training file decides.",
    )
    id: str | None = Field(None, description="The id column. Without one, rows are numbered from 1.")
    group: str | None = Field(
        None, description="A column whose rows stay together in every split, fold and resample."
    )
    time: str | None = Field(
        None,
        description="A column of dates or numbers in the training file. The holdout is then its latest rows, "
        "and dev those just before.",
    )
    weight: str | None = Field(
        None,
        description="A column of numbers from 0 up: how much each row counts in training, but in no score.",
    )
    missing: tuple[str, ...] | None = Field(
        None,
        description='Labels that mean "no label", such as ["-", -1]. Their rows are skipped and counted. '
        "With [], no class is taken for a blank.",
    )
    single_label: bool = Field(
        False, description="Each label is one class, even if it looks like a list, such as `1,2`."
    )
    metric: str = Field(
        "",
        validate_default=True,
        description="What to optimise. The default is accuracy for classes, pearson for numbers "
        "and macro_f1 for `multilabel`.",
    )
    train: str = Field(min_length=1, description="Path or URL of the training file.")
    dev: str | None = Field(None, description="The dev file. Without one, dev is set aside from train.")
    holdout: str | None = Field(
        None, description="The holdout file. Without one, the holdout is set aside from train."
    )
    test: str | None = Field(None, description="A file to predict at the end. It needs no labels.")
    encoding: str = Field("utf-8", description="The text encoding of this task's files.")
    header: bool | None = Field(
        None,
        description="Whether the files have a header. By default they do, unless the task names its columns "
        "by position: column_1, column_2 and so on.",
    )
    quotes: bool | None = Field(
        None,
        description="Whether a double quote encloses a value, as in CSV, or is just text. "
        "Needed only for a file that makes sense both ways.",
    )
    sheet: str | None = Field(None, description="The sheet to read, if several in a workbook could be meant.")

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.header, self.quotes, self.sheet)

    @field_validator("text", mode="before")
    @classmethod
    def _one_or_two_columns(cls, given: Any) -> Any:
        columns = given if isinstance(given, list | tuple) else [given]
        if len(columns) not in (1, 2):
            raise ValueError(f"give one column, or two for a pair, not {len(columns)}")
        return columns

    @field_validator("label", mode="before")
    @classmethod
    def _one_column_or_flags(cls, given: Any, info: ValidationInfo) -> Any:
        columns = list(given) if isinstance(given, list | tuple) else [given]
        if not columns or not all(
            isinstance(c, str | int | float) and not isinstance(c, bool) for c in columns
        ):
            raise ValueError(f"give the name of a column, not {given!r:.80}")
        if len(columns) == 1:
            return str(columns[0])
        if info.data.get("kind", "multilabel") != "multilabel":
            raise ValueError("several label columns need kind: multilabel")
        names = [fold(str(column)) for column in columns]
        if twice := [column for column, name in zip(columns, names, strict=True) if names.count(name) > 1]:
            raise ValueError(f"the column {twice[0]!r} is named twice")
        if joined := [name for name in names if JOINER in name]:
            raise ValueError(
                f"{joined[0]!r} holds {JOINER}, which joins the labels of a prediction. Rename it"
            )
        return columns

    @field_validator("missing", mode="before")
    @classmethod
    def _list_of_labels(cls, given: Any) -> Any:
        if given is None:
            return None
        marks = given if isinstance(given, list | tuple) else [given]
        if any(mark is None or isinstance(mark, bool) for mark in marks):
            raise ValueError('put each label in quotes, as in ["null", "None"]')
        return marks

    @field_validator("metric", mode="before")
    @classmethod
    def _metric_suits_kind(cls, given: Any, info: ValidationInfo) -> Any:
        kind = info.data.get("kind")
        # A bad kind is reported by its own field, and a study folder's plugins may not have been run.
        if kind is None or info.context == STORED:
            return given
        suitable = [name for name, metric in METRICS.items() if kind in metric.kinds]
        if given and given not in suitable:
            raise ValueError(f"{given!r} is not a {kind} metric. {nearest(str(given), suitable)}")
        return given or DEFAULT_METRICS[kind]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str) -> str:
        try:
            "".encode(given)
        except LookupError:
            raise ValueError(f"unknown encoding {given!r}. Try utf-8, utf-16 or cp1252.") from None
        return given

    @model_validator(mode="after")
    def _distinct_columns(self) -> Self:
        texts = {fold(column) for column in self.text}
        if len(texts) < len(self.text):
            raise ValueError(f"text names the column {self.text[0]!r} twice")
        labels = {fold(column): column for column in as_columns(self.label)}
        if both := sorted(texts & labels.keys()):
            raise ValueError(f"the label column {labels[both[0]]!r} is also a text column")
        if self.group and fold(self.group) in labels:
            raise ValueError(f"the label column {labels[fold(self.group)]!r} is also the group column")
        if self.separator and not (self.kind == "multilabel" and isinstance(self.label, str)):
            raise ValueError("separator has an effect only with kind: multilabel and one label column")
        if self.single_label and self.kind == "multilabel":
            raise ValueError("single_label contradicts kind: multilabel. Remove one")
        if self.time and fold(self.time) in {*texts, *labels}:
            raise ValueError(f"the time column {self.time!r} is also the text or the label")
        if self.weight and fold(self.weight) in texts:
            raise ValueError(f"the weight column {self.weight!r} is also a text column")
        if self.time and self.dev and self.holdout:
            raise ValueError("time would have no effect, since dev and holdout are both files. Remove it")
        return self


class Split(Section):
    dev: Size = Field(
        "auto", description="Dev rows to set aside from train: auto (15%, capped), a fraction or a count."
    )
    holdout: Size = Field(
        "auto", description="Holdout rows to set aside: auto (10%, capped), a fraction, a count or 0."
    )
    seed: int = Field(0, description="Another seed sets other rows aside.")

    @field_validator("dev", "holdout", mode="before")
    @classmethod
    def _fraction_or_count(cls, given: Any, info: ValidationInfo) -> Size:
        if given == "auto":
            return "auto"
        try:
            size = float(str(given))
        except ValueError:
            size = -1.0
        if 0 < size < 1:
            return size
        if size.is_integer() and (size > 1 or (size == 0 and info.field_name == "holdout")):
            return int(size)
        raise ValueError(f"give auto, a fraction between 0 and 1 or a count of 2 or more, not {given!r}")
