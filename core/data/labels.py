"""Turn labels as people write them into classes and numbers."""

import re
from collections.abc import Collection, Sequence

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.config.task import Task
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError, nearest

# Among numbers these mean "no label". Among words they are classes: NA may be North America.
MISSING_MARKS = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "?"})
# Of a scored file's rows. New classes make up a tail; more than this suggest another set of labels.
MAX_UNKNOWN_SHARE = 0.25
# The same where a class is absent that should have rows, as when it was renamed or the codes are shifted.
MAX_UNKNOWN_SHARE_IF_RENAMED = 0.08

# No leading zeros, and 1.10 keeps its zero: as classes those are codes, not quantities.
_CLASS_NUMBER = re.compile(r"\+?(-?(?:0|[1-9][0-9]*))(?:[.,]0+|[.,]([0-9]+))?")
_NUMBER = r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_MAYBE_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_LABEL_ADVICE = (
    "Correct it, list it under `missing` if it means no label, "
    "or use kind: classification if the labels are classes."
)


def class_key(label: str, keep_commas: bool = False) -> str:
    """Equal for every spelling of one class: "1" for 1.0, and "good" for " Good"."""
    key = fold(label)
    if keep_commas and "," in key:
        return key
    number = _CLASS_NUMBER.fullmatch(key.replace("\N{MINUS SIGN}", "-"))
    return ".".join(filter(None, number.groups())) if number else key


def are_numbers(keys: Collection[str]) -> bool:
    return len(keys) > 0 and all(map(_CLASS_NUMBER.fullmatch, keys))


def parse_classes(written: pd.Series, missing: Collection[str], name: str, keep_commas: bool) -> pd.Series:
    """Class keys, and NaN where a label is blank or its key is in `missing`."""
    keys = {label: class_key(label, keep_commas) for label in written.unique()}
    for label, key in keys.items():
        if re.fullmatch(_MAYBE_THOUSANDS, label.strip()) and key.lstrip("-").isdecimal() and key in keys:
            raise InputError(
                f"{locate(name, written[written == label])}: the label {label!r} may be the class {key!r} "
                "or a thousand times that. Write it without the separator."
            )
    parsed = written.map(keys)
    return parsed.mask(parsed.isin({"", *missing}))


def parse_numbers(
    written: pd.Series, missing: Collection[str], name: str, what: str = "label", advice: str = _LABEL_ADVICE
) -> pd.Series:
    cells = written.str.strip().str.replace("\N{MINUS SIGN}", "-")
    blank = {"", *MISSING_MARKS, *missing}
    cells = cells[~cells.isin([cell for cell in cells.unique().tolist() if class_key(cell) in blank])]
    numbers = cells.where(cells.str.fullmatch(_NUMBER)).str.replace(",", ".").astype("float64")
    if len(bad := cells[~(numbers.abs() < 1e38)]):  # training is in float32
        raise InputError(
            f"{locate(name, bad)}: the {what} {bad.iloc[0][:60]!r} is not a plain finite number. {advice}"
        )
    # 1,234 is a decimal only if another label shows that commas are; 1.234 is unless they are.
    doubtful = cells.str.fullmatch(_MAYBE_THOUSANDS)
    comma, point = cells.str.contains(",", regex=False), cells.str.contains(".", regex=False)
    ambiguous = cells[doubtful & (point if (comma & ~doubtful).any() else comma)]
    if len(ambiguous):
        raise InputError(
            f"{locate(name, ambiguous)}: the {what} {ambiguous.iloc[0]!r} may be a decimal or thousands. "
            f"Write every {what} with a decimal point and no thousands separator."
        )
    return numbers.reindex(written.index) + 0.0  # -0.0 becomes 0.0


def name_classes(written: pd.Series, keep_commas: bool = False) -> tuple[str, ...]:
    """Numbers in order, then words, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in sorted(written.str.strip().value_counts().items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(class_key(label, keep_commas), " ".join(label.split()))
    numbers = [key for key in spellings if _CLASS_NUMBER.fullmatch(key) and "," not in key]
    numbers.sort(key=lambda key: (float(key), key))
    return (*numbers, *(spellings[key] for key in sorted(spellings.keys() - set(numbers))))


def class_indices(keys: pd.Series, task: Task) -> pd.Series:
    """A class that the task lacks gets the index after its last, which no model predicts."""
    indices = {class_key(name, task.single_label): index for index, name in enumerate(task.classes)}
    return keys.map(indices).fillna(len(task.classes)).astype("int64")


def refuse_other_labels(rows: pd.DataFrame, classes: Sequence[str], name: str, keep_commas: bool) -> None:
    """Raises if a file to be scored plainly has another set of labels than `classes`."""
    known = {class_key(each, keep_commas) for each in classes}
    unknown = rows.loc[~rows["label"].isin(known), "written"]
    lacks_a_class = len(rows) >= 5 * len(known) and not known <= set(rows["label"].unique())
    if len(unknown) > len(rows) * (MAX_UNKNOWN_SHARE_IF_RENAMED if lacks_a_class else MAX_UNKNOWN_SHARE):
        label = unknown.iloc[0].strip()[:60]
        raise InputError(
            f"{locate(name, unknown)}: the class {label!r} is not in the training data, and with "
            f"{len(unknown):,} of {len(rows):,} rows in such classes, the file seems to have another set of "
            f"labels. {nearest(label, classes[:50])}"
        )
