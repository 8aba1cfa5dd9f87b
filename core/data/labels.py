"""Turn labels as people write them into classes and numbers."""

import re
from collections.abc import Sequence

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.config.task import Kind
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError, nearest

# Among numbers these mean "no label". Among words they are classes: NA may be North America.
MISSING_MARKS = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "?"})
# Of a scored file's rows. A long tail has a few unknown classes; more suggest another set of labels.
MAX_UNKNOWN_SHARE = 0.02

# No leading zeros, and 1.10 keeps its zero: as classes those are codes, not quantities.
_CLASS_NUMBER = re.compile(r"\+?(-?(?:0|[1-9][0-9]*))(?:[.,]0+|[.,]([0-9]+))?")
_NUMBER = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_MAYBE_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"


def class_key(label: str) -> str:
    """Equal for every spelling of one class: "1" for 1.0, and "good" for " Good"."""
    key = fold(label)
    number = _CLASS_NUMBER.fullmatch(key.replace("\N{MINUS SIGN}", "-"))
    return ".".join(filter(None, number.groups())) if number else key


def parse_labels(written: pd.Series, kind: Kind, name: str) -> pd.Series:
    """Class keys or floats, missing where a row has no label."""
    if kind == "regression":
        return _parse_numbers(written, name)
    keys = {label: class_key(label) for label in written.unique()}
    for label, key in keys.items():
        if re.fullmatch(_MAYBE_THOUSANDS, label.strip()) and key.lstrip("-").isdecimal() and key in keys:
            raise InputError(
                f"{locate(name, written[written == label])}: the label {label!r} may be the class {key!r} "
                "or a thousand times that. Write it without the separator."
            )
    others = set(keys.values()) - MISSING_MARKS - {""}
    numeric = others and all(map(_CLASS_NUMBER.fullmatch, others))
    parsed = written.map(keys)
    return parsed.mask(parsed.isin({"", *MISSING_MARKS} if numeric else {""}))


def _parse_numbers(written: pd.Series, name: str) -> pd.Series:
    cells = written.str.strip().str.replace("\N{MINUS SIGN}", "-")
    cells = cells[~cells.str.lower().isin({"", *MISSING_MARKS})]
    numbers = cells.where(cells.str.fullmatch(_NUMBER)).str.replace(",", ".").astype("float64")
    if len(bad := cells[~(numbers.abs() < 1e38)]):  # training is in float32
        raise InputError(
            f"{locate(name, bad)}: the label {bad.iloc[0][:60]!r} is not a plain finite number. "
            "Correct it, or use kind: classification if the labels are classes."
        )
    # 1,234 is a decimal only if another label shows that commas are; 1.234 is unless they are.
    doubtful = cells.str.fullmatch(_MAYBE_THOUSANDS)
    comma, point = cells.str.contains(",", regex=False), cells.str.contains(".", regex=False)
    ambiguous = cells[doubtful & (point if (comma & ~doubtful).any() else comma)]
    if len(ambiguous):
        raise InputError(
            f"{locate(name, ambiguous)}: the label {ambiguous.iloc[0]!r} may be a decimal or thousands. "
            "Write every label with a decimal point and no thousands separator."
        )
    return numbers.reindex(written.index) + 0.0  # -0.0 becomes 0.0


def name_classes(written: pd.Series) -> tuple[str, ...]:
    """Numbers in order, then words, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in sorted(written.str.strip().value_counts().items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(class_key(label), " ".join(label.split()))
    numbers = sorted(filter(_CLASS_NUMBER.fullmatch, spellings), key=lambda key: (float(key), key))
    return (*numbers, *(spellings[key] for key in sorted(spellings.keys() - set(numbers))))


def class_indices(keys: pd.Series, classes: Sequence[str]) -> pd.Series:
    """Missing where the class is not one of `classes`."""
    return keys.map({class_key(name): index for index, name in enumerate(classes)})


def unknown_class(written: pd.Series, classes: Sequence[str], name: str) -> InputError:
    """The error for these rows, whose classes the model cannot predict."""
    label = written.iloc[0].strip()[:60]
    return InputError(
        f"{locate(name, written)}: the class {label!r} is not in the training data "
        f"(rows of unknown classes: {len(written)}). {nearest(label, classes[:50])}"
    )
