"""What is chosen for a study, as records. `Selection` is ensemble.json."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PositiveFloat, model_validator

from tunesemble.core.config.study import Ensembling
from tunesemble.core.scores import (
    UNMEASURED,
    ClassScores,
    Estimate,
    MetricName,
    Record,
    Reliability,
    omitted_if_none,
)
from tunesemble.core.store.records import Checkpoint
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.scores import not_measured_by_counts


class TaskChoice(Record):
    members: list[str] = Field(min_length=1)
    combiner: Annotated[Ensemble, PlainSerializer(Ensemble.to_dict)]

    @model_validator(mode="after")
    def _one_coefficient_each(self) -> Self:
        if len(self.members) != len(self.combiner.blend.coefficients):
            raise ValueError("the members do not match the combiner")
        return self


class Choice[T: TaskChoice](Record):
    """All that an export needs: each task's members, and how they are combined."""

    digest: str
    tasks: dict[str, T] = Field(min_length=1)

    @property
    def members(self) -> list[str]:
        return list(dict.fromkeys(member for task in self.tasks.values() for member in task.members))


class Cost(Record):
    """A set of checkpoints, and what it takes to serve them."""

    members: list[str]
    rows_per_second: PositiveFloat
    bytes: int


class ContestRow(Cost):
    in_sample: float
    out_of_fold: float
    # The work for a row, as a multiple of the best single checkpoint's, and the share that each member sees.
    cost: float | None = omitted_if_none()
    reach: list[float] | None = omitted_if_none()


class CombinerRow(ContestRow):
    name: str


class SizeRow(ContestRow):
    limit: int


class FrontierRow(ContestRow):
    max_cost: float | None
    chosen: bool


class BestSingle(Estimate):
    index: int
    name: str
    in_sample: float
    threshold: float | list[float] | None
    optimism: float


class Contest(Record):
    """`Ensemble.contest`, with checkpoints' names in place of indices. docs/ensembling.md has the keys."""

    metric: MetricName
    table: list[CombinerRow] = Field(min_length=1)
    winner: str
    reason: str
    dev: Estimate
    not_measured: str | None = omitted_if_none()
    best_single: BestSingle
    gain: Estimate
    optimism: float | None
    by_size: list[SizeRow] = Field(min_length=1)
    frontier: list[FrontierRow] = Field(default_factory=list)
    classes: ClassScores | None
    reliability: Reliability | None = None
    excluded: list[int]

    @model_validator(mode="after")
    def _recheck_format_1(self) -> Self:
        if not self.not_measured and (reason := not_measured_by_counts(self.metric, self.classes)):
            single = self.best_single.model_copy(update=dict(UNMEASURED))
            scores = {"dev": UNMEASURED, "gain": UNMEASURED, "optimism": None, "best_single": single}
            return self.model_copy(update=scores | {"not_measured": reason})
        return self

    @property
    def rows(self) -> list[ContestRow]:
        return [*self.table, *self.by_size, *self.frontier]

    def shown(self, score: float) -> float | None:
        """Where dev cannot measure the metric, a row's figure serves to rank by but is no score."""
        return None if self.not_measured else score


class TaskSelection(TaskChoice, Cost):
    weights: list[float]
    candidates: int
    contest: Contest

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if len(self.members) != len(self.weights):
            raise ValueError("the members do not match the weights")
        return self


class Source(Record):
    """Which weights a name stood for. A name is used again after the last trial is deleted."""

    trial: int
    step: int
    weights_sha256: str


class Selection(Choice[TaskSelection]):
    settings: Ensembling
    # How many checkpoints the study had, and a digest of their weights. Format 1 has only the count.
    checkpoints: int
    checkpoints_digest: str | None = omitted_if_none()
    # The members that the export trains again, with the dev rows.
    with_dev: list[str] = Field(default_factory=list)
    # Each checkpoint that a contest names.
    sources: dict[str, Source] = Field(default_factory=dict)

    def is_intact(self, checkpoints: Mapping[str, Checkpoint]) -> bool:
        """Whether its members' names still stand for the weights that were chosen."""
        weights = {name: checkpoint.weights_sha256 for name, checkpoint in checkpoints.items()}
        return (
            weights.keys() >= set(self.members)
            and choice_digest(self.tasks, weights, self.with_dev) == self.digest
        )

    def is_current(self, checkpoints: Mapping[str, Checkpoint]) -> bool:
        """Whether it was chosen from just these checkpoints."""
        return (
            self.is_intact(checkpoints)
            and self.checkpoints == len(checkpoints)
            and self.checkpoints_digest in (None, checkpoints_digest(checkpoints))
        )

    def checkpoint(self, name: str, checkpoints: Mapping[str, Checkpoint]) -> Checkpoint | None:
        """The one that it means by this name, if that is still there."""
        found, source = checkpoints.get(name), self.sources.get(name)
        return found if found and (not source or source.weights_sha256 == found.weights_sha256) else None


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def checkpoints_digest(checkpoints: Mapping[str, Checkpoint]) -> str:
    return digest_of({name: checkpoint.weights_sha256 for name, checkpoint in checkpoints.items()})


def choice_digest(
    tasks: Mapping[str, TaskChoice], weights_sha256: Mapping[str, str], with_dev: Collection[str] = ()
) -> str:
    """A rerun that ends with the same ensemble has it too. Calibration is left out: it is no choice."""
    return digest_of(
        [
            (
                name,
                [weights_sha256[member] + "+dev" * (member in with_dev) for member in task.members],
                task.combiner.threshold,
                task.combiner.to_dict()["blend"] | {"members": None},
                *(stage.margin for stage in task.combiner.cascade or ()),
            )
            for name, task in tasks.items()
        ]
    )
