"""DataFrames and Parquet files, whose rows and columns are beyond doubt."""

from collections.abc import Collection, Iterator
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables.columns import ROW_NUMBER, Columns, is_positional, locate, not_one_value


def frame_chunks(
    frame: pd.DataFrame, name: str, columns: Columns, reading: ReadOptions, chunk_rows: int
) -> Iterator[pd.DataFrame]:
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame])
    positions = _positions([str(column) for column in frame.columns], name, columns, reading)
    for start in range(0, len(frame), chunk_rows):
        rows = frame.iloc[start : start + chunk_rows].reset_index(drop=True)
        yield _as_strings({column: rows.iloc[:, i] for column, i in positions.items()}, name, start + 1)


class ParquetTable:
    def __init__(self, file: BinaryIO, name: str, reading: ReadOptions) -> None:
        self.file = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        self.name, self.reading = name, reading

    def names(self, familiar: Collection[str]) -> list[str]:
        return [field.name for field in self.file.schema_arrow if not pa.types.is_nested(field.type)]

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        header = self.file.schema_arrow.names
        stored = {c: header[i] for c, i in _positions(header, self.name, columns, self.reading).items()}
        first_row = 1
        for batch in self.file.iter_batches(chunk_rows, columns=sorted(set(stored.values()))):
            batch.validate(full=True)
            # As floats, whole numbers beside a null would turn the id 7 into 7.0.
            rows = batch.replace_schema_metadata().to_pandas(integer_object_nulls=True)
            yield _as_strings({column: rows[key] for column, key in stored.items()}, self.name, first_row)
            first_row += len(rows)


def _positions(header: list[str], name: str, columns: Columns, reading: ReadOptions) -> dict[str, int]:
    # pandas numbers the columns of a file that has no header.
    is_unnamed = all(map(str.isdigit, header)) or reading.header is not None
    if is_positional(columns.required) and is_unnamed and not set(columns.required) <= set(header):
        return columns.find_by_position(len(header), name)
    return columns.find(header, name)


def _as_strings(columns: dict[str, pd.Series], name: str, first_row: int) -> pd.DataFrame:
    chunk = pd.DataFrame(columns)
    chunk.index = pd.RangeIndex(first_row, first_row + len(chunk), name="row")
    for column, cells in chunk.items():
        if cells.dtype == object and len(nested := cells[cells.map(pd.api.types.is_list_like)]):
            raise not_one_value(locate(name, nested), column)
    return chunk.astype("str").fillna("").assign(**{ROW_NUMBER: chunk.index})
