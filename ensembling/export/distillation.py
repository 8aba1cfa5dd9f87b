"""distilled.json: what the one model is, what it kept of the ensemble's score, and its gain in speed."""

from pydantic import Field

from tunesemble.core.scores import Comparison, Estimate, Figure, Record, Score, omitted_if_none
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.results import read_result

DISTILLED, DISTILLATION = "distilled", "distilled.json"


class TeacherScores(Record):
    dev: float | None
    # With the one model's gain over it.
    holdout: Comparison | None


class TaskDistillation(Record):
    metric: str
    dev: Estimate
    dev_not_measured: str | None = omitted_if_none()
    holdout: Score | None
    ensemble: TeacherScores
    speed_up: float


class Tried(Record):
    """A candidate, before it learnt dev."""

    method: str
    # Those whose weights it averages. A student started from that average.
    checkpoints: list[str]
    # What the choice goes by: the smooth loss on dev, as a geometric mean over tasks.
    loss: float
    dev: dict[str, Figure]
    chosen: bool


class Distillation(Record):
    export: str
    # Of the model, and of the ensemble that it stands in for. Format 1 has neither.
    digest: str | None = None
    ensemble_digest: str | None = None
    method: str = "student"
    learnt_dev: bool = False
    tried: list[Tried] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    bytes: int
    ensemble_bytes: int
    holdout_openings: int
    tasks: dict[str, TaskDistillation]


def read_distillation(folder: StudyFolder) -> Distillation | None:
    return read_result(
        folder.storage, DISTILLATION, Distillation, "the model stays, and `distill` writes it again"
    )
