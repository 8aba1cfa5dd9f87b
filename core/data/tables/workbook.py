"""One sheet of an Excel or OpenDocument workbook."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import pandas as pd

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables.columns import Columns
from tunesemble.core.data.tables.header import Header, column_names, find_header, guess_header
from tunesemble.core.data.tables.rows import HEAD_LINES, count_left_out, data_rows, is_empty, to_chunks, warn
from tunesemble.core.errors import InputError, nearest


@dataclass(frozen=True)
class _Sheet:
    name: str
    rows: list[list[str]]  # from A1, all of one width

    @property
    def head(self) -> list[str]:
        """As TSV, in which form headers are looked for."""
        return ["\t".join(map(_quoted, row)) for row in self.rows[:HEAD_LINES]]


class WorkbookTable:
    def __init__(self, file: BinaryIO, name: str, reading: ReadOptions) -> None:
        # Imported here so that serving an export, which is never given a workbook, does not need it.
        from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

        self.name, self.reading = name, reading
        try:
            with CalamineWorkbook.from_filelike(file) as book:
                names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
                if reading.sheet is not None and reading.sheet not in names:
                    raise InputError(f"{name}: no sheet {reading.sheet!r}. {nearest(reading.sheet, names)}")
                grids = {
                    sheet: book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
                    for sheet in (names if reading.sheet is None else [reading.sheet])
                }
        except CalamineError as error:
            raise InputError(
                f"{name}: cannot be read as a workbook: {error}. If it is an archive, unpack it."
            ) from None
        sheets = [_Sheet(sheet, [list(map(_text, row)) for row in grid]) for sheet, grid in grids.items()]
        self.sheets = [sheet for sheet in sheets if not all(map(is_empty, sheet.rows))]
        if not self.sheets:
            raise InputError(f"{name}: the sheet is empty")

    def names(self, familiar: Collection[str]) -> list[str]:
        sheet = self._choose(lambda sheet: len(guess_header(sheet.head, familiar, "\t").cells) > 1)
        line = guess_header(sheet.head, familiar, "\t").line
        return column_names(sheet.rows[line - 1], sheet.rows[line:], familiar, self.reading.header)

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        def has_columns(sheet: _Sheet) -> bool:
            with suppress(InputError):
                return bool(self._header(sheet, columns).positions(columns, self.name, "row"))
            return False

        sheet = self._choose(has_columns)
        header = self._header(sheet, columns)
        positions = header.positions(columns, self.name, "row")
        if others := [
            f"{other.name!r} ({len(other.rows):,} rows)" for other in self.sheets if other != sheet
        ]:
            count_left_out("in other sheets", sum(len(other.rows) for other in self.sheets if other != sheet))
            warn(
                f"{self.name}: read the sheet {sheet.name!r}, and left out those without its columns: "
                f"{', '.join(others)}."
            )
        records = list(enumerate(sheet.rows, 1))[header.line :]
        if beyond := [line for line, cells in records if not is_empty(cells[header.named_width :])]:
            warn(
                f"{self.name}: left out the cells in columns with no name, "
                f"in {len(beyond):,} rows from row {beyond[0]}."
            )
        rows = data_rows(records, header.cells, header.title_lines(sheet.head), self.name, "row")
        return to_chunks(rows, positions, "row", chunk_rows)

    def _header(self, sheet: _Sheet, columns: Columns) -> Header:
        header = find_header(sheet.head, columns, self.reading.header, self.name, "\t")
        return replace(
            header, cells=sheet.rows[header.line - 1] if header.line else [""] * len(sheet.rows[0])
        )

    def _choose(self, suits: Callable[[_Sheet], bool]) -> _Sheet:
        suitable = list(filter(suits, self.sheets)) or self.sheets
        if len(suitable) > 1:
            raise InputError(
                f"{self.name}: any of the sheets {[sheet.name for sheet in suitable]} could be meant. "
                "Name one with `sheet` (--sheet), or copy their rows into one."
            )
        return suitable[0]


def _text(value: Any) -> str:
    """A workbook keeps every number as a float, but shows 7.0 as 7."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if cell.strip() else ""
