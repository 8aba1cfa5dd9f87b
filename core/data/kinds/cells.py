"""The ways in which a row's set of labels is written: a list, joined names, or a column for each."""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import pandas as pd

from tunesemble.core.data.labels import class_key
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError

YES = frozenset({"1", "true", "yes", "y", "t", "x"})
NO = frozenset({"0", "false", "no", "n", "f"})

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# As JSON, Python and PostgreSQL write lists, and as NumPy does, without commas.
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:{_QUOTED}\s*(?:,\s*)?)*[\])}}]", re.DOTALL)
_BARE_LIST = re.compile(r"\[([^\[\]]*)\]|\{([^{}]*)\}")


def listed_names(cell: str) -> list[str] | None:
    """None unless the cell is a list in brackets."""
    cell = cell.strip()
    if _QUOTED_LIST.fullmatch(cell):
        return [_unquoted(item) for item in re.findall(_QUOTED, cell, re.DOTALL)]
    if bare := _BARE_LIST.fullmatch(cell):
        inside = bare[1] or bare[2] or ""
        if re.fullmatch(r"[-0-9.\s]+", inside):
            return inside.split()
        items = re.findall(rf"\s*({_QUOTED}|[^,]+)", inside)
        return [_unquoted(item) if re.fullmatch(_QUOTED, item) else item for item in items]
    return None


def _unquoted(item: str) -> str:
    for read in (json.loads, ast.literal_eval) if "\\" in item else ():
        with suppress(ValueError, SyntaxError):
            return read(item).encode(errors="replace").decode()
    return item[1:-1]


def names_in(cell: str, separator: str) -> list[str]:
    listed = listed_names(cell)
    return [name for part in (cell.split(separator) if listed is None else listed) if (name := part.strip())]


def flags_as_lists(table: pd.DataFrame, missing: Collection[str], name: str) -> pd.Series:
    """Each row's columns that say yes, as a JSON list; or else the mark of a row that is not labelled.

    In a row without any 0, a blank means no, as people fill in spreadsheets. Beside a 0 it means unknown.
    """
    keys = table.apply(lambda cells: cells.map({cell: class_key(cell) for cell in cells.unique()}))
    yes, no, blank = keys.isin(YES), keys.isin(NO), keys == ""
    unknown = (~yes & ~no & ~blank) | blank.mul(no.any(axis=1), axis=0)
    for column in table:
        if len(bad := table.loc[unknown[column] & ~keys[column].isin(missing), column]):
            cell = bad.iloc[0].strip()[:60]
            raise InputError(
                f"{locate(name, bad)}: {column!r} is {repr(cell) if cell else 'blank'}, where 0 or 1 is "
                f"expected. Correct it, or add {json.dumps(cell, ensure_ascii=False)} to `missing` to skip "
                "such rows."
            )
    names = table.columns.to_numpy(object)
    lists = pd.Series([_as_list(names[row].tolist()) for row in yes.to_numpy()], table.index, dtype="str")
    marks = table.to_numpy()[range(len(table)), unknown.to_numpy().argmax(1)]
    return lists.mask(unknown.any(axis=1) | blank.all(axis=1), marks)


def _as_list(names: Sequence[str]) -> str:
    return json.dumps(names, ensure_ascii=False)
