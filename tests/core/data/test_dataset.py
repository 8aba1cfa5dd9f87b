import json
import statistics
from importlib.resources import files

import pandas as pd
import pytest

from tunesemble.core.config.schema import parse
from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data.dataset import prepare
from tunesemble.core.errors import InputError

KEYS = {"kind": "classification", "text": "text", "label": "label", "train": "train"}


def table(rows=60, prefix="text", **columns):
    texts = [f"{prefix} {n}" for n in range(rows)]
    return pd.DataFrame({"text": texts, "label": [n % 3 for n in range(rows)], **columns})


def prepare_one(frames, split=None, **keys):
    source = TaskSource(**KEYS | {role: role for role in frames} | keys)
    return prepare({"t": source}, split or Split(), frames).tasks["t"]


def test_lines_that_are_not_rows_are_counted_in_the_facts(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("Tickets\n" + table().to_csv(index=False) + ",\n,\ntext,label\n")
    with pytest.warns(UserWarning, match="left out"):
        data = prepare_one({}, train=str(path))
    assert data.facts["left_out"] == {"train": {"above the header": 1, "empty": 2, "repeating the header": 1}}


def test_defaults_of_a_task():
    source = parse(TaskSource, KEYS)
    assert (source.text, source.metric) == (("text",), "accuracy")
    assert parse(TaskSource, KEYS | {"kind": "regression"}).metric == "pearson"
    assert parse(TaskSource, source.model_dump(mode="json")) == source


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": ["a", "b", "c"]}, "text: give one column, or two"),
        ({"text": ["a", "A"]}, "twice"),
        ({"label": "Text"}, "also a text column"),
        ({"group": "label"}, "also the group column"),
        ({"metric": "rmse"}, "metric: 'rmse' is not a classification metric"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"kind": "ranking"}, "kind: "),
        ({"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_faulty_task_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        parse(TaskSource, KEYS | keys)


@pytest.mark.parametrize("size", [0, 1, -0.1, 2.5, True, None, "most", float("nan"), float("inf")])
def test_a_faulty_dev_size_is_refused(size):
    with pytest.raises(InputError, match="dev: give auto, a fraction"):
        parse(Split, {"dev": size})


def test_the_label_range_comes_from_train_alone():
    scores = [n / 7 for n in range(60)]
    frames = {"train": table(label=scores), "dev": table(10, "dev", label=range(100, 110))}
    task = prepare_one(frames, Split(holdout=0), kind="regression").task
    expected = (0, 59 / 7, statistics.mean(scores), statistics.pstdev(scores))
    assert (task.low, task.high, task.mean, task.std) == pytest.approx(expected)


def test_the_fingerprint_follows_the_data_not_its_form(tmp_path):
    frame = table()
    expected = prepare_one({"train": frame}).fingerprint
    frame[::-1].astype({"label": float}).to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert prepare_one({}, train=str(path)).fingerprint == expected
    for column, value in (("text", "Text 0"), ("label", 1)):
        changed = frame.copy()
        changed.loc[0, column] = value
        assert prepare_one({"train": changed}).fingerprint != expected


def test_facts_and_the_test_file(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text(table(30).to_csv(index=False) + "no label,\n,1\nTEXT 0,1\n")
    test = pd.DataFrame({"text": ["text 1", "", "new", "new"], "label": -1})
    data = prepare_one({"dev": table(6, "dev"), "test": test}, Split(holdout=0), train=str(path))
    assert data.skipped == 2
    assert json.loads(json.dumps(data.facts)) == {
        "balance": {"train": {"0": 10, "1": 11, "2": 10}, "dev": {"0": 2, "1": 2, "2": 2}},
        "duplicates": {"train": 1, "dev": 0, "holdout": 0},
        "conflicts": {"train": 1, "dev": 0},
        "overlaps": {"train/dev": 0, "train/test": 1, "dev/test": 0},
        "near_copies": {"dev": 0, "holdout": 0},
        "unknown_classes": 0,
        "skipped_marks": {},
        "set_aside": {"holdout": 0},
        "dropped": [],
        "not_measured": {},
        "left_out": {},
        "skipped_lines": {"train": [32, 33]},
    }
    assert data.test["text_a"].tolist() == test["text"].tolist()
    assert data.test["key"].is_unique


def test_a_dev_file_may_have_a_long_tail_but_not_other_labels():
    dev = table(100, "dev")
    dev.loc[4, "label"] = 7
    assert len(prepare_one({"train": table(), "dev": dev}).dev) == 99
    for labels in ([1, 2, 3], [0, 1, 2, "seven", "eight"], [0, 1] * 4 + [7]):
        with pytest.raises(InputError, match=r"row \d: the class .* another set of labels"):
            prepare_one({"train": table(), "dev": table(90, "dev", label=labels * (90 // len(labels)))})


@pytest.mark.parametrize("new", [3, 20])
def test_a_holdout_file_keeps_its_rows_of_new_classes(new):
    holdout = table(100, "held")
    holdout.loc[: new - 1, "label"] = 7
    data = prepare_one({"train": table(), "holdout": holdout})
    assert (len(data.holdout), data.facts["unknown_classes"], data.facts["dropped"]) == (100, new, [])
    assert (data.holdout["label"] == len(data.task.classes)).sum() == new


@pytest.mark.parametrize(
    ("frames", "keys", "message"),
    [
        ({}, {}, "tasks.t.train: train: no such file"),
        ({"train": table()}, {"label": "labels"}, "no column 'labels'. Did you mean 'label'"),
        ({"train": table()}, {"id": "id"}, "no column 'id'"),
        ({"train": table()}, {"group": "shop"}, "no column 'shop'"),
        ({"train": table(0)}, {}, "no rows"),
        ({"train": table(8)}, {}, "too few rows"),
        ({"train": table(label="")}, {}, "every label is blank"),
        ({"train": table(text=" ")}, {}, "every labelled text is blank"),
        ({"train": table(label=["Yes", "yes"] * 30)}, {}, "needs two classes"),
        ({"train": table(label=2.5)}, {"kind": "regression"}, "needs labels that vary"),
        ({"train": table(label="high")}, {"kind": "regression"}, "row 1: the label 'high' is not"),
        ({"train": table(label=range(60))}, {}, "Is it the right column"),
        ({"train": table()}, {"metric": "average_precision"}, "needs two classes, but 'label' has 3"),
        ({"train": table(), "dev": table()}, {}, "60 were dropped because the same example is in a dev set"),
        ({"train": table(), "dev": table(9, "dev", label=1)}, {}, "all 9 dev rows of t have the label '1'"),
        ({"train": table(), "holdout": table(9, text="one text")}, {}, "all holdout rows of t have the same"),
    ],
)
def test_bad_data_is_refused_with_its_cause(frames, keys, message):
    with pytest.raises(InputError, match=message):
        prepare_one(frames, **keys)


def test_a_holdout_cannot_take_every_row():
    with pytest.raises(InputError, match="cannot set aside 60 of the 60"):
        prepare_one({"train": table()}, Split(holdout=60))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("reviews", {"label": "sentiment"}),
        ("questions", {"text": ["first", "second"], "label": "duplicate"}),
        ("similarity", {"text": ["first", "second"], "label": "score", "kind": "regression"}),
    ],
)
def test_the_bundled_sample_is_clean(name, keys):
    paths = {role: str(files("tunesemble") / "sample" / f"{name}-{role}.csv") for role in ("train", "test")}
    data = prepare_one({}, id="id", **paths, **keys)
    sizes = [len(frame) for frame in (data.train, data.dev, data.holdout, data.test)]
    assert sizes == pytest.approx([525, 105, 70, 40], abs=2) and sum(sizes) == 740
    assert not any([*data.facts["duplicates"].values(), *data.facts["overlaps"].values()])
