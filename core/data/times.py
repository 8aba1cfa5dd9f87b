"""Reads a task's `time` column. Only the order of its values matters."""

import pandas as pd

from tunesemble.core.data.labels import MISSING_MARKS
from tunesemble.core.data.tables.columns import locate
from tunesemble.core.errors import InputError

_NO_TIME = MISSING_MARKS | {"", "nat"}
_YEAR = r"(?:19|20)\d\d"
_YEAR_LAST = r"^(?:[^\W\d]+,? )?(\d{1,2})[-/. ] ?(\d{1,2})[-/. ] ?(\d{4}|\d\d)(?!\d)"
_ADVICE = "Save the column as year-month-day, such as 2025-03-31 or 2025-03-31 14:05."


def rank_times(written: pd.Series, column: str, name: str) -> pd.Series:
    """Each row's place in time from 1, shared by equal times. A row without a time has 0."""
    cells = written.str.strip()
    cells = cells[~cells.str.casefold().isin(_NO_TIME)]
    if 2 * len(cells) <= len(written):
        raise InputError(
            f"{name}: only {len(cells):,} of {len(written):,} rows have a time in {column!r}, "
            "too few to split by. Fill in the others, or remove `time`."
        )
    times = pd.to_numeric(cells, errors="coerce")

    def refuse(faulty: pd.Series, why: str) -> None:
        if faulty.any():
            found = cells[faulty]
            raise InputError(f"{locate(name, found)}: {found.iloc[0][:40]!r} in {column!r} {why}. {_ADVICE}")

    if times.notna().mean() > 0.5:
        refuse(times.isna(), "is not a number, as most times there are")
        year_last = cells.str.fullmatch(rf"\d{{1,4}}\.?{_YEAR}")
        if year_last.all() and not cells.str.fullmatch(rf"{_YEAR}[01]\d(?:\d\d)?").all():
            refuse(year_last, "seems to end with its year, so as a number it would be out of order")
        if times.between(1e9, 4e9).any():
            refuse(times.between(1e12, 4e12), "seems to count milliseconds, where other rows count seconds")
    else:
        # Left to itself, pandas would choose between day and month row by row, and make up a missing year.
        first, second, year = (part for _, part in cells.str.extract(_YEAR_LAST).items())
        day_first, month_first, is_short = first.astype(float) > 12, second.astype(float) > 12, year.notna()
        refuse(~is_short & ~cells.str.contains(r"\d{4}"), "is not a date with a four-digit year")
        if is_short.any():
            refuse(~is_short, f"is not written like {cells[is_short].iloc[0][:40]!r}")
            if not month_first.any():
                refuse(year.str.len() == 2, "has a two-digit year, which could be mistaken for the day")
                refuse(is_short & (not day_first.any()), "could have the day or the month first")
            else:
                refuse(day_first, f"has the day first, unlike {cells[month_first].iloc[0][:40]!r}")
        times = pd.to_datetime(cells, format="mixed", dayfirst=day_first.any(), utc=True, errors="coerce")
        refuse(times.isna(), "is not a date or a time")
    return times.rank(method="dense").reindex(written.index, fill_value=0).astype(int)
