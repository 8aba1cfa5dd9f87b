"""What a study folder holds for the page, at whatever stage the study is. No sealed row is read."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.config.task import Task
from tunesemble.core.intervals import interval
from tunesemble.core.metrics import METRICS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, Trial, leader
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.selection import SELECTION
from tunesemble.reports.html.blocks import counted, listed
from tunesemble.reports.summary import SUMMARY, summarise
from tunesemble.reports.terminal import number


@dataclass(frozen=True)
class TaskEvidence:
    """A task that has a checkpoint. Its *model* is its ensemble or, until one is chosen, its leader."""

    folder: StudyFolder
    task: Task
    trials: list[Trial]  # those with a checkpoint for this task
    members: list[Checkpoint]
    selected: dict[str, Any] | None  # its entry in ensemble.json
    result: dict[str, Any] | None  # its entry in the summary of that same ensemble

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def sign(self) -> int:
        return METRICS[self.task.metric].sign

    @property
    def holdout(self) -> dict[str, Any] | None:
        return self.result["holdout"] if self.result else None

    @cached_property
    def examples(self) -> pd.DataFrame:
        return self.folder.examples(self.name, "dev")

    @cached_property
    def predictions(self) -> np.ndarray:
        """The model's, for the dev `examples`."""
        each = [read_predictions(self.folder, c, self.name, self.examples["key"]) for c in self.members]
        if not self.selected:
            return each[0]
        ensemble = Ensemble.from_dict(self.selected["combiner"])
        return ensemble.scorable(ensemble.combine(np.stack(each)))

    @cached_property
    def dev(self) -> dict[str, float]:
        if self.result:
            return {"score": self.result["dev"], **self.result["dev_interval"]}
        labels, groups = (self.examples[column].to_numpy() for column in ("label", "group"))
        return asdict(interval(self.task.metric, self.predictions, labels, groups))

    @property
    def noise(self) -> float:
        """About one standard error of a dev score: a 95% interval is four wide."""
        return (self.dev["high"] - self.dev["low"]) / 4

    @cached_property
    def bests(self) -> list[tuple[Trial, Checkpoint]]:
        return [(trial, best) for trial in self.trials if (best := trial.best(self.task))]


class Evidence:
    """The page describes one ensemble throughout: the one chosen last, whether or not it is exported."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        # Before the trials, so that every member is among them even while the study runs.
        self.selection, self.stored_summary = (
            folder.storage.read_json(name) if folder.storage.exists(name) else None
            for name in (SELECTION, SUMMARY)
        )
        self.trials = folder.trials()
        self.openings = folder.openings()
        self.is_exported = bool(
            self.selection
            and self.stored_summary
            and self.selection["digest"] == self.stored_summary["digest"]
        )
        self.tasks = self._trained_tasks()

    def _trained_tasks(self) -> list[TaskEvidence]:
        selected, results = {}, {}
        if self.selection:
            exported = self.stored_summary if self.is_exported else None
            summary = exported or summarise(self.folder, self.selection, {})
            selected, results = self.selection["tasks"], summary["tasks"]
        checkpoints = {c.name: c for trial in self.trials for c in trial.checkpoints}
        tasks = []
        for name, task in self.folder.tasks.items():
            trials = [t for t in self.trials if t.checkpoints and name in t.checkpoints[0].scores]
            if best := leader(trials, task):
                entry = selected.get(name)
                members = [checkpoints[member] for member in entry["members"]] if entry else [best]
                tasks.append(TaskEvidence(self.folder, task, trials, members, entry, results.get(name)))
        return tasks

    def notices(self) -> list[str]:
        """Why the page may not be the last word."""
        notices = []
        if self.tasks and not self.selection:
            notices.append(
                "No ensemble has been chosen yet, so this page describes each task's best checkpoint so far. "
                "`tunesemble run` finishes the study."
            )
        elif self.selection and not self.is_exported:
            notices.append(
                f"The ensemble on this page has not been exported.{self._older_export()} "
                "`tunesemble export` exports and scores it."
            )
        elif self.stored_summary and (later := self._trained_after(self.stored_summary["created"])):
            notices.append(
                f"The ensemble was chosen before the latest checkpoints of {counted(later, 'trial')}. "
                "`tunesemble export` takes them into account."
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
            f"{number(task['holdout']['score'])} on {name}"
            for name, task in self.stored_summary["tasks"].items()
            if task["holdout"]
        ]
        scored = f", whose holdout score is {listed(scores)}" if scores else ""
        return f" The export and summary.json hold an earlier one{scored}."
