"""Predictions line up with their input, harm no other file, and keep text as text."""

import csv
import io
import json
import os
import shutil

import fsspec
import pandas as pd
import pytest
from support.studies import make_tables, snapshot

import tunesemble
from tunesemble import InputError
from tunesemble.ensembling.export.prediction_files import write_csv, write_submission

ROWS = make_tables(6, seed=7)["topic"]
IDS = ["=cmd|x0", "@a", "\x1b[2Jb", "-5", "+1.5e-3", "-a"]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([9, 4, 7, 1, 0, 30]),
        pd.Index(list("aabbaa"), name="who"),
        pd.MultiIndex.from_product([["x", "y"], [2, 1, 0]], names=["a", None]),
    ],
)
def test_the_result_has_the_inputs_index(finished, index):
    model, frame = tunesemble.load(finished), ROWS.assign(text=["", *ROWS["text"][1:]]).set_axis(index)
    expected = model.predict(frame["text"].tolist(), "topic")
    for data in (frame, frame["text"], frame[["text"]]):
        result = model.predict(data, "topic")
        assert frame.assign(guess=result["prediction"])["guess"].tolist() == expected["prediction"].tolist()
        pd.testing.assert_index_equal(result.index, index)
        empty = model.predict(data.iloc[:0], "topic")
        pd.testing.assert_index_equal(empty.index, index[:0])
        assert empty.dtypes.equals(result.dtypes)


def test_streamed_pieces_have_their_part_of_the_index(finished, monkeypatch):
    from tunesemble.core.data.examples import stream_unlabelled

    monkeypatch.setattr(
        "tunesemble.ensembling.export.serving.stream_unlabelled",
        lambda *arguments: stream_unlabelled(*arguments, chunk_rows=4),
    )
    pieces = tunesemble.load(finished).stream(ROWS[::-1], "topic")
    assert [piece.index.tolist() for piece in pieces] == [[5, 4, 3, 2], [1, 0]]


@pytest.mark.parametrize("text", ["my card is lost", "ball/rain", "w1 " * 200])
def test_a_bare_text_gets_the_advice_to_use_a_list(finished, text):
    with pytest.raises(InputError, match="put it in a list"):
        tunesemble.load(finished).predict(text, "topic")


def test_the_input_is_never_the_output_however_it_is_spelt(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("in.csv", index=False)
    (tmp_path / "soft.csv").symlink_to("in.csv")
    (tmp_path / "hard.csv").hardlink_to("in.csv")
    before = snapshot(tmp_path)
    names = ["~/in.csv", f"file://{tmp_path}/in.csv", "./in.csv", "soft.csv", "hard.csv"]
    bucket = f"memory://{tmp_path.name}/in.csv"
    fsspec.filesystem("memory").put_file("in.csv", bucket)
    for data, out in [*zip(names, names[1:] + names[:1], strict=True), (names[0],) * 2, (bucket, bucket)]:
        with pytest.raises(InputError, match="is the input"):
            tunesemble.predict(finished, data, "topic", out=out)
    assert snapshot(tmp_path) == before


def test_no_file_of_a_study_or_an_export_is_the_output(finished_copy, tmp_path):
    moved = shutil.copytree(finished_copy / "export", tmp_path / "moved")
    before = snapshot(tmp_path)
    names = ["study.json", "data/0-dev.parquet", "predictions/topic.csv", "report/trials.csv", "report.html"]
    for out in [*(finished_copy / name for name in names), moved / "export.json", *moved.glob("members/*")]:
        with pytest.raises(InputError, match="file of a study or an export"):
            tunesemble.predict(moved, ROWS, "topic", out=out)
    assert snapshot(tmp_path) == before
    for out in (finished_copy / "predictions/mine.csv", moved / "mine.csv") * 2:
        tunesemble.predict(moved, ROWS, "topic", out=out)


def test_an_output_keeps_its_link_and_its_mode(finished, tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(0o600)
    link.symlink_to(real)
    tunesemble.predict(finished, ROWS, "topic", out=link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert pd.read_csv(real)["id"].tolist() == ROWS["id"].tolist()


def test_a_descriptor_is_appended_to(finished, tmp_path):
    with (tmp_path / "log").open("a") as log:
        os.write(log.fileno(), b"before\n")
        tunesemble.predict(finished, ROWS, "topic", out=f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_text().startswith('before\n"id"')


def test_formulas_are_marked_in_csv_and_exact_elsewhere(finished, tmp_path, capsys, caplog):
    rows = ROWS.assign(id=IDS)
    exact = tunesemble.predict(finished, rows, "topic")
    assert exact["id"].tolist() == IDS
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        assert not caplog.text
        tunesemble.predict(finished, rows, "topic", out=tmp_path / name)
    assert "evaluate them: 3." in caplog.text
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), exact)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == exact.to_dict("records")
    marked = ["'=cmd|x0", "'@a", "\x1b[2Jb", "-5", "+1.5e-3", "'-a"]
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == marked
    for submission in (None, "sst"):
        tunesemble.predict(finished, rows, "topic", out="-", submission=submission)
        printed = capsys.readouterr().out
        assert "\x1b" not in printed and r"\x1b[2Jb" in printed and "'=cmd|x0" in printed


def test_classes_and_headers_are_marked_too():
    table, file = pd.DataFrame({"id": ["1"], "prediction": ["=1+1"], "=p": [-0.5]}), io.StringIO()
    write_csv([table, table], file)
    assert (
        list(csv.reader(io.StringIO(file.getvalue())))
        == [["id", "prediction", "'=p"]] + [["1", "'=1+1", "-0.5"]] * 2
    )
    write_submission([table], file, "sst")
    assert file.getvalue().endswith("1 , '=1+1 \n")
    with pytest.raises(InputError, match="no quoting"):
        write_submission([table.assign(id="a,=1+1")], file, "sst")
