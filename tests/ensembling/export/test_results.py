"""Stored results stay tied to the weights and rows that they came from. Nothing here starts Ray."""

import json
import re
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from support.made_up_study import add_trials, finish, start, table, task
from support.studies import make_tables

import tunesemble
from tunesemble import RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import read_openings
from tunesemble.ensembling.export import baselines
from tunesemble.reports.html import page
from tunesemble.reports.summary import read_summary
from tunesemble.reports.tracking.view import export_description
from tunesemble.reports.views import summary as summary_view

ROWS = make_tables()["topic"]


@pytest.fixture(autouse=True)
def no_plots_or_tracking(monkeypatch):
    monkeypatch.setattr(page, "MOST_TASKS_PLOTTED", 0)
    monkeypatch.setattr("tunesemble.stages.Tracker", nullcontext)


def study_of(encoder, rows=ROWS, **keys):
    recipe = {"encoder": str(encoder), "epochs": 2, "batch_size": 32}
    sections = {"recipe": recipe, "search": {"checkpoints": 1}, "ensemble": {"learn_dev": False}}
    return {"tasks": {"t": task(rows, **keys)}, **sections}


def accuracy_on_holdout(out):
    rows = pd.read_parquet(out / "sealed/0-holdout.parquet")
    probabilities = tunesemble.predict(out, rows["text_a"].tolist()).filter(like="probability").to_numpy()
    return (probabilities.argmax(1) == rows["label"]).mean()


@pytest.mark.slow
def test_a_trial_number_that_is_used_again_is_another_model(encoder, tmp_path):
    out = tmp_path / "out"
    tunesemble.train(study_of(encoder), out=out, set={"recipe.learning_rate": 1e-9})
    first = tunesemble.export(out)
    shutil.rmtree(out / "trials/0000")
    tunesemble.train(study_of(encoder), out=out, set={"recipe.learning_rate": 1e-2})
    assert "A trial that the ensemble used has been deleted" in Path(tunesemble.report(out)).read_text()
    student = tunesemble.distill(out, holdout=False, set={"recipe.epochs": 1})
    assert student["ensemble_digest"] == first["digest"]

    second = tunesemble.export(out)
    scores = second["tasks"]["t"]
    assert scores["weights"].keys() == first["tasks"]["t"]["weights"].keys()
    assert second["digest"] != first["digest"] and second["holdout_openings"] == 2
    assert scores["holdout"]["score"] == scores["first_trial"]["holdout"] == accuracy_on_holdout(out)
    assert scores["holdout"]["score"] != first["tasks"]["t"]["holdout"]["score"]
    assert "learnt from an earlier export" in (out / "report.html").read_text()


@pytest.mark.slow
def test_a_new_baseline_is_scored_and_shown_without_another_opening(encoder, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    tunesemble.train(study_of(encoder), out=out)
    tunesemble.export(out)
    monkeypatch.setitem(
        baselines.BASELINES, "twin", baselines.BaselineKind("twin model", baselines.first_trial)
    )
    summary = tunesemble.export(out)
    scores = summary["tasks"]["t"]
    assert (scores["baselines"], summary["holdout_openings"]) == (["best_single", "first_trial", "twin"], 1)
    assert scores["twin"]["holdout"] == accuracy_on_holdout(out)
    assert scores["calibration_error"]["holdout"] == scores["holdout"]["reliability"]["error"]
    summary_view.show(summary)
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert "It does not beat the twin model on t." in text
        assert re.search("No. On t, the holdout has only .. rows for 3 classes", text)
    assert {"1-t-reliability.csv", "1-t-coverage.csv"} <= {path.name for path in (out / "report").iterdir()}


@pytest.mark.slow
def test_a_score_that_the_holdout_cannot_support_is_shown_nowhere(encoder, tmp_path, capsys):
    out, rows = tmp_path / "out", ROWS.assign(label=(ROWS["label"] == "food").map({True: "yes", False: "no"}))
    holdout = rows[200:].query("label == 'no'")
    study = study_of(encoder, rows[:200], metric="macro_f1", holdout=holdout)
    reason = "macro_f1 needs rows of every class"
    assert tunesemble.check(study, out=out)["tasks"]["t"]["not_measured"] == {"holdout": reason}
    tunesemble.train(study, out=out)
    assert "the holdout score will be reported as not measured" in capsys.readouterr().err
    summary, student = tunesemble.export(out), tunesemble.distill(out, set={"recipe.epochs": 1})
    scores = summary["tasks"]["t"]
    for result in (scores["holdout"], student["tasks"]["t"]["holdout"], tunesemble.evaluate(out, holdout)):
        assert (result["score"], result["low"], result["high"]) == (None, None, None)
        assert result["not_measured"] == f"{reason}, and there is no row of the class 'yes'"
    assert scores["best_single"]["holdout"] is None and summary["trust"]["answer"] == "no"
    summary_view.show(summary)
    folder = StudyFolder(out)
    shown = (
        capsys.readouterr().out,
        (out / "report.html").read_text(),
        export_description(folder, read_summary(folder)),
    )
    assert all(f"not measured: {reason}" in text for text in shown)


def test_such_a_score_from_the_first_release_is_withdrawn(tmp_path):
    folder = finish(add_trials(start(tmp_path, {"t": task(table(["a", "b"]), metric="macro_f1")}), [{}]))
    stored = folder.storage.read_json("summary.json")
    stored["tasks"]["t"]["holdout"]["classes"]["support"][1] = 0
    folder.storage.write_json("summary.json", stored)
    scores = read_summary(folder).tasks["t"]
    assert (
        scores.holdout.not_measured
        and scores.holdout.score is scores.baselines["first_trial"].holdout is None
    )


def test_a_dev_set_that_cannot_measure_the_metric_still_gets_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_TASKS_PLOTTED", 1)
    tasks = {"t": task(table(["a", "b", "c"]), dev=table(["a", "b"], 60, "dev"), metric="macro_f1")}
    folder = finish(add_trials(start(tmp_path, tasks), [{}, {}]))
    assert read_summary(folder).tasks["t"].dev is None
    assert tunesemble.status(tmp_path)["leaders"]["t"]["not_measured"]
    assert "The dev score is not measured" in Path(tunesemble.report(tmp_path)).read_text()


@pytest.fixture(scope="module")
def opened_twice(tmp_path_factory):
    path = tmp_path_factory.mktemp("opened")
    folder = finish(add_trials(start(path, {"t": task(table(["a", "b"], 100))}), [{}]))
    finish(add_trials(folder, [{}], lambda _: 5))
    return partial(shutil.copytree, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ensemble.json", "summary.json", "openings/0001.json", "opened.json", "distilled.json"]
)
def test_a_damaged_result_says_what_to_delete_and_the_count_stays(opened_twice, tmp_path, name):
    out = opened_twice(tmp_path / "out")
    wrong_shape = json.dumps({"digest": "x", "created": 0, "tasks": {"t": {"members": 3}}}).encode()
    for content in (b"", b"\xff{", b"null", b"[1]", b"{}", wrong_shape):
        (out / name).write_bytes(content)
        with pytest.raises(RunError, match=f"(?s){re.escape(str(out / name))} is damaged .* delete it"):
            tunesemble.report(out)
    (out / name).unlink()
    assert "holdout opened 2 times" in Path(tunesemble.report(out)).read_text()


@pytest.mark.parametrize("lost", [["opened.json", "openings/*"], ["summary.json", "openings/*"]])
def test_lost_openings_still_count(opened_twice, tmp_path, lost):
    out = opened_twice(tmp_path / "out")
    for path in [path for pattern in lost for path in out.glob(pattern)]:
        path.unlink()
    (out / "openings/notes.txt").write_text("mine")
    assert len(read_openings(StudyFolder(out).storage)) == 2
