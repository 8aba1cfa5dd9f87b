import numpy as np
import pytest
from scipy import stats
from support.simulated_models import simulate

from tunesemble.core.errors import InputError
from tunesemble.core.intervals import Interval, interval, jackknife, paired_interval
from tunesemble.core.metrics import METRICS


def right_on(correct):
    return np.eye(2)[np.asarray(correct, int)], np.ones(len(correct), int)


@pytest.mark.parametrize("hits", [0, 150, 290, 300])
def test_accuracy_has_wilsons_interval_even_when_perfect(hits):
    found = interval("accuracy", *right_on(np.arange(300) < hits))
    expected = stats.binomtest(hits, 300).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=5e-4)


def test_a_paired_gain_in_a_mean_has_the_paired_t_interval():
    (ours, theirs), labels = simulate("log_loss", models=2)
    gains = np.log(ours / theirs)[np.arange(len(labels)), labels]
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    found = paired_interval("log_loss", ours, theirs, labels)
    assert (found.score, found.low, found.high) == pytest.approx((gains.mean(), *expected))


@pytest.mark.parametrize("metric", METRICS)
def test_copies_within_a_group_add_no_confidence(metric):
    (predictions,), labels = simulate(metric, models=1, rows=60)
    copied = predictions.repeat(4, axis=0), labels.repeat(4, axis=0)
    once, ungrouped = interval(metric, predictions, labels), interval(metric, *copied)
    grouped = interval(metric, *copied, [f"customer {row // 4}" for row in range(240)])
    assert (grouped.low, grouped.high) == pytest.approx((once.low, once.high))
    assert ungrouped.high - ungrouped.low < 0.6 * (once.high - once.low)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS)
def test_intervals_cover_the_truth(metric):
    """A coarse check. benchmarks/coverage.py measures the rate to within a point or two."""
    (predictions,), labels = simulate(metric, models=1, rows=30_000)
    truth = METRICS[metric].score(predictions, labels)
    parts = zip(np.split(predictions, 300), np.split(labels, 300), strict=True)
    found = [interval(metric, *part) for part in parts]
    assert 0.91 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.99


def test_many_rows_take_few_evaluations_and_still_give_the_error():
    values, calls = np.random.default_rng(0).normal(size=250_000), []

    def mean(weights):
        calls.append(1)
        return weights @ values / weights.sum()

    _, error, _ = jackknife(mean, np.arange(len(values)))
    assert len(calls) == 51
    assert error == pytest.approx(stats.sem(values), rel=0.3)


def test_models_that_differ_by_rounding_alone_have_no_gain_but_tiny_labels_keep_theirs():
    scores, labels = np.random.default_rng(0).normal(size=(2, 50))
    assert paired_interval("pearson", 0.3 * scores + 0.7, scores, labels) == Interval(0, 0, 0)
    gain = paired_interval("rmse", 1e-15 * labels, 1e-15 * scores, 1e-15 * labels).score
    assert gain / 1e-15 == pytest.approx(np.sqrt(np.mean((scores - labels) ** 2)))


def test_degenerate_inputs():
    scores = np.arange(5.0)
    assert paired_interval("rmse", scores, scores, scores + 1) == Interval(0, 0, 0)
    assert interval("rmse", scores, scores) == Interval(0, 0, 0)
    assert interval("pearson", scores, scores**2, ["one"] * 5).low == -1
    assert paired_interval("rmse", scores, scores + 1, scores, ["one"] * 5) == Interval(1, -np.inf, np.inf)
    with pytest.raises(InputError, match="no rows"):
        interval("rmse", [], [])
    with pytest.raises(InputError, match="each of the 5 rows"):
        interval("rmse", scores, scores, [1, 2])
