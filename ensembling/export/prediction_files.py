"""The files that predictions are written to: CSV for people, and Parquet or JSON Lines for programs."""

import io
import json
import logging
import re
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tunesemble.core.errors import InputError, nearest
from tunesemble.core.spreadsheet import escape_controls, map_texts, mark_formula

# The CS224N default project's submission files, by the prefix of their names. The spelling is the course's.
COURSE_HEADERS = {
    "sst": "Predicted_Sentiment",
    "para": "Predicted_Is_Paraphrase",
    "sts": "Predicted_Similiary",
}


class _SafeText:
    """Makes cells safe to open in a spreadsheet and, if they are `printed`, to show on a terminal."""

    def __init__(self, printed: bool) -> None:
        self.printed = printed
        self.marked = self.escaped = 0

    def __call__(self, text: str) -> str:
        marked = mark_formula(text)
        shown = escape_controls(marked) if self.printed else marked
        self.marked += marked != text
        self.escaped += shown != marked
        return shown

    def report(self) -> None:
        changes = {
            "Cells marked with a leading ' so that a spreadsheet does not evaluate them": self.marked,
            "Cells whose control characters are written as escapes": self.escaped,
        }
        if notes := [f"{what}: {count:,}." for what, count in changes.items() if count]:
            logging.getLogger(__name__).warning(
                "%s For the exact text, use `predict -o` with a .parquet or .jsonl file.", " ".join(notes)
            )


def write_csv(tables: Iterable[pd.DataFrame], file: TextIO, printed: bool = False) -> None:
    """With many classes, pandas would take longer to write the numbers than the model to find them."""
    safe = _SafeText(printed)
    for number, table in enumerate(tables):
        text = io.BytesIO()
        # Headers are written, and counted, once.
        cells = map_texts(table.set_axis(range(table.shape[1]), axis=1) if number else table, safe)
        options = pyarrow.csv.WriteOptions(include_header=number == 0)
        pyarrow.csv.write_csv(_as_arrow(cells), text, options)
        file.write(str(text.getbuffer(), "utf-8"))
    safe.report()


def write_submission(
    tables: Iterable[pd.DataFrame], file: TextIO, course_task: str, printed: bool = False
) -> None:
    if course_task not in COURSE_HEADERS:
        raise InputError(f"Unknown submission file {course_task!r}. {nearest(course_task, COURSE_HEADERS)}")
    safe = _SafeText(printed)

    def cell(value: object) -> str:
        if not isinstance(value, str):
            return str(value)
        if re.search(r'[,;\t\r\n]|^\s*"', value):
            raise InputError(
                f"The submission format has no quoting, so {value!r:.80} would not stay in one cell. "
                "Change that id or class, or leave out --submission."
            )
        return safe(value)

    file.write(f"id \t {COURSE_HEADERS[course_task]} \n")
    for table in tables:
        rows = zip(table["id"], table["prediction"], strict=True)
        file.writelines(f"{cell(key)} , {cell(value)} \n" for key, value in rows)
    safe.report()


def write_parquet(tables: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    pieces = map(_as_arrow, tables)
    first = next(pieces)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for piece in chain([first], pieces):
            writer.write_table(piece)


def write_json_lines(tables: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """pandas would round the numbers. JSON's escapes make every text safe to print."""
    for table in tables:
        for batch in _as_arrow(table).to_batches(1000):
            file.writelines(f"{json.dumps(row)}\n".encode() for row in batch.to_pylist())


# By suffix, the formats that hold every text exactly.
EXACT_FORMATS: dict[str, Callable[[Iterable[pd.DataFrame], BinaryIO], None]] = {
    ".parquet": write_parquet,
    ".jsonl": write_json_lines,
    ".ndjson": write_json_lines,
}


def _as_arrow(table: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(table, preserve_index=False)


def open_text(path: Path, mode: str = "w") -> TextIO:
    return cast(TextIO, path.open(mode, encoding="utf-8", newline=""))
