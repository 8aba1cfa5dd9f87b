"""A table as a CSV that a spreadsheet opens as it is meant."""

import csv
import re
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def as_csv(table: pd.DataFrame) -> bytes:
    texts = {
        name: cells.map(_inert) for name, cells in table.select_dtypes(exclude=["number", "bool"]).items()
    }
    safe = table.assign(**texts).rename(columns=_inert)
    # Excel takes a file without a byte-order mark for the system's legacy encoding.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode("utf-8-sig")


def _inert(cell: Any) -> Any:
    """A leading apostrophe keeps a text from being run as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
