"""Turn a table into examples that are known by their content, never by their position.

An *examples frame* has these columns:

    key             str, unique in the frame: a hash of the row's text and group, and a duplicate's number
    id              str, as written, or else the row's number from 1
    text_a, text_b  str; text_b for pairs only
    label           int64 index into Task.classes, or one past them for an unknown class; float64 for
                    regression; for multilabel a str of such indices; absent when unlabelled.
                    `kinds.label_array` gives the form that heads and metrics take
    group           str: what never crosses a split, fold or resample
    weight          float32, with a mean of 1 in train; only in a study's splits, if the task has weights

*Rows* are the form before the classes are known. They are indexed by line, and their `label` is a class key
or a float. They also have the label as `written`, the texts' plain `words`, and two hashes: `example`, which
copies share, and `cluster`, which near copies share too once they are joined. The rows of a training file
with times have `written_time` and its rank, `time`. Rows that are being split say whether an earlier model
has `seen` them.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b

import numpy as np
import pandas as pd

from tunesemble.core.config.sources import DEFAULT_READING, ReadOptions, fold
from tunesemble.core.config.task import LATEST_DATA_RULES, DataRules, Task
from tunesemble.core.data import format_1
from tunesemble.core.data.copies import NearCopies, plain_words, without_spaces
from tunesemble.core.data.kinds import READERS
from tunesemble.core.data.labels import class_key
from tunesemble.core.data.tables import ROW_NUMBER, Columns, Source, read_chunks, source_name
from tunesemble.core.errors import InputError
from tunesemble.core.texts import TEXT_COLUMNS, clean_text

__all__ = ["Source", "read_labelled", "stream_unlabelled"]

CHUNK_ROWS = 20_000  # are predicted at a time
# Larger clusters of near copies are templates, or chains of texts whose ends have nothing in common.
MOST_CLUSTERED_EXAMPLES = 30
FEWEST_CLUSTERS, FEWEST_CLUSTERS_PER_CLASS = 30, 3
# Where so many of a file's texts differ only in links or signs, those are what it is about.
MOST_COPIES, MOST_COPIES_SHARE = 50, 0.25


def read_labelled(
    source: Source, task: Task, reading: ReadOptions = DEFAULT_READING
) -> tuple[pd.DataFrame, int, int]:
    """The examples in file order, and two counts: blank rows left out, and rows of unknown classes."""
    rows = read_rows(source, task, reading, labelled=True)
    name, reader = source_name(source), READERS[task.kind]
    missing: Collection[str] | None = task.missing
    if missing is None:  # a task of format 1, whose classes show how its marks were read
        missing = format_1.missing_marks(task.classes) - set(map(class_key, task.classes))
    rows["label"] = reader.parse(rows["written"], task, missing, name)
    rows, skipped = drop_blank(rows, name)
    reader.refuse_other_labels(rows, task.classes, task, name)
    if task.data_rules > 1:
        separate_templates([rows])
        join_near_copies([rows], NearCopies.among([rows]), [len(task.classes)])
    examples = to_examples(rows, task)
    return examples, len(skipped), count_unknown(examples, task)


def count_unknown(examples: pd.DataFrame, task: Task) -> int:
    return int(READERS[task.kind].has_unknown(examples["label"], task).sum())


def stream_unlabelled(
    source: Source, task: Task, reading: ReadOptions = DEFAULT_READING, chunk_rows: int = CHUNK_ROWS
) -> Iterator[pd.DataFrame]:
    """The id and text of every row, in input order, at most `chunk_rows` at a time."""
    columns = Columns(task.text, [task.id] if task.id else [], numbered=True)
    for table in read_chunks(source, columns, reading, chunk_rows):
        yield _ids_and_texts(table, task).reset_index(drop=True)


def read_rows(
    source: Source, task: Task, reading: ReadOptions, *, labelled: bool, require: Iterable[str | None] = ()
) -> pd.DataFrame:
    """Every row of `source`. The id and group columns are optional unless named in `require`."""
    name, reader = source_name(source), READERS[task.kind]
    required = [*task.text, *(task.label_columns if labelled else ()), *filter(None, require)]
    optional = list(filter(None, (task.id, task.group, task.weight)))
    lists = task.label_columns if reader.holds_lists else ()
    chunks = list(read_chunks(source, Columns(required, optional, numbered=True, lists=lists), reading))
    if not chunks:
        raise InputError(f"{name}: there are no rows below the header")
    table = pd.concat(chunks)
    rows = identify(_ids_and_texts(table, task), task.data_rules)
    rows["group"] = ""
    if task.group in table:
        rows["group"] = table[task.group].map(
            {group: class_key(group) for group in table[task.group].unique()}
        )
    rows["given_id"] = table.get(task.id, "")
    if task.time in table:
        rows["written_time"] = table[task.time]
    if task.weight in table:
        rows["written_weight"] = table[task.weight]
    if labelled:
        rows["written"] = reader.written(table, task, name)
    return rows


def identify(rows: pd.DataFrame, rules: DataRules = LATEST_DATA_RULES) -> pd.DataFrame:
    """Adds what the texts determine: `words`, `example` and `cluster`."""
    words = [plain_words(texts) for _, texts in rows.filter(TEXT_COLUMNS).items()]
    example = _example_hashes(map(without_spaces, words)) if rules > 1 else spelling_hashes(rows)
    joined = words[0] + " " + words[1] if len(words) > 1 else words[0]
    return rows.assign(words=joined, example=example, cluster=example)


def _example_hashes(columns: Iterable[list[str]]) -> np.ndarray:
    return stable_hash("\t".join(sorted(texts)) for texts in zip(*columns, strict=True))


def spelling_hashes(rows: pd.DataFrame) -> np.ndarray:
    """Equal for texts that differ only in case and spacing."""
    return _example_hashes(list(map(fold, texts.tolist())) for _, texts in rows.filter(TEXT_COLUMNS).items())


def separate_templates(frames: Collection[pd.DataFrame]) -> None:
    """Undoes an example that has swallowed much of a file, such as "see LINK" in a task about links."""
    templates = []
    for rows in frames:
        sizes = rows["example"].value_counts()
        limit = max(MOST_COPIES, MOST_COPIES_SHARE * len(rows))
        for example in sizes.index[sizes > limit]:
            if len(np.unique(spelling_hashes(rows[rows["example"] == example]))) > limit:
                templates.append(example)
    for rows in frames:
        if (found := rows["example"].isin(templates)).any():
            rows.loc[found, "example"] = rows.loc[found, "cluster"] = spelling_hashes(rows[found])


def join_near_copies(frames: Sequence[pd.DataFrame], near: NearCopies, classes: Sequence[int]) -> None:
    """Gives near copies in these frames one `cluster`. `classes` counts each frame's classes."""
    numbers = near.clusters(MOST_CLUSTERED_EXAMPLES)
    numbers = numbers[numbers.index.isin(pd.concat(rows["example"] for rows in frames))]
    joined = numbers[numbers.duplicated(keep=False)]
    for rows, count in zip(frames, classes, strict=True):
        # Data with about one template to a class could not be split, or only with whole classes set aside.
        own = joined[joined.index.isin(rows["example"])]
        clusters = rows["example"].nunique() - len(own) + own.nunique()
        if clusters < max(FEWEST_CLUSTERS, FEWEST_CLUSTERS_PER_CLASS * count):
            joined = joined[~joined.isin(own)]
    names = joined.index.to_series().groupby(joined.to_numpy()).transform("min")
    for rows in frames:
        found = rows["example"].isin(names.index)
        rows.loc[found, "cluster"] = names.loc[rows.loc[found, "example"]].to_numpy()


def drop_blank(rows: pd.DataFrame, name: str) -> tuple[pd.DataFrame, pd.Index]:
    """The rows that have a label and some text, and the lines of the others, such as a row of totals."""
    labelled = rows["label"].notna()
    usable = labelled & (rows.filter(TEXT_COLUMNS) != "").any(axis=1)
    if not usable.any():
        raise InputError(f"{name}: every {'labelled text' if labelled.any() else 'label'} is blank")
    return rows[usable], rows.index[~usable]


def group_names(rows: pd.DataFrame) -> list[str]:
    """A row without a group forms one with its copies and near copies."""
    pairs = zip(rows["group"].tolist(), rows["cluster"].tolist(), strict=True)
    return [group or f"{cluster:016x}" for group, cluster in pairs]


def to_examples(rows: pd.DataFrame, task: Task) -> pd.DataFrame:
    rows = rows.reset_index(drop=True)
    examples = rows[["id", *_text_columns(task)]]
    if "label" in rows:
        examples["label"] = READERS[task.kind].encode(rows["label"], task)
    if "weight" in rows:
        examples["weight"] = rows["weight"]
    examples["group"] = pd.array(group_names(rows), dtype="str")
    content = zip(*(rows[column].tolist() for column in (*_text_columns(task), "group")), strict=True)
    rows["content"] = stable_hash(map("\0".join, content))
    # Exact duplicates are numbered by id, or failing that by label, so that file order plays no part.
    duplicates = rows[rows["content"].duplicated(keep=False)].filter(
        ["content", "given_id", "label", "weight"]
    )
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
        columns[column] = list(map(clean_text, table[name].tolist()))
    return pd.DataFrame(columns, index=table.index).astype("str")
