"""Fixed shapes, and a pass that is captured once and replayed. On CUDA the graphs are real ones."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.encoder_families import make_family
from support.tracing import META, Watch, fixed_shape_trainer, large_spec, meta_trainer, traced
from support.training import DEVICE, assert_close, make_spec, named_values, run, train_data

from tunesemble.core.data.tokens import Ragged, Sequences
from tunesemble.core.models.minbert.dropout import PERIOD, MaskDropout
from tunesemble.core.models.minbert.packing import lengths_of, pack
from tunesemble.core.models.minbert.shapes import plan_shapes
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.training.graphs import SWITCH, default_capture
from tunesemble.core.training.regularisers import Smoothness
from tunesemble.core.training.trainer import Trainer

PAL = {"adapter": "pal", "adapter_size": 12}
SETS = {"as sets of labels": True, "tasks": ["topic"], "class_weights": "balanced", "label_smoothing": 0.1}
# Each method, with the most operations that its step may take on bert-base.
METHODS = {
    "plain": ({}, 600),
    "float16": ({"precision": "float16"}, 630),
    "mean of pairs apart": ({"pairs": "cosine", "tasks": ["match", "score"]}, 650),
    "bottleneck": ({"adapter": "bottleneck", "pairs": "siamese", "pooling": "pooler"}, 660),
    "pal": (PAL, 1050),
    "smart": ({"smart.lambda": 1, "smart.epsilon": 0.01}, 1900),
    "perturbation": ({"perturbation.lambda": 1}, 1250),
    "bregman outputs": ({"bregman.ratio": 1}, 900),
    "bregman euclidean": ({"bregman.ratio": 0.1, "bregman.form": "euclidean"}, 630),
    "bregman kl": ({"bregman.ratio": 100, "bregman.form": "kl"}, 1400),
    "pcgrad": ({"surgery": "pcgrad"}, 1900),
    "dynamic weights": ({"task_weighting": "dynamic", "layer_decay": 0.9}, 700),
    "label smoothing": ({"label_smoothing": 0.1, "class_weights": "balanced", "tasks": ["topic"]}, 620),
    "sets of labels": (SETS, 620),
    "sets of labels with smart": (SETS | {"smart.lambda": 1, "smart.epsilon": 0.01}, 1900),
    "frozen": ({"frozen": True}, 32),
    "frozen layers": ({"frozen_layers": 0.5}, 330),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("bert"), "bert")


def spec_and_data(bert, values, make=make_spec):
    """Every row has a weight of its own, so a graph that kept one batch's would show."""
    values, random = dict(values), np.random.default_rng(0)
    as_sets = values.pop("as sets of labels", False)
    spec = make(bert, values)
    data = [replace(d, weights=0.5 + random.random(len(d.labels), np.float32)) for d in train_data(spec)]
    if as_sets:
        flags = random.random((len(data[0].labels), len(spec.tasks[0].classes))) < 0.3
        task = spec.tasks[0].model_copy(update={"kind": "multilabel", "shares": flags.mean(0).tolist()})
        spec, data = spec.model_copy(update={"tasks": (task,)}), [replace(data[0], labels=np.uint8(flags))]
    return spec, data


def arguments(bert, values):
    spec, data = spec_and_data(bert, {"epochs": 8, "batch_size": 8} | values)
    return spec, initial_weights(spec, find_pretrained(str(bert))), data, DEVICE


def captured_trainer(bert, values):
    return Trainer(*arguments(bert, values), default_capture(DEVICE) or traced)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", *(["bfloat16", "float16"] * (DEVICE.type == "cuda"))])
@pytest.mark.parametrize("values", [*(values for values, _ in METHODS.values()), {"surgery": "gem"}], ids=str)
def test_fifty_replayed_steps_give_the_eager_weights(bert, values, precision):
    values = {"precision": precision} | values
    replayed, eager = captured_trainer(bert, values), fixed_shape_trainer(*arguments(bert, values))
    graphs, passes = replayed.compute, Counter()
    compute = graphs.compute
    graphs.compute = lambda batch: passes.update([batch.task]) or compute(batch)
    start = run(eager, 0)
    assert_close(run(replayed, 50) - start, run(eager, 50) - start, 1e-6)
    assert replayed.take_losses() == pytest.approx(eager.take_losses())
    assert not graphs.failed
    assert passes.total() <= 3 * len(graphs.graphs) < 50


@pytest.mark.parametrize("values", [{}, {"pairs": "cosine"}, {"pooling": "pooler"} | PAL])
def test_fillers_change_no_gradient(bert, values, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    given = arguments(bert, values | {"dropout": 0, "learning_rate": 1e-12, "clip": None})
    fixed, plain = fixed_shape_trainer(*given), Trainer(*given)
    for _ in range(8):
        gradients = [
            each.step() or named_values(each, each.learner.gradient.vector) for each in (fixed, plain)
        ]
        assert_close(*(torch.cat([piece.flatten() for piece in each.values()]) for each in gradients))


@pytest.mark.parametrize("fault", ["frozen value", "read back"])
def test_a_pass_that_a_graph_cannot_repeat_goes_on_eagerly(bert, monkeypatch, fault):
    def penalty(self, clean):
        factor = self.learner.dropout.start / PERIOD if fault == "frozen value" else clean.loss.item()
        return factor * clean.loss * torch.rand((), generator=self.generator, device=DEVICE)

    monkeypatch.setattr(Smoothness, "penalty", penalty)
    values = {"smart.lambda": 1, "tasks": ["topic"]}
    replayed, eager = captured_trainer(bert, values), fixed_shape_trainer(*arguments(bert, values))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        weights = run(replayed, 12)
    assert torch.equal(weights, run(eager, 12))


def test_code_that_is_not_capturable_is_never_captured(bert, monkeypatch):
    monkeypatch.setattr(Smoothness, "capturable", False)
    assert not hasattr(captured_trainer(bert, {"smart.lambda": 1}).compute, "graphs")


@pytest.mark.parametrize("seed", range(8))
def test_a_trials_batches_fit_few_shapes_with_little_padding(seed):
    random = np.random.default_rng(seed)
    size, longest = random.choice([4, 16, 32]), random.choice([32, 128, 512])
    lengths = np.clip(random.lognormal(3.2, random.uniform(0, 0.7), (1 + seed % 2, 2000)), 3, longest)
    sides = [
        Sequences(Ragged(np.ones(each.sum(), np.int32), each), each, each > longest)
        for each in lengths.astype(np.int64)
    ]
    batches = random.integers(2000, size=(150, size))
    shapes = plan_shapes(lengths_of(sides, batches))
    packed = [pack(sides, rows, torch.device("cpu"), shapes=shapes) for rows in batches]
    assert {(len(each.ids), *each.owners.shape) for each in packed} == set(shapes)
    assert len(shapes) <= 8
    assert sum(len(each.ids) for each in packed) < 1.15 * lengths_of(sides, batches).sum()


def test_static_masks_are_the_same_masks_at_fixed_addresses():
    moving = MaskDropout(0.3, 0, torch.float32, DEVICE)
    static, small, large = moving.static(), torch.ones(99, device=DEVICE), torch.ones(PERIOD, device=DEVICE)
    first = static.factors(small, 1)
    for start in (5, PERIOD - 7):
        moving.advance(start), static.advance(start)
        assert torch.equal(static(large, 3), moving(large, 3))
        assert torch.equal(first, moving(small, 1))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_step_stays_on_its_device_reads_nothing_back_and_takes_few_operations(bert, monkeypatch, method):
    values, most = METHODS[method]
    trainer = meta_trainer(*spec_and_data(bert, values, large_spec), monkeypatch)
    trainer.learner.dropout(torch.ones(PERIOD, device=META), 0)  # As a first step would.
    batches = [trainer.batcher.batch(task, rows) for task, rows in trainer.plan[0]]
    with Watch() as watch:
        trainer.learn(batches)
    assert watch.mixed == []
    assert 0.8 * most < watch.counts.total() <= most


@pytest.mark.slow
def test_gem_reads_back_nothing_before_its_inner_products(bert, monkeypatch):
    spec = large_spec(bert, {"surgery": "gem"})
    trainer = meta_trainer(spec, train_data(spec), monkeypatch)
    with Watch() as watch, pytest.raises(NotImplementedError, match="copy out of meta") as raised:
        trainer.step()
    assert "observe" in [entry.name for entry in raised.traceback]
    assert watch.mixed == []
