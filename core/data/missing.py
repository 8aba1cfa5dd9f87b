"""Which labels mean "no label". The training file decides, once, for every file that the task ever reads."""

import json
from collections.abc import Collection, Sequence

import pandas as pd

from tunesemble.core.config.task import Kind
from tunesemble.core.data.labels import MISSING_MARKS, are_numbers, class_key
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError

SENTINELS = frozenset({"-1", "-9", "-99", "-100", "-999", "-9999"})
SIGNS = frozenset({"--", "---", "??", "???", ".", "..", "...", "_", "__", "\N{EN DASH}", "\N{EM DASH}"})
PHRASES = frozenset({"n.a.", "unlabeled", "unlabelled", "not labeled", "not labelled", "no label"})
CLASS_LIKE = frozenset({"none", "unknown", "missing"})  # may be a class even among numbers
ALSO_WORDS = CLASS_LIKE | {"na"}  # North America
MARKS = MISSING_MARKS | SENTINELS | SIGNS | PHRASES | ALSO_WORDS
WRITTEN_BY_PROGRAMS = frozenset({"nan", "<na>", "#n/a", "\\n"})
RARE_SHARE = 0.05
MOST_UNRATED_SHARE = 0.15  # among numbers, if the mark is also rarer than the average class


class AmbiguousMarks(InputError):
    """`marks` is the value of `missing` under which none of them is a label."""

    def __init__(self, message: str, marks: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.marks = list(marks)


def missing_marks(written: pd.Series, kind: Kind, name: str) -> tuple[str, ...]:
    """For a task without `missing`, from its training labels. Raises if a mark could be read either way."""
    spellings = written.value_counts().rename_axis("label").reset_index()
    spellings["key"] = spellings["label"].map(class_key)
    counts = spellings[spellings["key"] != ""].groupby("key")["count"].sum()
    present = MARKS.intersection(counts.index)
    others = counts.drop(list(present))
    if kind == "regression":
        # Only a number can be mistaken for a score, and only in training can it be told from one.
        doubtful = {mark for mark in present & SENTINELS if _is_sentinel(mark, counts, others)}
        blank = set(MARKS - SENTINELS)
    else:
        readings = {mark: _is_blank(mark, counts, others) for mark in MARKS}
        doubtful = {mark for mark in present if readings[mark] is None}
        blank = {mark for mark in MARKS if readings[mark]}
    if doubtful:
        raise _ambiguous(written, doubtful, blank, kind, name)
    return tuple(sorted(blank))


def refuse_new_sentinels(
    written: pd.Series, train: pd.Series, blank: Collection[str], kind: Kind, name: str
) -> None:
    """For a dev or holdout file, whose -1 the `train` labels say nothing about."""
    doubtful = SENTINELS.intersection(map(class_key, written.unique()))
    if doubtful and _none_negative(set(map(class_key, train.unique())) - set(blank)):
        raise _ambiguous(pd.concat([written, train]), doubtful, blank, kind, name)


def likely_missing(train: pd.Series, scored: Sequence[pd.Series], kind: Kind) -> list[str] | None:
    """The value of `missing` to propose, or None if these labels need none."""
    try:
        blank = missing_marks(train, kind, "")
        for written in scored:
            refuse_new_sentinels(written, train, blank, kind, "")
    except AmbiguousMarks as doubt:
        shares = train.str.strip().value_counts(normalize=True)
        # A "None" that is as common as a class more often is one.
        return [m for m in doubt.marks if class_key(m) not in CLASS_LIKE or shares.get(m, 0) < RARE_SHARE]
    return None


def _ambiguous(
    written: pd.Series, doubtful: Collection[str], blank: Collection[str], kind: Kind, name: str
) -> AmbiguousMarks:
    keys = written.map({label: class_key(label) for label in written.unique()})
    rows = written[keys.isin(doubtful)]
    named = keys.isin([*doubtful, *blank]) & ~keys.duplicated()
    marks = sorted(written[named].str.strip())
    noun = "a class" if kind == "classification" else "a score"
    return AmbiguousMarks(
        f"{locate(name, rows)}: the label {rows.iloc[0].strip()!r} may be {noun}, or may mean that the row "
        f"has no label (rows in doubt: {len(rows):,}). In the task, set "
        f"`missing: {json.dumps(marks, ensure_ascii=False)}` to skip such rows, "
        f"or `missing: []` to keep it as {noun}.",
        marks,
    )


def _is_blank(mark: str, counts: pd.Series, others: pd.Series) -> bool | None:
    """None if either reading is plausible. `others` counts the classes that are not marks."""
    among_numbers = are_numbers(others.index.tolist())
    if mark not in counts:  # for other files: it is no class, unless it reads like one of these
        return mark not in SENTINELS and (among_numbers or mark not in ALSO_WORDS)
    if among_numbers and mark in WRITTEN_BY_PROGRAMS:
        return True
    if len(others) < 2:  # as with + and -, where without it there would be nothing to learn
        return False
    is_rare = counts[mark] < RARE_SHARE * counts.sum()
    if mark in SENTINELS:
        return None if _is_sentinel(mark, counts, others) else False
    if among_numbers:
        is_minor = counts[mark] < min(MOST_UNRATED_SHARE * counts.sum(), others.mean())
        return True if (is_rare or is_minor) and mark not in CLASS_LIKE else None
    if mark in ALSO_WORDS:
        return None if is_rare and counts[mark] < others.min() else False
    is_one_of_several_signs = _is_sign(mark) and any(map(_is_sign, others.index))
    return False if is_one_of_several_signs else None


def _is_sentinel(mark: str, counts: pd.Series, others: pd.Series) -> bool:
    """Whether a negative number stands apart from the other labels."""
    if len(others) < 2 or not _none_negative(others.index.tolist()):
        return False
    is_scale = mark == "-1" and set(others.index) <= {"0", "0.5", "1"}
    return not is_scale or counts[mark] < 2 * RARE_SHARE * counts.sum()


def _none_negative(keys: Collection[str]) -> bool:
    return not any(key.startswith("-") for key in keys)


def _is_sign(key: str) -> bool:
    return not any(map(str.isalnum, key))
