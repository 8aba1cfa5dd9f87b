"""Printing and formatting. All goes through `plain`, so users' text is never markup or an escape code."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunesemble.core.scores import Estimate, Score
from tunesemble.reports.notebook import Page

MOST_NAMES_LISTED = 4

_page = ContextVar[Page | None]("page", default=None)


@contextmanager
def gathered() -> Iterator[Page]:
    """Within it, `say` and `show_table` fill a page and print nothing."""
    token = _page.set(page := Page())
    try:
        yield page
    finally:
        _page.reset(token)


def plain(text: object) -> Text:
    return Text(
        "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))
    )


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # In a notebook rich would make every line an output of its own.
    return Console(stderr=stderr, width=None if is_terminal else 240, force_jupyter=False)


def say(text: object, stderr: bool = False) -> None:
    if page := _page.get():
        return page.say(plain(text).plain)
    console(stderr).print(plain(text), soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if page := _page.get():
        head, *body = ([plain(cell).plain for cell in row] for row in (headers, *rows))
        return page.table(head, body)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)
    console().print()


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    value += 0.0  # -0.0 becomes 0.0
    return f"{value:{sign}.3f}" if 5e-4 <= abs(value) < 1e5 or value == 0 else f"{value:{sign}.2g}"


def ranged(scores: Estimate | None, sign: str = "") -> str:
    if scores is None:
        return "-"
    if scores.score is None:
        return "not measured"
    return f"{number(scores.score, sign)} ({number(scores.low, sign)} to {number(scores.high, sign)})"


def other_metrics(score: Score) -> str:
    return "; ".join(f"{name} {ranged(each)}" for name, each in (score.others or {}).items())


def score_notes(dev_not_measured: str | None, holdout: Score | None) -> list[str]:
    """What must be said beside a task's scores."""
    notes = [f"the dev score is not measured: {dev_not_measured}."] if dev_not_measured else []
    if holdout and holdout.not_measured:
        notes.append(f"the holdout score is not measured: {holdout.not_measured}.")
    if holdout and holdout.note:
        notes.append(f"in the holdout, {holdout.note}.")
    return notes


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Iterable[str]) -> str:
    """As a sentence has them: "a, b and c"."""
    names = list(names)
    if len(names) > MOST_NAMES_LISTED:
        names[MOST_NAMES_LISTED - 1 :] = [f"{len(names) - MOST_NAMES_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02d}m"
        if minutes >= 60
        else f"{minutes}m{rest:02d}s"
        if minutes
        else f"{rest}s"
    )


def settings(values: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        return (
            f"{value:.3g}"
            if isinstance(value, float)
            else "+".join(value)
            if isinstance(value, list)
            else str(value)
        )

    return " ".join(f"{key}={short(value)}" for key, value in values.items()) or "the fixed recipe"


def dropped_rows(dropped: dict[str, Any]) -> str:
    return f"{dropped['rows']} {dropped['split']} rows were dropped because {dropped['why']}"


def trial_counts(trials: dict[str, int]) -> str:
    return "Trials: " + ", ".join(f"{count} {state}" for state, count in trials.items())


def opened_times(count: int) -> str:
    return f"The holdout has been opened {count} time{'' if count == 1 else 's'}."
