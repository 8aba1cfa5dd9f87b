"""For `init`: columns that give a row several labels."""

import re

import pandas as pd

from tunesemble.core.data.kinds.cells import NO, YES, listed_names
from tunesemble.core.data.labels import class_key
from tunesemble.core.data.multilabel import has_lists

MOST_FLAG_SPELLINGS = 6


def are_lists(cells: pd.Series) -> bool:
    """Whether every cell is a list in brackets. Cells such as [deleted] are not enough."""
    if not len(cells) or not cells.str.match(r"[\[({]").all():
        return False
    lists = [listed_names(cell) for cell in cells.unique()]
    is_certain = cells.str.match(r""".['"]""").any() or any(len(names or ()) != 1 for names in lists)
    return None not in lists and bool(is_certain)


def are_joined(cells: pd.Series) -> bool:
    """Numbers with commas may be decimals, which the contents alone cannot settle."""
    distinct = cells.unique().tolist()
    return bool(re.search(r"[^\W\d]|[|;]", "".join(distinct))) and has_lists(distinct)


def is_flag(counts: pd.Series) -> bool:
    """From the counts of a column's values that are not blank."""
    if len(counts) > MOST_FLAG_SPELLINGS:
        return False
    keys = set(map(class_key, counts.index))
    return keys <= YES | NO and bool(keys & YES)
