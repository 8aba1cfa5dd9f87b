"""Linear models and TF-IDF, against scikit-learn's own pipelines."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support.training import tasks_and_examples

from tunesemble.core.config.task import Task
from tunesemble.core.models.linear import fit_cross_validated, fit_linear
from tunesemble.core.models.tfidf import Tfidf


def task_of(classes, **facts):
    kind, metric = ("classification", "accuracy") if classes else ("regression", "pearson")
    names = tuple(map(str, range(classes)))
    return Task(name="t", kind=kind, metric=metric, text=("text",), label="y", classes=names, **facts)


def blobs(classes, rows, spread, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    return (random.normal(size=(classes, 20))[labels] + spread * random.normal(size=(rows, 20))), labels


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("spread", [1, 4, 30])
def test_the_penalty_suits_the_noise_whatever_the_features_scale(classes, spread):
    features, labels = blobs(classes, 1200, spread)
    train, fresh = slice(200), slice(200, None)

    def loss(probabilities):
        return -np.log(probabilities[np.arange(1000), labels[fresh]]).mean()

    best = min(
        loss(
            LogisticRegression(alpha=alpha).fit(features[train], labels[train]).predict_proba(features[fresh])
        )
        for alpha in spread**2 * np.logspace(-1, 4, 6)
    )
    moved = 500 + 1e3 * features
    fitted = fit_cross_validated(moved[train], labels[train], task_of(classes), balanced=False)
    assert loss(fitted.predict(moved[fresh], task_of(classes))) < best + 0.05


def test_a_penalty_that_only_ties_is_not_taken(monkeypatch):
    """On many rows and classes, scikit-learn's tolerance is met at once by the fit before."""
    fit, used = LogisticRegression.fit, []

    def stalling(self, *data):
        used.append(self.alpha)
        return self if self.alpha < 1 and hasattr(self, "coef_") else fit(self, *data)

    monkeypatch.setattr(LogisticRegression, "fit", stalling)
    fit_cross_validated(*blobs(5, 100, 0.3), task_of(5), balanced=False)
    assert used[-1] == 1


def test_sharpness_undoes_the_timidity_that_a_penalty_leaves(monkeypatch):
    monkeypatch.setattr("tunesemble.core.models.linear.PENALTIES", (1.0,))
    features, labels = blobs(40, 3000, 1.2)
    fitted, task = fit_cross_validated(features[:200], labels[:200], task_of(40), False), task_of(40)
    plain = fitted.predict(features[200:], task)
    sharp = plain**fitted.sharpness / (plain**fitted.sharpness).sum(1, keepdims=True)
    assert log_loss(labels[200:], sharp) < log_loss(labels[200:], plain)


@pytest.mark.parametrize("present", [[0, 2], [1, 2, 4]])
def test_a_class_without_rows_is_never_predicted_and_shifts_no_other(present):
    features, labels = blobs(len(present), 60, 0.3)
    labels = np.array(present)[labels]
    probabilities = fit_linear(features, labels, task_of(5), False, 0.1).predict(features, task_of(5))
    expected = LogisticRegression(alpha=0.1).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(probabilities[:, present], expected, atol=1e-5)


def test_scores_come_back_in_their_own_units():
    features, _ = blobs(2, 200, 1)
    labels = 1.7e9 + 10 * features[:, 0]
    task = task_of(0, mean=labels.mean(), std=labels.std())
    predicted = fit_cross_validated(features, labels, task, False).predict(features, task)
    np.testing.assert_allclose(predicted, labels, rtol=0, atol=0.5)


def test_tfidf_is_scikit_learns_with_hashed_terms():
    tasks, examples = tasks_and_examples()
    train, fresh = examples["topic"][:70], examples["topic"][70:]
    parts = [
        TfidfVectorizer(analyzer=kind, ngram_range=sizes, min_df=2, sublinear_tf=True).fit(train["text_a"])
        for kind, sizes in (("word", (1, 2)), ("char_wb", (2, 5)))
    ]
    known, new = (hstack([part.transform(rows["text_a"]) for part in parts]) for rows in (train, fresh))
    expected = LogisticRegression(alpha=0.1).fit(known, train["label"]).predict_proba(new)
    stored = Tfidf.from_arrays(Tfidf.fit(train, tasks["topic"], False).to_arrays("0"), "0")
    np.testing.assert_allclose(stored.predict(fresh, tasks["topic"]), expected, atol=5e-3)


def test_tfidf_sees_what_a_pair_shares():
    random = np.random.default_rng(0)
    first, other = (["".join(random.choice(list("abcdefgh"), 6)) for _ in range(300)] for _ in range(2))
    labels = np.arange(300) % 2
    pairs = pd.DataFrame({"text_a": first, "text_b": np.where(labels, first, other), "label": labels})
    task = task_of(2).model_copy(update={"text": ("a", "b")})
    predicted = Tfidf.fit(pairs[:200], task, False).predict(pairs[200:], task).argmax(1)
    assert (predicted == labels[200:]).mean() > 0.95


def test_tfidf_with_no_repeated_term_gives_the_classes_shares():
    rows = pd.DataFrame({"text_a": list("abcdefgh"), "label": [0, 0, 0, 1] * 2})
    predicted = Tfidf.fit(rows, task_of(2), False).predict(rows.assign(text_a=""), task_of(2))
    np.testing.assert_allclose(predicted, [[0.75, 0.25]] * 8, atol=0.01)
