"""A study folder and its exports, as the first release wrote them, open and go on in this one."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from support.studies import snapshot

import tunesemble
from tunesemble.core.errors import InputError
from tunesemble.core.models.pretrained import ENCODER_PATHS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.pipeline import Plan
from tunesemble.reports.tracking.tracker import import_mlflow

TASKS = ("topic", "match", "score")


@pytest.fixture
def old(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv(ENCODER_PATHS, json.dumps({"random-encoder": str(tmp_path / "encoder")}))
    return tmp_path


def assert_predicts_as_released(old, export, task, predicted):
    expected = pd.read_parquet(old / f"{export}-{task}.parquet")
    pd.testing.assert_frame_equal(predicted, expected[list(predicted)], atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("export", ["export", "distilled"])
def test_an_export_predicts_the_same(old, export):
    model = tunesemble.load(old / "study" / export)
    for task in TASKS:
        assert_predicts_as_released(old, export, task, model.predict(old / f"{task}-test.csv", task))


@pytest.mark.slow
def test_a_converted_export_predicts_the_same(old):
    model = tunesemble.load(tunesemble.convert(old / "study", "onnx", out=old / "onnx")["folder"])
    for task in TASKS:
        assert_predicts_as_released(old, "export", task, model.predict(old / f"{task}-test.csv", task))


@pytest.mark.slow
def test_mlflow_loads_the_export(old, monkeypatch):
    monkeypatch.syspath_prepend(old)  # Only so that MLflow's own change to the path is undone.
    model = import_mlflow().pyfunc.load_model(old / "study/export")
    predicted = model.predict(pd.read_csv(old / "topic-test.csv")[["text"]], params={"task": "topic"})
    assert_predicts_as_released(old, "export", "topic", predicted)


TWO_EXPORTS = """
import sys, pandas, pytest
from mlflow.pyfunc import load_model
old, new = sys.argv[1:]
load_model(old)
assert sys.modules["tunesemble"].__file__.startswith(old)
with pytest.raises(ValueError, match="newer tunesemble"):
    load_model(new)

for name in [name for name in sys.modules if name.partition(".")[0] == "tunesemble"]:
    del sys.modules[name]  # As in a new process.
_, second = load_model(new), load_model(old)
assert sys.modules["tunesemble"].__file__.startswith(new)
rows = pandas.read_csv("topic-test.csv")[["text"]]
second.predict(rows, params={"task": "topic"}).to_parquet("second.parquet")
"""


def test_one_process_refuses_a_newer_export_after_this_one_and_runs_this_one_after_a_newer(old, finished):
    script = [sys.executable, "-B", "-c", TWO_EXPORTS, old / "study/export", finished / "export"]
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    done = subprocess.run(script, cwd=old, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_predicts_as_released(old, "export", "topic", pd.read_parquet(old / "second.parquet"))


def test_the_export_reads_labels_as_it_did_in_training(old):
    model = tunesemble.load(old / "study")
    assert model.evaluate(old / "topic.csv", "topic")["rows"] == 125  # `-` is a class.
    assert model.evaluate(old / "match.csv", "match")["rows"] == 90  # `None` is no label.


def test_rows_of_a_new_class_count_as_wrong(old):
    model, rows = tunesemble.load(old / "study"), pd.read_csv(old / "topic.csv")
    rows.loc[:3, "label"] = "music"
    result = model.evaluate(rows, "topic")
    assert (result["rows"], result["unknown_classes"]) == (125, 4)
    right = model.predict(rows, "topic")["prediction"] == rows["label"]
    assert result["score"] == pytest.approx(right.mean())


@pytest.mark.slow
def test_the_study_keeps_its_split_and_labels_but_refuses_other_data(old):
    def check(out="study", **changes):
        return tunesemble.check(old / "study.yaml", out=old / out, set=changes)["tasks"]

    released = json.loads((old / "study/study.json").read_text())["data"]
    for name, facts in check().items():
        assert released[name].items() <= facts.items()
    assert check()["topic"]["near_copies"]["holdout"] > 0
    with pytest.raises(InputError, match="`missing: "):
        check("new")
    with pytest.raises(InputError, match="data of task 'topic' has changed"):
        check(**{"tasks.topic.missing": ["-"]})
    with (old / "topic.csv").open("a") as file:
        file.write("bread w1 w2,food\n")
    with pytest.raises(InputError, match="data of task 'topic' has changed"):
        check()


@pytest.mark.slow
def test_the_study_reports_and_exports_without_opening_the_holdout_again(old):
    released = json.loads((old / "study/summary.json").read_text())
    assert tunesemble.status(old / "study")["trials"]["complete"] == 2
    page = Path(tunesemble.report(old / "study")).read_text()
    assert all(f"{task['holdout']['score']:.3f}" in page for task in released["tasks"].values())
    for file in (old / "study/trials/0002").iterdir():  # It came after the export.
        file.unlink()
    summary = tunesemble.export(old / "study")
    assert (summary["digest"], summary["holdout_openings"]) == (released["digest"], 2)
    for name, task in released["tasks"].items():
        assert summary["tasks"][name]["holdout"]["score"] == pytest.approx(task["holdout"]["score"])


@pytest.mark.slow
def test_a_new_study_follows_the_folder_but_needs_the_export_made_again(old):
    def plan(encoder, earlier=None):
        changes = {"tasks.topic.missing": [], "tasks.match": None, "tasks.score": None, "space": None}
        return Plan(old / "study.yaml", old / "new", changes | {"recipe.encoder": encoder}, earlier)

    with (old / "topic.csv").open("a") as file:
        file.writelines(f"new {n},{('food', 'sport')[n % 2]}\n" for n in range(40))
    with pytest.raises(InputError, match="kept no record of the rows"):
        plan(str(old / "study/export"))
    followed = plan("random-encoder", old / "study")
    assert followed.space.earlier_points()
    tunesemble.export(old / "study", holdout=False)
    used = pd.concat(pd.read_parquet(file) for file in old.glob("study/data/0-*.parquet"))["text_a"]
    for data in (each.dataset.tasks["topic"] for each in (followed, plan(str(old / "study/export")))):
        assert not {*data.dev["text_a"], *data.holdout["text_a"]} & set(used)


@pytest.mark.slow
def test_the_study_resumes_and_extends_with_its_split_unchanged(old):
    def settled():
        files = snapshot(old / "study")
        return {
            name: data
            for name, data in files.items()
            if name.parts[0] in ("data", "trials", "openings") or name.match("sealed/*-holdout.parquet")
            if name.suffix != ".resume"
        }

    before = settled()
    summary = tunesemble.run(old / "study.yaml", out=old / "study", set={"search.trials": 5})
    assert before.items() <= settled().items()
    trials = [trial for trial in StudyFolder(old / "study").trials() if not trial.is_baseline]
    assert len(trials) == 5 and {trial.state for trial in trials} <= {"complete", "pruned"}
    assert [checkpoint.progress for checkpoint in trials[2].checkpoints] == [0.5, 1.0]
    for place, task in enumerate(TASKS):
        rows = len(pd.read_parquet(old / f"study/sealed/{place}-holdout.parquet"))
        assert summary["tasks"][task]["holdout"]["rows"] == rows
