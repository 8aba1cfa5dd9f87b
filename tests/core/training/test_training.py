"""The training step against transformers and torch's AdamW; precisions, resuming, and frozen features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.encoder_families import make_family, under_our_names
from support.training import (
    DEVICE,
    assert_close,
    first_batch,
    make_spec,
    make_trainer,
    named_values,
    run,
    tasks_and_examples,
    train_data,
)
from torch.overrides import TorchFunctionMode

from tunesemble.core.errors import Diverged, InputError
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.graphs import SWITCH
from tunesemble.core.training.optimiser import LARGEST_LOSS_SCALE
from tunesemble.core.training.resume import copy_state, load_state, save_state
from tunesemble.core.training.trainer import MOST_SKIPPED_STEPS, Trainer

PAL = {"adapter": "pal", "adapter_size": 12}
COMPOSED = [
    {"smart.lambda": 1, "bregman.ratio": 1, "surgery": "gem", "precision": "auto"} | PAL,
    {"perturbation.lambda": 1, "bregman.ratio": 1e3, "bregman.form": "kl", "surgery": "pcgrad"}
    | {"task_weighting": "dynamic", "precision": "float16", "pairs": "cosine", "epochs": 3},
    {"bregman.ratio": 0.1, "bregman.form": "euclidean", "bregman.beta": 0.5, "task_weighting": "dynamic"}
    | {"pairs": "concat", "adapter": "bottleneck", "layer_decay": 0.8, "class_weights": "balanced"},
    {"frozen": True, "bregman.ratio": 1, "perturbation.lambda": 1, "precision": "bfloat16"},
    {"frozen": True, "smart.lambda": 1, "pooling": "pooler", "precision": "float16"} | PAL,
    {"frozen_layers": 1, "bregman.ratio": 1, "surgery": "gem", "pairs": "cosine", "precision": "bfloat16"},
]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("bert"), "bert")


class Reference:
    """The usual way to fine-tune: transformers on padded batches, with torch's AdamW and clipping."""

    def __init__(self, trainer):
        self.recipe = recipe = trainer.recipe
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.encoder)
        self.bert = transformers.AutoModel.from_pretrained(recipe.encoder, add_pooling_layer=False).eval()
        self.heads = {n: v.requires_grad_() for n, v in named_values(trainer).items() if "heads." in n}
        self.parameters = dict(self.bert.named_parameters()) | self.heads
        groups = []
        for name, parameter in self.parameters.items():
            depth = 3 if "embeddings" in name else 2 if "layer.0" in name else 1 if "layer.1" in name else 0
            spared = any(word in name for word in ("bias", "LayerNorm", "embeddings"))
            peak, decay = recipe.learning_rate * recipe.layer_decay**depth, recipe.weight_decay
            groups.append({"params": [parameter], "peak": peak, "weight_decay": 0 if spared else decay})
        self.optimiser = torch.optim.AdamW(groups)

    def loss(self, place, rows):
        task, examples = (by_name[self.recipe.tasks[place]] for by_name in tasks_and_examples())
        texts = [examples[column].iloc[rows].tolist() for column in ("text_a", "text_b")[: len(task.text)]]
        first = self.bert(**self.tokenizer(*texts, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
        output = F.linear(first, *(self.heads[f"heads.{place}.dense.{kind}"] for kind in ("weight", "bias")))
        labels = torch.tensor(examples["label"].to_numpy()[rows])
        if not task.classes:
            return F.mse_loss(output[:, 0], ((labels - task.mean) / task.std).float())
        if len(task.classes) == 2:
            losses = F.binary_cross_entropy_with_logits(output[:, 0], labels.float(), reduction="none")
        else:
            losses = F.cross_entropy(output, labels, reduction="none")
        if self.recipe.class_weights == "balanced":
            counts = torch.tensor(examples["label"].value_counts().sort_index().tolist())
            losses = losses * (len(examples) / len(counts) / counts)[labels]
        return losses.mean()

    def step(self, place, rows, share):
        for parameter in self.parameters.values():  # An idle head is updated too, with a zero gradient.
            parameter.grad = torch.zeros_like(parameter)
        loss = self.loss(place, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.recipe.clip or torch.inf)
        for group in self.optimiser.param_groups:
            group["params"][0].grad *= self.recipe.task_weights[self.recipe.tasks[place]]
            group["lr"] = share * group["peak"]
        self.optimiser.step()
        return loss.item()

    def named_values(self, used_words):
        values = under_our_names(dict(self.bert.named_parameters()))
        values["words"] = values["words"][used_words]
        return {f"encoder.{name}": value for name, value in values.items()} | self.heads


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"layer_decay": 0.5, "weight_decay": 2, "clip": 0.3, "class_weights": "balanced"},
        {"clip": None, "task_weights.match": 4, "task_weights.score": 0.25},
        {"clip": 0.1, "task_weights.topic": 3},
    ],
)
def test_steps_match_transformers_with_adamw(bert, values):
    trainer = make_trainer(bert, values | {"dropout": 0, "sampling": "round_robin"})
    reference, start = Reference(trainer), named_values(trainer)
    shares = [1 / 3, 2 / 3, 1, 18 / 19, 17 / 19, 16 / 19]  # 21 steps, of which 2 warm up.
    for ((place, rows),), share in zip(trainer.plan, shares, strict=False):
        trainer.step()
        loss = reference.step(place, rows, share)
        assert trainer.take_losses() == {trainer.recipe.tasks[place]: pytest.approx(loss, rel=1e-4)}
    expected = reference.named_values(trainer.learner.used_words)
    for name, value in named_values(trainer).items():
        ours, theirs = value - start[name], expected[name] - start[name]
        if name.endswith("qkv.bias"):  # A key's bias has no gradient but rounding, which AdamW magnifies.
            ours, theirs = ours.view(3, -1)[::2], theirs.view(3, -1)[::2]
        assert (ours - theirs).norm() < 2e-3 * theirs.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_every_precision_learns(encoder, precision):
    settings = {"tasks": ["topic"], "epochs": 14, "batch_size": 16, "learning_rate": 3e-3}
    trainer = make_trainer(encoder, settings | {"precision": precision})
    run(trainer)
    spec = trainer.learner.spec
    assert trainer.learner.model.encoder.layers[0].qkv.weight.dtype == getattr(torch, precision)
    model, (data,) = load_model(spec, trainer.learner.stored_weights(), DEVICE), train_data(spec)
    assert (predict_pooled(model, 0, pool_all(model, 0, data.sides)).argmax(1) == data.labels).mean() > 0.85


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_half_precision_gradients_are_near_those_of_float32(bert, precision, tolerance):
    learners = [make_trainer(bert, {"precision": name}) for name in (precision, "float32")]
    for trainer in learners:
        trainer.learner.gradient.compute(trainer.learner.forward(first_batch(trainer, 1)).loss)
    half, full = (named_values(trainer, trainer.learner.gradient.vector) for trainer in learners)
    for name in ("encoder.words", "encoder.layers.0.expand.weight", "heads.1.dense.weight"):
        assert (half[name] - full[name]).norm() < tolerance * full[name].norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"clip": None},
        {"surgery": "gem"},
        {"surgery": "pcgrad"},
        {"smart.lambda": 1},
        {"perturbation.lambda": 1},
        {"task_weighting": "dynamic"},
        {"bregman.ratio": 0.1, "bregman.form": "euclidean"},
    ],
)
@pytest.mark.parametrize("where", ["backward", "forward"])
def test_a_float16_overflow_is_skipped_and_training_recovers(bert, values, where):
    trainer = make_trainer(bert, values | {"precision": "float16", "sampling": "round_robin"})
    scale, state = trainer.learner.gradient.loss_scale, trainer.optimiser.state
    before = run(trainer, 2)
    kept = {name: state[name].clone() for name in ("mean", "variance", "steps")}
    if where == "backward":
        scale.fill_(2.0**40)
    else:
        trainer.learner.weights.half.fill_(torch.inf)  # The step ends by copying the real values over it.
    too_large = float(scale)
    assert torch.equal(run(trainer, 1), before)
    assert all(torch.equal(state[name], value) for name, value in kept.items())
    assert float(scale) == too_large / 2

    scale.fill_(512)
    after = run(trainer, 3)
    assert after.isfinite().all()
    assert (state["steps"] == 5).all()
    assert float(scale) > 512


def test_the_update_for_mps_clips_weighs_and_skips_alike(bert, monkeypatch):
    def change():
        trainer = make_trainer(bert, {"precision": "float16", "clip": 0.1, "task_weights.topic": 5})
        start = run(trainer, 0)
        for scale in (2.0**40, 512, 512, 512):
            trainer.learner.gradient.loss_scale.fill_(scale)
            trainer.step()
        return trainer.optimiser.state["mean"], run(trainer, 0) - start

    expected = change()
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    for ours, theirs in zip(change(), expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("values", COMPOSED)
def test_a_resumed_trial_ends_bit_for_bit_like_an_unbroken_one(bert, values, tmp_path):
    """The tasks' running means part only after ten batches each, hence the long start."""
    settings = values | {"batch_size": 4}
    unbroken, resumed = make_trainer(bert, settings), make_trainer(bert, settings)
    middle = run(unbroken, 24 if "task_weighting" in values else 6)
    save_state(copy_state(unbroken), tmp_path / "state")
    load_state(resumed, (tmp_path / "state").read_bytes())
    end = run(unbroken, 5)
    assert torch.equal(run(resumed, 5), end)
    assert end.isfinite().all()
    assert not torch.equal(end, middle)


def test_the_seed_alone_decides_what_is_learnt(bert):
    def learnt(seed, global_seed):
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        return run(make_trainer(bert, COMPOSED[0] | {"seed": seed}), 4)

    first = learnt(1, global_seed=0)
    assert torch.equal(first, learnt(1, global_seed=1))
    assert not torch.equal(first, learnt(2, global_seed=0))


def test_each_step_has_new_dropout_masks(bert):
    trainer = make_trainer(bert)
    ones, masks = torch.ones(1000, device=DEVICE), set()
    for _ in range(4):
        trainer.step()
        masks.add(tuple(trainer.learner.dropout(ones, 0).tolist()))
    assert len(masks) == 4


@pytest.mark.parametrize("values", [{}, {"pairs": "concat", "adapter": "bottleneck"}])
def test_frozen_features_computed_once_give_the_same_weights(bert, values):
    once, each_step = (make_trainer(bert, values | {"frozen": True}) for _ in range(2))
    assert once.batcher.pooled
    each_step.batcher.pooled = []
    start, stored = run(once, 0), once.learner.stored_weights()
    assert_close(run(once) - start, run(each_step) - start, 1e-3)
    for name, value in once.learner.stored_weights().items():
        assert torch.equal(value, stored[name]) == name.startswith("encoder."), name


def test_training_starts_from_the_given_weights_and_leaves_them_as_they_were(bert):
    first = make_trainer(bert)
    run(first, 3)
    spec, given = first.learner.spec, first.learner.stored_weights()
    copy = {name: value.clone() for name, value in given.items()}
    second = Trainer(spec, given, train_data(spec), DEVICE)
    assert_close(run(second, 0), run(first, 0), 1e-3)
    run(second, 2)
    assert not torch.equal(second.learner.stored_weights()["encoder.words"], copy["encoder.words"])
    assert all(torch.equal(given[name], value) for name, value in copy.items())


def moved(task, offset, unit=1):
    moments = {key: offset + unit * getattr(task, key) for key in ("low", "high", "mean")}
    return task.model_copy(update=moments | {"std": unit * task.std})


@pytest.mark.slow
@pytest.mark.parametrize("field", ["labels", "targets"])
@pytest.mark.parametrize(
    ("values", "unit"),
    [
        ({}, 10),
        ({"pairs": "cosine"}, 10),
        ({"pairs": "cosine", "loss_scaling": "labels_signed"}, 10),
        ({"pairs": "cosine", "cosine.loss": "embedding"}, 10),
        # These losses are in the labels' unit by definition.
        *(({"pairs": "cosine", "loss_scaling": name}, 1) for name in ("stretch", "sigmoid", "shift")),
    ],
)
def test_scores_the_size_of_timestamps_are_learnt_like_small_ones(bert, values, unit, field):
    plain = make_spec(bert, values | {"tasks": ["score"], "smart.lambda": 1})
    (data,), initial = train_data(plain), initial_weights(plain, find_pretrained(str(bert)))

    def predictions(offset, unit):
        spec = plain.model_copy(update={"tasks": (moved(plain.tasks[0], offset, unit),)})
        trainer = Trainer(spec, initial, [replace(data, **{field: offset + unit * data.labels})], DEVICE)
        run(trainer)
        model = load_model(spec, trainer.learner.stored_weights(), DEVICE)
        return (predict_pooled(model, 0, pool_all(model, 0, data.sides)) - offset) / unit

    assert_close(predictions(1.7e9, unit), predictions(0, 1), 1e-3)


def test_an_unscaled_cosine_is_refused_only_for_labels_far_beyond_its_reach(bert):
    spec = make_spec(bert, {"tasks": ["score"], "pairs": "cosine", "loss_scaling": "none"})
    assert ModelSpec.of(spec.recipe, {"score": moved(spec.tasks[0], 1)}).recipe == spec.recipe
    for offset in (1.7e9, -100):
        with pytest.raises(InputError, match="Use labels_unit"):
            ModelSpec.of(spec.recipe, {"score": moved(spec.tasks[0], offset)})


def test_balanced_classes_weigh_the_same_in_all(bert):
    trainer = make_trainer(bert, {"class_weights": "balanced"})
    batch = trainer.batcher.batch(0, np.arange(96))
    assert len(set(batch.labels.bincount().tolist())) > 1
    assert_close(batch.labels.cpu().bincount(batch.row_weights.cpu()), [32, 32, 32])


class HostTraffic(TorchFunctionMode):
    """Notes the calls that would make the host wait for an accelerator."""

    READS = ("item", "tolist", "numpy", "cpu", "tensor", "__bool__", "__float__", "__int__", "__index__")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in self.READS or (name == "__setitem__" and not torch.is_tensor(args[2])):
            self.calls.append(name)
        return function(*args, **(kwargs or {}))


@pytest.mark.skipif(DEVICE.type == "mps", reason="MPS reads float16's overflow flag")
@pytest.mark.parametrize("values", COMPOSED)
def test_learning_reads_nothing_back_but_gems_inner_products(bert, values, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")  # A new graph is checked, which does read back.
    trainer = make_trainer(bert, values)
    batches = [trainer.batcher.batch(task, rows) for task, rows in trainer.plan[0]]
    with HostTraffic() as traffic:
        trainer.learn(batches)
    assert traffic.calls == (["cpu", "numpy"] if values.get("surgery") == "gem" else [])


def test_one_float16_overflow_is_no_divergence_but_a_long_run_of_them_is(bert):
    trainer = make_trainer(bert, {"precision": "float16", "tasks": ["topic"], "epochs": 6})
    trainer.learner.weights.half.fill_(torch.inf)
    run(trainer, 2)
    trainer.check()
    assert 0 < trainer.take_losses()["topic"] < 10
    trainer.learner.weights.values.fill_(1e5)
    run(trainer, MOST_SKIPPED_STEPS + 1)
    assert float(trainer.learner.gradient.loss_scale) == 1
    with pytest.raises(Diverged):
        trainer.check()


def test_the_loss_scale_stops_growing_where_nothing_can_overflow(bert):
    trainer = make_trainer(bert, {"precision": "float16", "frozen": True})
    trainer.learner.gradient.loss_scale.fill_(LARGEST_LOSS_SCALE * 0.999)
    assert not torch.equal(run(trainer, 3), run(trainer, 1))
    assert float(trainer.learner.gradient.loss_scale) == LARGEST_LOSS_SCALE
