"""Splits by time. The references are `datetime`'s order and each row's known day."""

import random
from datetime import UTC, datetime, timedelta, timezone
from itertools import combinations

import pandas as pd
import pytest

import tunesemble
from tunesemble.core.config.schema import parse
from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data import splits
from tunesemble.core.data.dataset import ROLES, prepare
from tunesemble.core.data.times import rank_times
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder_setup import describe_rows
from tunesemble.reports.row_notes import row_notes

WRITERS = {
    "iso": datetime.isoformat,
    "offsets": lambda t: t.astimezone(timezone(timedelta(hours=t.minute % 24 - 12))).isoformat(),
    "seconds": lambda t: str(t.timestamp()),
    "nanoseconds": lambda t: f"{t.timestamp():.0f}000000000",
    "american": lambda t: f"{t.month}/{t.day}/{t:%y} {t:%I:%M %p}",
    **{
        pattern: lambda t, pattern=pattern: t.strftime(pattern)
        for pattern in (
            "%Y%m%d%H%M",
            "%Y/%m/%d %H:%M",
            "%d/%m/%Y %H:%M",
            "%a, %d.%m.%Y %H:%M",
            "%b %d, %Y %H:%M",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%a %b %d %H:%M:%S +0000 %Y",
        )
    },
}


def ranks(cells):
    return rank_times(pd.Series(cells, dtype="str").rename_axis("line"), "when", "f.csv").tolist()


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_times_keep_their_order_however_they_are_written(write):
    start, rng = datetime(2023, 11, 1, tzinfo=UTC), random.Random(0)
    times = [start + timedelta(minutes=n) for n in rng.sample(range(200_000), 150)]
    expected = [sorted(times).index(time) + 1 for time in times]
    assert ranks([*map(write, times), "", "NaT", write(times[0])]) == [*expected, 0, 0, expected[0]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (
            ["01/02/2024", "03/04/2024"],
            "line 0: '01/02/2024' in 'when' could have the day or the month first",
        ),
        (["01/13/2024", "13/01/2024"], "line 1: .* has the day first, unlike '01/13/2024'"),
        (["24-01-31", "24-02-01"], "two-digit year"),
        (["13/01/2024", "2024-02-01"], "line 1: .* is not written like '13/01/2024'"),
        (["Jan 5", "Dec 7"], "four-digit year"),
        (["2024-01-01", "today"], "line 1: .* four-digit year"),
        (["2024-01-01", "2024-02-30"], "line 1: .* is not a date"),
        (["31012024", "1022024"], "end with its year"),
        (["1700000000", "1700000000000"], "milliseconds"),
        (["45000", "45001", "2024-01-01"], "line 2: .* is not a number"),
        (["2024-01-01", "", "null"], "only 1 of 3 rows have a time"),
    ],
)
def test_doubtful_times_are_refused_with_the_cause(cells, cause):
    with pytest.raises(InputError, match=cause):
        ranks(cells)


def table(days, **columns):
    numbers = range(len(days))
    own = {"id": numbers, "text": [f"text {n}" for n in numbers], "label": [n % 2 for n in numbers]}
    return pd.DataFrame(own | {"day": days} | columns)


def source(**keys):
    usual = {"kind": "classification", "text": "text", "label": "label", "id": "id", "time": "day"}
    return parse(TaskSource, usual | {"train": "train"} | keys, "study")


def split_one(frame, split=None, **keys):
    return prepare({"t": source(**keys)}, Split(**split or {}), {"train": frame}).tasks["t"]


def ids(data, role):
    return set(getattr(data, role)["id"].astype(int))


@pytest.mark.parametrize("seed", range(5))
def test_each_split_is_later_than_the_last_and_shares_nothing_with_it(seed):
    rng = random.Random(seed)
    days = [rng.randrange(60) for _ in range(400)]
    frame = table(days, text=[f"text {rng.randrange(900)}" for _ in days])
    frame["thread"] = [f"t{(day + rng.randrange(3)) // 3}-{rng.randrange(4)}" for day in days]
    data = split_one(frame, group="thread")
    parts = [frame.loc[list(ids(data, role))] for role in ROLES]
    for earlier, later in combinations(parts, 2):
        assert earlier["day"].max() < later["day"].min()
        assert not {*earlier["text"], *earlier["thread"]} & {*later["text"], *later["thread"]}
    assert set(parts[-1].index) == set(frame.index[frame["day"] >= parts[-1]["day"].min()])
    assert abs(len(data.holdout) - 40) < 8
    assert sum(map(len, parts)) + sum(drop["rows"] for drop in data.facts["dropped"]) == 400
    assert split_one(frame.sample(frac=1, random_state=1), group="thread").fingerprint == data.fingerprint


def test_undated_rows_train_and_an_earlier_near_copy_is_dropped():
    frame = table([None] * 3 + [*pd.date_range("2024-01-01", periods=97)])
    frame.loc[[5, 99], "text"] = [f"the parcel never came to my {place}" for place in ("home", "office")]
    data = split_one(frame)
    assert (ids(data, "train"), ids(data, "holdout")) == (set(range(75)) - {5}, set(range(90, 100)))
    assert list(row_notes(describe_rows(data))) == [
        "split by time: train from 2024-01-01 to 2024-03-12; dev from 2024-03-13 to 2024-03-27; "
        "holdout from 2024-03-28 to 2024-04-06",
        "3 rows have no time, and stay in train",
        "1 train rows were dropped because a near copy is in a holdout set",
    ]


def test_a_class_that_begins_in_dev_is_learnt_and_one_that_begins_in_the_holdout_counts_as_wrong():
    frame = table(range(100))
    frame.loc[[80, 82, 84, 86, 95], "label"], frame.loc[[97, 98], "label"] = 2, 3
    data = split_one(frame)
    assert ids(data, "train") == {*range(75), 80, 82}
    assert (data.task.classes, data.facts["unknown_classes"]) == (("0", "1", "2"), 2)


def test_sizes_follow_ties_the_cap_and_a_holdout_of_none(monkeypatch):
    data = split_one(table([1] * 40 + [2] * 30 + [3] * 29 + [4]))
    assert (len(data.train), len(data.dev), len(data.holdout)) == (40, 30, 30)
    assert ids(split_one(table(range(100)), {"holdout": 0}), "dev") == set(range(85, 100))
    monkeypatch.setattr(splits, "AUTO_CAP_ROWS", 6)
    assert ids(split_one(table(range(100)), kind="regression"), "holdout") == set(range(94, 100))


def test_a_task_without_times_follows_one_that_has_them():
    tasks = {"timed": source(), "plain": source(time=None, kind="regression")}
    timed, plain = prepare(tasks, Split(), {"train": table(range(100))}).tasks.values()
    assert ids(plain, "holdout") == set(range(90, 100))
    assert all(ids(plain, role) == ids(timed, role) for role in ROLES)


@pytest.mark.parametrize(
    ("frame", "keys", "cause"),
    [
        (table([1, 2] * 50), {}, "too few different times"),
        (table(range(100), who=[n % 7 for n in range(100)]), {"group": "who"}, "remove `group`"),
        (table(range(100)), {"time": "dya"}, "no column 'dya'"),
        (table(range(100)), {"time": "label"}, "also the text or the label"),
        (table(range(100)), {"dev": "a", "holdout": "b"}, "no effect"),
    ],
)
def test_a_split_that_cannot_be_made_names_the_cause(frame, keys, cause):
    with pytest.raises(InputError, match=cause):
        split_one(frame, **keys)


def test_init_suggests_a_column_of_dates(tmp_path):
    frame = table(pd.date_range("2024-01-01", periods=100), text=[f"a text about {n}" for n in range(100)])
    frame.to_csv(tmp_path / "train.csv", index=False)
    tunesemble.init(tmp_path / "train.csv", out=tmp_path / "study.yaml")
    assert '    # time: "day"  #' in (tmp_path / "study.yaml").read_text()
