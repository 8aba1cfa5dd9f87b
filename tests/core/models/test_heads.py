"""Losses, distances and predictions against values worked out on paper."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.training import DEVICE, assert_close

from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.models.heads import SCALINGS, build_head
from tunesemble.core.models.minbert.dropout import NO_DROPOUT

SIGMOID = 0.6456563  # of 0.6
# Two pairs of vectors, with cosines 0.6 and -0.8: [sides, rows, width].
POOLED = torch.tensor([[[2.0, 0.0], [0.0, 1.0]], [[3.0, 4.0], [3.0, -4.0]]], device=DEVICE)


def make_head(values, **facts):
    kind = "classification" if "classes" in facts else "regression"
    task = Task(name="t", kind=kind, metric="", text=("a", "b"), label="label", **facts)
    return build_head(task, Recipe().with_values(values), 2).to(DEVICE)


def linear_head(weight, **facts):
    head = make_head({"pairs": "concat"}, **facts)
    head.dense.weight.data, head.dense.bias.data = on_device(weight), on_device([0.5] * len(weight))
    return head


def on_device(values):
    return torch.tensor(values, device=DEVICE)


def targets(head, labels):
    return on_device(head.targets(np.array(labels)).tolist())


# At a cosine of 0.6: (scaling, lowest label, highest label, label, loss, prediction)
WORKED = [
    ("none", 0, 5, 4, 3.4**2, 0.6),
    ("stretch", 0, 5, 4, 1, 3),
    ("sigmoid", 0, 5, 4, (4 - 5 * SIGMOID) ** 2, 5 * SIGMOID),
    ("shift", 0, 5, 3, 1, 4),
    ("labels_signed", 0, 5, 3, 0.4**2, 4),
    ("labels_unit", 0, 5, 4, 0.2**2, 3),
    ("none", -2, 8, 7, 6.4**2, 0.6),
    ("stretch", -2, 8, 7, 9, 4),
    ("sigmoid", -2, 8, 7, (9 - 10 * SIGMOID) ** 2, 10 * SIGMOID - 2),
    ("shift", -2, 8, 7, 1, 6),
    ("labels_signed", -2, 8, 7, 0.2**2, 6),
    ("labels_unit", -2, 8, 7, 0.3**2, 4),
]


@pytest.mark.parametrize(("scaling", "low", "high", "label", "loss", "prediction"), WORKED)
def test_loss_scalings(scaling, low, high, label, loss, prediction):
    head = make_head({"pairs": "cosine", "loss_scaling": scaling}, low=low, high=high)
    output = head(POOLED, NO_DROPOUT)[:1]
    assert_close(head.loss(output, targets(head, [label])), [loss])
    assert_close(head.predict(output), [prediction])


def test_every_scaling_has_worked_values():
    assert {case[0] for case in WORKED} == set(SCALINGS)


@pytest.mark.parametrize(("scaling", "distance"), [("labels_unit", 0.01), ("stretch", 0.25)])
def test_a_cosines_distance_is_in_the_unit_of_its_loss(scaling, distance):
    head = make_head({"pairs": "cosine", "loss_scaling": scaling}, low=0, high=5)
    assert_close(head.divergence(on_device([0.6, 0.1]), on_device([0.5, 0.2])), distance)


@pytest.mark.parametrize(
    ("facts", "alike", "unlike"),
    [
        ({"classes": ("no", "yes")}, 1, 0),
        ({"classes": ("no", "yes")}, [0.3, 0.7], [0.7, 0.3]),
        ({"low": 1, "high": 7}, 4.1, 3.9),
    ],
    ids=["classes", "a teacher's probabilities", "scores"],
)
def test_embedding_loss(facts, alike, unlike):
    head = make_head({"pairs": "cosine", "cosine.loss": "embedding", "cosine.margin": 0.2}, **facts)
    output = head(POOLED, NO_DROPOUT)
    for label, sign, worked in ((alike, 1, [0.4, 1.8]), (unlike, -1, [0.4, 0.0])):
        losses = head.loss(output, targets(head, [label] * 2))
        assert_close(losses, worked)
        assert_close(losses, F.cosine_embedding_loss(*POOLED, on_device([sign] * 2), 0.2, reduction="none"))


def test_embedding_heads_predict_between_the_margin_and_one():
    values = {"pairs": "cosine", "cosine.loss": "embedding", "cosine.margin": 0.2}
    assert_close(make_head(values, low=1, high=7).predict(on_device([0.2, 0.6, 1.0])), [1, 4, 7])
    head = make_head(values, classes=("no", "yes"))
    assert_close(head.predict(head(POOLED, NO_DROPOUT))[0], [0.5, 0.5])


def test_a_cosine_is_a_logit_for_two_classes():
    head = make_head({"pairs": "cosine"}, classes=("no", "yes"))
    losses = head.loss(head(POOLED, NO_DROPOUT), on_device([1, 1]))
    assert_close(losses, [math.log1p(math.exp(-1)), math.log1p(math.exp(13))])


def test_two_classes_use_one_logit_and_binary_cross_entropy():
    head = linear_head([[1.0, 0.0, -1.0, 0.25]], classes=("no", "yes"))
    output, logits = head(POOLED, NO_DROPOUT), on_device([0.5, -3.5])
    expected = F.binary_cross_entropy_with_logits(logits, on_device([0.0, 1.0]), reduction="none")
    assert_close(head.loss(output, on_device([0, 1])), expected)
    assert_close(head.predict(output)[:, 1], logits.sigmoid())


def test_the_distance_between_classes_is_symmetric_kl_even_for_one_logit():
    head = linear_head([[0.0] * 4], classes=("no", "yes"))
    first = head(POOLED, NO_DROPOUT)
    head.dense.bias.data.fill_(-1)
    p, q = (torch.distributions.Bernoulli(logits=torch.tensor(logit)) for logit in (0.5, -1.0))
    expected = torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)
    assert_close(head.divergence(first, head(POOLED, NO_DROPOUT)), expected)


def test_scores_are_learnt_standardised_and_predicted_in_label_units():
    head = linear_head([[1.0, 0.0, -1.0, 0.25]], mean=100, std=10)
    output = head(POOLED, NO_DROPOUT)
    assert_close(head.loss(output, targets(head, [125.0, 75.0])), [4, 1])
    assert_close(head.predict(output), [105, 65])


def test_labels_keep_their_logits_by_name_and_a_new_one_starts_at_its_share():
    def head(**shares):
        columns = {"name": "t", "kind": "multilabel", "metric": "macro_f1", "text": ("a",), "label": "b"}
        return build_head(Task(**columns, classes=tuple(shares), shares=tuple(shares.values())), Recipe(), 4)

    old, new = head(a=0.1, b=0.5, c=0.3), head(c=0.05, d=0.2, a=0.4)
    weights, pooled = {"dense.weight": torch.randn(3, 4), "dense.bias": torch.randn(3)}, torch.randn(1, 5, 4)
    old.load_state_dict(weights)
    new.load_state_dict(new.inherit(old.task, weights))
    before, after = (each.predict(each(pooled, NO_DROPOUT)) for each in (old, new))
    torch.testing.assert_close(after, torch.stack([before[:, 2], torch.full((5,), 0.2), before[:, 0]], 1))
