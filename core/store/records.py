"""What a study folder says about its trials and checkpoints."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from tunesemble.core.config.schema import Section
from tunesemble.core.config.task import Task
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import AnySpec


class Proposal(Section):
    """Written before a trial starts."""

    number: int
    # "manual" is a trial of the `train` command, and "baseline" a linear model that a search fits first.
    # The others count against the search's number of trials.
    origin: Literal["manual", "baseline", "given", "earlier", "sampled", "grid", "repeat"]
    # The task that the sampler aimed at; None for the mean of all.
    turn: str | None = None
    # The dotted recipe keys that the search chose, as opposed to the fixed ones.
    chosen: dict[str, Any] = Field(default_factory=dict)
    spec: AnySpec
    # What was proposed, if `epochs` was then cut or more layers were frozen, to fit the time left.
    uncut_epochs: int | float | None = None
    uncut_frozen_layers: int | float | None = Field(None, exclude_if=lambda layers: layers is None)
    rungs: int
    created: float = Field(default_factory=time.time)


class Checkpoint(Section):
    """Written after the weights and predictions that it describes."""

    trial: int
    step: int
    # The rung, as a share of the trial's steps; None for a checkpoint made because time ran out.
    rung: float | None
    progress: float
    scores: dict[str, float]
    train_losses: dict[str, float]
    # Since the trial's previous checkpoint.
    train_seconds: float
    # To predict one dev row of each task.
    row_seconds: dict[str, float]
    weights_sha256: str
    weights_bytes: int
    # The size of each file of frozen layers that it needs besides, by digest. Other checkpoints share them.
    frozen_bytes: dict[str, int] = Field(default_factory=dict, exclude_if=lambda files: not files)
    created: float
    # The kind of device that trained it.
    device: str = "cpu"
    # How many threads its times were measured with, if that is known.
    threads: int | None = None
    # Whether it was trained again with dev. Then its scores are in sample, and it is no candidate.
    with_dev: bool = False

    @property
    def name(self) -> str:
        return f"trial-{self.trial:04d}-step-{self.step}"


class Outcome(Section):
    state: Literal["complete", "pruned", "failed"]
    reason: str = ""
    created: float = Field(default_factory=time.time)


@dataclass
class Trial:
    proposal: Proposal
    checkpoints: list[Checkpoint] = field(default_factory=list)
    outcome: Outcome | None = None
    # The steps of the checkpoints that still have their weights.
    kept: set[int] = field(default_factory=set)
    progress: float = 0.0
    # The pruner, the sampler and the progress line ask every trial for these at every checkpoint.
    _bests: dict[tuple, Checkpoint | None] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def number(self) -> int:
        return self.proposal.number

    @property
    def spec(self) -> AnySpec:
        return self.proposal.spec

    @property
    def is_baseline(self) -> bool:
        return self.proposal.origin == "baseline"

    @property
    def is_searched(self) -> bool:
        return self.proposal.origin not in ("manual", "baseline")

    @property
    def state(self) -> str:
        return self.outcome.state if self.outcome else "unfinished"

    def dev_history(self, progress: float) -> list[float]:
        """The mean dev score at each rung up to that share of its steps, signed so that higher is better."""
        passed = (c for c in self.checkpoints if c.rung and c.progress <= progress)
        return [fmean(signed_score(checkpoint, task) for task in self.spec.tasks) for checkpoint in passed]

    def best(self, task: Task, until: float = 1.0) -> Checkpoint | None:
        """The trial's best checkpoint for a task, up to the given share of its steps."""
        key = task.name, task.metric, until, len(self.checkpoints)  # Checkpoints are only ever added.
        if key not in self._bests:
            scored = [
                c for c in self.checkpoints if task.name in c.scores and (c.rung or c.progress) <= until
            ]
            self._bests[key] = max(
                scored, key=lambda checkpoint: signed_score(checkpoint, task), default=None
            )
        return self._bests[key]


def signed_score(checkpoint: Checkpoint, task: Task) -> float:
    """The dev score, signed so that higher is better."""
    return METRICS[task.metric].sign * checkpoint.scores[task.name]


def stored_bytes(checkpoints: Collection[Checkpoint]) -> int:
    """Of their weights together, with each frozen layer once."""
    frozen = {digest: size for checkpoint in checkpoints for digest, size in checkpoint.frozen_bytes.items()}
    return sum(checkpoint.weights_bytes for checkpoint in checkpoints) + sum(frozen.values())


def next_number(trials: list[Trial]) -> int:
    return trials[-1].number + 1 if trials else 0


def leader(trials: list[Trial], task: Task) -> Checkpoint | None:
    """The checkpoint with the best dev score for a task."""
    bests = (trial.best(task) for trial in trials)
    return max(filter(None, bests), key=lambda checkpoint: signed_score(checkpoint, task), default=None)


def first_baseline(trials: list[Trial], task: Task) -> Checkpoint | None:
    """What the task would have got without a search: the best of the first trial that trained it."""
    return next(filter(None, (trial.best(task) for trial in trials if not trial.is_baseline)), None)


def kept_checkpoints(trials: list[Trial]) -> list[Checkpoint]:
    """Those that still have their weights, and so can join an ensemble."""
    return [
        checkpoint for trial in trials for checkpoint in trial.checkpoints if checkpoint.step in trial.kept
    ]
