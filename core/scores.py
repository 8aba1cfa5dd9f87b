"""Scores as they are stored and shown. JSON has no NaN or infinity, so None stands for both."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tunesemble.core.metrics import METRICS

Figure = Annotated[float | None, AfterValidator(lambda v: v if v is not None and math.isfinite(v) else None)]


def _known_metric(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"unknown metric {name!r}")
    return name


MetricName = Annotated[str, AfterValidator(_known_metric)]


def omitted_if_none() -> Any:
    """A field that the JSON has only where it applies."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    """A result. Keys that a later release added are ignored."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Bounds(Record):
    """A 95% interval."""

    low: Figure
    high: Figure


class Estimate(Record):
    """A score or a gain, with its 95% interval. `score` is None if the rows cannot measure it."""

    score: Figure
    low: Figure
    high: Figure

    @classmethod
    def of(cls, score: float | None, bounds: Bounds | None) -> "Estimate":
        return cls(score=score, low=bounds.low if bounds else None, high=bounds.high if bounds else None)

    @property
    def bounds(self) -> Bounds:
        return Bounds(low=self.low, high=self.high)

    @property
    def width(self) -> float:
        return math.inf if self.low is None or self.high is None else self.high - self.low

    def is_above(self, value: float) -> bool:
        return self.low is not None and self.low > value

    def is_below(self, value: float) -> bool:
        return self.high is not None and self.high < value


UNMEASURED = Estimate(score=None, low=None, high=None)


class ClassScores(Record):
    """Lists indexed by class, and `confusion[true class][predicted class]` unless a row may have several."""

    names: list[str] | None = omitted_if_none()
    precision: list[float]
    recall: list[float]
    f1: list[float]
    support: list[int]
    confusion: list[list[int]] | None = omitted_if_none()


class Bin(Record):
    confidence: float  # the mean
    accuracy: float
    rows: int


class Cutoff(Record):
    abstain_below: float
    coverage: float  # the share of rows that are still answered
    accuracy: float  # on those
    rows: int


class Reliability(Record):
    # The expected calibration error: the gap between confidence and accuracy in each bin, averaged over rows.
    error: float
    # The error that perfect calibration would show on these rows by luck alone.
    error_by_luck: float
    bins: list[Bin]
    cutoffs: list[Cutoff]


class Score(Estimate):
    """One model on one set of labelled rows."""

    rows: int
    # Why `score` is None.
    not_measured: str | None = omitted_if_none()
    # What a measured score leaves out.
    note: str | None = omitted_if_none()
    classes: ClassScores | None = omitted_if_none()
    reliability: Reliability | None = omitted_if_none()
    # For a multi-label task, the other metrics by name.
    others: dict[str, Estimate] | None = omitted_if_none()


class Comparison(Estimate):
    """Another model's score on the same rows, and our paired gain over it."""

    gain: Estimate
