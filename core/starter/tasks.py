"""For `init`: the tasks that a folder of tables offers, each proved by reading and splitting it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd

from tunesemble.core.config.schema import parse
from tunesemble.core.config.sources import ReadOptions, Split, TaskSource, fold
from tunesemble.core.config.study import MAX_TASKS
from tunesemble.core.data.dataset import TaskData, prepare
from tunesemble.core.data.missing import likely_missing
from tunesemble.core.data.tables import Columns, read_chunks, read_header
from tunesemble.core.data.times import rank_times
from tunesemble.core.data.weights import parse_weights
from tunesemble.core.errors import InputError
from tunesemble.core.starter.columns import (
    FAMILIAR_NAMES,
    SAMPLE_ROWS,
    Column,
    Guess,
    guess_columns,
)
from tunesemble.core.starter.files import Files, group_files
from tunesemble.core.starter.groups import guess_group

MOST_NAME_BYTES = 70
TIME_NAMES = frozenset({"timestamp", "date", "created"})
WEIGHT_NAMES = frozenset({"weight", "weights"})


@dataclass(frozen=True)
class Candidate:
    source: TaskSource
    guess: Guess
    test_has_labels: bool
    time: str | None  # only suggested, since it changes what the score means
    weight: str | None  # only suggested, since it may be that of a parcel


@dataclass(frozen=True)
class Proposed:
    candidate: Candidate
    data: TaskData


def propose_tasks(data: Path, reading: ReadOptions) -> tuple[dict[str, Proposed], list[str]]:
    """The tasks by name, and why each other file is left out. Raises InputError if there is no task."""
    if not data.exists():
        raise InputError(f"{data}: no such folder")
    groups, skipped = group_files(data)
    candidates: dict[str, Candidate] = {}
    for name, files in groups.items():
        try:
            if len(candidates) == MAX_TASKS:
                raise InputError(f"{files['train']}: a study has at most {MAX_TASKS} tasks")
            candidate = _candidate(files, reading, skipped)
            label = candidate.source.label
            candidates[_task_name(name or (label if isinstance(label, str) else "labels"), candidates)] = (
                candidate
            )
        except InputError as error:
            skipped += [
                str(error),
                *(f"{files[role]}: its training file is skipped" for role in files if role != "train"),
            ]
    if not (prepared := _with_groups({name: each.source for name, each in candidates.items()})):
        for name, each in candidates.items():
            candidates[name] = replace(each, source=each.source.model_copy(update={"group": None}))
        prepared = _those_that_work({name: each.source for name, each in candidates.items()}, skipped)
    if not prepared:
        raise InputError(
            "\n  ".join([f"{data} has no table of labelled texts to propose a task for.", *skipped[:20]])
        )
    return {name: Proposed(candidates[name], task) for name, task in prepared.items()}, skipped


def _candidate(files: Files, reading: ReadOptions, skipped: list[str]) -> Candidate:
    train = str(files["train"])
    header = read_header(train, reading, FAMILIAR_NAMES)
    if len(header) < 2:
        raise InputError(f"{train}: no header row with two or more columns, for the text and its label")
    if not (chunks := list(read_chunks(train, Columns(header, lists=header), reading))):
        raise InputError(f"{train}: there are no rows below the header")
    table = pd.concat(chunks)
    guess = guess_columns(table, train)
    texts, labels = [text.name for text in guess.texts], guess.label_names
    id_ = guess.id.name if guess.id else None
    group = guess_group(table, guess)
    first_rows = {}
    for role, path in files.items():
        optional = list(filter(None, [*labels, id_, group]))
        wanted = Columns(texts if role == "test" else [*texts, *labels], optional, lists=labels)
        try:
            first_rows[role] = next(read_chunks(path, wanted, reading, chunk_rows=100))
        except (InputError, StopIteration) as error:
            skipped.append(str(error) or f"{path}: there are no rows below the header")
    scored = [role for role in ("dev", "holdout") if role in first_rows]
    label, missing = labels[0], None
    if guess.kind != "multilabel":
        others = [pd.concat(read_chunks(files[role], Columns([label]), reading))[label] for role in scored]
        missing = likely_missing(table[label], others, guess.kind)
    settings = {
        "kind": guess.kind,
        "text": texts,
        "label": labels,
        "id": id_ if all(id_ in rows for rows in first_rows.values()) else None,
        "group": group if all(group in first_rows[role] for role in scored) else None,
        "missing": missing,
        **asdict(reading),
        **{role: str(files[role]) for role in first_rows},
    }
    test = first_rows.get("test", {})
    time = None if len(scored) == 2 else _guess_time(table.drop(columns=[*texts, *labels]))
    has_labels = label in test and test[label].nunique() > 1
    return Candidate(
        parse(TaskSource, settings, train),
        guess,
        has_labels,
        time,
        _guess_weight(table.drop(columns=[*texts, *labels])),
    )


def _guess_time(table: pd.DataFrame) -> str | None:
    """The first column of dates, or of numbers that are named as times."""
    for place, name in enumerate(table):
        column = Column.of(name, place, table[name])
        if len(column.counts) > 2 and (not column.is_numeric or column.is_named(TIME_NAMES)):
            with suppress(InputError):
                rank_times(table[name].head(SAMPLE_ROWS), name, name)
                return name
    return None


def _guess_weight(table: pd.DataFrame) -> str | None:
    for place, name in enumerate(table):
        if Column.of(name, place, table[name]).is_named(WEIGHT_NAMES):
            with suppress(InputError):
                parse_weights(table[name].head(SAMPLE_ROWS), name, name)
                return name
    return None


def _task_name(wish: str, taken: dict[str, Candidate]) -> str:
    printable = "".join(char if char.isprintable() else " " for char in wish)
    stem = printable.encode()[:MOST_NAME_BYTES].decode(errors="ignore").strip() or "task"
    names = [stem, *(f"{stem}-{number}" for number in range(2, MAX_TASKS + 2))]
    return next(name for name in names if fold(name) not in set(map(fold, taken)))


def _with_groups(sources: dict[str, TaskSource]) -> dict[str, TaskData]:
    """Empty if there are no groups, or they cost rows, as when a dev file numbers its own from 1 again."""
    if not any(source.group for source in sources.values()):
        return {}
    try:
        prepared = prepare(sources, Split()).tasks
    except InputError:
        return {}
    reasons = [drop["why"] for data in prepared.values() for drop in data.facts["dropped"]]
    return {} if any("group" in why for why in reasons) else prepared


def _those_that_work(sources: dict[str, TaskSource], skipped: list[str]) -> dict[str, TaskData]:
    """Tasks are split together, so one can fail only beside another. Usually none fails."""
    try:
        return prepare(sources, Split()).tasks if sources else {}
    except InputError:
        prepared: dict[str, TaskData] = {}
    for name, source in sources.items():
        try:
            prepared = prepare({known: sources[known] for known in prepared} | {name: source}, Split()).tasks
        except InputError as error:
            skipped.append(f"the task {name!r}: {error}")
    return prepared
