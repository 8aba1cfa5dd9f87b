"""Texts on their way to a model, and labels on their way back. It needs NumPy alone."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tunesemble.core.errors import InputError

TEXT_COLUMNS = ("text_a", "text_b")
MAX_FIELD_CHARS = 1_000_000
TOO_LONG = f"over the limit of {MAX_FIELD_CHARS:,} characters"
JOINER = "|"  # between the labels of a multi-label prediction
_SURROGATE = re.compile(r"[\ud800-\udfff]")

# An examples frame, or a dict with an array for each of its text columns.
type Texts = Any


def text_columns(examples: Texts) -> list[Any]:
    """Each can be sliced by position, and has `tolist`."""
    return [examples[column] for column in TEXT_COLUMNS if column in examples]


def clean_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))


def read_texts(items: Iterable[Any], task: str, count: int) -> dict[str, np.ndarray]:
    """From a caller's texts, or pairs of them if `count` is 2."""
    is_table = hasattr(items, "columns")  # Its items would be the columns' names.
    if is_table or isinstance(items, str | bytes | Mapping | set) or not isinstance(items, Iterable):
        raise InputError(f"Give a list of texts, not a {type(items).__name__}.")
    rows = [[item] if isinstance(item, str) else item for item in items]
    for number, row in enumerate(rows, 1):
        if not (
            hasattr(row, "__len__")
            and not isinstance(row, Mapping | set)
            and len(row) == count
            and all(isinstance(text, str) for text in row)
        ):
            expected = "a pair of texts" if count == 2 else "one text"
            raise InputError(
                f"Item {number}: {task!r} takes {expected} for each prediction, not {row!r:.80}."
            )
        if max(map(len, row)) > MAX_FIELD_CHARS:
            raise InputError(f"Item {number} is {TOO_LONG}")
        if any(map(_SURROGATE.search, row)):
            raise InputError(f"Item {number} is not valid Unicode: it has half of a surrogate pair.")
    table = np.array([[clean_text(text) for text in row] for row in rows], object).reshape(-1, count)
    return dict(zip(TEXT_COLUMNS, table.T, strict=False))


def joined_names(classes: Sequence[str], flags: np.ndarray) -> list[str]:
    """The names of each row's labels, from [rows, labels]. Only those that are set cost any time."""
    rows, labels = flags.nonzero()
    names = [classes[label] for label in labels.tolist()]
    ends = np.bincount(rows, minlength=len(flags)).cumsum()
    return [JOINER.join(names[start:end]) for start, end in pairwise([0, *ends.tolist()])]
