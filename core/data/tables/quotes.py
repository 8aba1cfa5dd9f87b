"""Decide whether a delimited file's double quotes enclose values or are just text.

A text that starts with a quote, and a later one that ends with one, make valid CSV in which every row between
them is part of one value. So a value whose lines each look like a row is not taken on trust.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, tee
from statistics import fmean

from tunesemble.core.data.tables.header import NO_DELIMITER, Header, count_delimiters, csv_reader, split_line
from tunesemble.core.data.tables.rows import TextFile, warn
from tunesemble.core.errors import InputError

SAMPLE_RECORDS = 2_000
FEWEST_REPEATS = 3
MOST_STRAY_PAIRS = 5  # more quotes than this do not pair up by chance
AS_TEXT = "If quotes in this file are just text, set `quotes: false` (--no-quotes)."


@dataclass(frozen=True)
class _Record:
    """As read if quotes enclose values."""

    line: int
    lines: list[str]
    cells: list[str]


def uses_quotes(text: TextFile, header: Header) -> bool:
    """Raises InputError if the file makes sense both ways."""
    if not any('"' in line for line in text.lines(header.line)):
        return True
    if header.delimiter == "\t" and _is_unquoted_tsv(text, header):
        if doubt := next((record for record in _records(text, header) if len(record.lines) > 1), None):
            warn(
                f"{text.name}, line {doubt.line}: quotes are read as text, and each line as a row. "
                "If they enclose values with line breaks, set `quotes: true` (--quotes)."
            )
        return False
    find = _doubt_in_one_column if header.delimiter == NO_DELIMITER else _doubt_in_columns
    if doubt := find(text, header):
        last = doubt.line + len(doubt.lines) - 1
        joined = f"the {len(doubt.lines):,} lines up to line {last}" if last > doubt.line else "two columns"
        raise InputError(
            f"{text.name}, line {doubt.line}: a quote that may be stray would join {joined} into one value. "
            f"{AS_TEXT} If it is one value, set `quotes: true` (--quotes), which is also how tunesemble 0.1 "
            "read it: a study folder made then resumes only with that setting."
        )
    return True


def _is_unquoted_tsv(text: TextFile, header: Header) -> bool:
    """TSV is often written without quoting: then some quote is unmatched, and only ever in a whole row.

    A quoted line break leaves an odd number of quotes on the value's first and last lines, and one of those
    is short of tabs.
    """
    tabs = header.named_width - 1
    stray = False
    for line in text.lines(header.line):
        if line.count("\t") < tabs and line.count('"') % 2:
            return False
        stray = stray or ('"' in line and split_line(line, "\t") is None)
    return stray


def _records(text: TextFile, header: Header) -> Iterator[_Record]:
    """Up to the first that cannot be parsed, which is reported when the rows are read."""
    parsed, raw = tee(text.lines(header.line))
    reader, done = csv_reader(parsed, header.delimiter), 0
    try:
        for cells in reader:
            yield _Record(header.line + done + 1, list(islice(raw, reader.line_num - done)), cells)
            done = reader.line_num
    except csv.Error:
        return


def _doubt_in_columns(text: TextFile, header: Header) -> _Record | None:
    delimiter, width = header.delimiter, max(header.named_width, 2)
    sample = [r for r in islice(_records(text, header), SAMPLE_RECORDS) if len(r.lines) == 1 and r.cells[1:]]
    # What this file's own rows look like.
    needed = min(width, max((len(r.cells) for r in sample), default=width)) - 1
    is_spaced = any(count_delimiters(r.lines[0], delimiter) < len(r.cells) - 1 for r in sample)
    may_end_blank = not sample or any(not r.cells[-1] for r in sample)
    shapes = [Counter(_shape(r.cells[i]) for r in sample if len(r.cells) > i) for i in range(width)]
    # In a column whose every value recurs, as labels do, another row would hold no more words than these.
    most_words = {
        i: max(len(shape.split()) for shape in known)
        for i, known in enumerate(shapes)
        if any(known) and min(known.values()) >= FEWEST_REPEATS
    }

    def is_row(line: str) -> bool:
        line = line if may_end_blank else line.rstrip(f"\n {delimiter}")
        return (line.count(delimiter) if is_spaced else count_delimiters(line, delimiter)) >= needed

    def has_prose_for_labels(rows: list[str]) -> bool:
        """In all but one, which holds the record's real label."""
        table = [row.split(delimiter) for row in rows]
        return any(
            sum(len(cells) == width and len(cells[i].split()) > most for cells in table) >= len(rows) - 1
            for i, most in most_words.items()
        )

    def has_known_values(rows: list[str]) -> bool:
        """Whether in some column they hold what other rows do, such as labels or numbers."""
        columns = zip(*(row.split(delimiter) for row in rows), strict=False)
        return any(
            fmean(bool(cell.strip()) and _shape(cell) in known for cell in cells) > 0.5
            for cells, known in zip(columns, shapes, strict=False)
        )

    first_doubt, has_line_breaks = None, False
    for record in _records(text, header):
        if len(record.lines) == 1:
            is_joined = len(record.cells) <= needed and '"' in record.lines[0] and is_row(record.lines[0])
            if is_joined and has_known_values(record.lines):
                return record
            continue
        lines = [line for line in record.lines if line.strip()]
        rows = list(filter(is_row, lines))
        if len(rows) < 2 or 2 * len(rows) <= len(lines):
            has_line_breaks = True
        elif has_known_values(rows):
            return record
        elif not has_prose_for_labels(rows):
            first_doubt = first_doubt or record
    # A file that certainly quotes line breaks elsewhere is trusted when only the delimiters are suspicious.
    return None if has_line_breaks else first_doubt


def _doubt_in_one_column(text: TextFile, header: Header) -> _Record | None:
    """Any line could be a row, so the question is whether a CSV writer wrote the file."""
    first_doubt, multiline, has_escapes, has_bare_marks = None, 0, False, False
    for record in _records(text, header):
        has_marks = any('"' in cell or "," in cell for cell in record.cells)
        if not record.lines[0].startswith('"'):
            has_bare_marks |= has_marks
        elif len(record.lines) == 1:
            has_escapes |= has_marks
        else:
            first_doubt, multiline = first_doubt or record, multiline + 1
    is_quoted = has_escapes or multiline > MOST_STRAY_PAIRS
    return None if is_quoted and not has_bare_marks else first_doubt


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell.strip()[:100])
