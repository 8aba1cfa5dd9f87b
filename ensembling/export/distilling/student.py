"""A model that learns the ensemble's predictions, starting from the best soup if there is one."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from tunesemble.core.config.training_length import suited_epochs
from tunesemble.core.data.tokens import Encoded, load_tokenizer
from tunesemble.core.data.weights import row_weights
from tunesemble.core.errors import InputError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.study_encoders import StudyEncoders, pin_encoder
from tunesemble.core.store.token_store import read_encoded, read_tokenizer
from tunesemble.core.training.fitted_heads import StartingPoint
from tunesemble.core.training.trainer import Trainer
from tunesemble.ensembling.export.distilling.judging import Shares
from tunesemble.ensembling.export.distilling.soups import FORM_KEYS, average, moved, rounded, soup_spec
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import members_before_dev

PROGRESS_SECONDS = 0.5
# Of the usual length, for a student that starts from tuned weights.
EPOCHS_SHARE = 0.5
# The teacher's predictions already hold what these taught it.
PLAIN = {
    "smart.lambda": 0,
    "bregman.ratio": 0,
    "perturbation.lambda": 0,
    "class_weights": "none",
    "label_smoothing": 0,
    "surgery": "none",
    "task_weighting": "fixed",
    "schedule": "linear",
}


def as_teacher(export: Export) -> Export:
    """Every member predicts every row. Votes are too coarse to learn from, so they become a mean."""
    teacher = copy(export)
    teacher.ensembles = {name: replace(each, cascade=None) for name, each in export.ensembles.items()}
    for name, each in teacher.ensembles.items():
        if "vote" in each.blend.rule:
            mean = replace(each.blend, rule="sum", bias=None)
            teacher.ensembles[name] = replace(each, blend=mean, calibration=None)
    return teacher


def before_dev(folder: StudyFolder, export: Export) -> Export:
    """With its members as they were chosen. A student of those that learnt dev could not be judged on it."""
    blind = copy(export)
    blind.members = export.members | members_before_dev(folder, export)
    if gone := [name for name, model in blind.members.items() if model is None]:
        raise InputError(f"{gone[0]}, which the export was made from, is gone. Run `export` first.")
    return blind


def student_spec(
    folder: StudyFolder, teacher: Export, start: Shares, rows: Mapping[str, int], changes: Mapping[str, Any]
) -> ModelSpec:
    """`rows` counts the text for each of its tasks."""
    recipe, poolings = folder.study.fixed, {}
    if start:
        first = soup_spec(folder, start)
        poolings = {task.name: first.pooling(task) for task in first.tasks if task.name in rows}
        # A fitted head has no settings for training, so it gives only its form.
        own = {k: v for k, v in first.recipe.flat().items() if first.recipe.epochs or k in FORM_KEYS}
        recipe = recipe.with_values(own)
    else:
        encoder = changes.get("encoder") or _first_encoder(folder, teacher)
        recipe = recipe.with_values({"encoder": encoder, "head_init": "fitted"})
    recipe = recipe.with_values(PLAIN | dict(changes) | {"tasks": list(rows)})
    if "epochs" not in changes:
        recipe = recipe.with_values({"epochs": suited_epochs(recipe, rows) * (EPOCHS_SHARE if start else 1)})
    spec = ModelSpec.of(recipe, folder.tasks, StudyEncoders(folder.storage).find)
    return spec.model_copy(update={"poolings": poolings}) if start else spec


def _first_encoder(folder: StudyFolder, teacher: Export) -> str:
    """An export keeps only the last part of an encoder's path, and the member's trial may be gone."""
    trials = [trial for trial in folder.trials() if isinstance(trial.spec, ModelSpec)]
    member = next((each for each in teacher.members.values() if isinstance(each.spec, ModelSpec)), None)
    if member is None:
        raise InputError("The export has only TF-IDF models. For a student, add --set recipe.encoder=NAME.")
    own = [t for t in trials if any(c.weights_sha256 == member.sha256 for c in t.checkpoints)]
    known = [*(trial.spec.recipe.encoder for trial in (*own, *trials)), folder.study.fixed.encoder]
    name = member.spec.recipe.encoder
    return next((encoder for encoder in known if name in (encoder, Path(encoder).name)), name)


def train_student(
    folder: StudyFolder,
    teacher: Export,
    spec: ModelSpec,
    start: Shares,
    texts: Mapping[str, pd.DataFrame],
    report: Callable[[str], None],
) -> Callable[[float], dict[str, Tensor]]:
    """Gives the weights at any share of the way from where it started to where it ended."""
    initial, recipe = _starting_weights(folder, spec, start), spec.recipe
    tokenizer = load_tokenizer(read_tokenizer(folder.storage, spec.tokenizer).decode())
    data = []
    for task in spec.tasks:
        rows = texts[task.name]
        report(f"the ensemble is predicting {len(rows):,} rows of {task.name}")
        targets = teacher.committee(task.name).predict(rows)
        sides = tokenizer.sequences(
            tokenizer.tokenise(rows, recipe.max_length), recipe.pairs, recipe.max_length
        )
        data.append(Encoded(sides, teacher.ensembles[task.name].decide(targets), targets, row_weights(rows)))
    trainer = Trainer(spec, initial, data, best_device())
    for _ in trainer.run(lambda done: report(f"student trained {done:.0%}"), PROGRESS_SECONDS):
        pass
    trained = trainer.learner.stored_weights()
    return lambda share: rounded(moved(initial, trained, share))


def _starting_weights(folder: StudyFolder, spec: ModelSpec, start: Shares) -> dict[str, Tensor]:
    if not start:
        pin_encoder(folder, StudyEncoders(folder.storage).find(spec.recipe.encoder))
        return StartingPoint(folder, spec, best_device()).weights(read_encoded(folder, spec, "train"))
    mean, first = average(folder, start), soup_spec(folder, start)
    weights = {name: value for name, value in mean.items() if name.startswith("encoder.")}
    # Heads and adapters are named by their task's place, and the student may have fewer tasks.
    for place, task in enumerate(spec.tasks):
        for part in ("heads", "adapters"):
            old = f"{part}.{first.place(task.name)}."
            own = {name.removeprefix(old): value for name, value in mean.items() if name.startswith(old)}
            weights |= {f"{part}.{place}.{name}": value for name, value in own.items()}
    return weights
