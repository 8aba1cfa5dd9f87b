"""DataFrames and Parquet files, whose rows and columns are beyond doubt."""

from collections.abc import Collection, Iterator
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pandas.api.types import is_list_like

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables.columns import ROW_NUMBER, Columns, is_positional, list_as_text


def frame_chunks(
    frame: pd.DataFrame, name: str, columns: Columns, reading: ReadOptions, chunk_rows: int
) -> Iterator[pd.DataFrame]:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    positions = _positions([str(column) for column in frame.columns], name, columns, reading)
    for start in range(0, len(frame), chunk_rows):
        rows = frame.iloc[start : start + chunk_rows].reset_index(drop=True)
        cells = {column: rows.iloc[:, i] for column, i in positions.items()}
        yield _as_strings(cells, columns, name, start + 1)


class ParquetTable:
    def __init__(self, file: BinaryIO, name: str, reading: ReadOptions) -> None:
        self.file = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        self.name, self.reading = name, reading

    def names(self, familiar: Collection[str]) -> list[str]:
        return [field.name for field in self.file.schema_arrow if _is_plain(field.type)]

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        header = self.file.schema_arrow.names
        stored = {c: header[i] for c, i in _positions(header, self.name, columns, self.reading).items()}
        first_row = 1
        for batch in self.file.iter_batches(chunk_rows, columns=sorted(set(stored.values()))):
            batch.validate(full=True)
            # As floats, whole numbers beside a null would turn the id 7 into 7.0.
            rows = batch.replace_schema_metadata().to_pandas(integer_object_nulls=True)
            cells = {column: rows[key] for column, key in stored.items()}
            yield _as_strings(cells, columns, self.name, first_row)
            first_row += len(rows)


def _is_plain(kind: pa.DataType) -> bool:
    """Lists of fractions, such as embeddings, name no labels."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return not (pa.types.is_nested(kind.value_type) or pa.types.is_floating(kind.value_type))
    return not pa.types.is_nested(kind)


def _positions(header: list[str], name: str, columns: Columns, reading: ReadOptions) -> dict[str, int]:
    # pandas numbers the columns of a file that has no header.
    is_unnamed = all(map(str.isdigit, header)) or reading.header is not None
    if is_positional(columns.required) and is_unnamed and not set(columns.required) <= set(header):
        return columns.find_by_position(len(header), name)
    return columns.find(header, name)


def _as_strings(wanted: dict[str, pd.Series], columns: Columns, name: str, first_row: int) -> pd.DataFrame:
    chunk = pd.DataFrame(wanted)
    chunk.index = pd.RangeIndex(first_row, first_row + len(chunk), name="row")
    for column, cells in chunk.items():
        if cells.dtype.kind == "O" and not isinstance(cells.dtype, pd.StringDtype):
            values = [
                list_as_text(cell, column, columns, f"{name}, row {row}") if is_list_like(cell) else cell
                for row, cell in cells.items()
            ]
            chunk[column] = pd.Series(values, chunk.index, object)
    return chunk.astype("str").fillna("").assign(**{ROW_NUMBER: chunk.index})
