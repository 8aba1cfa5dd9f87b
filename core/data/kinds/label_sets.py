"""Multi-label tasks. A parsed label is class keys joined by |, and an encoded one their indices likewise."""

import json
from collections.abc import Collection

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds.base import LabelReader, refuse_constant, refuse_too_many
from tunesemble.core.data.kinds.cells import flags_as_lists, listed_names, names_in
from tunesemble.core.data.labels import class_key, name_classes, refuse_other_labels
from tunesemble.core.data.missing import ALSO_WORDS, MARKS, SENTINELS, WRITTEN_BY_PROGRAMS
from tunesemble.core.data.multilabel import find_separator
from tunesemble.core.data.tables import locate
from tunesemble.core.errors import InputError
from tunesemble.core.texts import JOINER, joined_names


class LabelSets(LabelReader):
    holds_lists = True

    def written(self, table: pd.DataFrame, task: Task, name: str) -> pd.Series:
        if isinstance(task.label, str):
            return table[task.label]
        return flags_as_lists(table[list(task.label)], task.missing or (), name)

    def settle(self, task: Task, written: pd.Series, name: str) -> Task:
        cells = written.unique().tolist()
        lists = {cell: names for cell in cells if (names := listed_names(cell)) is not None}
        if isinstance(task.label, str):
            _refuse_flags(written, lists, name)
            # Lists have [] for none of the labels, which leaves a blank to mean that nobody looked.
            blank_is_missing = bool(lists)
        else:
            used = {label for names in lists.values() for label in names}
            if unused := [column for column in task.label if column not in used]:
                raise InputError(f"{name}: {unused[0]!r} is 1 in no row. Remove that column from `label`.")
            blank_is_missing = "[]" in lists
        missing = task.missing
        if missing is None:
            _refuse_marks(written, WRITTEN_BY_PROGRAMS, name)
            missing = tuple(sorted(MARKS - ALSO_WORDS - SENTINELS))
        if blank_is_missing:
            missing = tuple(sorted({"", *missing}))
        separator = task.separator or find_separator([cell for cell in cells if cell not in lists])
        return task.model_copy(update={"missing": missing, "separator": separator})

    def refuse_new_marks(self, written: pd.Series, train: pd.Series, task: Task, name: str) -> None:
        _refuse_marks(written, task.missing or (), name)

    def parse(self, written: pd.Series, task: Task, missing: Collection[str], name: str) -> pd.Series:
        parsed = {}
        for cell in written.unique():
            keys = {_key(label) for label in _names(cell, task)}
            if any(JOINER in key for key in keys):
                raise InputError(
                    f"{locate(name, written[written == cell])}: a label in {cell[:60]!r} holds {JOINER}, "
                    f"which joins the labels of a prediction. Rename it, or check `separator`."
                )
            parsed[cell] = None if class_key(cell) in missing else JOINER.join(sorted(keys))
        return written.map(parsed).astype("str")

    def names(self, written: pd.Series, task: Task) -> tuple[str, ...]:
        names = {cell: _names(cell, task) for cell in written.unique()}
        each = pd.Series([label for cell in written.tolist() for label in names[cell]], dtype="str")
        return name_classes(each, keep_commas=True)

    def describe(self, task: Task, train: pd.DataFrame, name: str) -> Task:
        refuse_constant(task, train, name, "labels that vary")
        classes = self.names(train["written"], task)
        if len(classes) < 2:
            raise InputError(
                f"{name}: the only label left for training is {classes[0]!r}, and multilabel needs two or "
                "more. Check `separator`, or use kind: classification."
            )
        if not isinstance(task.label, str):
            present = set(map(_key, classes))
            classes = tuple(column for column in task.label if _key(column) in present)
        counts = self.by_class(train[["label"]])["label"].value_counts()
        refuse_too_many(len(classes), counts.sum(), task, train, name, "is `separator` wrong")
        # Half a row either way keeps the log odds finite for a label that every row has.
        shares = tuple(float((counts[_key(label)] + 0.5) / (len(train) + 1)) for label in classes)
        return task.model_copy(update={"classes": classes, "shares": shares})

    def by_class(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A row with no labels is of the class "", so that splits spread those too."""
        return rows.assign(label=rows["label"].str.split(JOINER, regex=False)).explode("label")

    def refuse_other_labels(self, rows: pd.DataFrame, known: Collection[str], task: Task, name: str) -> None:
        each = self.by_class(rows.loc[rows["label"] != "", ["label"]])
        refuse_other_labels(each.assign(written=each["label"]), list(known), name, keep_commas=True)

    def encode(self, parsed: pd.Series, task: Task) -> pd.Series:
        """Each label that the task lacks gets the index after its last."""
        indices = {_key(label): index for index, label in enumerate(task.classes)}

        def encoded(keys: str) -> str:
            found = sorted(indices.get(key, len(indices)) for key in keys.split(JOINER) if key)
            return JOINER.join(map(str, found))

        return parsed.map({keys: encoded(keys) for keys in parsed.unique()}).astype("str")

    def has_unknown(self, encoded: pd.Series, task: Task) -> pd.Series:
        return encoded.str.contains(rf"\b{len(task.classes)}$")

    def without_unknown(self, encoded: pd.Series, task: Task) -> pd.Series:
        return encoded.str.replace(rf"(?:\|?\b{len(task.classes)})+$", "", regex=True)

    def to_array(self, encoded: pd.Series, task: Task) -> np.ndarray:
        """Where rows have labels that the task lacks, a further column counts them."""
        codes, sets = pd.factorize(encoded)
        distinct = np.zeros((len(sets), len(task.classes) + 1), np.uint8)
        for row, indices in zip(distinct, sets.tolist(), strict=True):
            for index in filter(None, indices.split(JOINER)):
                row[int(index)] = min(int(row[int(index)]) + 1, 255)
        return (distinct if distinct[:, -1].any() else distinct[:, :-1])[codes]

    def to_bytes(self, encoded: pd.Series) -> bytes:
        return ",".join(encoded.tolist()).encode()

    def facts(self, encoded: dict[str, pd.Series], task: Task) -> dict[str, dict]:
        counts = {role: self.to_array(labels, task).sum(0).tolist() for role, labels in encoded.items()}
        balance = {role: dict(zip(task.classes, n, strict=True)) for role, n in counts.items()}
        facts: dict[str, dict] = {"balance": balance}
        if "" not in (task.missing or ()):  # These may be blanks that were never labelled.
            facts["empty_sets"] = {role: int((labels == "").sum()) for role, labels in encoded.items()}
        return facts


def joined_labels(task: Task, flags: np.ndarray) -> pd.Series:
    """The names of each row's labels, from [rows, labels]."""
    return pd.Series(joined_names(task.classes, flags), dtype="str")


def _key(label: str) -> str:
    return class_key(label, keep_commas=True)


def _names(cell: str, task: Task) -> list[str]:
    return names_in(cell, task.separator or JOINER)


def _refuse_flags(written: pd.Series, lists: dict[str, list[str]], name: str) -> None:
    """[0, 1, 0, 0] would be read as the labels 0 and 1."""
    for cell, names in lists.items():
        if len(names) > 2 and set(map(_key, names)) <= {"0", "1", "true", "false"}:
            raise InputError(
                f"{locate(name, written[written == cell])}: {cell[:60]!r} looks like a 0 or 1 for each "
                "label. List the labels that a row has instead, or give each label a column."
            )


def _refuse_marks(written: pd.Series, missing: Collection[str], name: str) -> None:
    """A word such as "none" may be a label like any other. A dash or "n/a" is none."""
    doubtful = [cell for cell in written.unique() if class_key(cell) in MARKS - ALSO_WORDS - set(missing)]
    if doubtful:
        marks = json.dumps(sorted({cell.strip() for cell in doubtful}), ensure_ascii=False)
        raise InputError(
            f"{locate(name, written[written == doubtful[0]])}: {doubtful[0].strip()!r} may mean that the row "
            f"was not labelled, or that it has none of the labels. Set `missing: {marks}` to skip such rows, "
            "make the cells blank if they have none, or set `missing: []` to keep it as a label."
        )
