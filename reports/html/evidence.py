"""What a study folder holds for the page, at whatever stage the study is. No sealed row is read."""

import shlex
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds import label_array
from tunesemble.core.intervals import why_not_measured
from tunesemble.core.metrics import METRICS
from tunesemble.core.scores import Estimate, Score
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, Trial, leader
from tunesemble.ensembling.combine.thresholds import recentre
from tunesemble.ensembling.export.baselines import find_baselines
from tunesemble.ensembling.export.distillation import read_distillation
from tunesemble.ensembling.records import TaskSelection
from tunesemble.ensembling.scores import estimate, own_thresholds
from tunesemble.ensembling.selection import read_selection
from tunesemble.reports.summary import TaskSummary, read_summary, summarise
from tunesemble.reports.terminal import counted, listed, number


@dataclass(frozen=True)
class TaskEvidence:
    """A task that has a checkpoint. Its *model* is its ensemble or, until one is chosen, its leader."""

    folder: StudyFolder
    task: Task
    trials: list[Trial]  # those with a checkpoint for this task
    members: list[Checkpoint]
    selected: TaskSelection | None  # its entry in ensemble.json
    result: TaskSummary | None  # its entry in the summary of that same ensemble

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def sign(self) -> int:
        return METRICS[self.task.metric].sign

    @property
    def holdout(self) -> Score | None:
        return self.result.holdout if self.result else None

    @cached_property
    def examples(self) -> pd.DataFrame:
        return self.folder.examples(self.name, "dev")

    @cached_property
    def labels(self) -> np.ndarray:
        return label_array(self.examples, self.task)

    @cached_property
    def combined(self) -> np.ndarray:
        """The model's probabilities or scores, for the dev `examples`."""
        each = [read_predictions(self.folder, c, self.name, self.examples["key"]) for c in self.members]
        return self.selected.combiner.combine(np.stack(each)) if self.selected else each[0]

    @cached_property
    def predictions(self) -> np.ndarray:
        """The same with any threshold applied, as a metric takes them."""
        if self.selected:
            return self.selected.combiner.scorable(self.combined)
        return recentre(self.combined, own_thresholds(self.task, self.combined, self.examples))

    @cached_property
    def dev(self) -> Estimate:
        return (
            self.result.dev_estimate if self.result else estimate(self.task, self.predictions, self.examples)
        )

    @property
    def dev_not_measured(self) -> str | None:
        return why_not_measured(
            self.task.metric, self.labels, self.examples["group"].to_numpy(), len(self.task.classes)
        )

    @property
    def noise(self) -> float:
        """About one standard error of a dev score: a 95% interval is four wide."""
        return self.dev.width / 4

    @cached_property
    def bests(self) -> list[tuple[Trial, Checkpoint]]:
        return [(trial, best) for trial in self.trials if (best := trial.best(self.task))]


class Evidence:
    """The page describes one ensemble throughout: the one chosen last, whether or not it is exported."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        # Before the trials, so that every member is among them even while the study runs.
        chosen, self.stored_summary = read_selection(folder), read_summary(folder)
        self.trials = folder.trials()
        self.checkpoints = {c.name: c for trial in self.trials for c in trial.checkpoints}
        self.is_outdated = bool(chosen and not chosen.is_intact(self.checkpoints))
        self.selection = None if self.is_outdated else chosen
        self.openings, self.distillation = read_openings(folder.storage), read_distillation(folder)
        self.is_exported = bool(
            self.selection and self.stored_summary and self.selection.digest == self.stored_summary.digest
        )
        self.tasks = self._trained_tasks()

    def _trained_tasks(self) -> list[TaskEvidence]:
        selected: dict[str, TaskSelection] = {}
        results: dict[str, TaskSummary] = {}
        if self.selection:
            exported = self.stored_summary if self.is_exported else None
            summary = exported or summarise(
                self.folder, self.selection, find_baselines(self.folder, self.selection), {}
            )
            selected, results = self.selection.tasks, summary.tasks
        tasks = []
        for name, task in self.folder.tasks.items():
            trials = [t for t in self.trials if t.checkpoints and name in t.checkpoints[0].scores]
            if best := leader(trials, task):
                entry = selected.get(name)
                members = [self.checkpoints[member] for member in entry.members] if entry else [best]
                tasks.append(TaskEvidence(self.folder, task, trials, members, entry, results.get(name)))
        return tasks

    def command(self, verb: str, *options: str) -> str:
        """As the page's prose quotes it. It runs as shown, from any folder."""
        return f"`{shlex.join(['tunesemble', verb, self.folder.storage.url(), *options])}`"

    def notices(self) -> list[str]:
        """Why the page may not be the last word."""
        notices = []
        if self.is_outdated:
            notices.append(
                "A trial that the ensemble used has been deleted, so this page describes each task's best "
                f"checkpoint.{self._older_export()} {self.command('export')} chooses again."
            )
        elif self.tasks and not self.selection:
            notices.append(
                "No ensemble has been chosen yet, so this page describes each task's best checkpoint so far. "
                f"Once no search is running, {self.command('export')} chooses one."
            )
        elif self.selection and not self.is_exported:
            notices.append(
                f"The ensemble on this page has not been exported.{self._older_export()} "
                f"{self.command('export')} exports and scores it."
            )
        elif self.stored_summary and (later := self._trained_after(self.stored_summary.created)):
            notices.append(
                f"The ensemble was chosen before the latest checkpoints of {counted(later, 'trial')}. "
                f"{self.command('export')} takes them into account."
            )
        if (
            (student := self.distillation)
            and self.stored_summary
            and student.ensemble_digest not in (None, self.stored_summary.digest)
        ):
            notices.append(
                f"The model in distilled/ learnt from an earlier export. {self.command('distill')} renews it."
            )
        trained = {task.name for task in self.tasks}
        if trained and (untrained := [name for name in self.folder.tasks if name not in trained]):
            notices.append(f"No trial has a checkpoint for {listed(untrained)}.")
        return notices

    def _trained_after(self, moment: float) -> int:
        return sum(any(c.created > moment for c in trial.checkpoints) for trial in self.trials)

    def _older_export(self) -> str:
        if not self.stored_summary:
            return ""
        scores = [
            f"{number(task.holdout.score)} on {name}"
            for name, task in self.stored_summary.tasks.items()
            if task.holdout and task.holdout.score is not None
        ]
        scored = f", whose holdout score is {listed(scores)}" if scores else ""
        return f" The export and summary.json hold an earlier one{scored}."
