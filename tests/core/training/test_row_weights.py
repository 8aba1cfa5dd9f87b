"""Where a task's `weight` counts, and where it does not."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score
from support.faults import open_folder, search_without_ray
from support.studies import make_tables
from support.training import DEVICE, assert_close, make_spec, train_data

import tunesemble
from tunesemble.core.config.study_file import load_study
from tunesemble.core.config.task import Task
from tunesemble.core.data.dataset import prepare
from tunesemble.core.errors import InputError
from tunesemble.core.models.linear import fit_linear
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import ENCODER_PATHS, find_pretrained
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.training.retraining import retrain
from tunesemble.core.training.trainer import Trainer

EXAMPLE = Path(__file__).parents[3] / "examples" / "row_weights.py"
TASK = {"kind": "classification", "text": "text", "label": "label", "weight": "w"}


def topics(weights, rows=120):
    return make_tables(rows)["topic"].assign(w=weights)


def prepared(train, **keys):
    study, frames = load_study({"tasks": {"topic": TASK | {"train": train} | keys}})
    return prepare(study.tasks, study.split, frames).tasks["topic"]


@pytest.mark.parametrize("class_weights", ["none", "balanced"])
def test_in_a_batch_a_weight_is_a_number_of_copies(encoder, class_weights):
    spec = make_spec(encoder, {"tasks": ["topic"], "dropout": 0, "class_weights": class_weights})
    (data,), initial = train_data(spec), initial_weights(spec, find_pretrained(str(encoder)))
    copies = np.random.default_rng(0).integers(4, size=len(data.labels))
    weighted = replace(data, weights=np.float32(copies / copies.mean()))
    rows, trainer = np.arange(len(copies)), Trainer(spec, initial, [weighted], DEVICE)
    trainer.compute(trainer.batcher.batch(0, rows))

    plain = Trainer(make_spec(encoder, {"tasks": ["topic"], "dropout": 0}), initial, [data], DEVICE)
    batch = plain.batcher.batch(0, rows.repeat(copies))
    per_class = 1 / batch.labels.bincount() if class_weights == "balanced" else None
    plain.learner.gradient.compute(
        torch.nn.functional.cross_entropy(plain.learner.output(batch), batch.labels, per_class)
    )
    assert_close(trainer.learner.gradient.vector, plain.learner.gradient.vector)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("kind", ["classification", "regression", "multilabel"])
def test_in_a_linear_fit_a_weight_is_a_number_of_copies(kind, balanced):
    random = np.random.default_rng(0)
    features, copies = random.normal(size=(80, 3)), random.integers(4, size=80)
    noisy = features + random.normal(size=(80, 3))
    labels = {"classification": noisy.argmax(1), "regression": noisy[:, 0], "multilabel": (noisy > 0) * 1}[
        kind
    ]
    facts = {} if kind == "regression" else {"classes": ("a", "b", "c"), "shares": (0.5,) * 3}
    task = Task(name="t", kind=kind, metric="", text=("text",), label="label", **facts)
    weighted, repeated, plain = (
        fit_linear(features[rows], labels[rows], task, balanced, 1.0, weights).predict(features, task)
        for rows, weights in ((..., copies * 1.0), (np.arange(80).repeat(copies), None), (..., None))
    )
    assert abs(weighted - repeated).max() < 0.01 < 0.05 < abs(weighted - plain).max()


def test_weights_follow_their_rows_whatever_their_order_or_unit_and_change_no_split():
    train = topics(np.arange(120) % 4)
    data, plain = prepared(train, id="id"), prepared(train, id="id", weight=None)
    assert prepared(train[::-1].assign(w=lambda rows: 8 * rows["w"]), id="id").fingerprint == data.fingerprint
    assert prepared(train.assign(w=train["w"] ** 2), id="id").fingerprint != data.fingerprint
    given = train.set_index("id")["w"]
    assert data.train["id"].tolist() == [name for name in plain.train["id"] if given[name]]
    assert data.facts["dropped"][0]["why"] == "their weight is 0"
    for role in ("train", "dev", "holdout"):
        rows = getattr(data, role)
        np.testing.assert_allclose(rows["weight"], given[rows["id"]] / given[data.train["id"]].mean(), 1e-6)
        assert role == "train" or rows["id"].tolist() == getattr(plain, role)["id"].tolist()


def test_a_dev_file_needs_no_weights_and_nor_does_a_row_without_a_label():
    train = topics([None, *range(1, 120)])
    train.loc[0, "label"] = None
    assert set(prepared(train, dev=make_tables(30, seed=1)["topic"]).dev["weight"]) == {1}


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (topics([1] * 6 + [-1] * 114), r"row 7.*'-1' is no weight"),
        (topics(["1"] * 119 + [""]), r"row 120.*'' is no weight"),
        (topics("heavy"), "the weight 'heavy' is not a plain finite number. Give every"),
        (topics(np.inf), "the weight 'inf'"),
        (topics(0), "too few rows.*their weight is 0"),
        (topics(1).drop(columns="w"), "no column 'w'"),
    ],
)
def test_bad_weights_are_refused(train, message):
    with pytest.raises(InputError, match=message):
        prepared(train)


def test_kappa_needs_classes_with_an_order():
    with pytest.raises(InputError, match="needs classes in order"):
        prepared(topics(1), metric="quadratic_kappa")
    grades = topics(1).assign(label=[10, 2, 1] * 40)
    assert prepared(grades, metric="quadratic_kappa").task.classes == ("1", "2", "10")


def test_init_suggests_a_column_of_weights(tmp_path):
    topics(np.linspace(0.5, 2, 120)).rename(columns={"w": "sample_weight"}).to_csv(
        tmp_path / "t.csv", index=False
    )
    path = Path(tunesemble.init(tmp_path / "t.csv", out=tmp_path / "study.yaml"))
    assert load_study(path)[0].tasks["t"].weight is None
    path.write_text(path.read_text().replace("# weight:", "weight:"))
    assert load_study(path)[0].tasks["t"].weight == "sample_weight"


def test_every_kind_of_model_learns_by_the_weights_and_no_score_uses_them(encoder, tmp_path):
    train = topics(1, 200)
    train["w"] = np.where(train["label"] == "sport", 1000, 1)
    recipe = {"encoder": str(encoder), "head_init": "random", "learning_rate": 0.01, "epochs": 2}
    study = {"tasks": {"topic": TASK | {"train": train}}, "recipe": recipe}
    folder = open_folder(study | {"search": {"trials": 1, "checkpoints": 1}}, tmp_path, searching=True)
    trials, dev = search_without_ray(folder), folder.examples("topic", "dev")
    assert [trial.spec.recipe.epochs > 0 for trial in trials] == [False, False, True]
    for trial in trials:
        (checkpoint,) = trial.checkpoints
        decisions = read_predictions(folder, checkpoint, "topic", dev["key"]).argmax(1)
        assert (decisions == 1).mean() > 0.6 > (dev["label"] == 1).mean() + 0.1
        assert checkpoint.scores["topic"] == pytest.approx(accuracy_score(dev["label"], decisions))
        # Dev's own weights count once a member learns from it.
        more = [{"topic": dev}, {"topic": dev.assign(weight=np.float32(1))}]
        assert len({next(retrain(folder, [checkpoint], rows))[1] for rows in more}) == 2


@pytest.mark.slow
def test_the_example_trains(encoder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(ENCODER_PATHS, json.dumps({"google/bert_uncased_L-2_H-128_A-2": str(encoder)}))
    runpy.run_path(str(EXAMPLE))
    assert "the weighted train rows are worth" in capsys.readouterr().err
    assert tunesemble.status("runs/row-weights")["leaders"]["similarity"]["metric"] == "mae"
