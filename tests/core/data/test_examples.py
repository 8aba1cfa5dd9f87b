from hashlib import blake2b

import pandas as pd
import pytest

from tunesemble.core.config.task import Task
from tunesemble.core.data.examples import read_labelled, stream_unlabelled
from tunesemble.core.errors import InputError

TASK = Task(
    name="mood",
    kind="classification",
    metric="accuracy",
    text=("text",),
    label="label",
    id="id",
    group="author",
    classes=("1", "Good"),
)
PAIRS = Task(name="alike", kind="regression", metric="pearson", text=("a", "b"), label="score")


def test_labels_become_indices_and_blank_rows_are_counted(tmp_path):
    (tmp_path / "data.csv").write_text("text,label\n a ,GOOD\nb,\nc,1.0\n,57\n")
    examples, skipped, _ = read_labelled(tmp_path / "data.csv", TASK)
    assert examples[["id", "text_a", "label"]].values.tolist() == [["1", "a", 1], ["3", "c", 0]]
    assert list(examples) == ["key", "id", "text_a", "label", "group"]
    assert (examples["label"].dtype, skipped) == ("int64", 2)


def test_an_unknown_class_is_named(tmp_path):
    (tmp_path / "data.csv").write_text("text,label\na,Good\nb,Goood\n")
    with pytest.raises(InputError, match=r"line 3: the class 'Goood' .* Did you mean 'Good'"):
        read_labelled(tmp_path / "data.csv", TASK)


def test_keys_are_the_same_in_every_release():
    examples, *_ = read_labelled(pd.DataFrame({"text": ["hi", "hi"], "label": 1}), TASK)
    digest = blake2b(b"hi\0", digest_size=8).digest()[::-1].hex()
    assert examples["key"].tolist() == [f"{digest}-0", f"{digest}-1"]


def test_duplicates_keep_their_keys_and_labels_in_any_order():
    frame = pd.DataFrame({"a": "x", "b": ["y", "y", "y", "z"], "score": [3, 1, 2, 0]})
    forward, backward = (read_labelled(rows, PAIRS)[0].set_index("key") for rows in (frame, frame[::-1]))
    assert len(forward["label"].to_dict()) == 4
    assert forward["label"].to_dict() == backward["label"].to_dict()


def test_a_pair_is_one_group_in_either_order_case_or_spacing():
    frame = pd.DataFrame({"a": ["x y", "Z", "x", "x y"], "b": ["z", "X  y", "y z", "w"], "score": 1})
    assert pd.factorize(read_labelled(frame, PAIRS)[0]["group"])[0].tolist() == [0, 0, 1, 2]


def test_a_blank_group_is_not_a_group():
    frame = pd.DataFrame({"text": list("abcd"), "label": 1, "author": ["Ann", " ann", "", None]})
    assert pd.factorize(read_labelled(frame, TASK)[0]["group"])[0].tolist() == [0, 0, 1, 2]


def test_streaming_keeps_every_row_in_order(tmp_path):
    (tmp_path / "data.csv").write_text("ID,text,label\n007,a,?\n1.10,,\n007,NA,\n")
    chunks = list(stream_unlabelled(tmp_path / "data.csv", TASK, chunk_rows=2))
    assert [chunk.values.tolist() for chunk in chunks] == [[["007", "a"], ["1.10", ""]], [["007", "NA"]]]


def test_default_ids_run_on_across_chunks():
    chunks = stream_unlabelled(pd.DataFrame({"a": ["x", None, "y"], "b": None}), PAIRS, chunk_rows=2)
    assert pd.concat(chunks).values.tolist() == [["1", "x", ""], ["2", "", ""], ["3", "y", ""]]


def test_streaming_does_not_parse_ahead(tmp_path):
    (tmp_path / "data.csv").write_text("id,text\n1,a\n2,b\n3,too,long\n")
    chunks = stream_unlabelled(tmp_path / "data.csv", TASK, chunk_rows=2)
    assert len(next(chunks)) == 2
    with pytest.raises(InputError, match="line 4"):
        next(chunks)
