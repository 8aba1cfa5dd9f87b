"""The study folder: the one source of truth. Everything else is rebuilt from it."""

import os
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from tunesemble.core.errors import InputError
from tunesemble.core.records import Checkpoint, Outcome, Proposal, Trial
from tunesemble.core.storage import Storage
from tunesemble.core.task import Task

if TYPE_CHECKING:
    import pandas as pd

    from tunesemble.core.study import Study

FORMAT = 1
MANIFEST = "study.json"


def refuse_newer_format(manifest: dict[str, Any], where: str) -> None:
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{where} was written by a newer tunesemble (format {manifest['format']}). Upgrade to open it."
        )


def trial_file(number: int, name: str = "") -> str:
    return f"trials/{number:04d}/{name}"


def checkpoint_file(checkpoint: Checkpoint, suffix: str) -> str:
    return trial_file(checkpoint.trial, f"step-{checkpoint.step}.{suffix}")


class StudyFolder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.storage = Storage(location)
        if not self.storage.exists(MANIFEST):
            raise InputError(f"{location} is not a study folder: it has no {MANIFEST}.")
        self.manifest = self.storage.read_json(MANIFEST)
        if not isinstance(self.manifest, dict) or "fingerprint" not in self.manifest:
            raise InputError(f"{location} is not a study folder: its {MANIFEST} is not tunesemble's.")
        refuse_newer_format(self.manifest, str(location))
        self.tasks = {task["name"]: Task.model_validate(task) for task in self.manifest["tasks"]}
        self._trials: dict[int, Trial] = {}
        self._reading = threading.Lock()

    def __reduce__(self) -> tuple:
        """Tune copies its searcher. A folder is its location; the rest is a cache."""
        return StudyFolder, (self.storage.url(),)

    @cached_property
    def study(self) -> "Study":
        from tunesemble.core.study import Study

        return Study.model_validate(self.manifest["study"])

    def place(self, task: str) -> int:
        """Files are named by a task's place, since its name may be anything."""
        return list(self.tasks).index(task)

    def examples(self, task: str, split: Literal["train", "dev"]) -> "pd.DataFrame":
        return self.storage.read_table(f"data/{self.place(task)}-{split}.parquet")

    def trials(self) -> list[Trial]:
        """Every trial as it is now. Records never change, so each is read once."""
        with self._reading:
            for number in map(int, filter(str.isdigit, self.storage.list("trials"))):
                known = self._trials.get(number)
                if (known is None or known.outcome is None) and (trial := self._read_trial(number, known)):
                    self._trials[number] = trial
            return [self._trials[number] for number in sorted(self._trials)]

    def trial(self, number: int) -> Trial:
        trial = self._read_trial(number, None)
        if trial is None:
            raise InputError(f"{self.storage.url()} has no trial {number}.")
        return trial

    def _read_trial(self, number: int, known: Trial | None) -> Trial | None:
        def read(name: str) -> Any:
            return self.storage.read_json(trial_file(number, name))

        # The outcome is looked for first: once it is there, so is every checkpoint.
        ended = self.storage.exists(trial_file(number, "outcome.json"))
        names = self.storage.list(trial_file(number))
        if "proposal.json" not in names:
            return None
        seen = {checkpoint.step: checkpoint for checkpoint in known.checkpoints} if known else {}
        steps = sorted(
            int(name[5:-5]) for name in names if name.startswith("step-") and name.endswith(".json")
        )
        trial = Trial(
            known.proposal if known else Proposal.model_validate(read("proposal.json")),
            [seen.get(step) or Checkpoint.model_validate(read(f"step-{step}.json")) for step in steps],
            Outcome.model_validate(read("outcome.json")) if ended else None,
            {step for step in steps if f"step-{step}.safetensors" in names},
        )
        trial.progress = trial.checkpoints[-1].progress if steps else 0.0
        if "progress.json" in names and not ended:
            try:
                trial.progress = max(trial.progress, read("progress.json"))
            except FileNotFoundError:  # The trial has just ended.
                return trial
        return trial

    def checkpoints(self) -> dict[str, Checkpoint]:
        return {checkpoint.name: checkpoint for trial in self.trials() for checkpoint in trial.checkpoints}

    def openings(self) -> list[dict[str, Any]]:
        """Each time that the holdout was scored, oldest first."""
        return [self.storage.read_json(f"openings/{name}") for name in self.storage.list("openings")]

    def add_trial(self, proposal: Proposal) -> None:
        self.storage.write_json(
            trial_file(proposal.number, "proposal.json"), proposal.model_dump(mode="json")
        )

    def end_trial(self, number: int, outcome: Outcome) -> None:
        self.storage.write_json(trial_file(number, "outcome.json"), outcome.model_dump(mode="json"))
        self.storage.remove(trial_file(number, "progress.json"))
        self.drop_resume_states(number)

    def drop_resume_states(self, number: int, keep: str = "") -> None:
        for name in self.storage.list(trial_file(number)):
            if name.endswith(".resume") and trial_file(number, name) != keep:
                self.storage.remove(trial_file(number, name))

    def drop_weights(self, checkpoint: Checkpoint) -> None:
        """The record and the predictions stay."""
        self.storage.remove(checkpoint_file(checkpoint, "safetensors"))
        with self._reading:
            self._trials[checkpoint.trial].kept.discard(checkpoint.step)
