"""From a file's lines to chunks of rows, with a count of whatever is left out on the way."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched, islice
from typing import NamedTuple, TextIO

import pandas as pd

from tunesemble.core.data.tables.columns import ROW_NUMBER
from tunesemble.core.errors import InputError

HEAD_LINES = 100  # how far down a header, or a JSON key, is looked for
LINES_SHOWN = 5

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

_left_out: ContextVar[Counter[str]] = ContextVar("left_out")


class LeftOutWarning(UserWarning):
    """Part of a file was not read as rows, or could have been read another way."""


class Row(NamedTuple):
    line: int
    number: int  # from 1 below the header, counting the rows that are left out, as a spreadsheet would
    cells: Sequence[str]


class TextFile:
    """Can be read again and again, but by one reader at a time."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self.stream, self.name = stream, name
        self.head = list(islice(self.lines(), HEAD_LINES))
        if not any(map(str.strip, self.lines())):
            raise InputError(f"{name}: the file is empty")

    def lines(self, skip: int = 0) -> Iterator[str]:
        self.stream.seek(0)
        # Files joined end to end have a byte-order mark at each seam.
        return (line.removeprefix("\ufeff") for line in islice(self.stream, skip, None))


def warn(message: str) -> None:
    warnings.warn(message, LeftOutWarning, stacklevel=2)


@contextmanager
def counting_left_out() -> Iterator[Counter[str]]:
    """Yields the number of rows that are left out within the block, by reason."""
    counts: Counter[str] = Counter()
    token = _left_out.set(counts)
    try:
        yield counts
    finally:
        _left_out.reset(token)


def count_left_out(reason: str, rows: int) -> None:
    if rows:
        _left_out.get(Counter())[reason] += rows


def is_empty(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def data_rows(
    records: Iterable[Record], header: list[str], title_lines: list[int], name: str, unit: str
) -> Iterator[Row]:
    """The records below a header that hold data. `header` has empty names if the file has none."""
    left_out: dict[str, list[int]] = defaultdict(list, {"above the header": title_lines})
    blank_lines: list[int] = []  # Those that end the file are no rows at all.
    for number, (line, cells) in enumerate(records, 1):
        if not cells:
            blank_lines.append(line)
            continue
        if blank_lines:
            left_out["empty"] += blank_lines
            blank_lines = []
        # In a file of one column, "" is an empty text, and the column's name may be a text too.
        if len(header) > 1 and is_empty(cells):
            left_out["empty"].append(line)
        elif len(header) > 1 and cells == header:
            left_out["repeating the header"].append(line)
        else:
            yield Row(line, number, cells + [""] * (len(header) - len(cells)))
    for reason, lines in left_out.items():
        count_left_out(reason, len(lines))
    counts = [_count(lines, reason, unit) for reason, lines in left_out.items() if lines]
    if counts:
        warn(f"{name}: left out {'; '.join(counts)}.")


def _count(lines: list[int], reason: str, unit: str) -> str:
    shown = ", ".join(map(str, lines[:LINES_SHOWN])) + (", ..." if len(lines) > LINES_SHOWN else "")
    rows = "row" if len(lines) == 1 else "rows"
    what = f"{reason} {rows}" if reason == "empty" else f"{rows} {reason}"
    return f"{len(lines):,} {what} ({unit} {shown})"


def to_chunks(
    rows: Iterable[Row], positions: Mapping[str, int], unit: str, chunk_rows: int
) -> Iterator[pd.DataFrame]:
    for batch in batched(rows, chunk_rows):
        cells = {column: [row.cells[i] for row in batch] for column, i in positions.items()}
        chunk = pd.DataFrame(cells, index=pd.Index([row.line for row in batch], name=unit), dtype="str")
        yield chunk.assign(**{ROW_NUMBER: [row.number for row in batch]})
