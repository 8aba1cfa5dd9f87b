"""The multi-label head and linear fit, against torch's distributions and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from torch.distributions import Bernoulli, kl_divergence

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.models.heads import build_head
from tunesemble.core.models.linear import fit_cross_validated, fit_linear
from tunesemble.core.models.minbert.dropout import NO_DROPOUT

SHARES = (0.6, 0.2, 0.01)
TASK = Task(
    name="t", kind="multilabel", metric="", text=("a",), label="l", classes=("a", "b", "c"), shares=SHARES
)


def make_head(**values):
    return build_head(TASK, Recipe().with_values(values), 6)


def test_loss_and_divergence_are_those_of_independent_labels():
    first, second = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    labels, p, q = (second > 0).to(torch.uint8), Bernoulli(logits=first), Bernoulli(logits=second)
    torch.testing.assert_close(make_head().loss(first, labels), -p.log_prob(labels * 1.0).sum(1))
    both_ways = kl_divergence(p, q) + kl_divergence(q, p)
    torch.testing.assert_close(make_head().divergence(first, second), both_ways.sum(1).mean())


@pytest.mark.parametrize("values", [{}, {"class_weights": "balanced"}, {"label_smoothing": 0.3}])
def test_the_best_output_is_the_true_probability_under_every_loss(values):
    head, output = make_head(**values), torch.tensor(SHARES).logit().requires_grad_()
    labels = torch.arange(100)[:, None] < torch.tensor([60, 20, 1])
    losses = head.loss(output.expand(100, 3), labels)
    losses.mean().backward()
    assert output.grad.abs().max() < 1e-5
    assert torch.allclose(losses, make_head().loss(output.expand(100, 3), labels)) == (not values)


def problem():
    random = np.random.default_rng(0)
    features = np.maximum(random.normal(size=(500, 6)), 0).astype(np.float32)
    logits = features @ random.normal(size=(6, 3)) + random.logistic(size=(500, 3))
    return features, (logits > np.quantile(logits, [0.4, 0.8, 0.97], axis=0).diagonal()).astype(np.uint8)


@pytest.mark.parametrize("form", [np.asarray, csr_matrix])
def test_the_joint_fit_is_a_logistic_regression_for_each_label(form):
    features, labels = problem()
    found = fit_linear(form(features), labels, TASK, False, 0.5).predict(form(features), TASK)
    fits = [LogisticRegression(alpha=0.5, tol=1e-8).fit(features, column) for column in labels.T]
    np.testing.assert_allclose(
        found, np.array([fit.predict_proba(features)[:, 1] for fit in fits]).T, atol=0.01
    )


def test_a_fitted_head_predicts_as_its_fit_even_for_a_label_without_rows():
    features, labels = problem()
    labels[:, 2] = 0
    linear, head = fit_cross_validated(features, labels, TASK, False), make_head()
    head.load_state_dict(
        {"dense.weight": torch.tensor(linear.weight), "dense.bias": torch.tensor(linear.bias)}, assign=True
    )
    found = head.predict(head(torch.tensor(features)[None], NO_DROPOUT)).detach()
    np.testing.assert_allclose(found, linear.predict(features, TASK), atol=1e-5)
    assert found[:, 2].max() < 0.002
