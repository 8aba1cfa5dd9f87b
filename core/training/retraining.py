"""Trains a checkpoint's recipe again, up to the same point, on more rows than train."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

import pandas as pd
import torch
from pydantic import ValidationError
from safetensors.torch import save

from tunesemble.core.errors import Diverged
from tunesemble.core.hardware import best_device
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint, Trial, signed_score
from tunesemble.core.store.storage import Damaged
from tunesemble.core.store.token_store import encode, read_encoded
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
    initial = StartingPoint(folder, spec, device).weights(
        read_encoded(folder, spec, "train"), encode(folder, spec, extra)
    )
    rows = {
        task.name: pd.concat([folder.examples(task.name, "train"), extra[task.name]]) for task in spec.tasks
    }
    trainer = Trainer(spec, initial, encode(folder, spec, rows), device)
    # Dev is no longer unseen, so a rate that follows it keeps to the trial's own record.
    history: list[float] = []
    for step in trainer.run(lambda done: None, math.inf, history):
        history[:] = trial.dev_history(step / len(trainer.plan))
        while wanted and step / len(trainer.plan) >= wanted[0].progress:
            yield wanted.pop(0), save(trainer.learner.stored_weights())
        if not wanted:
            return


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
        changes = {"weights_sha256": hashlib.sha256(weights).hexdigest(), "weights_bytes": len(weights)}
        with suppress(Diverged):
            made = store_and_score(
                folder, checkpoint.model_copy(update=changes | {"with_dev": True}), weights, device
            )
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
