"""Averages of checkpoints' weights, known as model soups. One costs no more to serve than a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from tunesemble.core.config.recipe_rules import unmet_need
from tunesemble.core.models.spec import AnySpec, ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.ensembling.export.distilling.judging import Candidate, Judge, Shares

# The recipe keys that decide what a model computes from its weights. The others only decide how it learns.
FORM_KEYS = ("encoder", "max_length", "pairs", "head", "adapter", "adapter_size", "loss_scaling", "cosine")
MOST_FORMS, MOST_TRIES = 2, 8


def form_of(spec: ModelSpec) -> dict[str, Any]:
    """By recipe key. Models of one form are points in the same space of weights."""
    tasks = {task.name: task for task in spec.tasks}
    head_options = ("options",) if "head" in spec.code else ()
    form = {
        key: value
        for key, value in spec.recipe.flat().items()
        if key.partition(".")[0] in (*FORM_KEYS, *head_options) and not unmet_need(key, spec.recipe, tasks)
    }
    poolings = {task.name: spec.pooling(task) for task in spec.tasks}
    return form | {"tasks": list(tasks), "pooling": poolings, "code": spec.code.get("head")}


def has_form(spec: AnySpec, values: Mapping[str, Any]) -> bool:
    """Whether a model is as these recipe values ask. Those that only bear on training are ignored."""
    if not isinstance(spec, ModelSpec):
        return not any(key in (*FORM_KEYS, "pooling") for key in values)
    form = form_of(spec)
    poolings, _ = form.pop("pooling"), form.pop("tasks")
    asked = {values.get("pooling", "auto")} - {"auto"}
    tasks = values.get("tasks") or poolings
    is_pooled_so = all(pooling in asked for task, pooling in poolings.items() if asked and task in tasks)
    return is_pooled_so and all(form.get(key, value) == value for key, value in values.items())


def read_tensors(folder: StudyFolder, checkpoint: Checkpoint) -> dict[str, Tensor]:
    return load(StoredModel.of_checkpoint(folder, checkpoint).read_weights())


def average(folder: StudyFolder, shares: Shares) -> dict[str, Tensor]:
    """In float32, with one checkpoint in memory at a time."""
    mean: dict[str, Tensor] = {}
    total = 0.0
    for checkpoint, share in shares:
        total += share
        mean = moved(mean, read_tensors(folder, checkpoint), share / total)
    return mean


def moved(mean: dict[str, Tensor], towards: dict[str, Tensor], share: float) -> dict[str, Tensor]:
    """Unlike a weighted sum, this leaves a frozen layer exactly as it was."""
    return {name: torch.lerp(mean.get(name, v.float()), v.float(), share) for name, v in towards.items()}


def rounded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """As a checkpoint holds them."""
    return {name: value.half() for name, value in weights.items()}


def soup_spec(folder: StudyFolder, shares: Shares) -> ModelSpec:
    """That of the first checkpoint with fewest frozen layers, since no other layer is still pretrained."""
    specs = [folder.trial(checkpoint.trial).spec for checkpoint, _ in shares]
    return min((spec for spec in specs if isinstance(spec, ModelSpec)), key=lambda spec: spec.frozen_layers)


def single(judge: Judge, checkpoint: Checkpoint) -> Candidate:
    made, spec = judge.stored(checkpoint), judge.folder.trial(checkpoint.trial).spec
    return Candidate("checkpoint", spec, [(checkpoint, 1.0)], made, judge.loss(made))


def best_soup(judge: Judge, ranked: Sequence[Checkpoint], report: Callable[[str], None]) -> Candidate | None:
    """Of the forms that lead. It may be one checkpoint. None if there are only TF-IDF models."""
    specs = {trial.number: trial.spec for trial in judge.folder.trials()}
    by_form: dict[str, list[Checkpoint]] = {}
    for checkpoint in ranked:
        if isinstance(spec := specs[checkpoint.trial], ModelSpec):
            by_form.setdefault(repr(form_of(spec)), []).append(checkpoint)
    # Twice as many as are tried, since the metric's order is noisy and the loss then sorts them.
    leading = [alike[: 2 * MOST_TRIES] for alike in by_form.values()][:MOST_FORMS]
    soups = [_greedy_soup(judge, alike, report) for alike in leading]
    return min(soups, key=lambda soup: soup.loss, default=None)


def _greedy_soup(judge: Judge, alike: Sequence[Checkpoint], report: Callable[[str], None]) -> Candidate:
    """From the best down, a checkpoint joins if the average is then better on dev."""
    folder = judge.folder
    soup, *others = sorted((single(judge, checkpoint) for checkpoint in alike), key=lambda each: each.loss)
    mean = average(folder, soup.shares)
    for other in others[:MOST_TRIES]:
        ((checkpoint, _),) = other.shares
        report(f"averaging with {checkpoint.name}")
        share = 1 / (len(soup.shares) + 1)
        shares = [(each, share) for each, _ in (*soup.shares, *other.shares)]
        spec, tried = soup_spec(folder, shares), moved(mean, read_tensors(folder, checkpoint), share)
        made = judge.predict(spec, rounded(tried))
        if (loss := judge.loss(made)) < soup.loss:
            soup, mean = Candidate("soup", spec, shares, made, loss), tried
    return soup
