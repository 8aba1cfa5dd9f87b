"""The study folder: the one source of truth. Everything else is rebuilt from it."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from tunesemble.core.config.schema import S
from tunesemble.core.config.sources import STORED
from tunesemble.core.config.task import Task
from tunesemble.core.errors import InputError
from tunesemble.core.store.records import Checkpoint, Outcome, Proposal, Trial
from tunesemble.core.store.storage import Damaged, Storage
from tunesemble.core.user_code import Plugin, is_users_own, load_stored, read_stored

if TYPE_CHECKING:
    import pandas as pd

    from tunesemble.core.config.study import Study

FORMAT = 2
MANIFEST = "study.json"
WITH_DEV = "with-dev"
PARALLEL_REQUESTS = 16


def refuse_newer_format(manifest: dict[str, Any], where: str) -> None:
    if manifest["format"] > FORMAT:
        raise InputError(
            f"{where} was written by a newer tunesemble (format {manifest['format']}). Upgrade to open it."
        )


def trial_file(number: int, name: str = "") -> str:
    return f"trials/{number:04d}/{name}"


def checkpoint_file(checkpoint: Checkpoint, suffix: str) -> str:
    variant = f"{WITH_DEV}." if checkpoint.with_dev else ""
    return trial_file(checkpoint.trial, f"step-{checkpoint.step}.{variant}{suffix}")


def _recorded_steps(names: list[str]) -> list[int]:
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d+)\.json", name)))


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
        from tunesemble.core.config.study import Study

        return Study.model_validate(self.manifest["study"], context=STORED)

    @cached_property
    def plugins(self) -> list[Plugin]:
        """Earlier versions that trials still need, and then those that the study lists."""
        return read_stored(self.manifest.get("plugins", ()), self.storage.read, self.storage.url)

    def with_plugins(self, trusted: bool = False) -> "StudyFolder":
        """Runs them. A folder may be anyone's, so that takes code which this user has run before."""
        own = [plugin.sha256 for plugin in self.plugins if is_users_own(plugin)]
        load_stored(self.plugins, trusted or own, self.storage.url, "")
        for plugin in self.plugins:
            plugin.use()
        return self

    def place(self, task: str) -> int:
        """Files are named by a task's place, since its name may be anything."""
        return list(self.tasks).index(task)

    def row_counts(self, split: str) -> dict[str, int]:
        return {task: facts["rows"][split] for task, facts in self.manifest["data"].items()}

    def examples(self, task: str, split: Literal["train", "dev"]) -> "pd.DataFrame":
        return self.read_split(task, split)

    def split_file(self, task: str, split: str) -> str:
        return f"{'data' if split in ('train', 'dev') else 'sealed'}/{self.place(task)}-{split}.parquet"

    def read_split(self, task: str, split: str) -> "pd.DataFrame":
        """Only the scoring of a finished export may ask for the holdout or the test rows."""
        file = self.split_file(task, split)
        try:
            rows = self.storage.read_table(file)
            # A table's checksums cover its cells, but not its length or its columns' names.
            needed = {"key", "id", "text_a", "group"} | ({"label"} if split != "test" else set())
            needed |= {"text_b"} if self.tasks[task].is_pair else set()
            if len(rows) != self.row_counts(split)[task] or not needed <= set(rows):
                raise Damaged(f"{self.storage.url(file)} is damaged: it lacks rows or columns.")
        except Damaged as error:
            delete = "Delete it and run" if self.storage.exists(file) else "Run"
            raise Damaged(f"{error} {delete} the study again, which remakes it from your data.") from None
        return rows

    def trials(self) -> list[Trial]:
        """Every trial as it is now. Records never change, so each is read once."""
        with self._reading:
            numbers = [int(name) for name in self.storage.list("trials") if name.isdecimal()]
            stale = [n for n in numbers if n not in self._trials or self._trials[n].outcome is None]
            known = map(self._trials.get, stale)
            # A bucket's time goes in waiting for answers.
            with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
                fresh = (map if self.storage.is_local else pool.map)(self._read_trial, stale, known)
                self._trials |= {trial.number: trial for trial in fresh if trial}
            return [self._trials[number] for number in sorted(self._trials)]

    def trial(self, number: int) -> Trial:
        trial = self._read_trial(number, None)
        if trial is None:
            raise InputError(f"{self.storage.url()} has no trial {number}.")
        return trial

    def _read_trial(self, number: int, known: Trial | None) -> Trial | None:
        # The outcome is looked for first: once it is there, so is every checkpoint.
        ended = self.storage.exists(trial_file(number, "outcome.json"))
        names = self.storage.list(trial_file(number))
        if not names:
            return None
        seen = {checkpoint.step: checkpoint for checkpoint in known.checkpoints} if known else {}
        steps = _recorded_steps(names)
        trial = Trial(
            known.proposal if known else self._record(Proposal, number, "proposal.json"),
            [seen.get(step) or self._record(Checkpoint, number, f"step-{step}.json") for step in steps],
            self._record(Outcome, number, "outcome.json") if ended else None,
            {step for step in steps if f"step-{step}.safetensors" in names},
        )
        trial.progress = trial.checkpoints[-1].progress if steps else 0.0
        if "progress.json" in names and not ended:
            # It is only for display, and goes when the trial ends.
            with suppress(FileNotFoundError, Damaged):
                progress = self.storage.read_json(trial_file(number, "progress.json"))
                trial.progress = max(trial.progress, progress)
        return trial

    def _record(self, kind: type[S], number: int, name: str) -> S:
        try:
            return kind.model_validate(self.storage.read_json(trial_file(number, name)))
        except (Damaged, ValidationError, FileNotFoundError):
            raise Damaged(
                f"{self.storage.url(trial_file(number, name))} is missing or damaged. "
                f"Restore it, or delete {self.storage.url(trial_file(number))} to go on without that trial."
            ) from None

    def checkpoints(self) -> dict[str, Checkpoint]:
        return {checkpoint.name: checkpoint for trial in self.trials() for checkpoint in trial.checkpoints}

    def add_trial(self, proposal: Proposal) -> None:
        self.storage.write_json(
            trial_file(proposal.number, "proposal.json"), proposal.model_dump(mode="json")
        )

    def end_trial(self, number: int, outcome: Outcome) -> None:
        # First, since nothing looks at an ended trial's files again.
        self.tidy_trial(number, resumable=False)
        self.storage.write_json(trial_file(number, "outcome.json"), outcome.model_dump(mode="json"))

    def tidy_trial(self, number: int, resumable: bool = True) -> None:
        """Removes half-made checkpoints and outdated resume states. Only for the trial's sole writer."""
        self.storage.sweep(trial_file(number))
        names = self.storage.list(trial_file(number))
        steps = _recorded_steps(names)
        resume_steps = steps[-1:] if resumable else []
        for name in names:
            part = re.fullmatch(r"step-(\d+)\.(resume|safetensors|dev-\d+\.parquet)", name)
            if (part and int(part[1]) not in (resume_steps if part[2] == "resume" else steps)) or (
                name == "progress.json"
            ):
                self.storage.remove(trial_file(number, name))

    def drop_weights(self, checkpoint: Checkpoint) -> None:
        """The record and the predictions stay."""
        self.storage.remove(checkpoint_file(checkpoint, "safetensors"))
        self.storage.remove(checkpoint_file(checkpoint.model_copy(update={"with_dev": True}), "safetensors"))
        with self._reading:
            self._trials[checkpoint.trial].kept.discard(checkpoint.step)
