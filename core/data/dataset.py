"""From the study file's tasks to checked train, dev, holdout and test examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from itertools import combinations
from typing import Any

import pandas as pd

from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.config.task import LATEST_DATA_RULES, DataRules, Task
from tunesemble.core.data import format_1
from tunesemble.core.data.copies import NearCopies
from tunesemble.core.data.examples import (
    count_unknown,
    drop_blank,
    read_rows,
    separate_templates,
    to_examples,
)
from tunesemble.core.data.kinds import READERS, label_array
from tunesemble.core.data.labels import class_key
from tunesemble.core.data.seen import NOTHING, Record, mark_seen
from tunesemble.core.data.splits import MIN_GROUPS, MIN_ROWS, TaskSplit, divide
from tunesemble.core.data.tables import Source, counting_left_out, source_name
from tunesemble.core.data.times import rank_times
from tunesemble.core.data.weights import describe_weights, parse_weights, scale_weights
from tunesemble.core.errors import InputError
from tunesemble.core.intervals import why_not_measured

ROLES = ("train", "dev", "holdout")
SAMPLE_ROWS = 2_000
LINES_SHOWN = 10


@dataclass(frozen=True)
class TaskData:
    """Examples frames (see `examples`): `test` in file order and without labels, the others sorted by key."""

    task: Task
    train: pd.DataFrame
    dev: pd.DataFrame
    holdout: pd.DataFrame
    test: pd.DataFrame | None
    skipped: int
    fingerprint: dict[str, str]
    facts: dict[str, Any]

    @property
    def sample(self) -> pd.DataFrame:
        """Of train. Rows are sorted by a hash, so the first ones are a fair sample."""
        return self.train.head(SAMPLE_ROWS)


@dataclass(frozen=True)
class Dataset:
    tasks: dict[str, TaskData]
    seen: Record  # what earlier models saw, none of which is in dev or the holdout

    @property
    def definitions(self) -> dict[str, Task]:
        return {name: data.task for name, data in self.tasks.items()}


@dataclass
class _Files:
    """One task's files as the user gave them, by role."""

    task: Task  # as yet without classes or a range
    names: dict[str, str]
    rows: dict[str, pd.DataFrame]
    skipped: dict[str, pd.Series]  # the labels as written, by line
    left_out: dict[str, dict[str, int]]  # what the reader did not take for rows, by reason


def prepare(
    tasks: dict[str, TaskSource],
    split: Split,
    frames: Mapping[str, pd.DataFrame] | None = None,
    rules: DataRules = LATEST_DATA_RULES,
    seen: Record = NOTHING,
) -> Dataset:
    """Read, split and check every task. `frames` holds DataFrames that stand for the sources so named."""
    files = {name: _read(name, source, frames or {}, rules) for name, source in tasks.items()}
    if rules > 1:
        separate_templates([rows for own in files.values() for rows in own.rows.values()])
    divisions = {
        name: TaskSplit(READERS[own.task.kind].by_class, {r: own.rows[r] for r in ROLES if r in own.rows})
        for name, own in files.items()
    }
    labelled = [rows for division in divisions.values() for rows in division.rows.values()]
    mark_seen(labelled, seen)
    near = NearCopies.among(labelled)
    divide(divisions, split, near, rules)
    # The tasks share an encoder, so it may remember a row from any of them.
    like_train = near.of(pd.concat(division.rows["train"]["example"] for division in divisions.values()))
    return Dataset({name: _finish(files[name], divisions[name], like_train) for name in tasks}, seen)


def _read(name: str, given: TaskSource, frames: Mapping[str, pd.DataFrame], rules: DataRules) -> _Files:
    settings = given.model_dump(include=set(Task.model_fields))
    if given.missing is not None:
        settings["missing"] = sorted({class_key(mark, given.single_label) for mark in given.missing})
    task = Task(name=name, data_rules=rules, **settings)
    files = _Files(task, {}, {}, {}, {})
    for role in (*ROLES, "test"):
        if not (path := getattr(given, role)):
            continue
        source: Source = frames.get(path, path)
        files.names[role] = source_name(source)
        labelled = role != "test"
        time, weight = (task.time, task.weight) if role == "train" else (None, None)
        require = (task.id, task.group, time, weight) if labelled else (task.id,)
        try:
            with counting_left_out() as left_out:
                files.rows[role] = read_rows(source, task, given.reading, labelled=labelled, require=require)
            if left_out:
                files.left_out[role] = dict(left_out)
            if labelled:
                _read_labels(files, role, infer_missing=given.missing is None)
            rows = files.rows[role]
            if labelled and task.weight and "written_weight" in rows:
                rows["weight"] = parse_weights(rows["written_weight"], task.weight, files.names[role])
            if time:
                rows["time"] = rank_times(rows["written_time"], time, files.names[role])
        except InputError as error:
            error.args = (f"tasks.{name}.{role}: {error}",)
            raise
    return files


def _read_labels(files: _Files, role: str, infer_missing: bool) -> None:
    """The training file comes first, and settles how the others are read."""
    task, rows, name = files.task, files.rows[role], files.names[role]
    written, reader = rows["written"], READERS[task.kind]
    if task.data_rules > 1 and role == "train":
        task = files.task = reader.settle(task, written, name)
    elif task.data_rules > 1 and infer_missing:
        train = pd.concat([files.rows["train"]["written"], files.skipped["train"]])
        reader.refuse_new_marks(written, train, task, name)
    missing = format_1.missing_marks(written.unique()) if task.missing is None else task.missing
    rows["label"] = reader.parse(written, task, missing, name)
    files.rows[role], lines = drop_blank(rows, name)
    # A row that has a label was skipped for its blank text.
    files.skipped[role] = written.where(rows["label"].isna(), "").loc[lines]


def _finish(files: _Files, division: TaskSplit, like_train: pd.Index) -> TaskData:
    if files.task.weight:
        division.drop("train", division.rows["train"]["weight"] == 0, "their weight is 0")
    _require_rows("train", files, division)
    reader = READERS[files.task.kind]
    task = reader.describe(files.task, division.rows["train"], files.names["train"])
    _settle_unknown_classes(task, files, division)
    _require_rows("dev", files, division)
    if len(division.rows["holdout"]) or any(drop["split"] == "holdout" for drop in division.dropped):
        _require_rows("holdout", files, division)
        if division.rows["holdout"]["group_hash"].nunique() < MIN_GROUPS:
            raise InputError(
                f"{files.names.get('holdout', files.names['train'])}: all holdout rows of {task.name} have "
                "the same text or group, so their score would have no interval. Give more varied rows."
            )
    _require_informative_dev(files, division.rows["dev"])
    if task.weight:
        scale_weights(division.rows)
    examples = {r: to_examples(division.rows[r], task).sort_values("key", ignore_index=True) for r in ROLES}
    examples["dev"]["label"] = reader.without_unknown(examples["dev"]["label"], task)
    return TaskData(
        task,
        **examples,
        test=to_examples(files.rows["test"], task) if "test" in files.rows else None,
        skipped=sum(map(len, files.skipped.values())),
        fingerprint={role: _fingerprint(frame, task) for role, frame in examples.items()},
        facts=_facts(task, files, division, examples, like_train),
    )


def _require_rows(role: str, files: _Files, division: TaskSplit) -> None:
    if (count := len(division.rows[role])) < MIN_ROWS[role]:
        lost = [
            f" {d['rows']} were dropped because {d['why']}." for d in division.dropped if d["split"] == role
        ]
        groups = f" and values of {files.task.group!r}," if files.task.group else ""
        raise InputError(
            f"{files.names.get(role, files.names['train'])}: too few rows. {files.task.name} is left with "
            f"{count} for {role} and needs {MIN_ROWS[role]}.{''.join(lost)} "
            f"Add rows{groups} or change `split`."
        )


def _require_informative_dev(files: _Files, dev: pd.DataFrame) -> None:
    if dev["label"].nunique() < 2:
        fault = f"the label {dev['written'].iloc[0]!r}"
    elif dev["group_hash"].nunique() < MIN_GROUPS:
        fault = "the same text or group"
    else:
        return
    raise InputError(
        f"{files.names.get('dev', files.names['train'])}: all {len(dev)} dev rows of {files.task.name} have "
        f"{fault}, so models cannot be compared. Give more varied rows, or a larger split.dev."
    )


def _settle_unknown_classes(task: Task, files: _Files, division: TaskSplit) -> None:
    """Dev drops such rows, which cannot tell models apart. The holdout keeps them, and they count as wrong.

    Moving them to train instead would let the holdout's labels change what is learnt.
    """
    reader = READERS[task.kind]
    for role in ("dev", "holdout"):
        if role in files.rows and len(division.rows[role]):
            in_file = reader.names(files.rows["train"]["written"], task)
            reader.refuse_other_labels(division.rows[role], in_file, task, files.names[role])
        if role == "dev" or task.data_rules == 1:
            labels = reader.without_unknown(reader.encode(division.rows[role]["label"], task), task)
            division.drop(role, reader.has_unknown(labels, task), "the class has no training rows")


def _fingerprint(examples: pd.DataFrame, task: Task) -> str:
    digest = sha256("\0".join(task.classes).encode())
    digest.update("".join(examples["key"].tolist()).encode())  # keys stand for the text and group
    digest.update(READERS[task.kind].to_bytes(examples["label"]))
    if task.weight:
        digest.update(examples["weight"].to_numpy("<f4").tobytes())
    return digest.hexdigest()[:32]


def _facts(
    task: Task, files: _Files, division: TaskSplit, examples: dict[str, pd.DataFrame], like_train: pd.Index
) -> dict[str, Any]:
    # The holdout's labels stay unseen, even in summary.
    labels = {role: examples[role]["label"] for role in ("train", "dev")}
    facts: dict[str, Any] = READERS[task.kind].facts(labels, task)
    rows = division.rows
    if seen := int(rows["train"]["seen"].sum()):
        facts["seen"] = seen
    if task.weight:
        facts["weights"] = describe_weights(examples["train"])
    if task.time:
        facts["periods"] = {
            role: dated.sort_values(["time", "written_time"])["written_time"].iloc[[0, -1]].tolist()
            for role in ROLES
            if "time" in rows[role] and len(dated := rows[role][rows[role]["time"] > 0])
        }
        facts["undated"] = int((rows["train"]["time"] == 0).sum())
    marks = pd.concat(files.skipped.values()).str.strip().value_counts().sort_index()
    return facts | {
        "duplicates": {role: int(rows[role]["example"].duplicated().sum()) for role in ROLES},
        "conflicts": {r: int((rows[r].groupby("example")["label"].nunique() > 1).sum()) for r in labels},
        "overlaps": {
            f"{a}/{b}": int(files.rows[b]["example"].isin(files.rows[a]["example"]).sum())
            for a, b in combinations(files.rows, 2)
        },
        "near_copies": {role: int(rows[role]["example"].isin(like_train).sum()) for role in ROLES[1:]},
        "unknown_classes": count_unknown(examples["holdout"], task),
        "set_aside": {role: len(rows[role]) for role in ROLES if role not in files.rows},
        "dropped": division.dropped,
        # A reason names no class and gives no count.
        "not_measured": {
            role: why
            for role in ("dev", "holdout")
            if len(held := examples[role])
            and (
                why := why_not_measured(
                    task.metric, label_array(held, task), held["group"], len(task.classes)
                )
            )
        },
        "left_out": files.left_out,
        "skipped_lines": {
            r: labels.index[:LINES_SHOWN].tolist() for r, labels in files.skipped.items() if len(labels)
        },
        "skipped_marks": {mark: int(count) for mark, count in marks.items() if mark},
    }
