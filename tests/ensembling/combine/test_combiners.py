import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.linear_model import LinearRegression, LogisticRegression
from support.simulated_models import sample_of, simulate

from tunesemble.core.metrics import METRICS
from tunesemble.ensembling import COMBINERS, Ensemble, fit
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.combine.greedy import ROUNDS, select
from tunesemble.ensembling.combine.losses import metric_loss, smooth_loss
from tunesemble.ensembling.combine.stacking import stack_classes, stack_scores


def blend_of(name, predictions, labels, metric, limit=5):
    return COMBINERS[name].fit(sample_of(predictions, labels, metric), limit)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        (name, metric)
        for name, combiner in COMBINERS.items()
        for metric in ["macro_f1", "micro_f1", *([] if combiner.classes_only else ["rmse"])]
    ],
)
@pytest.mark.slow
def test_every_combiner_keeps_the_contract(name, metric):
    predictions, labels = simulate(metric, rows=260, classes=2)
    predictions[0] = predictions[0, ::-1]  # a model whose rows are misaligned
    before = predictions.copy()
    ensemble = fit(predictions[:, :60], labels[:60], metric, combiner=name, max_members=3, folds=2)
    np.testing.assert_array_equal(predictions, before)

    assert ensemble.combiner == ensemble.contest["winner"] == name
    assert 1 <= len(set(ensemble.members)) == len(ensemble.members) == len(ensemble.weights) <= 3
    assert sum(ensemble.weights) == pytest.approx(1)
    json.dumps(ensemble.contest, allow_nan=False)

    restored = Ensemble.from_dict(json.loads(json.dumps(ensemble.to_dict())))
    unseen = predictions[ensemble.members, 60:]
    combined = restored.combine(unseen)
    assert restored == ensemble
    np.testing.assert_array_equal(restored.decide(combined), ensemble.predict(predictions[:, 60:]))
    np.testing.assert_array_equal(restored.combine(unseen[:, 7:8]), combined[7:8])
    assert len(restored.combine(unseen[:, :0])) == 0
    if combined.ndim == 2:
        assert labels.ndim == 2 or combined.sum(1) == pytest.approx(1)
        assert 0 <= combined.min() <= combined.max() <= 1
        np.testing.assert_array_equal(ensemble.predict_proba(predictions[:, 60:]), combined)
    signed_score = sample_of(predictions[:, 60:], labels[60:], metric).signed_score
    assert signed_score(restored.scorable(combined)) > signed_score(predictions[0, 60:]) + 0.05


def test_no_two_combiners_are_the_same():
    problems = [simulate("accuracy", models=12, seed=seed) for seed in range(3)]
    fits = {repr([blend_of(name, *problem, "accuracy") for problem in problems]) for name in COMBINERS}
    assert len(fits) == len(COMBINERS)


@pytest.mark.parametrize("metric", METRICS)
def test_greedy_selection_matches_a_plain_loop_over_the_metric(metric):
    for seed, limit in enumerate([2, 4, 8]):
        predictions, labels = simulate(metric, rows=60, classes=2 + 4 * seed, seed=seed)
        sample, picks, history = sample_of(predictions, labels, metric), [], []
        for _ in range(ROUNDS):
            allowed = sorted(set(picks)) if len(set(picks)) == limit else range(8)
            signed_scores = {
                model: round(sample.signed_score(predictions[[*picks, model]].mean(0)), 9)
                for model in allowed
            }
            picks.append(max(allowed, key=lambda model: (signed_scores[model], model in picks)))
            history.append(signed_scores[picks[-1]])
        expected = picks[: np.argmax(history) + 1]
        assert Counter(select(metric_loss(sample), np.arange(8), limit).picks) == Counter(expected)


@pytest.mark.parametrize(
    ("metric", "smooth", "as_loss"),
    [
        ("matthews", "log_loss", float),
        ("spearman", "pearson", lambda r: 1 - r),
        ("rmse", "rmse", np.square),
        ("mae", "mae", float),
    ],
)
def test_smooth_losses_follow_a_resample(metric, smooth, as_loss):
    predictions, labels = simulate(metric)
    sample = sample_of(predictions, labels, metric)
    copies = sample.resample(np.random.default_rng(0))
    rows = np.arange(len(labels)).repeat(copies.astype(int))
    means = [predictions[[1, 1, 4, model]].mean(0)[rows] for model in range(8)]
    expected = [as_loss(METRICS[smooth].score(mean, labels[rows])) for mean in means]
    np.testing.assert_allclose(smooth_loss(sample, copies)([1, 1, 4], np.arange(8)), expected, rtol=1e-5)


def test_spearmans_shortcut_gives_way_to_ties():
    predictions, labels = simulate("spearman")
    predictions[:4] = predictions[:4].round()
    sample = sample_of(predictions, labels.round(), "spearman")
    expected = [1 - spearmanr(predictions[0] + model, sample.labels)[0] for model in predictions]
    np.testing.assert_allclose(metric_loss(sample)([0], np.arange(8)), expected)


def test_greedy_prefers_errors_that_cancel_and_a_sorted_start_does_not():
    labels = np.linspace(0, 5, 40)
    predictions = labels + np.array([[1.0], [1.1], [1.2], [-3.0]])
    assert blend_of("greedy", predictions, labels, "rmse") == Blend([0, 3], [0.75, 0.25])
    assert blend_of("greedy_sorted", predictions, labels, "rmse", limit=3).members == [0, 1, 2]


def test_averages_and_votes_by_hand():
    # Right on 3, 2 and 1 of the first three rows. On the last, the expert is sure and outvoted.
    positive = np.array([[0.9, 0.9, 0.9, 0.99], [0.9, 0.9, 0.1, 0.4], [0.9, 0.1, 0.1, 0.4]])
    predictions = np.stack([1 - positive, positive], axis=-1)
    expected = {
        "expert": 0.99,
        "average": (0.99 + 0.4 + 0.4) / 3,
        "majority_vote": 1 / 3,
        "expert_mean_50": 0.5 * 0.99 + 0.5 * 0.4,
        "expert_mean_75": 0.75 * 0.99 + 0.25 * 0.4,
        "expert_vote_50": 0.5,
        "expert_vote_75": 0.75,
    }
    last = {
        name: blend_of(name, predictions[:, :3], [1, 1, 1], "accuracy").apply(predictions)[3]
        for name in expected
    }
    assert {name: row[1] for name, row in last.items()} == pytest.approx(expected, abs=1e-5)
    assert last["expert_vote_50"].argmax() == 1  # the probabilities break the tie


def test_the_fitted_expert_weight_cancels_opposite_errors():
    labels = np.arange(10.0)
    blend = blend_of("expert_mean_fitted", [labels + 1, labels - 3], labels, "rmse")
    assert blend.coefficients == pytest.approx([0.75, 0.25])


def test_with_many_rows_stacking_is_plain_regression():
    start = Blend([0, 1, 2], [1 / 3] * 3)
    predictions, labels = simulate("rmse", models=3, rows=20_000)
    stacked = stack_scores(sample_of(predictions, labels + 2, "rmse"), start).apply(predictions)
    expected = LinearRegression().fit(predictions.T, labels + 2).predict(predictions.T)
    np.testing.assert_allclose(stacked, expected, atol=0.01)

    predictions, labels = simulate("log_loss", models=3, rows=20_000, classes=2)
    predictions = softmax(np.log(predictions) + np.array([0, 1]), axis=-1)
    log_odds = np.log(predictions[..., 1] / predictions[..., 0]).T
    stacked = stack_classes(sample_of(predictions, labels, "log_loss"), start).apply(predictions)
    expected = LogisticRegression(C=1e6).fit(log_odds, labels).predict_proba(log_odds)
    np.testing.assert_allclose(stacked, expected, atol=0.01)


def test_with_few_rows_stacking_stays_near_its_start():
    predictions, labels = simulate("rmse", models=5, rows=6)
    stacked = stack_scores(sample_of(predictions, labels, "rmse"), Blend([0, 1, 2, 3, 4], [0.2] * 5))
    unshrunk = LinearRegression().fit(predictions.T, labels).coef_
    assert np.linalg.norm(np.subtract(stacked.coefficients, 0.2)) < np.linalg.norm(unshrunk - 0.2) / 2


def test_serving_needs_nothing_heavier_than_numpy():
    stored = fit(*simulate("accuracy", models=1), combiner="stacking").to_dict()
    script = (
        "import sys; from tunesemble.ensembling import Ensemble\n"
        f"Ensemble.from_dict({stored}).predict([[[0.2, 0.3, 0.5]]])\n"
        "assert not {'torch', 'scipy', 'sklearn', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
