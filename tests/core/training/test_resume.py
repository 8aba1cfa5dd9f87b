"""A trial goes on in any precision, from the state that it wrote in any other."""

import tarfile
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from support.training import DEVICE, assert_close, make_trainer, named_values, run

from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.flat_weights import parameter_order
from tunesemble.core.training.resume import copy_state, load_state, save_state
from tunesemble.core.training.trainer import Trainer

PRECISIONS = ("float32", "bfloat16", "float16")
RECIPES = {
    "plain": {},
    "stateful": {"layer_decay": 0.9, "bregman.ratio": 1, "surgery": "gem", "task_weighting": "dynamic"},
    "frozen": {
        "frozen": True,
        "adapter": "pal",
        "adapter_size": 12,
        "bregman.ratio": 1,
        "bregman.form": "kl",
    },
}


def by_parameter(trainer):
    """The state, in a form that does not depend on the order of the flat vectors."""
    state = {}
    for name, value in trainer.state().items():
        if value.shape[-1:] == trainer.learner.weights.values.shape:
            for row, vector in enumerate(torch.atleast_2d(value)):
                state |= {(name, row, key): piece for key, piece in named_values(trainer, vector).items()}
        elif name == "Optimiser.steps":
            state[name] = value.unique().cpu()
        elif name != "Optimiser.loss_scale":
            state[name] = value.cpu().clone()
    return state


def as_first_released(trainer):
    """The same tensors, in that release's order and without a record of it."""
    learner, state = trainer.learner, {name: value.cpu() for name, value in trainer.state().items()}
    sizes = [parameter.numel() for parameter in learner.weights.parameters]
    for name, value in state.items():
        if value.shape[-1:] == learner.weights.values.shape:
            pieces = dict(zip(learner.weights.names, value.split(sizes, -1), strict=True))
            state[name] = torch.cat(
                [pieces[key] for key in parameter_order(learner.model, learner.dtype)], -1
            )
    return save(state)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_trial_goes_on_across_every_pair_of_precisions(encoder, tmp_path, recipe):
    values = RECIPES[recipe] | {"sampling": "round_robin"}
    written = {}
    for precision in PRECISIONS:
        trainer = make_trainer(encoder, values | {"precision": precision})
        run(trainer, 4)
        save_state(copy_state(trainer), tmp_path / "state")
        files = (tmp_path / "state").read_bytes(), as_first_released(trainer)
        state, scale = by_parameter(trainer), float(trainer.learner.gradient.loss_scale)
        trainer.take_losses()
        run(trainer, 2)
        written[precision] = files, state, scale, trainer.take_losses()

    for before, after in product(PRECISIONS, PRECISIONS):
        files, state, scale, losses = written[before]
        for file in files:
            resumed = make_trainer(encoder, values | {"precision": after})
            load_state(resumed, file)
            torch.testing.assert_close(by_parameter(resumed), state, rtol=0, atol=0)
            expected = 1 if after != "float16" else scale if before == "float16" else 1024
            assert float(resumed.learner.gradient.loss_scale) == expected
        run(resumed, 2)
        assert resumed.take_losses() == pytest.approx(losses, rel=0.02)


def test_another_models_state_is_passed_over(encoder, tmp_path):
    other, trainer = make_trainer(encoder, {"tasks": ["topic"]}), make_trainer(encoder)
    run(other, 1)
    save_state(copy_state(other), tmp_path / "state")
    load_state(trainer, (tmp_path / "state").read_bytes())
    assert trainer.steps_done == 0


def test_the_first_releases_bfloat16_state_goes_on_in_every_precision(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = StudyFolder(tmp_path / "study")
    trial = folder.trial(2)
    (checkpoint,) = trial.checkpoints
    stored = load_file(folder.storage.url(checkpoint_file(checkpoint, "safetensors")))
    for precision in PRECISIONS:
        spec = trial.spec.model_copy(
            update={"recipe": trial.spec.recipe.with_values({"precision": precision})}
        )
        initial = initial_weights(spec, find_pretrained(str(tmp_path / "encoder")))
        trainer = Trainer(spec, initial, read_encoded(folder, spec, "train"), DEVICE)
        load_state(trainer, folder.storage.read(checkpoint_file(checkpoint, "resume")))
        assert trainer.steps_done == checkpoint.step
        torch.testing.assert_close(trainer.learner.stored_weights(), stored, rtol=0, atol=0)
        assert_close(trainer.optimiser.state["steps"].unique(), [checkpoint.step])
