"""Turn a table into examples that are known by their content, never by their position.

An *examples frame* has these columns:

    key             str, unique in the frame: a hash of the row's text and group, and a duplicate's number
    id              str, as written, or else the row's number from 1
    text_a, text_b  str; text_b for pairs only
    label           int64 index into Task.classes, or float64; absent when unlabelled
    group           str: what never crosses a split, fold or resample

*Rows* are the form before the classes are known. They are indexed by line, their `label` is a class key or a
float, and they also have the label as `written` and `example`, a hash that near-identical rows share.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from hashlib import blake2b

import numpy as np
import pandas as pd

from tunesemble.core.config.sources import DEFAULT_READING, ReadOptions, fold
from tunesemble.core.config.task import Task
from tunesemble.core.data.labels import (
    MAX_UNKNOWN_SHARE,
    class_indices,
    class_key,
    parse_labels,
    unknown_class,
)
from tunesemble.core.data.tables import ROW_NUMBER, Columns, Source, read_chunks, source_name
from tunesemble.core.errors import InputError

__all__ = ["Source", "read_labelled", "stream_unlabelled"]

CHUNK_ROWS = 20_000  # are predicted at a time
TEXT_COLUMNS = ("text_a", "text_b")


def read_labelled(
    source: Source, task: Task, reading: ReadOptions | str = DEFAULT_READING
) -> tuple[pd.DataFrame, int, int]:
    """The examples in file order, and the counts left out: blank rows, and rows of unknown classes."""
    reading = ReadOptions(reading) if isinstance(reading, str) else reading
    rows = read_rows(source, task, reading, labelled=True)
    rows, skipped = drop_blank(rows, source_name(source))
    unknown = class_indices(rows["label"], task.classes).isna() & bool(task.classes)
    if unknown.mean() > MAX_UNKNOWN_SHARE:
        raise unknown_class(rows.loc[unknown, "written"], task.classes, source_name(source))
    return to_examples(rows[~unknown], task), len(skipped), int(unknown.sum())


def stream_unlabelled(
    source: Source, task: Task, reading: ReadOptions | str = DEFAULT_READING, chunk_rows: int = CHUNK_ROWS
) -> Iterator[pd.DataFrame]:
    """The id and text of every row, in input order, at most `chunk_rows` at a time."""
    reading = ReadOptions(reading) if isinstance(reading, str) else reading
    columns = Columns(task.text, [task.id] if task.id else [], numbered=True)
    for table in read_chunks(source, columns, reading, chunk_rows):
        yield _ids_and_texts(table, task).reset_index(drop=True)


def read_rows(
    source: Source, task: Task, reading: ReadOptions, *, labelled: bool, require: Iterable[str | None] = ()
) -> pd.DataFrame:
    """Every row of `source`. The id and group columns are optional unless named in `require`."""
    name = source_name(source)
    required = [*task.text, *([task.label] if labelled else []), *filter(None, require)]
    optional = list(filter(None, (task.id, task.group)))
    chunks = list(read_chunks(source, Columns(required, optional, numbered=True), reading))
    if not chunks:
        raise InputError(f"{name}: there are no rows below the header")
    table = pd.concat(chunks)
    rows = _ids_and_texts(table, task)
    folded = zip(*(map(fold, rows[column].tolist()) for column in _text_columns(task)), strict=True)
    rows["example"] = stable_hash("\t".join(sorted(texts)) for texts in folded)
    rows["group"] = ""
    if task.group in table:
        rows["group"] = table[task.group].map(
            {group: class_key(group) for group in table[task.group].unique()}
        )
    rows["given_id"] = table.get(task.id, "")
    if labelled:
        rows["written"] = table[task.label]
        rows["label"] = parse_labels(table[task.label], task.kind, name)
    return rows


def drop_blank(rows: pd.DataFrame, name: str) -> tuple[pd.DataFrame, pd.Index]:
    """The rows that have a label and some text, and the lines of the others, such as a row of totals."""
    labelled = rows["label"].notna()
    usable = labelled & (rows.filter(TEXT_COLUMNS) != "").any(axis=1)
    if not usable.any():
        raise InputError(f"{name}: every {'labelled text' if labelled.any() else 'label'} is blank")
    return rows[usable], rows.index[~usable]


def group_names(rows: pd.DataFrame) -> list[str]:
    """A row without a group forms one with its duplicates."""
    pairs = zip(rows["group"].tolist(), rows["example"].tolist(), strict=True)
    return [group or f"{example:016x}" for group, example in pairs]


def to_examples(rows: pd.DataFrame, task: Task) -> pd.DataFrame:
    rows = rows.reset_index(drop=True)
    examples = rows[["id", *_text_columns(task)]]
    if "label" in rows:
        labels = rows["label"]
        examples["label"] = class_indices(labels, task.classes).astype("int64") if task.classes else labels
    examples["group"] = pd.array(group_names(rows), dtype="str")
    content = zip(*(rows[column].tolist() for column in (*_text_columns(task), "group")), strict=True)
    rows["content"] = stable_hash(map("\0".join, content))
    # Exact duplicates are numbered by id, or failing that by label, so that file order plays no part.
    duplicates = rows[rows["content"].duplicated(keep=False)].filter(["content", "given_id", "label"])
    numbers = duplicates.sort_values(list(duplicates)).groupby("content").cumcount()
    pairs = zip(rows["content"].tolist(), numbers.reindex(rows.index, fill_value=0).tolist(), strict=True)
    examples.insert(0, "key", pd.array([f"{digest:016x}-{n}" for digest, n in pairs], dtype="str"))
    return examples


def stable_hash(texts: Iterable[str]) -> np.ndarray:
    """One uint64 for each text, the same on every machine and in every release."""
    return np.frombuffer(b"".join(blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def _text_columns(task: Task) -> tuple[str, ...]:
    return TEXT_COLUMNS[: len(task.text)]


def _ids_and_texts(table: pd.DataFrame, task: Task) -> pd.DataFrame:
    ids = table[task.id] if task.id in table else table[ROW_NUMBER]
    columns = {"id": ids}
    for column, name in zip(TEXT_COLUMNS, task.text, strict=False):
        texts = table[name].tolist()
        columns[column] = [unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n")) for text in texts]
    return pd.DataFrame(columns, index=table.index).astype("str")
