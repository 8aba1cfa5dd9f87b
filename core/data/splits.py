"""Divide every task's rows into train, dev and holdout, so that no example or group is on two sides.

The tasks are divided together because they share an encoder: a sentence in one task's train would leak into
another's holdout. Nothing here depends on the order of rows or tasks, or on a label in any holdout.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tunesemble.core.config.sources import Size, Split
from tunesemble.core.config.task import DataRules
from tunesemble.core.data import format_1
from tunesemble.core.data.copies import NearCopies
from tunesemble.core.data.examples import group_names, join_near_copies, stable_hash
from tunesemble.core.data.stratify import stratified_places
from tunesemble.core.errors import InputError

AUTO_SHARE = {"holdout": 0.10, "dev": 0.15}
# `auto` stops at 5,000 rows, where an accuracy's 95% interval is within 1.4 points, or later if the rarest
# class needs that to reach 200 rows, where its recall's is within 7.
AUTO_CAP_ROWS = 5_000
AUTO_CAP_ROWS_PER_CLASS = 200
MIN_ROWS = {"train": 10, "dev": 5, "holdout": 2}
MIN_GROUPS = 2  # for dev to be cut into folds, and for the holdout's score to have an interval


@dataclass
class TaskSplit:
    """One task's rows by role. It starts with the user's own files; `divide` adds the missing roles."""

    by_class: Callable[[pd.DataFrame], pd.DataFrame]  # rows, once for each class that they have
    rows: dict[str, pd.DataFrame]
    dropped: list[dict[str, str | int]] = field(default_factory=list)

    def drop(self, role: str, unwanted: pd.Series, why: str) -> None:
        if unwanted.any():
            self.rows[role] = self.rows[role][~unwanted]
            self.dropped.append({"split": role, "rows": int(unwanted.sum()), "why": why})

    def classes(self, role: str) -> pd.DataFrame:
        return self.by_class(self.rows[role][["label", "group_hash"]])

    def drop_seen(self, *roles: str) -> None:
        for role in filter(self.rows.__contains__, roles):
            self.drop(
                role, self.rows[role]["seen"], "an earlier model learned from them or was chosen on them"
            )

    def set_aside(self, role: str, chosen: pd.Series) -> None:
        train = self.rows["train"]
        self.rows[role], self.rows["train"] = train[chosen], train[~chosen]


def divide(tasks: Mapping[str, TaskSplit], split: Split, near: NearCopies, rules: DataRules) -> None:
    _number_groups(tasks.values(), split.seed)
    for task in tasks.values():
        task.drop_seen("holdout", "dev")
    # The user's own files come first, so that setting rows aside never takes any from them.
    _drop_copies(tasks.values(), of="holdout", from_roles=("dev", "train"))
    _drop_copies(tasks.values(), of="dev", from_roles=("train",))
    if rules > 1:
        _group_near_copies(tasks.values(), near, split.seed)
    seen = _spread_seen(tasks.values())
    totals = {name: len(task.rows["train"]) for name, task in tasks.items()}
    for role, size in (("holdout", split.holdout), ("dev", split.dev)):
        lacking = {name: task for name, task in tasks.items() if role not in task.rows}
        wanted = {name: _row_count(size, role, totals[name], name) for name in lacking}
        wanted = {name: _within_unseen(wanted[name], task, role, name) for name, task in lacking.items()}
        timed = {name: task for name, task in lacking.items() if "time" in task.rows["train"]}
        for name, task in timed.items():
            _set_aside_latest(task, name, role, wanted[name], capped=size == "auto")
            task.drop_seen(role)
            del lacking[name]
        # The other tasks follow these, for the groups that they share with them.
        latest, earlier = (
            [group_hash for task in timed.values() for group_hash in task.rows[r]["group_hash"].tolist()]
            for r in (role, "train")
        )
        queues = (
            _holdout_queues(lacking) if role == "holdout" else _dev_queues(lacking, tasks.values(), rules)
        )
        queues = {name: queue[~queue.index.isin(seen)] for name, queue in queues.items()}
        chosen = _choose(queues, wanted, latest, earlier)
        if size == "auto":
            # The cap reads labels only outside the uncapped choice, and then chooses within it.
            for name, task in lacking.items():
                wanted[name] = min(wanted[name], _cap(task, task.rows["train"]["group_hash"].isin(chosen)))
            queues = {name: queue[queue.index.isin(chosen)] for name, queue in queues.items()}
            chosen = _choose(queues, wanted, latest, earlier)
        for task in lacking.values():
            task.set_aside(role, task.rows["train"]["group_hash"].isin(chosen))
        _drop_copies(tasks.values(), of=role, from_roles=("train",))
        for name, task in timed.items():
            _refuse_lasting_groups(task, name)


def _number_groups(tasks: Collection[TaskSplit], seed: int) -> None:
    """Give each row a seeded `group_hash`, which both names its group and orders the groups."""
    # An example that has a group in one task has it in all, even those without the column.
    grouped = pd.concat(
        rows.loc[rows["group"] != "", ["example", "group"]] for task in tasks for rows in task.rows.values()
    )
    known = grouped.sort_values("group").drop_duplicates("example").set_index("example")["group"]
    for task in tasks:
        for rows in task.rows.values():
            inherited = known.reindex(rows["example"], fill_value="").set_axis(rows.index)
            rows["group"] = rows["group"].where(rows["group"] != "", inherited)
            rows["group_hash"] = _group_hashes(rows, seed)


def _group_hashes(rows: pd.DataFrame, seed: int) -> np.ndarray:
    return stable_hash(f"{seed}:{group}" for group in group_names(rows))


def _group_near_copies(tasks: Collection[TaskSplit], near: NearCopies, seed: int) -> None:
    """Within each role of the user's files. Between them near copies stay, as the user divided them."""
    for role in MIN_ROWS:
        if not (given := [task for task in tasks if role in task.rows]):
            continue
        frames = [task.rows[role] for task in given]
        classes = [task.classes(role)["label"].nunique() for task in given]
        join_near_copies(frames, near, classes)
        for rows in frames:
            moved = rows["cluster"] != rows["example"]
            rows.loc[moved, "group_hash"] = _group_hashes(rows[moved], seed)


def _drop_copies(tasks: Collection[TaskSplit], of: str, from_roles: tuple[str, ...]) -> None:
    guarded = [task.rows[of][["example", "group_hash"]] for task in tasks if of in task.rows]
    if not guarded:
        return
    taken = pd.concat(guarded)
    for task in tasks:
        for role in filter(task.rows.__contains__, from_roles):
            copies = task.rows[role]["example"].isin(taken["example"])
            task.drop(role, copies, f"the same example is in a {of} set")
            for cause, is_named in (("the same group", True), ("a near copy", False)):
                rows = task.rows[role]
                related = rows["group_hash"].isin(taken["group_hash"]) & ((rows["group"] != "") == is_named)
                task.drop(role, related, f"{cause} is in a {of} set")


def _row_count(size: Size, role: str, total: int, name: str) -> int:
    if size == "auto":
        return max(round(AUTO_SHARE[role] * total), MIN_ROWS[role])
    if size >= total > 0:
        raise InputError(f"split.{role}: cannot set aside {size} of the {total} training rows of {name}")
    return max(round(size * total), 1) if 0 < size < 1 else int(size)


def _spread_seen(tasks: Collection[TaskSplit]) -> pd.Series:
    """A group stays together, so one seen row makes all of it seen. Returns those groups' hashes."""
    trains = [task.rows["train"] for task in tasks]
    groups = pd.concat(train.loc[train["seen"], "group_hash"] for train in trains)
    for task, train in zip(tasks, trains, strict=True):
        task.rows["train"] = train.assign(seen=train["group_hash"].isin(groups))
    return groups


def _within_unseen(wanted: int, task: TaskSplit, role: str, name: str) -> int:
    """The holdout, dev and train each get a share of the unseen rows, or what is new could not be learnt."""
    seen = task.rows["train"]["seen"]
    if not wanted or not seen.any():
        return wanted
    share = _count_new(task.rows["train"]) // (3 if role == "holdout" and "dev" not in task.rows else 2)
    if share < MIN_ROWS[role]:
        raise InputError(
            f"tasks.{name}: too few new rows for {role}. An earlier model learned from or was chosen on "
            f"{seen.sum():,} of the {len(seen):,} rows, or on their near copies or groups. Add new rows, or "
            "start afresh: without --from, and without an export as the encoder."
        )
    return min(wanted, share)


def _count_new(train: pd.DataFrame) -> int:
    """The unseen rows that a split can reach. One by time cannot reach those strewn over the past."""
    unseen = ~train["seen"]
    if "time" in train:
        # Going back in time, the new period lasts while unseen rows are commoner than they are overall.
        excess = (unseen - unseen.mean()).groupby(train["time"]).sum()[::-1].cumsum()
        unseen &= train["time"] >= excess.idxmax()
    return int(unseen.sum())


def _set_aside_latest(task: TaskSplit, name: str, role: str, wanted: int, capped: bool) -> None:
    """Equal times stay together. Earlier rows of the same example or group are dropped afterwards."""
    train = task.rows["train"]
    from_each_time = train.loc[train["time"] > 0, "time"].value_counts().sort_index(ascending=False).cumsum()
    # The earliest time is left for train, and the next for a dev that is still to come.
    counts = from_each_time.iloc[: -2 if role == "holdout" and "dev" not in task.rows else -1]
    if wanted and counts.empty:
        raise InputError(
            f"tasks.{name}.time: too few different times for {role} to be later than train. "
            "Use a finer column, or remove `time`."
        )

    def latest(rows: int) -> pd.Series:
        # Nearest by ratio: for 100 rows, 500 serve better than 3.
        return train["time"] >= ((counts / rows).map(math.log).abs().idxmin() if rows else math.inf)

    chosen = latest(wanted)
    if capped:
        chosen = latest(min(wanted, _cap(task, chosen)))
    if role == "dev":
        # A class that began in dev's period could not be learnt, so train gets its earlier half.
        each = task.by_class(train[["label", "time"]].assign(late=chosen))
        late = each[each["late"] & ~each["label"].isin(each.loc[~each["late"], "label"])]
        earlier = late["time"] <= late.groupby("label")["time"].transform("median")
        chosen[late.index[earlier].unique()] = False
    task.set_aside(role, chosen)


def _refuse_lasting_groups(task: TaskSplit, name: str) -> None:
    """Groups that go on through time, such as regular customers, leave little of the past to learn from."""
    lost = sum(int(d["rows"]) for d in task.dropped if d["split"] == "train" and "group" in str(d["why"]))
    if lost > len(task.rows["train"]):
        raise InputError(
            f"tasks.{name}: {lost:,} earlier rows would be dropped, since their groups are also among the "
            "latest. If the model will meet the same groups again, remove `group`; to score it on new "
            "groups, remove `time`."
        )


def _cap(task: TaskSplit, chosen: pd.Series) -> int:
    rows = task.rows["train"].loc[~chosen, ["label"]]
    if (labels := task.by_class(rows)["label"]).empty:
        return AUTO_CAP_ROWS
    return max(AUTO_CAP_ROWS, math.ceil(AUTO_CAP_ROWS_PER_CLASS * len(rows) / labels.value_counts().min()))


# A *queue* is a task's groups in the order in which they are set aside: row counts, indexed by group_hash.


def _holdout_queues(tasks: Mapping[str, TaskSplit]) -> dict[str, pd.Series]:
    return {name: task.rows["train"].groupby("group_hash").size() for name, task in tasks.items()}


def _dev_queues(
    tasks: Mapping[str, TaskSplit], every_task: Collection[TaskSplit], rules: DataRules
) -> dict[str, pd.Series]:
    """Unlike the holdout, dev may look at labels: classes are spread evenly, and each stays in train."""
    last_of_a_class = [
        group_hash
        for task in every_task
        for group_hash in task.classes("train").groupby("label")["group_hash"].max().tolist()
    ]
    queues = _holdout_queues(tasks)
    trains = {name: rows for name, task in tasks.items() if len(rows := task.classes("train"))}
    if rules == 1:
        queues = format_1.dev_queues(queues, trains)
    else:
        places = stratified_places(trains, last_of_a_class)
        for name, queue in queues.items():
            # A group that only regression tasks have is placed by its hash.
            place = places.reindex(queue.index).fillna(queue.index.to_series() / 2.0**64)
            queues[name] = queue.iloc[place.to_numpy().argsort(kind="stable")]
    return {name: queue[~queue.index.isin(last_of_a_class)] for name, queue in queues.items()}


def _choose(
    queues: Mapping[str, pd.Series], wanted: Mapping[str, int], aside: list[int], kept: list[int]
) -> list[int]:
    """The group hashes to set aside, such that each task gets as near its wanted rows as groups allow.

    Other tasks have already set some groups `aside`, and `kept` others.
    """
    chosen, settled = [*aside], [*aside, *kept]
    # A task counts what smaller tasks chose, and takes other groups of theirs only as a last resort.
    for name in sorted(queues, key=lambda name: (queues[name].sum(), name)):
        queue = queues[name]
        taken, shared = queue.index.isin(chosen), queue.index.isin(settled)
        missing = wanted[name] - queue[taken].sum()
        waiting = pd.concat([queue[~shared], queue[shared & ~taken]])
        picked = []
        for group_hash, rows in zip(waiting.index.tolist(), waiting.tolist(), strict=True):
            if missing <= 0:
                break
            if rows < 2 * missing:  # it brings the count nearer
                picked.append(group_hash)
                missing -= rows
        if wanted[name] and (short := MIN_GROUPS - len(picked) - taken.sum()) > 0:
            picked += waiting[~waiting.index.isin(picked)].nsmallest(short).index.tolist()
        chosen += picked
        settled += queue.index.tolist()
    return chosen
