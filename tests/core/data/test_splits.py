import random
from itertools import combinations

import pandas as pd
import pytest

from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data import splits
from tunesemble.core.data.dataset import ROLES, prepare
from tunesemble.core.errors import InputError


def table(numbers, **columns):
    numbers = list(numbers)
    return pd.DataFrame(
        {"text": [f"text {n}" for n in numbers], "label": [n % 2 for n in numbers], **columns}
    )


def source(train="train", **keys):
    return TaskSource(**{"kind": "classification", "text": "text", "label": "label", "train": train, **keys})


def split_one(frame, group=None, **split):
    return prepare({"t": source(group=group)}, Split(**split), {"train": frame}).tasks["t"]


def sizes(data):
    return [len(getattr(data, role)) for role in ROLES]


def tangled_study(seed):
    """Three tasks that share examples and customers, with duplicates, swapped pairs and a dev file."""
    rng = random.Random(seed)

    def pairs(name, count):
        rows = []
        for number in range(count):
            n = rng.randrange(900)
            texts = [rng.choice([f"left {n}", f"LEFT  {n}"]), f"right {n}"]
            rng.shuffle(texts)
            customer = f"c{n % 150 if rng.random() < 0.9 else rng.randrange(150)}"
            rows.append([f"{name}{number}", *texts, rng.randrange(3), customer, n])
        return pd.DataFrame(rows, columns=["id", "a", "b", "label", "customer", "example"])

    frames = {"x": pairs("x", 300), "y": pairs("y", 200), "z": pairs("z", 250), "z dev": pairs("d", 15)}
    common = {"text": ["a", "b"], "id": "id"}
    tasks = {
        "x": source("x", group="customer", **common),
        "y": source("y", kind="regression", **common),
        "z": source("z", dev="z dev", group="customer", **common),
    }
    return tasks, Split(holdout=rng.choice(["auto", 0.2, 25]), seed=seed), frames


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_no_example_or_group_crosses_a_split_in_any_task(seed):
    tasks, split, frames = tangled_study(seed)
    result = prepare(tasks, split, frames).tasks
    truth = pd.concat(frames.values()).set_index("id")
    for column, names in (("example", "xyz"), ("customer", "xz")):
        sides = [{v for n in names for v in truth.loc[getattr(result[n], r)["id"], column]} for r in ROLES]
        assert all(sides)
        assert not any(one & other for one, other in combinations(sides, 2))
    for name, data in result.items():
        given = sum(len(frame) for key, frame in frames.items() if key.startswith(name))
        assert sum(sizes(data)) + sum(drop["rows"] for drop in data.facts["dropped"]) == given


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_and_tasks_changes_nothing(seed):
    tasks, split, frames = tangled_study(seed)
    shuffled = {name: frame.sample(frac=1, random_state=seed) for name, frame in frames.items()}
    after = prepare(dict(reversed(tasks.items())), split, shuffled).tasks
    for name, before in prepare(tasks, split, frames).tasks.items():
        assert (after[name].task, after[name].fingerprint) == (before.task, before.fingerprint)
        for role in ROLES:
            pd.testing.assert_frame_equal(getattr(after[name], role), getattr(before, role))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_relabelling_the_holdout_changes_nothing_else(seed, monkeypatch):
    monkeypatch.setattr(splits, "AUTO_CAP_ROWS", 10)
    monkeypatch.setattr(splits, "AUTO_CAP_ROWS_PER_CLASS", 6)
    tasks, split, frames = tangled_study(seed)
    before = prepare(tasks, split, frames).tasks
    for name, data in before.items():
        held = frames[name]["id"].isin(data.holdout["id"])
        frames[name].loc[held, "label"] = [99] + [0] * (held.sum() - 1)
    for name, after in prepare(tasks, split, frames).tasks.items():
        assert after.task == before[name].task
        assert after.fingerprint["holdout"] != before[name].fingerprint["holdout"]
        pd.testing.assert_frame_equal(after.train, before[name].train)
        pd.testing.assert_frame_equal(after.dev, before[name].dev)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ({}, [150, 30, 20]),
        ({"dev": 0.25, "holdout": 0}, [150, 50, 0]),
        ({"dev": 7, "holdout": 33}, [160, 7, 33]),
    ],
)
def test_sizes(split, expected):
    assert sizes(split_one(table(range(200)), **split)) == expected


def test_the_seed_changes_the_holdout():
    one, other = (set(split_one(table(range(200)), seed=seed).holdout["key"]) for seed in (0, 1))
    assert len(one & other) < 10


def test_auto_stops_once_the_rarest_class_is_well_measured(monkeypatch):
    monkeypatch.setattr(splits, "AUTO_CAP_ROWS", 50)
    monkeypatch.setattr(splits, "AUTO_CAP_ROWS_PER_CLASS", 10)
    assert sizes(split_one(table(range(2000))))[1:] == [50, 50]
    assert len(split_one(table(range(2000), label=([1] + [0] * 9) * 200)).holdout) == pytest.approx(
        100, abs=5
    )
    assert len(split_one(table(range(2000), label=([1] + [0] * 99) * 20)).holdout) == 200


@pytest.mark.parametrize("seed", range(3))
def test_a_count_is_met_as_nearly_as_groups_allow(seed):
    frame = table(range(300), shop=["giant"] * 200 + [n // 4 for n in range(100)])
    assert sizes(split_one(frame, "shop", holdout=21, dev=23, seed=seed)) == [256, 24, 20]


def test_tasks_on_overlapping_rows_each_get_their_count_and_lose_nothing():
    frames = {"all": table(range(400)), "some": table(range(100))}
    result = prepare({name: source(name) for name in frames}, Split(dev=20, holdout=30), frames).tasks
    assert [sizes(data) for data in result.values()] == [[350, 20, 30], [50, 20, 30]]


def test_a_group_binds_a_task_that_lacks_the_column():
    frames = {"with": table(range(200), shop=[n // 5 for n in range(200)]), "without": table(range(200))}
    result = prepare({"a": source("with", group="shop"), "b": source("without")}, Split(), frames).tasks
    assert sizes(result["b"]) == [150, 30, 20]
    assert set(result["b"].holdout["text_a"]) == set(result["a"].holdout["text_a"])


def test_own_files_keep_their_rows_and_train_loses_the_copies():
    frames = {"train": table(range(100)), "dev": table(range(90, 120)), "holdout": table([0, 1, 119, 200])}
    data = prepare({"t": source(dev="dev", holdout="holdout")}, Split(), frames).tasks["t"]
    assert set(data.train["text_a"]) == set(table(range(2, 90))["text"])
    assert sizes(data) == [88, 29, 4]
    assert data.facts["overlaps"] == {"train/dev": 10, "train/holdout": 2, "dev/holdout": 1}
    assert [(d["split"], d["rows"]) for d in data.facts["dropped"]] == [
        ("dev", 1),
        ("train", 2),
        ("train", 10),
    ]


def test_pairs_that_share_one_sentence_are_left_alone():
    frames = {"train": table(range(100), other="the same")}
    assert sizes(prepare({"t": source(text=["text", "other"])}, Split(), frames).tasks["t"]) == [75, 15, 10]


@pytest.mark.parametrize("seed", range(3))
def test_dev_gets_its_share_of_a_small_class_and_train_keeps_every_class(seed):
    labels = ["common"] * 170 + ["small"] * 20 + [f"single {n}" for n in range(10)]
    data = split_one(table(range(200), label=labels), holdout=0, dev=0.6, seed=seed)
    assert len(data.task.classes) == 12
    assert data.facts["balance"]["dev"]["small"] in (12, 13)
    assert data.facts["dropped"] == []


def test_holdout_rows_of_a_class_that_train_lacks_stay_and_are_counted():
    frame = table(range(200))
    frame.loc[frame["text"] == split_one(frame).holdout["text_a"][0], "label"] = 7
    data = split_one(frame)
    assert (data.task.classes, sizes(data)) == (("0", "1"), [150, 30, 20])
    assert (data.facts["unknown_classes"], data.facts["dropped"]) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_tasks_that_share_a_file_each_get_their_share_of_a_rare_class(seed):
    rng = random.Random(seed)
    frame = table(range(600))
    for task in range(12):
        positives = set(rng.sample(range(600), 12 + 4 * task))
        frame[f"y{task}"] = [int(row in positives) for row in range(600)]
    tasks = {f"y{task}": source(label=f"y{task}") for task in range(12)}
    for data in prepare(tasks, Split(seed=seed), {"train": frame}).tasks.values():
        train, dev = (data.facts["balance"][role]["1"] for role in ("train", "dev"))
        assert dev == pytest.approx((train + dev) / 6, abs=2) and dev > 0
        assert sizes(data) == [450, 90, 60]


def test_too_few_groups_is_an_error():
    with pytest.raises(InputError, match=r"too few rows.* values of 'shop'"):
        split_one(table(range(100), shop=[1, 1, 2, 2] * 25), "shop")
