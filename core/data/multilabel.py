"""Tells labels that list several classes from class names that merely hold a comma or a slash."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError

SURE_SEPARATORS = ("|", ";", "\n", ",", "\N{IDEOGRAPHIC COMMA}", "\N{FULLWIDTH COMMA}")  # the likeliest first
LIST_SEPARATORS = ("|", ",", ";", "#", "\N{IDEOGRAPHIC COMMA}")
NAME_SEPARATORS = ("/", "+", "&", ":", " ")  # common within one name, so they need more evidence
COMMON_FRACTIONS = {"", "5", "25", "75"}
_QUOTED_LIST = re.compile(r"""[\[({]['"][^'"]+['"], ?['"].+['"][\])}]""")

# Neither a decimal, nor thousands, nor a range.
_LIST_OF_CODES = re.compile(r"[0-9]{1,2}(?:(?:, ?[0-9]{1,2}){2,}|(?:(?:, |; ?)[0-9]{1,2})+)")


def refuse_multilabel(written: pd.Series, name: str) -> None:
    """Each combination would become a class of its own, which no score would reveal."""
    spellings = {fold(label): label for label in written.unique()}
    if lists := _lists(set(spellings) - {""}):
        rows = written[written.isin([spellings[label] for label in lists])]
        raise InputError(
            f"{locate(name, rows)}: the label {rows.iloc[0][:60]!r} looks like a list of classes, and "
            "each combination would become a class. For a multi-label task, set `kind: multilabel`. "
            "If each label is really one class, set `single_label: true` in the task."
        )


def has_lists(cells: Iterable[str]) -> bool:
    return bool(_lists(set(map(fold, cells)) - {""}))


def find_separator(cells: Collection[str]) -> str:
    """For cells that are known to be sets of labels. A mark that is common within names needs evidence."""
    if used := [mark for mark in SURE_SEPARATORS if any(mark in cell for cell in cells)]:
        return used[0]
    labels = set(map(fold, cells)) - {""}
    return next((mark for mark in ("#", *NAME_SEPARATORS) if _joined(labels, mark)), SURE_SEPARATORS[0])


def _lists(labels: set[str]) -> list[str]:
    if quoted := [label for label in labels if _QUOTED_LIST.fullmatch(label)]:
        return quoted
    if codes := [label for label in labels if _LIST_OF_CODES.fullmatch(label)]:
        return codes
    numbers = [label for label in labels if re.fullmatch(r"[0-9]+,[0-9]+", label)]
    if numbers and not _are_decimals(numbers, labels):
        return numbers
    others = labels - set(numbers)
    return next(filter(None, (_joined(others, mark) for mark in LIST_SEPARATORS + NAME_SEPARATORS)), [])


def _are_decimals(numbers: list[str], labels: set[str]) -> bool:
    pairs = [tuple(number.split(",")) for number in numbers]
    wholes, fractions = map(set, zip(*pairs, strict=True))
    has_two_spellings = "0" in labels and any(whole in labels for whole, fraction in pairs if fraction == "0")
    # No list names a class twice or writes it 05, and lists draw both their parts from one set of classes.
    return (
        any(whole == fraction or re.fullmatch(r"0.+|.{3,}", fraction) for whole, fraction in pairs)
        or ({fraction.rstrip("0") for fraction in fractions} <= COMMON_FRACTIONS and not has_two_spellings)
        or ((wholes == {"0"} or len(pairs) > 3) and not fractions & (wholes - {"0"} | labels))
    )


def _joined(labels: set[str], separator: str) -> list[str]:
    """The labels that `separator` joins from other labels' parts, if that is the rule and not a chance."""
    parts = {
        label: [part.strip() for part in re.sub(r"^\[(.*)\]$", r"\1", label).split(separator) if part.strip()]
        for label in labels
    }
    alone = {names[0] for names in parts.values() if len(names) == 1}
    joined = {label: names for label, names in parts.items() if len(set(names)) > 1}
    of_classes = [label for label, names in joined.items() if alone.issuperset(names)]
    if separator in NAME_SEPARATORS:
        return of_classes if len(of_classes) >= max(2, len(joined) / 2) else []
    uses = Counter(name for names in parts.values() for name in set(names))
    recurring = [label for label, names in joined.items() if all(uses[name] > 1 for name in names)]
    # In a hierarchy, such as "billing|refund", each name keeps its place.
    firsts = {joined[label][0] for label in recurring}
    changes_place = any(firsts.intersection(joined[label][1:]) for label in recurring)
    return recurring if (of_classes or changes_place) and len(recurring) >= len(joined) / 2 else []
