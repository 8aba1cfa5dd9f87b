"""What each method says that it costs, against what a trainer does."""

import gc

import pytest
import torch
from support.tracing import BERT_BASE, MINILM, Watch, large_spec, longest_data, meta_trainer
from support.training import DEVICE, make_spec, make_trainer, run, train_data
from torch.profiler import profile

from tunesemble.core.models.inference import load_model, pool_all
from tunesemble.core.models.minbert.packing import lengths_of
from tunesemble.core.models.model import Model
from tunesemble.core.training.cost import (
    PROCESS_BYTES,
    gpu_memory_need,
    largest_batch,
    step_cost,
    tensor_bytes,
)
from tunesemble.core.training.graphs import SWITCH
from tunesemble.core.training.trainer import Trainer


def operations(trainer):
    with profile(with_flops=True) as counter:
        run(trainer, 1)
    return sum(event.flops for event in counter.events() if event.name.endswith("mm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        {"smart.lambda": 1, "smart.steps": 2},
        {"perturbation.lambda": 1},
        *({"bregman.ratio": 1, "bregman.form": form} for form in ("outputs", "euclidean", "kl")),
        {"surgery": "gem"},
    ],
)
def test_stated_passes_and_saved_vectors_are_the_real_ones(encoder, values, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    trainer, plain = (make_trainer(encoder, given | {"pooling": "mean"}) for given in (values, {}))
    cost, size = step_cost(trainer.learner.spec), len(trainer.learner.weights.values)
    assert cost.passes == pytest.approx(3 * operations(trainer) / operations(plain), rel=0.1)
    assert cost.saved_vectors == sum(value.numel() for value in trainer.state().values()) // size


def test_a_pair_encoded_apart_needs_the_memory_of_two_sequences(encoder):
    apart, doubled = make_spec(encoder, {"pairs": "cosine"}), make_spec(encoder, {"batch_size": 16})
    assert largest_batch(apart) == largest_batch(doubled) == (1024, 64)


@pytest.mark.parametrize("pairs", ["cross", "cosine"])
def test_no_batch_of_a_trial_is_larger_than_the_largest(encoder, pairs):
    trainer = make_trainer(encoder, {"pairs": pairs, "epochs": 20})
    largest = largest_batch(trainer.learner.spec, train_data(trainer.learner.spec))
    batches = [lengths_of(trainer.batcher.sides[task], rows) for ((task, rows),) in trainer.plan]
    assert 0.8 * largest.tokens < max(batch.sum() for batch in batches) <= largest.tokens
    assert max(batch.max() for batch in batches) == largest.length


# The corners of the default space, and the other methods that take memory.
HUNGRY = [
    {},
    {"pairs": "cosine", "tasks": ["match"], "smart.lambda": 1, "bregman.ratio": 1},
    {"smart.lambda": 1, "precision": "float16"},
    {"bregman.ratio": 1, "precision": "float32"},
    {"adapter": "pal", "adapter_size": 204, "surgery": "pcgrad"},
    {"perturbation.lambda": 1, "bregman.ratio": 1, "bregman.form": "kl"},
]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "length"), [(BERT_BASE, 32), (MINILM, 256)])
@pytest.mark.parametrize("values", HUNGRY)
def test_the_memory_estimate_is_never_below_the_tensors_nor_far_above(
    encoder, monkeypatch, values, shape, length
):
    spec = large_spec(encoder, values, shape, length)
    with Watch() as watch:
        meta_trainer(spec, longest_data(spec), monkeypatch).step()
    estimate = tensor_bytes(spec, largest_batch(spec), half=spec.recipe.precision != "float32")
    assert 1 <= estimate / watch.peak <= 1.5


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA's allocator")
@pytest.mark.parametrize(("shape", "length"), [(BERT_BASE, 32), (BERT_BASE, 128), (MINILM, 256)])
@pytest.mark.parametrize("values", HUNGRY[:2])
def test_a_trial_with_graphs_reserves_less_of_a_card_than_its_estimate(encoder, values, shape, length):
    spec = large_spec(encoder, values | {"epochs": 2}, shape, length)
    initial = {name: 0.02 * torch.randn_like(value) for name, value in Model(spec).named_parameters()}
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    trainer = Trainer(spec, initial, data := longest_data(spec), DEVICE)
    run(trainer, 12)
    pool_all(load_model(spec, trainer.learner.stored_weights(), DEVICE), 0, data[0].sides)
    estimate = gpu_memory_need(spec, largest_batch(spec)) - PROCESS_BYTES
    print(f"estimate / reserved: {estimate / torch.cuda.max_memory_reserved():.2f}")
    assert torch.cuda.max_memory_reserved() <= estimate
