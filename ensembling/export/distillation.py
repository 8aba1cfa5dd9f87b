"""distilled.json: what a student kept of the ensemble's score, and what it gained in speed."""

from tunesemble.core.scores import Comparison, Estimate, Record, Score, omitted_if_none
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.results import read_result

DISTILLED, DISTILLATION = "distilled", "distilled.json"


class TeacherScores(Record):
    dev: float | None
    # With the student's gain over it.
    holdout: Comparison | None


class TaskDistillation(Record):
    metric: str
    dev: Estimate
    dev_not_measured: str | None = omitted_if_none()
    holdout: Score | None
    ensemble: TeacherScores
    speed_up: float


class Distillation(Record):
    export: str
    # Of the student, and of the ensemble that taught it. Format 1 has neither.
    digest: str | None = None
    ensemble_digest: str | None = None
    bytes: int
    ensemble_bytes: int
    holdout_openings: int
    tasks: dict[str, TaskDistillation]


def read_distillation(folder: StudyFolder) -> Distillation | None:
    return read_result(
        folder.storage, DISTILLATION, Distillation, "the student stays, and `distill` writes it again"
    )
