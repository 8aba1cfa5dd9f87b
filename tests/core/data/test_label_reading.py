"""Marks for "no label" and lists of classes, from a task's files through to `evaluate`."""

import re

import pandas as pd
import pytest

from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.examples import read_labelled
from tunesemble.core.errors import InputError


def table(labels, rows=120, prefix="text"):
    cells = [str(labels[n % len(labels)]) for n in range(rows)]
    return pd.DataFrame({"text": [f"{prefix} {n}" for n in range(rows)], "label": cells})


def read(labels, dev=None, rules=2, **keys):
    frames = {"train": table(labels)} | ({"dev": table(dev, 30, "dev")} if dev else {})
    keys = {"kind": "classification", "text": "text", "label": "label", **{r: r for r in frames}, **keys}
    return prepare({"t": TaskSource(**keys)}, Split(holdout=0), frames, rules).tasks["t"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("others", "mark", "kind"),
    [
        ([1, 2, 3], "None", "classification"),
        ([1, 2, 3], "N/A", "classification"),
        (["a", "b"] * 20, "-", "classification"),
        (["a", "b"] * 20, "NA", "classification"),
        (["a", "b"], "?", "classification"),
        (["a", "b"], ".", "classification"),
        (["a", "b"], "Unlabeled", "classification"),
        (["a", "b"] * 20, "unknown", "classification"),
        ([0, 1, 2], "-1", "classification"),
        ([0, 1] * 20, "-1.0", "classification"),
        ([0.5, 2, 4], "-999", "regression"),
    ],
)
def test_an_ambiguous_mark_is_settled_either_way_by_missing(others, mark, kind):
    labels = [*others, mark]
    advice = re.escape(f'`missing: ["{mark}"]`') + r".*`missing: \[\]`"
    with pytest.raises(InputError, match=f"row {len(labels)}: .*{advice}"):
        read(labels, kind=kind)
    assert read(labels, kind=kind, missing=[]).skipped == 0
    assert read(labels, kind=kind, missing=mark).facts["skipped_marks"] == {mark: 120 // len(labels)}


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 0, 1],
        [-1, 1],
        [-2, -1, 0, 1, 2],
        ["+", "-", "="],
        ["spam", "-"],
        ["EU", "NA", "APAC"],
        ["none", "racism", "sexism"],
        ["yes", "no", "unknown"],
        [".", ",", "?", "O"],
        ["LOC:city", "LOC:other", "NUM:other"],
        ["Sci/Tech", "World", "Sports"],
        ["Food, drink", "Health, beauty", "Toys"],
        ["billing|refund", "billing|other", "repair|other", "billing"],
        ["Paris, France", "Lyon, France", "Paris, Texas"],
        ["en/de", "de/en"],
        ["C", "C#", "C++", "F#"],
        ["good", "very good", "bad", "very bad"],
        ["[0, 5)", "[5, 10)", "[10, 15)"],
        ["0,5", "1,0", "1,5", "2"],
        ["1,0", "1,3", "1,7", "2,0", "2,3"],
        ["0,1", "0,2", "0,3"],
    ],
)
@pytest.mark.slow
def test_ordinary_classes_need_no_key(labels):
    data = read(labels)
    assert (len(data.task.classes), data.skipped) == (len(labels), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels",
    [
        ["1,2", "3,0"],
        ["1", "2", "1,2"],
        ["0", "1", "2", "1,0", "2,0"],
        ["3", "3,0", "0,1,2", "0", "1", "2"],
        ["1", "2", "0,1,2"],
        ["1;2", "3;0"],
        ["1, 2", "3, 0"],
        ["a", "b", "a、b"],
        ["a", "b", "a#b"],
        ["a; b", "b; c", "a; c"],
        ["a", "b", "c", "a b", "b c"],
        ["['a']", "['a', 'b']"],
        ["[1]", "[2]", "[1, 2]"],
    ],
)
def test_lists_of_classes_are_refused_unless_declared_single(labels):
    with pytest.raises(InputError, match=r"multi-label.*`single_label: true`"):
        read(labels)
    task = read(labels, single_label=True).task
    assert set(task.classes) == set(labels)
    examples, *_ = read_labelled(table(labels), task)
    assert [task.classes[index] for index in examples["label"]] == table(labels)["label"].tolist()


@pytest.mark.parametrize("rules", [1, 2])
def test_a_mark_that_was_a_class_in_training_is_one_in_every_file(rules):
    task = read(["None", 1, 2, "many"], rules=rules).task
    examples, skipped, unknown = read_labelled(table(["None", 1, 2]), task)
    assert (len(examples), skipped, unknown) == (120, 0, 0)


def test_a_tenth_of_ratings_may_be_missing_without_a_key():
    data = read([1, 2, 3] * 3 + ["NA"])
    assert (data.task.classes, data.skipped) == (("1", "2", "3"), 12)


def test_dev_is_read_as_train_was():
    assert len(read(["None", 1, 2, "many"], dev=["None", 1, 2]).dev) == 30
    data = read([1, 2] * 20 + ["NA"], dev=[1, 2] * 6 + ["NA", "NA", "new"])
    assert (len(data.dev), data.facts["skipped_marks"]) == (24, {"NA": 6})
    with pytest.raises(InputError, match=r'tasks.t.dev: .*row 3: .*missing: \["-1"\]'):
        read([0, 1], dev=[0, 1, -1])
