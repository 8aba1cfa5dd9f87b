"""One multitask model that learns an ensemble's predictions on the train split."""

import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.torch import save

from tunesemble.core.config.recipe import flatten
from tunesemble.core.config.study import Ensembling
from tunesemble.core.config.study_file import Changes, parse_changes
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.hardware import best_device
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_export
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.scores import Estimate
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.storage import Storage
from tunesemble.core.store.study_encoders import StudyEncoders, pin_encoder
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training.trainer import Trainer
from tunesemble.ensembling.export.baselines import Baseline, Baselines
from tunesemble.ensembling.export.distillation import DISTILLED, Distillation, TaskDistillation, TeacherScores
from tunesemble.ensembling.export.scoring import holdout_scores, predictor_digest
from tunesemble.ensembling.export.seen_rows import inherited_by, may_be_chosen_on_holdout, seen_by_export
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import Finisher, store_model, write_export
from tunesemble.ensembling.records import Choice, TaskChoice, choice_digest
from tunesemble.ensembling.selection import dev_problem, fit_problems

STUDENT, TEACHER = "student", "ensemble"
PROGRESS_SECONDS = 0.5


def student_spec(folder: StudyFolder, teacher: Export, changes: Changes) -> ModelSpec:
    """The study's fixed recipe on all of the teacher's tasks, with the encoder of its first member."""
    values = {"encoder": _first_encoder(folder, teacher), "tasks": list(teacher.tasks)}
    for key, value in parse_changes(changes).items():
        if not key.startswith("recipe."):
            raise InputError(
                f"--set {key}: only the student's recipe can be changed here, as in recipe.epochs=5."
            )
        values |= flatten({key.removeprefix("recipe."): value})
    recipe = folder.study.fixed.with_values(values)
    if not recipe.epochs:
        raise InputError("A student needs training steps. Add --set recipe.epochs=3.")
    export = find_export(recipe.encoder)
    if export and not np.isin(seen_by_export(export), inherited_by(folder)).all():
        raise InputError(
            f"A student cannot start from {recipe.encoder}: it may have seen this study's dev and holdout "
            "rows. Only an export that the study itself started from will do."
        )
    return ModelSpec.of(
        recipe,
        {name: folder.tasks[name] for name in teacher.tasks},
        StudyEncoders(folder.storage).find,
    )


def _first_encoder(folder: StudyFolder, teacher: Export) -> str:
    """An export keeps only the last part of an encoder's path, and the member's trial may be gone."""
    trials = [trial for trial in folder.trials() if isinstance(trial.spec, ModelSpec)]
    member = next((each for each in teacher.members.values() if isinstance(each.spec, ModelSpec)), None)
    if member is None:
        raise InputError("The export has only TF-IDF models, which are smaller and faster than a student.")
    own = [t for t in trials if any(c.weights_sha256 == member.sha256 for c in t.checkpoints)]
    known = [*(trial.spec.recipe.encoder for trial in (*own, *trials)), folder.study.fixed.encoder]
    name = member.spec.recipe.encoder
    return next((encoder for encoder in known if name in (encoder, Path(encoder).name)), name)


def train_student(
    folder: StudyFolder, teacher: Export, spec: ModelSpec, report: Callable[[float], None]
) -> bytes:
    pretrained = StudyEncoders(folder.storage).find(spec.recipe.encoder)
    pin_encoder(folder, pretrained)
    data = read_encoded(folder, spec, "train")
    taught = [
        replace(split, targets=teacher.committee(task.name).predict(folder.examples(task.name, "train")))
        for task, split in zip(spec.tasks, data, strict=True)
    ]
    trainer = Trainer(spec, initial_weights(spec, pretrained), taught, best_device())
    for _ in trainer.run(report, PROGRESS_SECONDS):
        pass
    return save(trainer.learner.stored_weights())


def distill(
    folder: StudyFolder,
    teacher: Export,
    teacher_dev: Mapping[str, float | None],
    spec: ModelSpec,
    holdout: bool,
    finish: Finisher,
    report: Callable[[float], None],
) -> Distillation:
    """Exports the student beside the ensemble, and returns what it kept of the score and gained in speed."""
    weights = train_student(folder, teacher, spec, report)
    dev = {task.name: folder.examples(task.name, "dev") for task in spec.tasks}
    with tempfile.TemporaryDirectory() as scratch:
        model = store_model(Storage(scratch), STUDENT, spec, weights, folder.storage)
        predictions = {name: model.predict(name, examples) for name, examples in dev.items()}
        if not all(np.isfinite(values).all() for values in predictions.values()):
            raise RunError("The student's training diverged. Lower recipe.learning_rate.")
        # An ensemble of one, for the sake of its threshold, scale or calibration.
        problems = {
            name: dev_problem(folder.tasks[name], dev[name], {STUDENT: predictions[name]}) for name in dev
        }
        fits = fit_problems(folder, problems, Ensembling(combiner="expert"))
        tasks = {name: TaskChoice(members=[STUDENT], combiner=fit) for name, fit in fits.items()}
        choice = Choice[TaskChoice](digest=choice_digest(tasks, {STUDENT: model.sha256}), tasks=tasks)
        saw_holdout = may_be_chosen_on_holdout(folder, choice.digest if holdout else None)
        student = write_export(
            folder,
            DISTILLED,
            choice,
            {STUDENT: model},
            lambda _, task: predictions[task],
            finish,
            (),
            saw_holdout,
        )
    baselines: Baselines = {
        name: {TEACHER: Baseline(predictor_digest(teacher, name), partial(teacher.scorable_committee, name))}
        for name in dev
    }
    opened = holdout_scores(folder, student, baselines, may_open=holdout)
    return Distillation(
        export=folder.storage.url(DISTILLED),
        digest=choice.digest,
        ensemble_digest=teacher.manifest["digest"],
        bytes=len(weights),
        ensemble_bytes=sum(
            member.storage.fs.size(member.storage.url(member.file)) for member in teacher.members.values()
        ),
        holdout_openings=len(read_openings(folder.storage)),
        tasks={
            name: TaskDistillation(
                metric=folder.tasks[name].metric,
                dev=Estimate(**fits[name].contest["dev"]),
                dev_not_measured=fits[name].contest["not_measured"],
                holdout=opened[name].holdout if name in opened else None,
                ensemble=TeacherScores(
                    dev=teacher_dev[name],
                    holdout=opened[name].baselines.get(TEACHER) if name in opened else None,
                ),
                speed_up=_seconds(teacher, name, examples) / _seconds(student, name, examples),
            )
            for name, examples in dev.items()
        },
    )


def _seconds(export: Export, task: str, examples: pd.DataFrame) -> float:
    committee, sample = export.committee(task), examples[:1000]
    committee.predict(sample)  # Loading and first use of a shape are paid once, so they are left out.
    started = time.perf_counter()
    committee.predict(sample)
    return time.perf_counter() - started
