"""CSV, TSV and their kin."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice

import pandas as pd

from tunesemble.core.config.sources import ReadOptions, fold
from tunesemble.core.data.tables.columns import Columns
from tunesemble.core.data.tables.header import (
    NO_DELIMITER,
    Header,
    column_names,
    csv_reader,
    find_header,
    guess_header,
    split_line,
)
from tunesemble.core.data.tables.json_records import is_json
from tunesemble.core.data.tables.quotes import AS_TEXT, uses_quotes
from tunesemble.core.data.tables.rows import Record, TextFile, data_rows, is_empty, to_chunks
from tunesemble.core.errors import InputError
from tunesemble.core.texts import MAX_FIELD_CHARS, TOO_LONG

SAMPLE_LINES = 10_000  # in which a first row's label is expected to recur
_ADD_TABS = "Put a tab between the label and the text, as `sed 's/ /\\t/' FILE` does."


class DelimitedTable:
    def __init__(self, text: TextFile, reading: ReadOptions) -> None:
        self.text, self.name, self.reading = text, text.name, reading
        # The csv module's limit is global. Ours is checked later, so this only stops a runaway quote.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARS + 1))

    def names(self, familiar: Collection[str]) -> list[str]:
        header = guess_header(self.text.head, familiar)
        if header.delimiter == NO_DELIMITER or self._is_fasttext():
            raise InputError(f"{self.name}: {self._why_one_column()}")
        lines = islice(self.text.lines(header.line), SAMPLE_LINES)
        below = (split_line(line, header.delimiter) or [] for line in lines)
        return column_names(header.cells, below, familiar, self.reading.header)

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        head = self.text.head
        header = find_header(head, columns, self.reading.header, self.name)
        positions = header.positions(columns, self.name, "line", self._advice(header, columns))
        quotes = uses_quotes(self.text, header) if self.reading.quotes is None else self.reading.quotes
        records = self._records(header, quotes, max(header.named_width, max(positions.values()) + 1))
        rows = data_rows(records, header.cells, header.title_lines(head), self.name, "line")
        return to_chunks(rows, positions, "line", chunk_rows)

    def _records(self, header: Header, quotes: bool, width: int) -> Iterator[Record]:
        reader = csv_reader(self.text.lines(header.line), header.delimiter, quotes)
        line = header.line + 1
        try:
            for cells in reader:
                # With no header to go by, a short row may be the whole one and the others cut in pieces.
                is_short = not header.line and len(cells) < width and not is_empty(cells)
                if is_short or (len(cells) > width and not is_empty(cells[width:])):
                    raise self._fault(line, header, _why_uneven(cells, header, width, quotes))
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            if "limit" in str(error):
                cause = f"a field is {TOO_LONG}, or a quote is unclosed."
            else:
                cause = 'a quote is unclosed or stray. Quote the whole value, and write " inside it as "".'
            raise self._fault(line, header, f"{cause} {AS_TEXT}") from None

    def _fault(self, line: int, header: Header, cause: str) -> InputError:
        """In a file that is quoted with single quotes, any other fault is only a symptom."""
        mark = re.escape(header.delimiter)
        single_quoted = re.compile(f"(^|{mark})'[^'{mark}]*{mark}[^']*'({mark}|$)")
        for number, text in enumerate(self.text.lines(), 1):
            cells = split_line(text, header.delimiter) or []
            if single_quoted.search(text) and len(cells) > len(header.cells):
                return InputError(
                    f"{self.name}, line {number}: a value is in single quotes, but only double quotes "
                    f"enclose one. Save the file again, as pandas.read_csv(FILE, sep={header.delimiter!r}, "
                    'quotechar="\'").to_csv(NEW, index=False) does.'
                )
        return InputError(f"{self.name}, line {line}: {cause}")

    def _advice(self, header: Header, columns: Columns) -> str:
        """For when a wanted column is missing."""
        if set(map(fold, header.cells)) & set(map(fold, columns.required)):
            return ""
        if self._is_fasttext() or (header.delimiter == NO_DELIMITER and len(columns.required) > 1):
            return f"The cause may be that {self._why_one_column()}"
        if header.delimiter == NO_DELIMITER:
            return "If the file has no header, and a text on each line, pass --no-header."
        below = (split_line(line, header.delimiter) or [] for line in self.text.head[header.line :])
        if column_names(header.cells, below, (), None) != header.cells:
            return "The file seems to have no header. Add one, or name columns by position, such as column_2."
        return ""

    def _is_fasttext(self) -> bool:
        return all(
            line.startswith("__label__") and "\t" not in line for line in self.text.head if line.strip()
        )

    def _why_one_column(self) -> str:
        if self._is_fasttext():
            return f"this is fastText's format, with only a space after each __label__. {_ADD_TABS}"
        if is_json(self.text.head[1:]):
            return "line 1 is not part of the JSON below it. Remove that line, and any like it at the end."
        firsts = [words[0] for line in self.text.head if len(words := line.split(maxsplit=1)) > 1]
        is_coded = not any(word.isalpha() and not word.isupper() for word in firsts)
        if firsts and is_coded and 2 * len(set(firsts)) < len(firsts):
            return f"each line starts with a label such as {firsts[0][:40]!r} and only a space. {_ADD_TABS}"
        return (
            "the file has only one column, and a task needs a text and its label on each line. If texts and "
            "labels are in separate files, join them side by side, as `paste TEXTS LABELS > train.tsv` does. "
            "If they share a line, put a tab between them."
        )


def _why_uneven(cells: list[str], header: Header, width: int, quotes: bool) -> str:
    remedy = f"Put double quotes around a value that contains {header.delimiter!r}."
    if not quotes:
        remedy = f"Quotes are being read as text, so no value can contain {header.delimiter!r}."
    if not header.line:
        return f"{len(cells)} fields, but other rows have {width}. {remedy}"
    if len(cells) > len(header.cells):
        return f"{len(cells)} fields, but the header has {len(header.cells)}. {remedy}"
    spilt = next(cell for cell in cells[width:] if cell.strip())
    return (
        f"{spilt[:40]!r} is in a column with no name, so a value may have been cut in pieces. {remedy} "
        "To ignore such columns, as tunesemble 0.1 did, give each a name in the header: a study folder made "
        "then resumes only that way."
    )
