"""The exported ensemble, trained again on every labelled row."""

import tempfile
from collections.abc import Callable

import numpy as np

from tunesemble.core.data.kinds import label_array
from tunesemble.core.errors import RunError
from tunesemble.core.metrics import METRICS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.core.training.retraining import retrain
from tunesemble.ensembling.export.committee import member_predictions
from tunesemble.ensembling.export.scoring import labelled_besides_train
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import Finisher, store_model, write_export
from tunesemble.ensembling.records import Choice, Selection, TaskChoice, TaskSelection, choice_digest

REFIT = "refit"


def refit(
    folder: StudyFolder, selection: Selection, finish: Finisher, report: Callable[[int], None]
) -> Export:
    """The members, their weights in the blend, thresholds and calibration stay as they were chosen."""
    checkpoints = folder.checkpoints()
    extra = {task: labelled_besides_train(folder, task) for task in folder.tasks}
    tasks = {name: TaskChoice(members=t.members, combiner=t.combiner) for name, t in selection.tasks.items()}
    with tempfile.TemporaryDirectory() as scratch:
        members = {}
        for checkpoint, weights in retrain(folder, [checkpoints[name] for name in selection.members], extra):
            spec = folder.trial(checkpoint.trial).spec
            members[checkpoint.name] = store_model(
                Storage(scratch), checkpoint.name, spec, weights, folder.storage
            )
            report(len(members))
        predictions = {}
        for name, task in selection.tasks.items():
            dev = folder.examples(name, "dev")
            made = member_predictions(name, [members[member] for member in task.members], dev)
            predictions[name] = dict(zip(task.members, made, strict=True))
            _refuse_collapsed(name, task, np.stack(made), label_array(dev, folder.tasks[name]))
        digest = choice_digest(tasks, {name: member.sha256 for name, member in members.items()})
        choice = Choice[TaskChoice](digest=digest, tasks=tasks)
        return write_export(
            folder,
            REFIT,
            choice,
            members,
            lambda member, task: predictions[task][member],
            finish,
            learnt_dev=sorted(members),
            saw_holdout=True,
        )


def _refuse_collapsed(name: str, task: TaskSelection, made: np.ndarray, labels: np.ndarray) -> None:
    """No unseen row is left to score it on. But having seen dev, it must not be clearly worse there."""
    metric, before = METRICS[task.contest.metric], task.contest.dev
    worst = before.low if metric.sign > 0 else before.high
    if not np.isfinite(made).all() or (
        worst is not None
        and metric.sign * (metric.score(task.combiner.scorable(task.combiner.combine(made)), labels) - worst)
        < 0
    ):
        raise RunError(
            f"Training on every row went wrong for {name!r}: the result is clearly worse on rows that it has "
            "seen than the export was without them. Use the export."
        )
