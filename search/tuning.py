"""Ray Tune's searcher and scheduler, as thin views of the study folder."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tunesemble.core.errors import RunError
from tunesemble.core.folder import StudyFolder
from tunesemble.core.records import Outcome, Trial
from tunesemble.search.budget import is_late, reserved_seconds
from tunesemble.search.placement import Placement
from tunesemble.search.proposer import Proposer, resumable
from tunesemble.search.pruning import reason_to_prune
from tunesemble.search.space import Space

ATTEMPTS = 3
HOPELESS_FAILURES = 3


def prune_if_behind(folder: StudyFolder, number: int) -> bool:
    trials = folder.trials()
    trial = next(trial for trial in trials if trial.number == number)
    reason = reason_to_prune(trial, trials) if folder.study.search.prunes and not trial.outcome else None
    if reason:
        folder.end_trial(number, Outcome(state="pruned", reason=reason))
    return bool(reason)


class Pruner(FIFOScheduler):
    def __init__(self, folder: StudyFolder) -> None:
        super().__init__()
        self.folder = folder

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        return self.STOP if prune_if_behind(self.folder, trial.config["number"]) else self.CONTINUE


class Dispatcher(Searcher):
    """Hands Tune the unfinished trials, then new ones, until the budget is spent."""

    def __init__(
        self, folder: StudyFolder, space: Space, placement: Placement, slots: float, budget_end: float
    ) -> None:
        super().__init__()
        self.folder, self.placement, self.slots, self.budget_end = folder, placement, slots, budget_end
        self.proposer = Proposer(space)
        # A crash may have come between a checkpoint and its verdict.
        self.waiting = [
            number for number in resumable(folder.trials()) if not prune_if_behind(folder, number)
        ]
        self.running: dict[str, int] = {}
        self.launches: Counter[int] = Counter()
        self.exhausted = False
        self.error: RunError | None = None

    def suggest(self, trial_id: str) -> Any:
        """Tune asks many times a second; None means not now."""
        if len(self.running) >= self.slots:
            return None
        if (self.exhausted and not self.waiting) or self.error:
            return (
                None if self.running else Searcher.FINISHED
            )  # A running trial may yet need another attempt.
        trials = self.folder.trials()
        deadline = self.budget_end - reserved_seconds(self.folder, trials)
        if is_late(self.folder, trials, self.budget_end) or (self.launches and time.time() > deadline):
            self.waiting.clear()
        elif not self.waiting and (proposal := self.proposer.next(trials)):
            self.folder.add_trial(proposal)
            self.waiting.append(proposal.number)
        if not self.waiting:
            self.exhausted = True
            return None
        number = self.running[trial_id] = self.waiting.pop(0)
        self.launches[number] += 1
        return {
            "folder": self.folder.storage.url(),
            "number": number,
            "deadline": deadline,
            "cpus": self.placement.cpus,
        }

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """`error` means that the process died, since a trial records its own exceptions."""
        number = self.running.pop(trial_id)
        if result and result.get("storage_error"):
            self.error = RunError(result["storage_error"])
        elif error and not self.folder.trial(number).outcome and not prune_if_behind(self.folder, number):
            if self.launches[number] < ATTEMPTS:
                self.waiting.append(number)
            else:
                reason = f"its process died {ATTEMPTS} times, most likely for lack of memory"
                self.folder.end_trial(number, Outcome(state="failed", reason=reason))
        self.error = self.error or _hopeless(
            [trial for trial in self.folder.trials() if trial.number in self.launches]
        )

    # Tune snapshots its searcher. This one is rebuilt from the folder instead.
    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def get_state(self) -> dict:
        return {}


def _hopeless(trials: list[Trial]) -> RunError | None:
    outcomes = [trial.outcome for trial in trials if trial.outcome]
    alike = len({(outcome.state, outcome.reason) for outcome in outcomes}) == 1
    if (
        len(outcomes) >= HOPELESS_FAILURES
        and alike
        and outcomes[0].state == "failed"
        and not any(t.checkpoints for t in trials)
    ):
        return RunError(
            f"Stopped early, because the first {len(outcomes)} trials all failed alike: {outcomes[0].reason}"
        )
    return None


def run_tune(
    folder: StudyFolder, space: Space, placement: Placement, elastic: bool, budget_end: float, scratch: str
) -> None:
    """On an `elastic` cluster one trial always waits for room, which is what brings and fills new nodes."""
    from tunesemble.search.worker import Worker

    dispatcher = Dispatcher(folder, space, placement, math.inf if elastic else placement.slots, budget_end)
    tune.Tuner(
        tune.with_resources(Worker, {"cpu": placement.cpus, "gpu": placement.gpus}),
        tune_config=tune.TuneConfig(
            search_alg=dispatcher, scheduler=Pruner(folder), num_samples=-1, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=scratch,
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if dispatcher.error:
        raise dispatcher.error
