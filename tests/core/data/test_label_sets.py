"""Multi-label files: how they are read, split and proposed by `init`."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import tunesemble
from tunesemble.core.config.schema import parse
from tunesemble.core.config.sources import Split, TaskSource
from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.examples import read_labelled
from tunesemble.core.data.kinds import label_array
from tunesemble.core.errors import InputError

NAMES = ["billing", "late delivery", "login", "other"]
WORDS = [f"w{number}" for number in range(500)]


def tickets(rows=200, shares=(0.5, 0.3, 0.2, 0.1), seed=0):
    generator = random.Random(seed)
    return pd.DataFrame(
        {
            "text": [" ".join(generator.choices(WORDS, k=8)) for _ in range(rows)],
            "tags": [
                [name for name, share in zip(NAMES, shares, strict=True) if generator.random() < share]
                for _ in range(rows)
            ],
        }
    )


def cells(write):
    return lambda table, path: table.assign(tags=table["tags"].map(write)).to_csv(path, index=False)


def columns(yes, no):
    def save(table, path):
        flags = {name: [yes if name in tags else no for tags in table["tags"]] for name in NAMES}
        table[["text"]].assign(**flags).to_csv(path, index=False)

    return save


FORMS = {
    "bars.csv": cells("|".join),
    "commas.csv": cells(", ".join),
    "semicolons.csv": cells(lambda tags: ";".join(reversed(tags))),
    "python.csv": cells(repr),
    "numpy.csv": cells(lambda tags: str(np.array(tags))),
    "bare.csv": cells(lambda tags: f"[{', '.join(tags)}]"),
    "lists.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lists.parquet": lambda table, path: table.to_parquet(path),
    "ones.csv": columns(1, 0),
    "booleans.csv": columns(True, False),
    "ticks.csv": columns("x", ""),
}


def prepared(table, split=None, frames=None, **keys):
    source = {"kind": "multilabel", "text": "text", "label": "tags", "train": "train"} | keys
    frames = {"train": table, **(frames or {})}
    return prepare({"t": parse(TaskSource, source)}, split or Split(), frames).tasks["t"]


def label_lists(examples, task):
    return [[task.classes[index] for index in row.nonzero()[0]] for row in label_array(examples, task)]


@pytest.mark.parametrize("form", FORMS)
def test_init_finds_every_form_and_all_give_the_same_sets(form, tmp_path):
    table, path = tickets(), tmp_path / "data" / form
    path.parent.mkdir()
    FORMS[form](table, path)
    study, _ = load_study(tunesemble.init(path.parent, out=tmp_path / "study.yaml"))
    [data] = prepare(study.tasks, study.split).tasks.values()
    assert (data.task.kind, data.task.text, list(data.task.classes)) == ("multilabel", ("text",), NAMES)
    assert data.fingerprint == prepared(table).fingerprint
    examples, skipped, unknown = read_labelled(path, data.task)
    assert (label_lists(examples, data.task), skipped, unknown) == (table["tags"].tolist(), 0, 0)


@pytest.mark.parametrize(
    "others",
    [
        {"tags": tickets()["tags"], "tokens": tickets()["text"].str.split()},
        {name: [int(name in tags) for tags in tickets()["tags"]] for name in NAMES},
    ],
    ids=["lists", "flags"],
)
def test_init_keeps_to_a_plain_label_beside_lists_or_flags(others, tmp_path):
    table = tickets()[["text"]].assign(label=[0, 1] * 100, **others)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    [task] = load_study(tunesemble.init(tmp_path / "a.jsonl", out=tmp_path / "study.yaml"))[0].tasks.values()
    assert (task.kind, task.text, task.label) == ("classification", ("text",), "label")


def test_names_keep_their_signs_and_spellings_are_joined():
    names = ['a "b", c', "it's", "x\\y", "é"]
    table = tickets().assign(tags=[[names[row % 4], names[row % 3]] for row in range(200)])
    for write in (list, repr, json.dumps, "|".join):
        data = prepared(table.assign(tags=table["tags"].map(write)))
        assert list(data.task.classes) == names
    data = prepared(table.assign(tags=["A|b", "b| a |a", "1.0|A", "1"] * 50))
    assert data.task.classes == ("1", "A", "b") and data.train["label"].nunique() == 3


def test_a_blank_is_no_labels_unless_the_file_has_another_way_to_say_so():
    table = tickets()
    joined, empty = table.assign(tags=table["tags"].map("|".join)), int((table["tags"].map(len) == 0).sum())
    assert prepared(joined).skipped == 0 and prepared(joined, missing=[""]).skipped == empty
    assert sum(prepared(joined, Split(holdout=0)).facts["empty_sets"].values()) == empty
    assert prepared(table.assign(tags=[None] * 7 + table["tags"].tolist()[7:])).skipped == 7
    flags = table.assign(a=[None] * 7 + [1, 0] * 96 + [-1], b=[None] * 7 + [0, 0, 1] * 64 + [-1])
    assert prepared(flags, label=["a", "b"], missing=[-1]).skipped == 8


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        ({"tags": ["a|b", "a", "n/a", "b"]}, {}, r"row 3: 'n/a' may mean.*missing"),
        ({"tags": [[0, 1, 0], [1, 0, 0]]}, {}, "row 1.*a 0 or 1 for each label"),
        ({"tags": [["a|b"], ["c"]]}, {}, r"row 1.*holds \|"),
        ({"tags": [[["a"]], ["c"]]}, {}, "row 1.*nested lists"),
        ({"tags": ["a", ""]}, {}, "two or more"),
        ({"tags": ["a|b", "b|a"]}, {}, "labels that vary"),
        ({"tags": [f"{n}|{n + 200}" for n in range(200)]}, {}, "is `separator` wrong"),
        ({"a": [1, 0], "b": [0, 2]}, {"label": ["a", "b"]}, "row 2: 'b' is '2', where 0 or 1"),
        ({"a": [1, 0], "b": [1, None]}, {"label": ["a", "b"]}, "row 2: 'b' is blank"),
        ({"a": [1, 0], "b": [0, 0]}, {"label": ["a", "b"]}, "'b' is 1 in no row"),
        ({}, {"label": ["a", "A"]}, "named twice"),
        ({}, {"label": ["a", "text"]}, "also a text column"),
        ({}, {"label": ["a", "b"], "kind": "classification"}, "need kind: multilabel"),
        ({}, {"label": ["a", "b"], "separator": ";"}, "separator has an effect only"),
        ({}, {"metric": "accuracy"}, "not a multilabel metric"),
        ({}, {"kind": "classification"}, "holds a list"),
    ],
)
def test_bad_input_is_named(values, keys, message):
    table = tickets().assign(**{name: each * (200 // len(each)) for name, each in values.items()})
    with pytest.raises(InputError, match=message):
        prepared(table, **keys)


@pytest.mark.parametrize("seed", range(5))
def test_dev_has_its_share_of_every_label_whatever_the_order_of_rows(seed):
    table, split = tickets(600, (0.5, 0.1, 0.03, 0.02), seed), Split(dev=0.25, holdout=0, seed=seed)
    data = prepared(table, split)
    train, dev = (label_array(rows, data.task).sum(0, int) for rows in (data.train, data.dev))
    assert dev == pytest.approx((train + dev) / 4, abs=1.5, rel=0.05)
    assert prepared(table[::-1], split).fingerprint == data.fingerprint


def test_a_label_that_train_lacks_leaves_dev_and_is_counted_in_the_holdout():
    def with_new(seed):
        table = tickets(60, seed=seed)
        return table.assign(tags=[["new", "login", "newer"], *table["tags"][1:]])

    data = prepared(tickets(), frames={"dev": with_new(1), "out": with_new(2)}, dev="dev", holdout="out")
    assert label_array(data.dev, data.task).shape == (60, 4)
    assert label_lists(data.dev[data.dev["id"] == "1"], data.task) == [["login"]]
    assert label_array(data.holdout, data.task)[:, 4].sum() == 2 and data.facts["unknown_classes"] == 1
    with pytest.raises(InputError, match="another set of labels"):
        read_labelled(tickets().assign(tags="x|y"), data.task)


def test_in_a_split_by_time_a_label_that_begins_late_reaches_train():
    table = tickets().assign(day=range(200))
    table["tags"] = [tags + ["new"] * (160 <= day < 170) for day, tags in enumerate(table["tags"])]
    assert prepared(table, time="day").facts["balance"]["train"]["new"] == 5
