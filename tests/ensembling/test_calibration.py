import doctest
import importlib
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss

from tunesemble.core.reliability import reliability
from tunesemble.ensembling import Ensemble, fit
from tunesemble.ensembling.combine.temperature import fit_calibration


def models(classes, power, rows, count=1):
    """The labels are drawn from the probabilities that the models give at a `power` of 1."""
    random = np.random.default_rng(0)
    logits = (1 + np.log(classes) / 2) * random.normal(size=(rows, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    noise = random.normal(size=(count, *logits.shape)) * (count > 1) / 2
    return softmax(power * (logits + noise), axis=-1), labels


def error(ensemble, predictions, labels):
    return reliability(ensemble.predict_proba(predictions), ensemble.predict(predictions), labels).error


@pytest.mark.parametrize("classes", [2, 5, 100])
@pytest.mark.parametrize("power", [0.05, 1, 4])
def test_calibration_makes_fresh_rows_reliable_and_keeps_their_classes(classes, power):
    (probabilities,), labels = models(classes, power, 4000)
    calibrated = fit_calibration(probabilities[:1000], labels[:1000]).apply(probabilities[1000:])
    decisions = probabilities[1000:].argmax(1)
    assert (calibrated.argmax(1) == decisions).all()
    assert reliability(calibrated, decisions, labels[1000:]).error < 0.05
    assert power == 1 or reliability(probabilities[1000:], decisions, labels[1000:]).error > 0.1


def test_the_true_temperature_is_found_among_thousands_of_classes():
    (probabilities,), labels = models(2000, 0.25, 300)
    assert fit_calibration(probabilities, labels).temperature == pytest.approx(0.25, rel=0.2)


def test_a_small_dev_set_without_a_mistake_gives_no_certainty():
    labels = np.arange(50) % 2
    probabilities = np.eye(2)[labels] * 0.2 + 0.4
    assert 0.9 < fit_calibration(probabilities, labels).apply(probabilities).max() < 0.99


@pytest.mark.parametrize(
    ("classes", "options"),
    [(4, {"combiner": "majority_vote"}), (2, {"metric": "macro_f1", "combiner": "average"})],
)
def test_votes_and_thresholds_are_calibrated_and_stored(classes, options):
    predictions, labels = models(classes, 3, 4000, count=3)
    if classes == 2:  # As class weights do.
        predictions = softmax(np.log(predictions) + np.array([0, 3]), axis=-1)
    fitted = fit(predictions[:, :1000], labels[:1000], max_members=3, folds=2, **options)
    stored, fresh = fitted.to_dict(), (predictions[:, 1000:], labels[1000:])
    after = Ensemble.from_dict(stored)
    before = Ensemble.from_dict({key: value for key, value in stored.items() if key != "calibration"})
    assert (after.predict(fresh[0]) == before.predict(fresh[0])).all()
    assert error(after, *fresh) < 0.05 < 0.1 < error(before, *fresh)
    assert fitted.contest["reliability"]["error"] < 0.06


def test_the_dev_log_loss_is_that_of_calibrated_probabilities_unless_that_is_off():
    predictions, labels = models(3, 2.5, 400)
    on, off = (
        fit(predictions, labels, "log_loss", combiner="expert", calibrate=calibrate)
        for calibrate in (True, False)
    )
    assert replace(on, calibration=None) == off
    assert off.contest["dev"]["score"] == pytest.approx(log_loss(labels, predictions[0]), rel=0.02)
    assert on.contest["dev"]["score"] == pytest.approx(
        log_loss(labels, on.predict_proba(predictions)), rel=0.02
    )
    assert on.contest["dev"]["score"] < 0.85 * off.contest["dev"]["score"]


def test_reliability_matches_scikit_learn():
    (probabilities,), labels = models(5, 2, 500)
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    found = reliability(probabilities, probabilities.argmax(1), labels)
    accuracy, mean = calibration_curve(right, confidence, n_bins=10, strategy="uniform")
    np.testing.assert_allclose([(b.accuracy, b.confidence) for b in found.bins], np.c_[accuracy, mean])
    assert found.error == pytest.approx(
        np.average(abs(accuracy - mean), weights=[b.rows for b in found.bins])
    )
    (cutoff,) = (each for each in found.cutoffs if each.abstain_below == 0.8)
    answered = confidence >= 0.8
    assert (cutoff.coverage, cutoff.accuracy) == pytest.approx((answered.mean(), right[answered].mean()))


@pytest.mark.parametrize(
    "module", ["ensembling", "ensembling.fitting", "ensembling.ensemble", "core.intervals"]
)
def test_the_examples_in_docstrings_run(module):
    result = doctest.testmod(importlib.import_module(f"tunesemble.{module}"))
    assert result.attempted and not result.failed
