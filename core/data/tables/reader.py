"""Tell the formats apart by their content, and hand each to its reader."""

import io
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pandas as pd

from tunesemble.core.config.sources import DEFAULT_READING, ReadOptions, fold
from tunesemble.core.data.files import open_bytes
from tunesemble.core.data.tables.columns import ROW_NUMBER, Columns, Table, locate
from tunesemble.core.data.tables.delimited import DelimitedTable
from tunesemble.core.data.tables.frames import ParquetTable, frame_chunks
from tunesemble.core.data.tables.json_records import JsonTable, is_json
from tunesemble.core.data.tables.rows import TextFile
from tunesemble.core.data.tables.workbook import WorkbookTable
from tunesemble.core.errors import InputError
from tunesemble.core.texts import MAX_FIELD_CHARS, TOO_LONG

type Source = str | os.PathLike | pd.DataFrame

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def source_name(source: Source) -> str:
    return "the DataFrame" if isinstance(source, pd.DataFrame) else os.fspath(source)


def read_chunks(
    source: Source, columns: Columns, reading: ReadOptions = DEFAULT_READING, chunk_rows: int = 100_000
) -> Iterator[pd.DataFrame]:
    """The wanted columns that exist, with "" for an empty cell. The index is each row's line, from 1."""
    name = source_name(source)
    if isinstance(source, pd.DataFrame):
        chunks = frame_chunks(source, name, columns, reading, chunk_rows)
    else:
        chunks = _file_chunks(name, columns, reading, chunk_rows)
    for chunk in chunks:
        table = chunk.drop(columns=ROW_NUMBER)
        for column, cells in table.items():
            if len(too_long := cells[cells.str.len() > MAX_FIELD_CHARS]):
                raise InputError(f"{locate(name, too_long)}: {column!r} is {TOO_LONG}")
        yield chunk if columns.numbered else table


def read_header(
    name: str, reading: ReadOptions = DEFAULT_READING, familiar: Collection[str] = ()
) -> list[str]:
    """The columns that `read_chunks` can be asked for: column_1 and so on if the file has no header.

    Folded `familiar` names tell a header from a title or a row.
    """
    with _opened(name, reading) as table:
        names = [cell.strip() for cell in table.names(familiar) if cell.strip()]
    repeats = Counter(map(fold, names))
    return [name for name in names if repeats[fold(name)] == 1]


def _file_chunks(
    name: str, columns: Columns, reading: ReadOptions, chunk_rows: int
) -> Iterator[pd.DataFrame]:
    with _opened(name, reading) as table:
        yield from table.chunks(columns, chunk_rows)


@contextmanager
def _opened(name: str, reading: ReadOptions) -> Iterator[Table]:
    with open_bytes(name) as file:
        signature = file.read(4)
        file.seek(0)
        if signature in _WORKBOOK_SIGNATURES:
            yield WorkbookTable(file, name, reading)
            return
        if signature == b"PAR1":
            yield ParquetTable(file, name, reading)
            return
        try:
            stream = io.TextIOWrapper(file, reading.encoding)
        except LookupError:
            raise InputError(
                f"{name}: unknown encoding {reading.encoding!r}. Try utf-16 or cp1252."
            ) from None
        try:
            text = TextFile(stream, name)
            yield JsonTable(text) if is_json(text.head) else DelimitedTable(text, reading)
        except UnicodeDecodeError:
            # The decoder works in blocks, so its error has no line.
            stream.seek(0)
            stream.reconfigure(errors="replace")
            line = next((number for number, line in enumerate(stream, 1) if "\ufffd" in line), 1)
            raise InputError(
                f"{name}, line {line}: not {reading.encoding} text. "
                "Save it as UTF-8, or set `encoding` (such as cp1252 or utf-16)."
            ) from None
