"""What the page is made of. Every table and plot carries its data, which is also saved as CSV."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from tunesemble.core.scores import Estimate
from tunesemble.reports.terminal import number

MOST_CELL_CHARS = 400
LOW, HIGH, SPREAD = " (low)", " (high)", " (sd)"

Tone = Literal["good", "caution", "neutral"]


@dataclass(frozen=True)
class Verdict:
    text: str
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Cell:
    text: str
    aside: str = ""
    bar: float | None = None


@dataclass(frozen=True)
class Table:
    """On the page, a column takes in those that bear its name with LOW and HIGH, or with SPREAD."""

    name: str
    title: str
    data: pd.DataFrame
    note: str = ""
    formats: Mapping[str, Callable[[Any], str]] = field(default_factory=dict)
    bar: str | None = None  # a column of shares
    rows_shown: int = 12
    layout: Literal["wide", "shared", "folded"] = "wide"  # `shared` leaves room for a block beside it
    quotes_rows: bool = False  # it has the user's texts

    @property
    def headers(self) -> list[str]:
        names = list(self.data)
        return [name for name in names if name not in {a + b for a in names for b in (LOW, HIGH, SPREAD)}]

    def is_numeric(self, column: str) -> bool:
        return pd.api.types.is_numeric_dtype(self.data[column])

    def has_asides(self, column: str) -> bool:
        return any(column + suffix in self.data for suffix in (LOW, SPREAD))

    def cells(self) -> list[list[Cell]]:
        headers = self.headers
        rows = self.data.head(self.rows_shown).to_dict("records")
        return [[self._cell(row, column) for column in headers] for row in rows]

    def _cell(self, row: dict[str, Any], column: str) -> Cell:
        if pd.isna(value := row[column]):
            return Cell("\N{EN DASH}")
        show, aside = self.formats.get(column, _plainly), ""
        if pd.notna(row.get(column + LOW)):
            aside = f"{show(row[column + LOW])} to {show(row[column + HIGH])}"
        elif pd.notna(row.get(column + SPREAD)):
            aside = f"± {show(row[column + SPREAD])}"
        return Cell(show(value), aside, value if column == self.bar else None)


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    data: pd.DataFrame
    draw: Callable[[Any, pd.DataFrame], None]  # onto matplotlib axes
    note: str = ""


@dataclass(frozen=True)
class Confusion:
    """`data` has a row for each true and predicted class that occur together."""

    name: str
    title: str
    data: pd.DataFrame
    classes: tuple[str, ...]
    note: str = ""

    def grid(self) -> list[list[int]]:
        counts = self.data.pivot(index="true", columns="predicted", values="rows")
        square = counts.reindex(index=self.classes, columns=self.classes)
        return square.fillna(0).astype(int).to_numpy().tolist()


Block = Table | Plot | Confusion


@dataclass(frozen=True)
class Panel:
    """One task's part of an answer."""

    task: str
    verdict: str
    blocks: list[Block]


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    guide: str = ""  # how to read what follows
    panels: list[Panel] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    side_by_side: bool = False  # for panels of one plot each


def _plainly(value: Any) -> str:
    if isinstance(value, float):
        return number(value)
    return f"{value:,}" if isinstance(value, int) else shortened(str(value), MOST_CELL_CHARS)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def with_interval(column: str, scores: Estimate | None) -> dict[str, float]:
    values = (scores.score, scores.low, scores.high) if scores else (None, None, None)
    names = column, column + LOW, column + HIGH
    return {name: float("nan") if value is None else value for name, value in zip(names, values, strict=True)}


def signed(value: float) -> str:
    return number(value, "+")


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"
