"""The columns that a caller wants, and what every format's reader offers."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.errors import InputError, nearest

ROW_NUMBER = "\0row"  # a column that no user's can be mistaken for


@dataclass(frozen=True)
class Columns:
    required: Sequence[str]
    optional: Sequence[str] = ()
    numbered: bool = False  # whether to add the column ROW_NUMBER
    lists: Collection[str] = ()  # those in which a cell may be a list, which is read as its JSON

    def find(self, header: Sequence[str], where: str, advice: str = "") -> dict[str, int]:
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
                raise InputError(f"{where}: no column {name!r}. {nearest(name, names)} {advice}".strip())
        return positions

    def find_by_position(self, width: int, where: str) -> dict[str, int]:
        """Where there are no names to go by: column_2 is the second, and other names stand in their order."""
        if is_positional(self.required):
            if missing := set(map(fold, self.required)) - set(positional_names(width)):
                raise InputError(
                    f"{where}: no column {min(missing)!r}, as there are only {width}. Put the columns where "
                    f"they were in training, or add a header that names them {', '.join(self.required)}."
                )
            return self.find(positional_names(width), where)
        if width != len(self.required):
            raise InputError(
                f"{where}: with no header, it is unclear which of {width} columns hold "
                f"{', '.join(self.required)}. Add a header, or in a study file name the columns by position: "
                "column_1, column_2 and so on."
            )
        return {name: place for place, name in enumerate(self.required)}


class Table(Protocol):
    def names(self, familiar: Collection[str]) -> list[str]:
        """The columns that hold single values, or short lists of them."""

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        """The wanted columns that exist, and ROW_NUMBER. The index is each row's place, for messages."""


def positional_names(width: int) -> list[str]:
    return [f"column_{place}" for place in range(1, width + 1)]


def is_positional(names: Iterable[str]) -> bool:
    return all(re.fullmatch("column_[1-9][0-9]*", fold(name)) for name in names)


def locate(name: str, rows: pd.Series) -> str:
    """Where the first of `rows` is, for a message: "train.csv, line 7"."""
    return f"{name}, {rows.index.name} {rows.index[0]}"


def is_flat_list(cell: Any) -> bool:
    is_list = pd.api.types.is_list_like
    return is_list(cell) and not isinstance(cell, Mapping) and not any(map(is_list, cell))


def list_as_text(cell: Any, column: str, columns: Columns, where: str) -> str:
    """For a cell that is a list or an object."""
    if column not in columns.lists:
        raise InputError(f"{where}: {column!r} holds a list or an object, not one text or number")
    if not is_flat_list(cell):
        raise InputError(f"{where}: {column!r} holds an object or nested lists, not a list of labels")
    names = [str(item) for item in cell if not pd.isna(item)]
    return json.dumps(sorted(names) if isinstance(cell, Set) else names, ensure_ascii=False)
