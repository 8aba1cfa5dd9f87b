"""A table as a CSV that a spreadsheet opens as it is meant."""

import csv

import pandas as pd

from tunesemble.core.spreadsheet import map_texts, mark_formula


def as_csv(table: pd.DataFrame) -> bytes:
    safe = map_texts(table, mark_formula)
    # Excel takes a file without a byte-order mark for the system's legacy encoding.
    return safe.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode("utf-8-sig")
