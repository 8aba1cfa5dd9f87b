"""Ray Tune's searcher and scheduler, as thin views of the study folder."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tunesemble.core.errors import RunError
from tunesemble.core.store.failures import keep_traceback
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Outcome, Trial
from tunesemble.search.budget import FIXED_SECONDS, is_late, reserved_seconds
from tunesemble.search.cluster.placement import Placement
from tunesemble.search.durations import Durations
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
        # Of every trial launched in this run.
        self.deadlines: dict[int, float] = {}
        # By trial and its number of checkpoints, so that a trial which gets further is forgiven.
        self.deaths: Counter[tuple[int, int]] = Counter()
        self.crashes: dict[str, str] = {}
        self.exhausted = False
        self.common_failure: str | None = None
        self.error: RunError | None = None

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Tune would bury the message in a traceback."""
        try:
            yield
        except RunError as error:
            self.error = self.error or error

    def suggest(self, trial_id: str) -> Any:
        """Tune asks many times a second; None means not now."""
        wanted = self.waiting or not (self.exhausted or self.common_failure)
        if wanted and not self.error and len(self.running) < self.slots:
            with self._noting_errors():
                if config := self._next_config():
                    self.running[trial_id] = config["number"]
                    return config
        return None if self.running else Searcher.FINISHED  # A running trial may yet need another attempt.

    def _next_config(self) -> dict[str, Any] | None:
        trials = self.folder.trials()
        deadline = self._deadline(trials)
        has_begun = any(trial.is_searched and trial.number in self.deadlines for trial in trials)
        if is_late(self.folder, trials, self.budget_end) or (has_begun and time.time() > deadline):
            self.waiting.clear()
        elif not self.waiting and (proposal := self.proposer.next(trials, self._durations(trials, deadline))):
            self.folder.add_trial(proposal)
            self.waiting.append(proposal.number)
        if not self.waiting:
            self.exhausted = True
            return None
        number = self.waiting.pop(0)
        self.deadlines[number] = deadline
        return {
            "folder": self.folder.storage.url(),
            "number": number,
            "deadline": deadline,
            "cpus": self.placement.cpus,
        }

    def _durations(self, trials: list[Trial], deadline: float) -> Durations | None:
        rows = {name: facts["rows"] for name, facts in self.folder.manifest["data"].items()}
        return Durations(trials, rows, deadline - time.time()) if math.isfinite(deadline) else None

    def _deadline(self, trials: list[Trial]) -> float:
        return self.budget_end - reserved_seconds(self.folder, trials)

    def goes_on(self, number: int) -> bool:
        """The verdict at a checkpoint. A trial that stops without being pruned goes on in a later run."""
        self.common_failure = None
        with self._noting_errors():
            pruned = prune_if_behind(self.folder, number)
            return not (pruned or self.error or is_late(self.folder, self.folder.trials(), self.budget_end))
        return False

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """`error` means that the process died, since a trial records its own exceptions."""
        number = self.running.pop(trial_id)
        with self._noting_errors():
            if result and result.get("storage_error"):
                raise RunError(result["storage_error"])
            trial = self.folder.trial(number)
            if not trial.outcome and not prune_if_behind(self.folder, number):
                if error:
                    self._retry_or_fail(trial, self.crashes.pop(trial_id, ""))
                elif self._deadline(self.folder.trials()) > self.deadlines[number] + FIXED_SECONDS:
                    self.waiting.append(number)  # It paused for an export that was thought to be slower.
                else:
                    self.exhausted = True
            # Failing is quicker than training, so the trials that still run are awaited before giving up.
            self.common_failure = _common_failure(
                [t for t in self.folder.trials() if t.number in self.deadlines and t.is_searched]
            )
            if self.common_failure and not (self.running or self.waiting):
                raise RunError(
                    f"Stopped early, because the first {len(self.deadlines)} trials all failed alike: "
                    f"{self.common_failure}"
                )

    def _retry_or_fail(self, trial: Trial, crash: str) -> None:
        place = trial.number, len(trial.checkpoints)
        self.deaths[place] += 1
        where = f". {keep_traceback(self.folder, trial.number, crash)}" if crash else ""
        if self.deaths[place] < ATTEMPTS:
            self.waiting.append(trial.number)
            return
        is_traceback = re.search(r'File ".*", line \d+', crash)
        cause = crash.strip().splitlines()[-1][:500] if is_traceback else "most likely for lack of memory"
        reason = f"its process died {ATTEMPTS} times in a row ({cause}){where}"
        self.folder.end_trial(trial.number, Outcome(state="failed", reason=reason))

    # Tune snapshots its searcher. This one is rebuilt from the folder instead.
    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def get_state(self) -> dict:
        return {}


class Pruner(FIFOScheduler):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        return self.CONTINUE if self.dispatcher.goes_on(trial.config["number"]) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        """Tune tells its searcher only that there was an error."""
        if trial.error_file:
            self.dispatcher.crashes[trial.trial_id] = Path(trial.error_file).read_text(errors="replace")


def _common_failure(trials: list[Trial]) -> str | None:
    """The reason, if none has made a checkpoint and several have failed for the same one."""
    reasons = [trial.outcome.reason for trial in trials if trial.outcome]
    # Sizes and addresses differ from trial to trial.
    alike = len({re.sub(r"0x\w+|[\d.]+", "", reason) for reason in reasons}) == 1
    hopeless = len(reasons) >= HOPELESS_FAILURES and alike and not any(t.checkpoints for t in trials)
    return reasons[0] if hopeless else None


def run_tune(
    folder: StudyFolder, space: Space, placement: Placement, elastic: bool, budget_end: float, scratch: str
) -> None:
    """On an `elastic` cluster one trial always waits for room, which is what brings and fills new nodes."""
    from tunesemble.search.tune.worker import Worker

    dispatcher = Dispatcher(folder, space, placement, math.inf if elastic else placement.slots, budget_end)
    tune.Tuner(
        tune.with_resources(Worker, {"cpu": placement.cpus, "gpu": placement.gpus}),
        tune_config=tune.TuneConfig(
            search_alg=dispatcher, scheduler=Pruner(dispatcher), num_samples=-1, reuse_actors=True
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
