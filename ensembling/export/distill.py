"""One multitask model that learns an ensemble's predictions on the train split."""

import hashlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from safetensors.torch import save

from tunesemble.core.config.recipe import flatten
from tunesemble.core.config.study_file import Changes, parse_changes
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.store.token_store import read_encoded, store_tokens, tokenizer_file
from tunesemble.core.training.trainer import Trainer
from tunesemble.ensembling.calibration import in_label_units
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.export.scoring import Baselines, open_holdout
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import Finisher, write_export
from tunesemble.ensembling.fitting import fit
from tunesemble.ensembling.selection import digest_of

DISTILLED = "distilled"


def student_spec(folder: StudyFolder, teacher: Export, changes: Changes) -> ModelSpec:
    """The study's fixed recipe on all of the teacher's tasks, with the encoder of its first member."""
    first = folder.checkpoints()[next(iter(teacher.members))]
    values = {"encoder": folder.trial(first.trial).spec.recipe.encoder, "tasks": list(teacher.tasks)}
    for key, value in parse_changes(changes).items():
        if not key.startswith("recipe."):
            raise InputError(
                f"--set {key}: only the student's recipe can be changed here, as in recipe.epochs=5."
            )
        values |= flatten({key.removeprefix("recipe."): value})
    return ModelSpec.of(
        folder.study.fixed.with_values(values), {name: folder.tasks[name] for name in teacher.tasks}
    )


def train_student(
    folder: StudyFolder, teacher: Export, spec: ModelSpec, report: Callable[[float], None]
) -> bytes:
    pretrained = find_pretrained(spec.recipe.encoder)
    store_tokens(folder, pretrained)
    data = read_encoded(folder, spec, "train")
    taught = [
        replace(split, targets=teacher.committee(task.name).predict(folder.examples(task.name, "train")))
        for task, split in zip(spec.tasks, data, strict=True)
    ]
    trainer = Trainer(spec, pretrained, taught, best_device())
    for done in range(len(trainer.plan)):
        trainer.step()
        report(done / len(trainer.plan))
    return save(trainer.learner.stored_weights())


def distill(
    folder: StudyFolder,
    teacher: Export,
    spec: ModelSpec,
    holdout: bool,
    finish: Finisher,
    report: Callable[[float], None],
) -> dict[str, Any]:
    """Exports the student beside the ensemble, and returns what it kept of the score and gained in speed."""
    weights = train_student(folder, teacher, spec, report)
    dev = {task.name: folder.examples(task.name, "dev") for task in spec.tasks}
    with tempfile.TemporaryDirectory() as scratch:
        model = StoredModel(spec, Storage(scratch), "weights", hashlib.sha256(weights).hexdigest())
        model.storage.write(model.file, weights)
        model.storage.write(
            tokenizer_file(spec.tokenizer), folder.storage.read(tokenizer_file(spec.tokenizer))
        )
        predictions = {name: model.predict(name, examples) for name, examples in dev.items()}
        if not all(np.isfinite(values).all() for values in predictions.values()):
            raise RunError("The student's training diverged. Lower recipe.learning_rate.")
        fits = {
            name: _alone(predictions[name], rows, folder.tasks[name].metric) for name, rows in dev.items()
        }
        selection = {
            "digest": digest_of([model.sha256, teacher.manifest["digest"]]),
            "tasks": {
                name: {"members": ["student"], "combiner": ensemble.to_dict()}
                for name, ensemble in fits.items()
            },
        }
        student = write_export(
            folder, DISTILLED, selection, {"student": model}, lambda _, task: predictions[task], finish
        )
    baselines: Baselines = {name: {"ensemble": teacher.scorable_committee(name)} for name in dev}
    opened = open_holdout(folder, student, baselines) if holdout else {}
    summary = folder.storage.read_json("summary.json")
    return {
        "export": folder.storage.url(DISTILLED),
        "bytes": len(weights),
        "ensemble_bytes": sum(
            member.storage.fs.size(member.storage.url(member.file)) for member in teacher.members.values()
        ),
        "holdout_openings": len(folder.openings()),
        "tasks": {
            name: {
                "metric": folder.tasks[name].metric,
                "dev": fits[name].contest["dev"],
                "holdout": opened.get(name, {}).get("holdout"),
                "ensemble": {
                    "dev": summary["tasks"][name]["dev"],
                    "holdout": opened.get(name, {}).get("ensemble"),
                },
                "speed_up": _seconds(teacher, name, examples) / _seconds(student, name, examples),
            }
            for name, examples in dev.items()
        },
    }


def _alone(predictions: np.ndarray, dev: pd.DataFrame, metric: str) -> Ensemble:
    """An ensemble of one, for the sake of its threshold or scale."""
    labels = dev["label"].to_numpy()
    ensemble = fit([predictions], labels, metric, groups=dev["group"].to_numpy(), combiner="expert")
    return in_label_units(ensemble, [predictions], labels)


def _seconds(export: Export, task: str, examples: pd.DataFrame) -> float:
    committee, sample = export.committee(task), examples[:1000]
    committee.predict(sample)  # Loading and first use of a shape are paid once, so they are left out.
    started = time.perf_counter()
    committee.predict(sample)
    return time.perf_counter() - started
