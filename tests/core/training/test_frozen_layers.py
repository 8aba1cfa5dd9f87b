"""Training on kept states of the lower layers, against running the whole encoder at every step."""

import pytest
import torch
from support.encoder_families import make_family
from support.faults import open_folder
from support.training import (
    DEVICE,
    assert_close,
    first_batch,
    make_spec,
    make_trainer,
    named_values,
    run,
    train_data,
)
from torch.profiler import profile

from tunesemble.core.errors import InputError
from tunesemble.core.models.frozen import states
from tunesemble.core.models.inference import pool_all
from tunesemble.core.models.minbert.encoder import Encoder
from tunesemble.core.models.model import Model, initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.records import Proposal
from tunesemble.core.store.study_encoders import pin_encoder
from tunesemble.core.training.cost import forward_passes
from tunesemble.core.training.graphs import SWITCH
from tunesemble.core.training.trainer import Trainer
from tunesemble.core.training.trial import Reusable, run_trial

LOWER = {"frozen_layers": 2}


@pytest.fixture(autouse=True)
def room_for_all(monkeypatch):
    """These encoders have so few weights that freezing them frees no room."""
    monkeypatch.setattr(states, "SAVED_VECTORS", 100)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = ("bert", "mpnet", "deberta-v2")
    return {each: make_family(tmp_path_factory.mktemp(each), each, num_hidden_layers=3) for each in families}


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("bert", {"pairs": "siamese"}),
        ("bert", {"smart.lambda": 1, "smart.epsilon": 0.05}),
        ("bert", {"frozen_layers": 0.1}),
        ("mpnet", {"pairs": "siamese"}),
        ("mpnet", {"pooling": "pooler"}),
        ("deberta-v2", {}),
    ],
)
def test_the_upper_layers_get_the_gradient_of_full_fine_tuning(folders, family, values):
    values = LOWER | {"tasks": ["match"], "dropout": 0} | values
    partly, fully = (make_trainer(folders[family], values | more) for more in ({}, {"frozen_layers": 0}))
    before = partly.learner.stored_weights()
    partly.step(), fully.step()
    ours, whole = (named_values(each, each.learner.gradient.vector) for each in (partly, fully))
    # The optimiser leaves the gradient divided by the same factor throughout.
    flat = [torch.cat([each[name].flatten() for name in ours]) for each in (ours, whole)]
    assert_close(*(each / each.norm() for each in flat), 1e-3)
    frozen, count = whole.keys() - ours.keys(), partly.learner.spec.frozen_layers
    in_layers = {number for number in range(3) for name in frozen if f".{number}." in name}
    assert "encoder.words" in frozen and in_layers == set(range(count))
    assert all(torch.equal(partly.learner.stored_weights()[name], before[name]) for name in frozen)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_kept_states_change_nothing_under_dropout_and_regularisers(folders, family):
    values = LOWER | {"pairs": "concat", "bregman.ratio": 1, "perturbation.lambda": 1, "dropout": 0.3}
    kept, spec = make_trainer(folders[family], values), make_spec(folders[family], values)
    initial = initial_weights(spec, find_pretrained(spec.recipe.encoder))
    anew = Trainer(spec, initial, train_data(spec), DEVICE, states={})
    assert first_batch(kept).states is not None and first_batch(anew).states is None
    run(kept, 3), run(anew, 3)
    assert_close(kept.learner.gradient.vector, anew.learner.gradient.vector, 1e-2)


def test_states_are_kept_only_within_the_memory_that_freezing_frees(folders, monkeypatch):
    monkeypatch.setattr(states, "SAVED_VECTORS", 2)
    trainer = make_trainer(folders["bert"], LOWER)
    run(trainer)
    frozen = sum(trainer.learner.fixed[name].numel() for name in trainer.learner.fixed)
    assert 0 < len(trainer.batcher.fillers) < 3
    assert sum(each.states.table.numel() for each in trainer.batcher.fillers.values()) < 2.5 * frozen


@pytest.mark.parametrize("values", [{"epochs": 2}, {"epochs": 0.5}, {"smart.lambda": 1}])
def test_the_forecast_knows_the_saving(folders, values, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    counts, forecasts = [], []
    for frozen in (0, 2):
        given = values | {"frozen_layers": frozen, "tasks": ["match"], "pooling": "mean"}
        trainer = make_trainer(folders["bert"], given)
        with profile(with_flops=True) as counter:
            run(trainer)
        counts.append(sum(event.flops for event in counter.events() if event.name.endswith("mm")))
        forecasts.append(forward_passes(trainer.learner.spec))
    assert forecasts[1] / forecasts[0] == pytest.approx(counts[1] / counts[0], rel=0.15)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"frozen_layers": 3}, "below the 3 layers"),
        ({"frozen_layers": 1.5}, "a whole number"),
        (LOWER | {"adapter": "pal"}, "takes no frozen_layers"),
    ],
)
def test_senseless_freezing_is_refused(folders, values, message):
    with pytest.raises(InputError, match=message):
        make_spec(folders["bert"], values)


def test_a_workers_next_trial_reuses_the_states_and_learns_the_same(study, folders, tmp_path, monkeypatch):
    folder, calls, lower = open_folder(study, tmp_path / "out"), [], Encoder.lower
    pin_encoder(folder, find_pretrained(str(folders["bert"])))
    monkeypatch.setattr(Encoder, "lower", lambda *arguments: calls.append(1) or lower(*arguments))
    worker, made = Reusable(), []
    for number, (seed, frozen, reusable) in enumerate(
        [(0, 2, worker), (1, 2, worker), (1, 2, None), (1, 1, worker)]
    ):
        values = {"seed": seed, "frozen_layers": frozen, "tasks": ["topic"], "batch_size": 48}
        spec = ModelSpec.of(make_spec(folders["bert"], values).recipe, folder.tasks)
        folder.add_trial(Proposal(number=number, origin="manual", spec=spec, rungs=2))
        calls.clear()
        last = [*run_trial(folder, number, DEVICE, reusable=reusable)][-1]
        made.append((len(calls), last.weights_sha256, last.scores, last.row_seconds))
    first, reused, alone, other = made
    assert reused[0] == 0 < first[0] == alone[0] == other[0]
    assert reused[1:3] == alone[1:3] and reused[1] != first[1]
    assert reused[3] == first[3]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_predicting_through_kept_states_gives_the_same_vectors(folders, family, precision):
    spec = make_spec(folders[family], {"frozen": True, "pooling": "first", "tasks": ["match"]})
    initial = initial_weights(spec, find_pretrained(spec.recipe.encoder))
    model, sides = Model(spec).adopt(initial, DEVICE, getattr(torch, precision)), train_data(spec)[0].sides
    kept, whole = [states.States(sides, depth) for depth in (1, 3)], pool_all(model, 0, sides)
    for used in (kept, kept[:1], kept):  # The first pass fills both tables.
        assert_close(pool_all(model, 0, sides, used), whole, 1e-4 if precision == "float32" else 0.05)


def test_a_layer_that_a_killed_worker_left_half_written_is_removed(study, tmp_path):
    open_folder(study, tmp_path / "out").storage.write(draft := f"frozen/.partial-{'a' * 32}", b"half")
    assert not open_folder(study, tmp_path / "out").storage.exists(draft)
