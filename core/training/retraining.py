"""Teaches a checkpoint more rows than train: by fitting its heads again, or else by repeating its trial."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np
import pandas as pd
import torch
from pydantic import ValidationError
from safetensors.torch import load, save

from tunesemble.core.data.tokens import Encoded
from tunesemble.core.errors import Diverged
from tunesemble.core.hardware import best_device
from tunesemble.core.models.inference import load_model, pool_all
from tunesemble.core.models.linear import fit_cross_validated
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint, Trial, signed_score
from tunesemble.core.store.storage import Damaged
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.store.token_store import encode, read_encoded
from tunesemble.core.training.cost import refits_heads
from tunesemble.core.training.fitted_heads import StartingPoint
from tunesemble.core.training.trainer import Trainer
from tunesemble.core.training.without_steps import fit_weights, store_and_score


def retrain(
    folder: StudyFolder, checkpoints: Sequence[Checkpoint], extra: Mapping[str, pd.DataFrame]
) -> Iterator[tuple[Checkpoint, bytes]]:
    """Each one's new weights. `extra` has the further examples of each task. A trial is run only once."""
    ordered = sorted(checkpoints, key=lambda checkpoint: (checkpoint.trial, checkpoint.step))
    for number, wanted in groupby(ordered, key=lambda checkpoint: checkpoint.trial):
        yield from _retrain_trial(folder, folder.trial(number), list(wanted), extra, best_device())


def _retrain_trial(
    folder: StudyFolder,
    trial: Trial,
    wanted: list[Checkpoint],
    extra: Mapping[str, pd.DataFrame],
    device: torch.device,
) -> Iterator[tuple[Checkpoint, bytes]]:
    spec = trial.spec
    if not isinstance(spec, ModelSpec) or not spec.recipe.epochs:
        yield wanted[0], fit_weights(folder, spec, device, extra)
        return
    rows = {
        task.name: pd.concat([folder.examples(task.name, "train"), extra[task.name]]) for task in spec.tasks
    }
    data = encode(folder, spec, rows)
    if refits_heads(folder, spec):
        for checkpoint in wanted:
            yield checkpoint, save(_with_new_heads(folder, checkpoint, spec, data, device))
        return
    initial = StartingPoint(folder, spec, device).weights(
        read_encoded(folder, spec, "train"), encode(folder, spec, extra)
    )
    trainer = Trainer(spec, initial, data, device)
    # Dev is no longer unseen, so a rate that follows it keeps to the trial's own record.
    history: list[float] = []
    for step in trainer.run(lambda done: None, math.inf, history):
        history[:] = trial.dev_history(step / len(trainer.plan))
        while wanted and step / len(trainer.plan) >= wanted[0].progress:
            yield wanted.pop(0), save(trainer.learner.stored_weights())
        if not wanted:
            return


def _with_new_heads(
    folder: StudyFolder,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    data: Sequence[Encoded],
    device: torch.device,
) -> dict[str, torch.Tensor]:
    weights = load(StoredModel.of_checkpoint(folder, checkpoint).read_weights())
    model, balanced = load_model(spec, weights, device), spec.recipe.class_weights == "balanced"
    for place, rows in enumerate(data):
        features = model.head(place).features(pool_all(model, place, rows.sides)).cpu().numpy()
        new = fit_cross_validated(features, rows.labels, spec.tasks[place], balanced, rows.weights)
        names = [f"heads.{place}.dense.{name}" for name in ("weight", "bias")]
        # The blend and its calibration were fitted to the old head, so the new one is made as confident.
        scale = _spread(features, weights[names[0]].float().numpy()) / (_spread(features, new.weight) or 1.0)
        for name, values in zip(names, (new.weight, new.bias), strict=True):
            weights[name] = torch.tensor(scale * values, dtype=torch.float16)
    return weights


def _spread(features: np.ndarray, weight: np.ndarray) -> float:
    """How far logits vary between rows, apart from what all classes share, which changes nothing."""
    logits = features @ (weight - weight.mean(0) * (len(weight) > 1)).T
    return float(np.sqrt(logits.var(0).sum()))


def with_dev(folder: StudyFolder, checkpoints: Sequence[Checkpoint]) -> dict[str, Checkpoint]:
    """By name, the versions of these that have learnt from dev too. The study folder keeps them.

    One is left out if this machine lacks the device that fine-tuned it, or if its training went wrong.
    """
    device = best_device()
    stored = {checkpoint.name: _stored(folder, checkpoint) for checkpoint in checkpoints}
    lacking = [
        c for c in checkpoints if not stored[c.name] and (not c.step or c.device in ("cpu", device.type))
    ]
    dev = {task: folder.examples(task, "dev") for task in folder.tasks} if lacking else {}
    for checkpoint, weights in retrain(folder, lacking, dev):
        with suppress(Diverged):
            made = store_and_score(folder, checkpoint.model_copy(update={"with_dev": True}), weights, device)
            folder.storage.write_json(checkpoint_file(made, "json"), made.model_dump(mode="json"))
            stored[checkpoint.name] = made
    return {c.name: new for c in checkpoints if (new := stored[c.name]) and _is_sound(folder, new, c)}


def _is_sound(folder: StudyFolder, retrained: Checkpoint, original: Checkpoint) -> bool:
    """Having seen dev, it should not do worse there, unless it collapsed."""
    tasks = [folder.tasks[name] for name in original.scores]
    better = sum(signed_score(retrained, task) >= signed_score(original, task) for task in tasks)
    return 2 * better > len(tasks)


def _stored(folder: StudyFolder, checkpoint: Checkpoint) -> Checkpoint | None:
    variant = checkpoint.model_copy(update={"with_dev": True})
    if folder.storage.exists(checkpoint_file(variant, "safetensors")):
        with suppress(FileNotFoundError, Damaged, ValidationError):
            return Checkpoint.model_validate(folder.storage.read_json(checkpoint_file(variant, "json")))
    return None
