"""Chooses one model on dev, lets it learn dev as an ensemble's member would, and exports it."""

import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from tunesemble.core.config.exported import FROZEN
from tunesemble.core.config.study import Ensembling
from tunesemble.core.scores import Estimate
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.storage import Storage
from tunesemble.ensembling.export.baselines import Baseline, Baselines
from tunesemble.ensembling.export.distillation import (
    DISTILLED,
    Distillation,
    TaskDistillation,
    TeacherScores,
    Tried,
)
from tunesemble.ensembling.export.distilling.distiller import Distiller, Request
from tunesemble.ensembling.export.distilling.judging import Candidate, Judge
from tunesemble.ensembling.export.scoring import holdout_scores, predictor_digest
from tunesemble.ensembling.export.seen_rows import (
    may_be_chosen_on_holdout,
)
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import Finisher, store_model, write_export
from tunesemble.ensembling.records import Choice, TaskChoice, choice_digest, digest_of
from tunesemble.ensembling.scores import estimate
from tunesemble.ensembling.selection import dev_problem, fit_problems

TEACHER = "ensemble"
TIMED_ROWS = 256


def distill(
    folder: StudyFolder,
    export: Export,
    export_dev: Mapping[str, float | None],
    request: Request,
    finish: Finisher,
    report: Callable[[str], None],
) -> Distillation:
    """Exports the model beside the ensemble, and returns what it kept of the score and gained in speed."""
    distiller = Distiller(folder, export, request, report)
    judge, candidates = distiller.judge, distiller.candidates()
    chosen = candidates[-1] if request.student else judge.choose(candidates)
    name, dev = chosen.method, judge.dev
    # An ensemble of one, for the sake of its threshold, scale or calibration.
    problems = {t: dev_problem(folder.tasks[t], dev[t], {name: chosen.predictions[t]}) for t in dev}
    settings = Ensembling(combiner="expert", calibrate=folder.study.ensemble.calibrate)
    fits = fit_problems(folder, problems, settings)
    tasks = {task: TaskChoice(members=[name], combiner=fit) for task, fit in fits.items()}
    with tempfile.TemporaryDirectory() as scratch:
        recorded, learnt_dev = chosen.predictions, False
        if weights := distiller.weights_with_dev(chosen):
            model = store_model(Storage(scratch), name, chosen.spec, weights, folder.storage)
            made = {task: model.predict(task, rows) for task, rows in dev.items()}
            # Having seen dev, it should not do worse there, unless it collapsed.
            if learnt_dev := judge.loss(made) <= chosen.loss:
                recorded = made
        if not (weights and learnt_dev):
            weights = distiller.weights(chosen)
            model = store_model(Storage(scratch), name, chosen.spec, weights, folder.storage)
        # Its own even if it is the export's only member, whose opening has other baselines.
        digest = digest_of([DISTILLED, choice_digest(tasks, {name: model.sha256})])
        result = write_export(
            folder,
            DISTILLED,
            Choice[TaskChoice](digest=digest, tasks=tasks),
            {name: model},
            lambda _, task: recorded[task],
            finish,
            [name] * learnt_dev,
            may_be_chosen_on_holdout(folder, digest if request.holdout else None),
            distiller.seen_besides_study(chosen),
        )
    baselines: Baselines = {
        task: {TEACHER: Baseline(predictor_digest(export, task), partial(export.scorable_committee, task))}
        for task in dev
    }
    opened = holdout_scores(folder, result, baselines, may_open=request.holdout)
    return Distillation(
        export=folder.storage.url(DISTILLED),
        digest=digest,
        ensemble_digest=export.manifest["digest"],
        method=name,
        learnt_dev=learnt_dev,
        tried=[_described(judge, each, each is chosen) for each in candidates],
        notes=distiller.notes,
        bytes=len(weights),
        ensemble_bytes=sum(
            export.storage.fs.size(export.storage.url(name))
            for name in export.storage.files()
            if name.startswith(("members/", f"{FROZEN}/"))
        ),
        holdout_openings=len(read_openings(folder.storage)),
        tasks={
            task: TaskDistillation(
                metric=folder.tasks[task].metric,
                dev=Estimate(**fits[task].contest["dev"]),
                dev_not_measured=fits[task].contest["not_measured"],
                holdout=opened[task].holdout if task in opened else None,
                ensemble=TeacherScores(
                    dev=export_dev[task],
                    holdout=opened[task].baselines.get(TEACHER) if task in opened else None,
                ),
                speed_up=_seconds(export, task, examples) / _seconds(result, task, examples),
            )
            for task, examples in dev.items()
        },
    )


def _described(judge: Judge, candidate: Candidate, is_chosen: bool) -> Tried:
    return Tried(
        method=candidate.method,
        checkpoints=[checkpoint.name for checkpoint, _ in candidate.shares],
        loss=np.exp(candidate.loss),
        dev={
            task: estimate(judge.folder.tasks[task], judge.scorable(task, candidate.predictions), rows).score
            for task, rows in judge.dev.items()
        },
        chosen=is_chosen,
    )


def _seconds(export: Export, task: str, examples: pd.DataFrame) -> float:
    committee, sample = export.committee(task), examples[:TIMED_ROWS]
    committee.predict(sample)  # Loading and first use of a shape are paid once, so they are left out.
    started = time.perf_counter()
    committee.predict(sample)
    return time.perf_counter() - started
