"""No score that its rows cannot support, and no interval that is narrow only because a class is rare."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as reference

from tunesemble.core.intervals import interval, paired_interval, why_not_measured
from tunesemble.core.metrics import METRICS, class_report
from tunesemble.ensembling import fit

RARE_CLASS_METRICS = ["macro_f1", "matthews", "average_precision"]


def labels_of(*counts):
    return np.repeat(np.arange(len(counts)), counts)


@pytest.mark.parametrize(
    ("metric", "labels", "classes", "measured"),
    [
        *((metric, labels_of(300, n), 2, n >= 2) for metric in RARE_CLASS_METRICS for n in (0, 1, 2)),
        ("macro_f1", labels_of(150, 150, 0), 3, False),
        ("matthews", labels_of(150, 150, 0), 3, True),
        ("macro_f1", labels_of(300, 0, 5), 2, False),  # The last are of a class that the model lacks.
        ("macro_f1", labels_of(*[1] * 40), 100, True),
        ("macro_f1", labels_of(*[50] * 12), 100, False),
        ("accuracy", labels_of(300), 2, True),
        ("log_loss", labels_of(300), 2, True),
        ("pearson", np.ones(300), 0, False),
        ("spearman", labels_of(300, 1, 1) * 1.0, 0, False),
        ("pearson", np.arange(4.0), 0, False),
        ("pearson", np.arange(6.0), 0, True),
        ("rmse", np.ones(3), 0, True),
    ],
)
def test_what_each_metric_needs(metric, labels, classes, measured):
    predictions = np.eye(classes)[labels % classes] if classes else labels
    assert (why_not_measured(metric, labels, classes=classes) is None) == measured
    assert np.isfinite(interval(metric, predictions, labels).score) == measured
    assert np.isfinite(paired_interval(metric, predictions, predictions[::-1], labels).score) == measured


def test_rows_of_one_group_count_once():
    assert why_not_measured("matthews", labels_of(50, 20), [*range(50), *["one"] * 20], 2)
    assert why_not_measured("pearson", np.arange(90.0), np.arange(90) % 3)


@pytest.mark.parametrize("metric", RARE_CLASS_METRICS)
def test_two_rows_of_a_class_prove_little(metric):
    labels = labels_of(448, 2)
    finds_both, finds_none = np.eye(2)[labels], np.eye(2)[0 * labels]
    assert interval(metric, finds_both, labels).low < 0.8
    none = interval(metric, finds_none, labels)
    assert none.high > none.score + 0.3
    assert paired_interval(metric, finds_both, finds_none, labels).low < 0


def test_a_long_tail_gets_scikit_learns_score_and_an_interval_that_covers_the_truth():
    random, shares = np.random.default_rng(0), 1 / np.arange(1, 61) ** 1.2
    labels = random.choice(60, 20_000, p=shares / shares.sum())
    predictions = softmax(3 * (random.normal(size=(20_000, 60)) + 3 * np.eye(60)[labels]) + np.log(shares), 1)
    truth = reference.f1_score(labels, predictions.argmax(1), average="macro")
    parts = list(zip(np.split(predictions, 80), np.split(labels, 80), strict=True))[:30]
    found = [interval("macro_f1", *part) for part in parts]
    assert found[0].score == pytest.approx(
        reference.f1_score(parts[0][1], parts[0][0].argmax(1), average="macro")
    )
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9
    assert np.mean([each.high - each.low for each in found]) < 0.5


def test_a_class_that_the_model_lacks_is_always_a_mistake():
    random = np.random.default_rng(0)
    predictions, labels = random.dirichlet([1, 1], 80), random.integers(3, size=80)
    decided = predictions.argmax(1)
    expected = {
        "accuracy": reference.accuracy_score(labels, decided),
        "macro_f1": reference.f1_score(labels, decided, labels=[0, 1], average="macro"),
        "matthews": reference.matthews_corrcoef(labels, decided),
        "average_precision": reference.average_precision_score(labels == 1, predictions[:, 1]),
        "log_loss": -np.log(np.c_[predictions, np.full(80, 1e-7)][np.arange(80), labels]).mean(),
    }
    assert {name: METRICS[name].score(predictions, labels) for name in expected} == pytest.approx(expected)
    assert {name: interval(name, predictions, labels).score for name in expected} == pytest.approx(expected)
    precision = reference.precision_score(labels, decided, labels=[0, 1], average=None)
    assert class_report(predictions, labels)["precision"] == pytest.approx(precision)


def test_a_contest_on_such_rows_chooses_but_gives_no_score():
    labels = labels_of(20, 20, 0)
    contest = fit([np.eye(3)[labels]], labels, "macro_f1").contest
    assert contest["dev"] == contest["gain"] == {"score": None, "low": None, "high": None}
    assert contest["not_measured"] == "macro_f1 needs rows of every class"
