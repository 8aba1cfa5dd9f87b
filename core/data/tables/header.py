"""Find a table's header and delimiter among its first lines, or find that it has no header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from tunesemble.core.config.sources import fold
from tunesemble.core.data.tables.columns import Columns, is_positional, positional_names
from tunesemble.core.errors import InputError

DELIMITERS = "\t,;|"
NO_DELIMITER = "\x1f"  # for a file of one column
MOST_TITLE_LINES = 20  # above a header whose names are unknown
COMMON_NAMES = frozenset({"id", "text", "label", "sentence"})


@dataclass(frozen=True)
class Header:
    line: int  # from 1, or 0 if there is none
    delimiter: str
    cells: list[str]  # blank if there is none
    by_position: bool = False  # whether the wanted columns are found by their place rather than their name

    def positions(self, columns: Columns, name: str, unit: str, advice: str = "") -> dict[str, int]:
        if self.by_position:
            return columns.find_by_position(len(self.cells), name)
        return columns.find(self.cells, f"{name}, {unit} {self.line}", advice)

    def title_lines(self, head: list[str]) -> list[int]:
        return [number for number, _ in _filled(head) if number < self.line]

    @property
    def named_width(self) -> int:
        """Without the unnamed columns at the end, which pandas saves as "Unnamed: 2"."""
        named = [n for n, cell in enumerate(self.cells, 1) if not re.fullmatch(r"\s*|Unnamed: \d+", cell)]
        return len(self.cells) if self.by_position else max(named, default=0)


def csv_reader(lines: Iterable[str], delimiter: str, quotes: bool = True) -> Any:
    return csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=delimiter in ",;|",
        strict=True,
    )


def split_line(line: str, delimiter: str) -> list[str] | None:
    """None if the line's quotes do not make sense on their own."""
    try:
        return next(csv_reader([line], delimiter))
    except csv.Error:
        return None


def count_delimiters(line: str, delimiter: str) -> int:
    """A comma or semicolon before a space is taken for punctuation."""
    return line.count(delimiter) - (line.count(f"{delimiter} ") if delimiter in ",;" else 0)


def find_header(
    head: list[str], columns: Columns, has_header: bool | None, name: str, delimiters: str = DELIMITERS
) -> Header:
    """The header that shows the wanted columns. Failing that, the likeliest, so that an error can list it."""
    wanted = set(map(fold, (*columns.required, *columns.optional)))
    likeliest = guess_header(head, wanted | COMMON_NAMES, delimiters)
    if has_header is not False:
        if named := _named_header(head, columns, likeliest, delimiters):
            return named
        if not is_positional(columns.required):
            return likeliest
        if has_header:
            return replace(likeliest, by_position=True)
        if len(COMMON_NAMES & set(map(fold, likeliest.cells))) >= min(2, len(likeliest.cells)):
            raise InputError(
                f"{name}, line {likeliest.line}: this looks like a header, but the task names its columns by "
                "position. Set `header: true` (--header) to skip it, or false (--no-header) to read it."
            )
    lines = [line for _, line in _filled(head)]
    is_split = 2 * sum(count_delimiters(line, likeliest.delimiter) > 0 for line in lines) > len(lines)
    is_one_column = len(columns.required) == 1 and (wanted == {"column_1"} or not is_positional(wanted))
    if is_one_column and not is_split:
        return Header(0, NO_DELIMITER, [""], by_position=True)
    return Header(0, likeliest.delimiter, [""] * len(likeliest.cells), by_position=True)


def _named_header(head: list[str], columns: Columns, likeliest: Header, delimiters: str) -> Header | None:
    required, optional = set(map(fold, columns.required)), set(map(fold, columns.optional))
    for place, (number, line) in enumerate(_filled(head)):
        for delimiter in delimiters:
            cells = split_line(line, delimiter) or line.rstrip("\n").split(delimiter)
            names = {fold(cell[:1000]) for cell in cells} - {""}
            if not required <= names:
                continue
            if len(names) == 1 and likeliest.line > number and required <= set(map(fold, likeliest.cells)):
                continue  # A lone "Review" is a title if "id,review" follows.
            # Further down, a name may be just a row's value, as "text" is in "2,the bill is wrong,text".
            if (
                place == 0
                or (number, cells) == (likeliest.line, likeliest.cells)
                or (len(names & (required | optional)) > 1 and not any(map(str.isdigit, names)))
                or (len(names) == 1 and place == 1 and not head[number - 2].strip(DELIMITERS + " \n"))
            ):
                return Header(number, delimiter if len(cells) > 1 else NO_DELIMITER, cells)
    return None


def guess_header(head: list[str], familiar: Collection[str], delimiters: str = DELIMITERS) -> Header:
    """With no names to look for: the first line that is as wide and as full as the rows below it."""
    lines = _filled(head) or [(1, "")]
    candidates = []
    for delimiter in delimiters:
        # The pieces of a text with line breaks, or with a stray quote, say nothing about the columns.
        rows = [(n, cells) for n, line in lines if len(cells := split_line(line, delimiter) or []) > 1]
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        is_regular = max(Counter(len(cells) for _, cells in rows).values(), default=0) > 0.8 * len(lines)
        for place, (number, cells) in enumerate(rows[:MOST_TITLE_LINES]):
            below = [other for _, other in rows[place + 1 :]]
            fits = not below or fmean(len(other) <= len(cells) for other in below) > 0.8
            is_familiar = len({fold(cell[:1000]) for cell in cells}.intersection(familiar)) > 1
            is_tight = count_delimiters(head[number - 1], delimiter) > 0
            # An index column has no name, but the other columns do.
            is_full = filled[place] >= max(2, median(filled[place:]) - 1)
            if is_full and (is_familiar or (fits and (is_regular or is_tight))):
                splits_most = 2 * len(rows) > len(lines)
                rank = (
                    is_familiar,
                    splits_most,
                    is_regular,
                    is_tight,
                    -number,
                    delimiter == "\t",
                    len(cells),
                )
                candidates.append((rank, Header(number, delimiter, cells)))
    best = max(candidates, key=lambda candidate: candidate[0], default=None)
    number, first = lines[0]
    # The commas in a file of one column come below its header.
    if best is None or (fold(first) in familiar and not best[0][0]):
        return Header(number, NO_DELIMITER, (split_line(first, NO_DELIMITER) or [first.rstrip("\n")])[:1])
    return best[1]


def column_names(
    first: list[str], below: Iterable[list[str]], familiar: Collection[str], has_header: bool | None
) -> list[str]:
    """The cells of a table's first line, or names by position if that line is a row like those below."""
    if has_header is None:
        rows = [row for row in below if row != first]
        columns = [{row[i].strip() for row in rows if len(row) > i} - {""} for i in range(len(first))]
        like_below = [_is_like(cell.strip(), values) for cell, values in zip(first, columns, strict=True)]
        is_named = any(
            fold(cell) in familiar or fold(cell) in COMMON_NAMES
            for cell, like in zip(first, like_below, strict=True)
            if not like
        )
        is_numbered = all(cell.isdigit() for cell in first if cell)  # as pandas writes unnamed columns
        has_header = is_named or is_numbered or not any(like_below)
    return first if has_header else positional_names(len(first))


def _is_like(cell: str, values: set[str]) -> bool:
    """Whether a cell recurs in its column, or is a number near the column's others."""
    try:
        number, numbers = float(cell), [float(value) for value in values]
        spread = max(numbers) - min(numbers)
    except ValueError:
        return cell in values
    return min(numbers) - spread <= number <= max(numbers) + spread


def _filled(head: list[str]) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(head, 1) if line.strip(DELIMITERS + " \n")]
