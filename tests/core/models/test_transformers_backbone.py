"""Encoders that minBERT does not run, against transformers' own outputs and gradients."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support.encoder_families import OTHER_FAMILIES, make_family
from support.studies import make_tables, write_study
from support.training import (
    DEVICE,
    assert_close,
    encode,
    first_batch,
    make_spec,
    make_trainer,
    named_values,
    run,
    tasks_and_examples,
)

import tunesemble
from tunesemble.core.errors import InputError
from tunesemble.core.models.inference import load_model, pool_all
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.training.flat_weights import param_group
from tunesemble.core.training.resume import copy_state, load_state, save_state

PUBLISHED = ["modernbert", "mpnet", "deberta-v2"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: make_family(tmp_path_factory.mktemp(family), family) for family in OTHER_FAMILIES}
    return made | {"relu bert": make_family(tmp_path_factory.mktemp("relu"), "bert", hidden_act="relu")}


def reference(folder, examples, pooling, **options):
    model = transformers.AutoModel.from_pretrained(folder).eval()
    texts = examples["text_a"].tolist(), examples["text_b"].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(*texts, padding=True, return_tensors="pt", **options)
    output, real = model(**inputs), inputs["attention_mask"][..., None]
    hidden = output.last_hidden_state
    pooled = {"first": hidden[:, 0], "mean": (hidden * real).sum(1) / real.sum(1)}
    return model, pooled.get(pooling, output.get("pooler_output"))


def our_pooled(folder, examples, values):
    spec = make_spec(folder, values | {"tasks": ["match"]})
    model = load_model(spec, initial_weights(spec, find_pretrained(str(folder))), DEVICE)
    return pool_all(model, 0, encode(spec, examples).sides)[0]


@pytest.mark.parametrize(
    ("family", "pooling"),
    [*((f, p) for f in [*OTHER_FAMILIES, "relu bert"] for p in ("first", "mean")), ("mpnet", "pooler")],
)
@pytest.mark.slow
def test_pooled_vectors_match_transformers(folders, family, pooling):
    examples = tasks_and_examples()[1]["match"][:12]
    _, expected = reference(folders[family], examples, pooling)
    assert_close(our_pooled(folders[family], examples, {"pooling": pooling}), expected)


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_longest_sequence_matches_transformers_in_bfloat16_too(folders, family, monkeypatch):
    examples = pd.DataFrame({"text_a": ["w1 a " * 50, "a"], "text_b": ["good w2 " * 50, "ball"], "label": 0})
    limit = find_pretrained(str(folders[family])).architecture.max_length
    assert limit == (64 if family == "mpnet" else 66)
    _, expected = reference(folders[family], examples, "mean", truncation=True, max_length=limit)
    monkeypatch.setattr("tunesemble.core.models.inference.compute_dtype", lambda *_: torch.bfloat16)
    pooled = our_pooled(folders[family], examples, {"pooling": "mean", "precision": "bfloat16"})
    assert_close(pooled, expected, 0.03)
    assert (pooled.cpu() - expected).abs().max() > 1e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize("family", [*PUBLISHED, "deberta"])
def test_gradients_match_transformers(folders, family, precision, tolerance):
    trainer = make_trainer(folders[family], {"tasks": ["match"], "dropout": 0, "precision": precision})
    learner, examples = trainer.learner, tasks_and_examples()[1]["match"][:8]
    learner.gradient.compute(learner.forward(first_batch(trainer)).loss)
    ours = named_values(trainer, learner.gradient.vector)
    theirs, pooled = reference(folders[family], examples, "first")
    logits = pooled @ named_values(trainer)["heads.0.dense.weight"][0]
    labels = torch.tensor(examples["label"].tolist()).float()
    torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
    expected = {name: value.grad for name, value in theirs.named_parameters("encoder.model")}
    expected["encoder.words"] = theirs.get_input_embeddings().weight.grad[learner.used_words]
    names = [name for name in ours if name.startswith("encoder.")]
    ours, expected = (torch.cat([side[name].flatten() for name in names]) for side in (ours, expected))
    assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", PUBLISHED)
def test_rates_fall_layer_by_layer_and_only_matrices_decay(folders, family):
    model = make_trainer(folders[family], {"layer_decay": 0.5, "weight_decay": 2}).learner.model
    groups = {name: param_group(model, name) for name in model.roles}
    assert groups["encoder.words"] == (0.125, 0)
    for number, share in ((0, 0.25), (1, 0.5)):
        names = [name for name in groups if f"layer.{number}." in name or f"layers.{number}." in name]
        assert {groups[name] for name in names} == {(share, 0), (share, 2)}


@pytest.mark.parametrize("family", ["mpnet", "deberta-v2"])
def test_the_passes_of_a_step_share_their_dropout_and_steps_do_not(folders, family):
    trainer, state = make_trainer(folders[family], {"dropout": 0.3}), torch.get_rng_state()
    learner, inputs = trainer.learner, first_batch(trainer).inputs
    first = learner.model.pool(0, inputs, learner.dropout)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(learner.twin()[0].pool(0, inputs, learner.dropout), first)
    assert not torch.equal(learner.model.pool(0, inputs), first)
    assert torch.equal(learner.model.pool(0, inputs, learner.dropout), first)
    learner.dropout.advance(1)
    assert not torch.equal(learner.model.pool(0, inputs, learner.dropout), first)
    assert {m.p for m in learner.model.encoder.modules() if isinstance(m, torch.nn.Dropout)} == {0.3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"), [("modernbert", "bfloat16"), ("mpnet", "float16"), ("deberta-v2", "float32")]
)
def test_every_regulariser_trains_and_resumes_bit_for_bit(folders, tmp_path, family, precision):
    values = {"smart.lambda": 1, "bregman.ratio": 1, "perturbation.lambda": 1, "surgery": "gem"}
    values |= {"precision": precision, "layer_decay": 0.9, "adapter": "bottleneck", "pairs": "concat"}
    unbroken, resumed = (make_trainer(folders[family], values) for _ in range(2))
    middle = run(unbroken, 2)
    save_state(copy_state(unbroken), tmp_path / "state")
    load_state(resumed, (tmp_path / "state").read_bytes())
    end = run(unbroken, 2)
    assert torch.equal(run(resumed, 2), end)
    assert end.isfinite().all() and not torch.equal(end, middle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "message"),
    [({"adapter": "pal"}, "pal works inside"), ({"pooling": "pooler"}, "no pretrained")],
)
def test_check_refuses_what_the_encoder_cannot_do(folders, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        tunesemble.check(write_study(tmp_path, folders["modernbert"], rows=120, recipe=values))


def test_a_decoder_is_refused(tmp_path):
    with pytest.raises(InputError, match="it is a decoder"):
        find_pretrained(str(make_family(tmp_path, "gpt2")))


@pytest.mark.slow
def test_an_export_learns_and_then_needs_neither_the_encoder_nor_its_path(folders, tmp_path):
    encoder = shutil.copytree(folders["modernbert"], tmp_path / "private")
    recipe = {"tasks": ["topic"], "epochs": 4, "learning_rate": 5e-3, "pooling": "mean"}
    study = write_study(tmp_path / "data", encoder, recipe=recipe, search={"checkpoints": 1})
    tunesemble.train(study, out=tmp_path / "out")
    shutil.rmtree(encoder)
    tunesemble.export(tmp_path / "out")
    export, fresh = tmp_path / "out/export", make_tables(60, seed=7)["topic"]
    assert np.mean(tunesemble.load(export).predict(fresh)["prediction"] == fresh["label"]) > 0.8
    assert "transformers==" in (export / "requirements.txt").read_text()
    assert str(tmp_path) not in (export / "export.json").read_text()


def test_an_export_of_minbert_does_not_require_transformers(finished):
    requirements = (finished / "export/requirements.txt").read_text()
    assert "torch==" in requirements and "transformers" not in requirements


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_batch_of_unequal_lengths_is_split_and_gives_the_same_vectors(folders, family):
    counts = [2, 50, 1, 3, 20, *[2] * 12, 48]
    examples = pd.DataFrame(
        {"text_a": [f"w{row} " + "a " * count for row, count in enumerate(counts)], "label": 0}
    )
    spec = make_spec(folders[family], {"pooling": "mean", "tasks": ["topic"]})
    cpu, sides = torch.device("cpu"), encode(spec, examples).sides
    model = load_model(spec, initial_weights(spec, find_pretrained(str(folders[family]))), cpu)
    inputs = model.encoder.collate(sides, np.arange(len(counts)), cpu)
    assert inputs.shapes == [(15, 8), (3, 56)]
    assert_close(model.pool(0, inputs), pool_all(model, 0, sides)[0])
