"""Thresholds and the contest for multi-label tasks. test_combiners.py has each combiner's contract."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve
from support.simulated_models import sample_of, simulate

from tunesemble.core.errors import InputError
from tunesemble.core.intervals import interval
from tunesemble.core.label_thresholds import checkpoint_score, fit_thresholds
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.ensembling import fit
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.losses import smooth_loss
from tunesemble.ensembling.combine.stacking import stack_labels


def long_tail(rows, seed, labels=20):
    """Calibrated probabilities, for labels on from about a third of the rows to under 1%."""
    random = np.random.default_rng(seed)
    chances = expit(2 * random.normal(size=(rows, labels)) - np.linspace(1, 7, labels))
    return chances, (random.random(chances.shape) < chances).astype(np.uint8)


def best_cut(chances, truth):
    precision, recall, cuts = precision_recall_curve(truth, chances)
    return cuts[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()]


@pytest.mark.filterwarnings("ignore:No positive class")
def test_on_new_rows_shrunk_thresholds_beat_one_half_and_each_labels_own_best():
    fresh, truth = long_tail(10_000, 99)
    scores = []
    for seed in range(4):
        chances, labels = long_tail(500, seed)
        own = [best_cut(*each) if each[1].any() else 0.5 for each in zip(chances.T, labels.T, strict=True)]
        options = fit_thresholds(METRICS["macro_f1"], chances, labels), own, 0.5
        scores.append([f1_score(truth, fresh > cuts, average="macro") for cuts in options])
    shrunk, own, half = np.mean(scores, axis=0)
    assert shrunk > max(own + 0.01, half + 0.05)


def test_with_many_rows_thresholds_are_half_the_best_f1():
    """As Lipton et al. (2014) prove for calibrated probabilities: each label's own F1, or the pooled one."""
    chances, labels = long_tail(100_000, 0, labels=3)
    chances, labels = chances[:, :2], labels[:, :2]
    for metric, average in (("macro_f1", None), ("micro_f1", "micro")):
        cuts = fit_thresholds(METRICS[metric], chances, labels)
        np.testing.assert_allclose(cuts, f1_score(labels, chances > cuts, average=average) / 2, atol=0.03)


def test_a_checkpoint_is_scored_by_its_order_and_never_on_the_rows_that_set_its_thresholds():
    metric, (chances, labels) = METRICS["macro_f1"], long_tail(1000, 0)
    timid = expit(logit(chances) - 4)
    assert checkpoint_score(metric, timid, labels) == pytest.approx(
        checkpoint_score(metric, chances, labels), abs=0.01
    )
    in_sample = metric.score(sample_of([chances], labels, "macro_f1").as_ranked(chances), labels)
    assert metric.score(timid, labels) + 0.2 < checkpoint_score(metric, chances, labels) < in_sample - 0.01


def test_the_contest_scores_out_of_fold_and_calibration_changes_no_label():
    chances, labels = long_tail(3000, 0, labels=8)
    noise = np.random.default_rng(1).normal(size=(3, *chances.shape))
    predictions = expit(2 * (logit(chances) + 0.7 * noise) + 1)
    plain, calibrated = (
        fit(predictions[:, :600], labels[:600], "macro_f1", combiner="average", folds=3, calibrate=calibrate)
        for calibrate in (False, True)
    )
    assert plain.contest["optimism"] > 0
    np.testing.assert_array_equal(plain.predict(predictions), calibrated.predict(predictions))
    before, after = (abs(each.predict_proba(predictions) - chances).mean() for each in (plain, calibrated))
    assert after < 0.6 * before


def test_calibrating_a_vote_keeps_the_order_of_rows():
    predictions, labels = simulate("mean_average_precision", models=3, rows=200)
    metric = METRICS["mean_average_precision"]
    ensemble = fit(predictions, labels, metric.name, combiner="majority_vote", folds=2)
    before = metric.score(ensemble.blend.apply(predictions), labels)
    assert metric.score(ensemble.predict_proba(predictions), labels) == pytest.approx(before, abs=1e-9)


def test_stacking_is_logistic_regression_with_a_bias_for_each_label():
    predictions, labels = simulate("micro_f1", models=2, rows=5000)
    blend = stack_labels(sample_of(predictions, labels, "micro_f1"), Blend([0, 1], [0.5, 0.5]))
    features = np.hstack([logit(predictions).reshape(2, -1).T, np.tile(np.eye(3), (5000, 1))])
    expected = LogisticRegression(alpha=1e-6, fit_intercept=False).fit(features, labels.ravel()).coef_[0]
    np.testing.assert_allclose([*blend.coefficients, *blend.bias], expected, atol=0.02)


def test_a_vote_is_taken_at_each_labels_threshold():
    members = np.array([[[0.15, 0.15]], [[0.12, 0.9]], [[0.0, 0.2]]])
    shares = Blend([0, 1, 2], [1 / 3] * 3, "label_vote", [0.1, 0.5]).combine(members)
    np.testing.assert_allclose(shares, [[2 / 3, 1 / 3]], atol=1e-5)


def test_the_smooth_loss_is_the_brier_score_of_a_resample():
    predictions, labels = simulate("micro_f1", rows=4000)
    sample = sample_of(predictions, labels, "micro_f1")
    copies = sample.resample(np.random.default_rng(0))
    errors = [np.square(predictions[[1, 1, model]].mean(0) - labels).sum(1) for model in range(8)]
    expected = np.average(errors, axis=1, weights=copies)
    np.testing.assert_allclose(smooth_loss(sample, copies)([1, 1], np.arange(8)), expected, rtol=1e-5)


def test_a_label_that_the_model_lacks_is_a_miss_in_micro_f1():
    predictions, labels = np.eye(2)[[0, 1, 0]], np.array([[1, 0, 0], [0, 1, 0], [1, 0, 2]])
    assert METRICS["micro_f1"].score(predictions, labels) == pytest.approx(6 / 8)
    assert METRICS["macro_f1"].score(predictions, labels) == 1


def test_macro_f1_has_an_interval_that_covers_the_truth():
    chances, labels = long_tail(24_000, 0, labels=4)
    chances = expit(logit(chances) + 1.5)
    truth = f1_score(labels, chances > 0.5, average="macro")
    found = [
        interval("macro_f1", *part) for part in zip(np.split(chances, 40), np.split(labels, 40), strict=True)
    ]
    measured = [each for each in found if not np.isnan(each.score)]
    assert len(measured) > 30 and np.mean([each.low <= truth <= each.high for each in measured]) > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["macro_f1", "micro_f1", "mean_average_precision"])
def test_degenerate_dev_sets(metric):
    predictions, labels = simulate(metric, models=2, rows=20, multilabel=True)
    cases = [
        (np.zeros_like(predictions), labels),
        (labels[None] * 1.0, labels),
        (predictions, 0 * labels),
        (predictions[:, :2], labels[:2]),
    ]
    for given, truth in cases:
        ensemble = fit(given, truth, metric, folds=2, max_members=2)
        json.dumps([ensemble.contest, ensemble.to_dict()], allow_nan=False)
        assert ensemble.predict(given).shape == truth.shape
    assert (fit(*cases[1], metric, folds=2).predict(cases[1][0]) == labels).all()


def test_arrays_that_are_not_sets_of_labels_are_refused():
    predictions, labels = simulate("micro_f1", models=2, rows=20)
    for given, truth, metric, message in [
        (logit(predictions), labels, "micro_f1", "sigmoid"),
        (predictions, labels[:, 0], "micro_f1", "rows x labels of 0 and 1"),
        (predictions[..., :2], labels, "macro_f1", "20 rows x 3 labels"),
        (predictions, labels, "accuracy", "For sets of labels"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(given, truth, metric)


def test_a_users_metric_without_thresholds_sees_the_probabilities_that_are_served(monkeypatch):
    """Shifting each label by its own threshold would change which label of a row comes first."""

    def top_label(probabilities, labels, weights):
        return weights @ labels[np.arange(len(labels)), probabilities.argmax(1)] / weights.sum()

    monkeypatch.setitem(METRICS, "top_label", metric := Metric.of(top_label, "multilabel", bounds=(0, 1)))
    chances, labels = long_tail(400, 0, labels=6)
    ensemble = fit(chances[None], labels, "top_label", combiner="expert", folds=2, max_members=1)
    served = ensemble.predict_proba(chances[None])
    assert ensemble.contest["dev"]["score"] == pytest.approx(metric.score(served, labels))
    np.testing.assert_allclose(ensemble.scorable(served), served)
    np.testing.assert_array_equal(ensemble.predict(chances[None]), chances > 0.5)
