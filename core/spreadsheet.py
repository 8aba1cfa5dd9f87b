"""Keeps text as text in a CSV, which people open in spreadsheets and print on terminals."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
# What a terminal obeys: control characters other than tab and line feed, and overrides of text direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def mark_formula(text: str) -> str:
    """A leading apostrophe keeps a text from being evaluated."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def map_texts(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """Changes every header and text cell. Columns of numbers, however many, are not looked at."""

    def changed(cell: Any) -> Any:
        return change(cell) if isinstance(cell, str) else cell

    result = table.copy(deep=False)
    for name, cells in table.select_dtypes(exclude=["number", "bool"]).items():
        result[name] = cells.map(changed)
    return result.rename(columns=changed)
