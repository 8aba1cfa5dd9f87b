"""Read named columns of a delimited, JSON Lines or Parquet file, or a DataFrame, as strings."""

import csv
import io
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from statistics import fmean, median
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tunesemble.core.config.sources import DEFAULT_READING, ReadOptions, fold
from tunesemble.core.data.files import open_bytes
from tunesemble.core.errors import InputError, nearest

type Source = str | os.PathLike | pd.DataFrame

ROW_NUMBER = "\0row"  # a column that no user's can be mistaken for
MAX_FIELD_CHARS = 1_000_000
HEADER_LINES = 100  # how far down a header, or a JSON key, is looked for
MOST_TITLE_LINES = 20  # above a header whose names are unknown
DELIMITERS = "\t,;|"
_TOO_LONG = f"over the limit of {MAX_FIELD_CHARS:,} characters"
_NO_DELIMITER = "\x1f"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Columns:
    required: Sequence[str]
    optional: Sequence[str] = ()
    numbered: bool = False  # whether to add the column ROW_NUMBER

    def find(self, header: Sequence[str], where: str) -> dict[str, int]:
        """Each wanted column's position in `header`. An exact name beats one in another case."""
        positions = {}
        for name in (*self.required, *self.optional):
            matches = [i for i, cell in enumerate(header) if cell == name]
            matches = matches or [i for i, cell in enumerate(header) if fold(cell) == fold(name)]
            if len(matches) > 1:
                raise InputError(f"{where}: {len(matches)} columns are named {name!r}. Rename all but one.")
            if matches:
                positions[name] = matches[0]
            elif name in self.required:
                names = [repr(cell.strip()[:40])[1:-1] for cell in header[:50] if cell.strip()]
                raise InputError(f"{where}: no column {name!r}. {nearest(name, names)}")
        return positions


def source_name(source: Source) -> str:
    return "the DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)


def locate(name: str, rows: pd.Series) -> str:
    """Where the first of `rows` is, for a message: "train.csv, line 7"."""
    return f"{name}, {rows.index.name} {rows.index[0]}"


def read_chunks(
    source: Source, columns: Columns, reading: ReadOptions = DEFAULT_READING, chunk_rows: int = 100_000
) -> Iterator[pd.DataFrame]:
    """The wanted columns that exist, with "" for an empty cell. The index is each row's line, from 1."""
    name = source_name(source)
    if isinstance(source, pd.DataFrame):
        chunks = _frame_chunks(source, name, columns, chunk_rows)
    else:
        chunks = _file_chunks(name, columns, reading.encoding, chunk_rows)
    first_row = 1
    for chunk in chunks:
        for column, cells in chunk.items():
            too_long = cells[cells.str.len() > MAX_FIELD_CHARS]
            if len(too_long):
                raise InputError(f"{locate(name, too_long)}: {column!r} is {_TOO_LONG}")
        if columns.numbered:
            chunk[ROW_NUMBER] = range(first_row, first_row + len(chunk))
        first_row += len(chunk)
        yield chunk


def read_header(
    name: str, reading: ReadOptions = DEFAULT_READING, familiar: Collection[str] = ()
) -> list[str]:
    """The columns that `read_chunks` can be asked for. Folded `familiar` names tell a header from a title."""
    with _opened(name, reading.encoding) as table:
        if isinstance(table, pq.ParquetFile):
            header = [field.name for field in table.schema_arrow if not pa.types.is_nested(field.type)]
        elif _is_json(head := _head(table, name)):
            cells = [cell for _, record in _json_objects(head, name) for cell in record.items()]
            nested = {key for key, value in cells if isinstance(value, list | dict)}
            header = list({fold(key): key for key, _ in cells if key not in nested}.values())
        else:
            header = _guess_header(head, familiar)
    names = [cell.strip() for cell in header if cell.strip()]
    repeats = Counter(map(fold, names))
    return [name for name in names if repeats[fold(name)] == 1]


def _file_chunks(name: str, columns: Columns, encoding: str, chunk_rows: int) -> Iterator[pd.DataFrame]:
    with _opened(name, encoding) as table:
        read = _parquet_chunks if isinstance(table, pq.ParquetFile) else _text_chunks
        yield from read(table, name, columns, chunk_rows)


@contextmanager
def _opened(name: str, encoding: str) -> Iterator[pq.ParquetFile | TextIO]:
    with open_bytes(name) as file:
        signature = file.read(4)
        file.seek(0)
        if signature in _WORKBOOK_SIGNATURES:
            raise InputError(f"{name}: this is a workbook or an archive. Save the sheet as CSV (UTF-8).")
        if signature == b"PAR1":
            yield pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            return
        try:
            text = io.TextIOWrapper(file, encoding)
        except LookupError:
            raise InputError(f"{name}: unknown encoding {encoding!r}. Try utf-16 or cp1252.") from None
        try:
            yield text
        except UnicodeDecodeError:
            # The decoder works in blocks, so its error has no line.
            text.seek(0)
            text.reconfigure(errors="replace")
            line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
            raise InputError(
                f"{name}, line {line}: not {encoding} text. "
                "Save it as UTF-8, or set `encoding` (such as cp1252 or utf-16)."
            ) from None


def _frame_chunks(
    frame: pd.DataFrame, name: str, columns: Columns, chunk_rows: int, first_row: int = 1
) -> Iterator[pd.DataFrame]:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    positions = columns.find([str(column) for column in frame.columns], name)
    frame.index = pd.RangeIndex(first_row, first_row + len(frame), name="row")
    for start in range(0, len(frame), chunk_rows):
        chunk = pd.DataFrame({n: frame.iloc[start : start + chunk_rows, i] for n, i in positions.items()})
        for column, cells in chunk.items():
            if cells.dtype == object and len(nested := cells[cells.map(pd.api.types.is_list_like)]):
                raise _not_one_value(locate(name, nested), column)
        yield chunk.astype("str").fillna("")


def _parquet_chunks(
    table: pq.ParquetFile, name: str, columns: Columns, chunk_rows: int
) -> Iterator[pd.DataFrame]:
    header = table.schema_arrow.names
    wanted = {header[i] for i in columns.find(header, name).values()}
    first_row = 1
    for batch in table.iter_batches(chunk_rows, columns=sorted(wanted)):
        # As floats, whole numbers beside a null would turn the id 7 into 7.0.
        frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)
        yield from _frame_chunks(frame, name, columns, chunk_rows, first_row)
        first_row += len(frame)


def _head(text: TextIO, name: str) -> list[str]:
    head = list(islice(_lines(text), HEADER_LINES))
    start = "".join(head).lstrip()
    if not start:
        raise InputError(f"{name}: the file is empty")
    if start.startswith("[") and start[1:].lstrip().startswith("{"):
        raise InputError(f"{name}: this is one JSON array. Write JSON Lines: one object on each line.")
    return head


def _is_json(head: list[str]) -> bool:
    has_object = any(line.startswith('{"') and line.rstrip().endswith("}") for line in head[:2])
    return has_object or "".join(head).lstrip().startswith("{")


def _text_chunks(text: TextIO, name: str, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
    head = _head(text, name)
    read = _json_rows if _is_json(head) else _delimited_rows
    found, rows = read(text, head, name, columns)
    while batch := list(islice(rows, chunk_rows)):
        lines = pd.Index([line for line, _ in batch], name="line")
        cells = {column: [row[i] for _, row in batch] for column, i in found.items()}
        yield pd.DataFrame(cells, index=lines, dtype="str")


def _lines(text: TextIO, skip: int = 0) -> Iterator[str]:
    text.seek(0)
    # Files joined end to end have a byte-order mark at each seam.
    return (line.removeprefix("\ufeff") for line in islice(text, skip, None))


def _not_one_value(where: str, column: str) -> InputError:
    return InputError(f"{where}: {column!r} holds a list or an object, not one text or number")


# A text reader returns each column's position, and the rows with the line on which each starts.
Rows = tuple[dict[str, int], Iterator[tuple[int, list[str]]]]


def _json_objects(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    # Numbers stay as written, so that the id 1.10 or a 20-digit one survives.
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = decode(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{name}, line {number}: not a whole JSON object, as JSON Lines needs")
            yield number, record


def _json_rows(text: TextIO, head: list[str], name: str, columns: Columns) -> Rows:
    keys = {fold(key): key for _, record in _json_objects(head, name) for key in record}
    present = list(columns.find(list(keys.values()), name))
    positions_in = cache(lambda keys: Columns((), present).find(keys, name))

    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, record in _json_objects(_lines(text), name):
            values = list(record.values())
            cells = dict.fromkeys(present, "")
            for column, i in positions_in(tuple(record)).items():
                if isinstance(values[i], list | dict):
                    raise _not_one_value(f"{name}, line {number}", column)
                if values[i] is not None:
                    # JSON can spell half of an emoji, which no tokenizer accepts.
                    cells[column] = str(values[i]).encode(errors="replace").decode()
            yield number, list(cells.values())

    return {column: i for i, column in enumerate(present)}, rows()


def _delimited_rows(text: TextIO, head: list[str], name: str, columns: Columns) -> Rows:
    # The csv module's limit is global. Ours is checked later, so this only stops a runaway quote.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARS + 1))
    header_line, delimiter, header = _find_header(head, columns)
    found = columns.find(header, f"{name}, line {header_line}")
    width = len(header)
    unquoted = delimiter == "\t" and _has_stray_quotes(_lines(text, header_line), header)
    reader = _reader(_lines(text, header_line), delimiter, unquoted)

    def rows() -> Iterator[tuple[int, list[str]]]:
        line = header_line + 1
        try:
            for row in reader:
                if len(row) > width and "".join(row[width:]).strip():
                    raise InputError(
                        f"{name}, line {line}: {len(row)} fields, but the header has {width}. "
                        f"Put double quotes around a value that contains {delimiter!r}."
                    )
                # In a file of one column, "" is an empty text, and only a blank line is an empty row.
                if (any(map(str.strip, row)) and row != header) if width > 1 else row:
                    yield line, row + [""] * (width - len(row))
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            if "limit" in str(error):
                cause = f"a field is {_TOO_LONG}, or a quote is unclosed"
            else:
                cause = 'a quote is unclosed or stray. Quote the whole value, and write " inside it as ""'
            raise InputError(f"{name}, line {line}: {cause}.") from None

    return found, rows()


def _reader(lines: Iterable[str], delimiter: str, unquoted: bool = False) -> Any:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter in ",;|",
        strict=True,
    )


def _split_line(line: str, delimiter: str) -> list[str] | None:
    """None if the line's quotes do not make sense on their own."""
    try:
        return next(_reader([line], delimiter))
    except csv.Error:
        return None


def _find_header(head: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The line and delimiter that show the most wanted names, which settles titles and dialect at once."""
    required, optional = set(map(fold, columns.required)), set(map(fold, columns.optional))
    candidates = []
    for number, line in enumerate(head, 1):
        for delimiter in DELIMITERS:
            cells = _split_line(line, delimiter) or line.split(delimiter)
            names = {fold(cell[:1000]) for cell in cells} - {""}
            candidate = (number, delimiter if len(cells) > 1 else _NO_DELIMITER, cells)
            if required <= names and (len(names) > 1 or not _is_title(head[number:], required)):
                return candidate
            # With no match, the error should list the likeliest header: the first line that splits.
            candidates.append(((len(names & (required | optional)), len(names) > 1, -number), candidate))
    return max(candidates)[1]


def _guess_header(head: list[str], familiar: Collection[str]) -> list[str]:
    """With no names to look for: the first line that is as wide and as full as the rows below it."""
    # The pieces of a text with line breaks, or with a stray quote, say nothing about the columns.
    whole = [(number, line) for number, line in enumerate(head) if line.strip(DELIMITERS + " \n")]
    candidates = []
    for delimiter in DELIMITERS:
        rows = [(n, cells) for n, line in whole if len(cells := _split_line(line, delimiter) or []) > 1]
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        for place, (number, cells) in enumerate(rows[:MOST_TITLE_LINES]):
            below = [other for _, other in rows[place + 1 :]]
            fits = not below or fmean(len(other) <= len(cells) for other in below) > 0.8
            # An index column has no name, but the other columns do.
            if fits and filled[place] >= max(2, median(filled[place:]) - 1):
                is_familiar = sum(fold(cell[:1000]) in familiar for cell in cells) > 1
                splits_most = 2 * len(rows) > len(whole)
                candidates.append(((is_familiar, splits_most, -number, len(cells)), cells))
    best = max(candidates, default=None)
    # The commas in a file of one column come below its header.
    if best is None or (whole and fold(whole[0][1]) in familiar and not best[0][0]):
        return [(_split_line(line, _NO_DELIMITER) or [line])[0] for _, line in whole[:1]]
    return best[1]


def _is_title(below: list[str], required: set[str]) -> bool:
    """A lone "Review" may be a title above "id,review", rather than the header of a one-column file."""
    line = next((line for line in below if line.strip(DELIMITERS + " \n")), "")
    splits = (_split_line(line, delimiter) or [] for delimiter in DELIMITERS)
    return any(len(cells) > 1 and required <= set(map(fold, cells)) for cells in splits)


def _has_stray_quotes(lines: Iterable[str], header: list[str]) -> bool:
    """Whether a TSV was written without quoting: some quote is unmatched, and only ever in a whole row.

    Read as quoted, such a file would lose every row between one stray quote and the next. A quoted line break
    leaves an odd number of quotes on the field's first and last lines, and one of those is short of tabs.
    """
    tabs = "\t".join(header).rstrip().count("\t")
    stray = False
    for line in lines:
        if line.count("\t") < tabs and line.count('"') % 2:
            return False
        stray = stray or ('"' in line and _split_line(line, "\t") is None)
    return stray
