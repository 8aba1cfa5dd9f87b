"""What each method says that it costs, against what a trainer does."""

import pytest
from support.training import make_spec, make_trainer, run
from torch.profiler import profile

from tunesemble.core.training.cost import PROCESS_BYTES, memory_need, step_cost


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
def test_stated_passes_and_saved_vectors_are_the_real_ones(encoder, values):
    trainer, plain = (make_trainer(encoder, given | {"pooling": "mean"}) for given in (values, {}))
    cost, size = step_cost(trainer.learner.spec), len(trainer.learner.weights.values)
    assert cost.passes == pytest.approx(3 * operations(trainer) / operations(plain), rel=0.1)
    assert cost.saved_vectors == sum(value.numel() for value in trainer.state().values()) // size


def test_a_pair_encoded_apart_needs_the_memory_of_two_sequences(encoder):
    apart, doubled = make_spec(encoder, {"pairs": "cosine"}), make_spec(encoder, {"batch_size": 16})
    assert memory_need(apart) == memory_need(doubled) > memory_need(make_spec(encoder)) > PROCESS_BYTES
