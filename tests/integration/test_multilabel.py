"""examples/multilabel.py, and then every other verb on the study that it leaves."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, f1_score
from support.cli import ONE_CORE
from support.studies import VOCABULARY, make_encoder

import tunesemble
from tunesemble.core.models.pretrained import ENCODER_PATHS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.reports.tracking.tracker import import_mlflow

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "multilabel.py"
TOPICS, make_tickets = map(runpy.run_path(str(EXAMPLE)).get, ("TOPICS", "make_tickets"))
LABELS, FRESH = sorted(TOPICS), make_tickets(300, seed=2)
ENCODER = "google/bert_uncased_L-2_H-128_A-2"


def flags(label_lists):
    return np.array([[label in labels for label in LABELS] for labels in label_lists])


def fresh_score(export):
    predicted = tunesemble.load(export).predict(FRESH)["prediction"].str.split("|")
    return f1_score(flags(FRESH["tags"]), flags(predicted), average="macro")


@pytest.fixture(scope="module")
def home(made_once):
    def run(folder):
        encoder = make_encoder(folder / "encoder")
        words = sorted({w for _, phrases in TOPICS.values() for p in phrases for w in p.lower().split()})
        (encoder / "vocab.txt").write_text("\n".join([*VOCABULARY[:5], *words]) + "\n")
        environment = os.environ | ONE_CORE | {ENCODER_PATHS: json.dumps({ENCODER: str(encoder)})}
        done = subprocess.run(
            [sys.executable, EXAMPLE], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        (folder / "printed.txt").write_text(done.stdout)

    return made_once("multilabel", run)


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    monkeypatch.setenv(ENCODER_PATHS, json.dumps({ENCODER: str(home / "encoder")}))
    return Path(shutil.copytree(home / "runs/tickets", tmp_path / "tickets"))


def test_the_example_learns_and_every_model_is_scored_at_its_thresholds(home, folder):
    assert "billing|delivery" in (home / "printed.txt").read_text()
    task = json.loads((folder / "summary.json").read_text())["tasks"]["tags"]
    assert set(task["holdout"]["others"]) == {"micro_f1", "mean_average_precision"}
    assert task["holdout"]["score"] > 0.8 and task["tfidf"]["holdout"] > 0.8
    assert [trial.state for trial in StudyFolder(folder).trials()] == ["complete"] * 4
    client = import_mlflow().MlflowClient(f"sqlite:///{next(folder.rglob('*.db'))}")
    runs = client.search_runs([client.get_experiment_by_name("tickets").experiment_id])
    logged = [run.data.metrics.get("ensemble_holdout_micro_f1/tags") for run in runs]
    assert task["holdout"]["others"]["micro_f1"]["score"] in logged
    assert "Labels, weakest first" in (folder / "report.html").read_text()


def test_evaluate_agrees_with_scikit_learn_on_what_predict_gives(folder):
    model = tunesemble.load(folder)
    table, scores, truth = model.predict(FRESH), model.evaluate(FRESH), flags(FRESH["tags"])
    assert list(table) == ["id", "prediction", *(f"probability_{label}" for label in LABELS)]
    assert scores["score"] == pytest.approx(fresh_score(folder))
    predicted = flags(table["prediction"].str.split("|"))
    expected = {
        "micro_f1": f1_score(truth, predicted, average="micro"),
        "mean_average_precision": average_precision_score(truth, table.filter(like="probability")),
    }
    for name, found in scores["others"].items():
        assert found["low"] < found["score"] == pytest.approx(expected[name])
    assert model.predict(FRESH[:0]).dtypes.equals(table.dtypes)


def test_abstaining_leaves_out_unsure_labels_and_mlflow_serves_the_same(folder):
    model = tunesemble.load(folder)
    plain = model.predict(FRESH)
    chances, predicted = (
        plain.filter(like="probability").to_numpy(),
        flags(plain["prediction"].str.split("|")),
    )
    cutoff = float(np.median(chances[predicted]))
    sure = model.predict(FRESH, abstain_below=cutoff)["prediction"]
    kept = predicted & (chances >= cutoff)
    assert (flags(sure.fillna("").str.split("|")) == kept).all()
    assert (
        (sure.isna() == (predicted.any(1) & ~kept.any(1))).all() and sure.isna().any() and (sure == "").any()
    )
    served = import_mlflow().pyfunc.load_model(str(folder / "export")).predict(FRESH[["text"]])
    pd.testing.assert_frame_equal(served, plain.drop(columns="id"))


def test_refit_and_a_student_with_smart_and_bregman_learn_the_labels(folder):
    tunesemble.refit(folder)
    recipe = {"smart.lambda": 1, "bregman.ratio": 0.1, "learning_rate": 0.01, "epochs": 8, "pooling": "mean"}
    tunesemble.distill(folder, set={f"recipe.{key}": value for key, value in recipe.items()}, student=True)
    assert fresh_score(folder / "refit") > 0.9
    assert fresh_score(folder / "distilled") > 0.65  # from a random encoder; guessing gives 0.3
