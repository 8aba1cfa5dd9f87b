"""summary.json: a finished run in figures."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, model_serializer, model_validator

from tunesemble.core.scores import (
    UNMEASURED,
    Bounds,
    Comparison,
    Estimate,
    MetricName,
    Record,
    Score,
    omitted_if_none,
)
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import TaskScores, read_openings
from tunesemble.core.store.results import damaged_result, read_result
from tunesemble.ensembling.export.baselines import Baseline, Baselines, title_of
from tunesemble.ensembling.records import Selection, TaskSelection
from tunesemble.ensembling.scores import rechecked
from tunesemble.reports.status import count_trials
from tunesemble.reports.terminal import listed
from tunesemble.reports.trust import Facts, Trust, judge

SUMMARY = "summary.json"
FORMAT_1_BASELINES = ("best_single", "first_trial")


class BaselineScores(Record):
    checkpoint: str | None
    dev: float | None
    holdout: float | None
    holdout_interval: Bounds | None
    # The ensemble's paired gains over it.
    holdout_gain: Estimate | None
    dev_gain: Estimate | None = omitted_if_none()

    @property
    def holdout_estimate(self) -> Estimate | None:
        return Estimate.of(self.holdout, self.holdout_interval) if self.holdout_interval else None


class Dropped(Record):
    split: str
    rows: int
    why: str


class CalibrationErrors(Record):
    """Expected calibration errors. That of dev is out of fold."""

    dev: float | None
    holdout: float | None


class TaskSummary(Record):
    """In the file, `baselines` lists names, and each of those is a key of its own."""

    metric: MetricName
    combiner: str
    members: int
    weights: dict[str, float]
    dev: float | None
    dev_interval: Bounds
    dev_optimism: float | None
    dev_not_measured: str | None = omitted_if_none()
    holdout: Score | None
    calibration_error: CalibrationErrors | None = None  # for classes
    # Holdout rows of a class that train lacks. They count as wrong.
    unknown_classes: int = 0
    dropped: list[Dropped]
    baselines: dict[str, BaselineScores]

    @property
    def dev_estimate(self) -> Estimate:
        return Estimate.of(self.dev, self.dev_interval)

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, given: Any) -> Any:
        names = given.get("baselines", FORMAT_1_BASELINES) if isinstance(given, dict) else None
        if not isinstance(names, list | tuple):
            return given
        return given | {"baselines": {name: given.get(name) for name in map(str, names)}}

    @model_validator(mode="after")
    def _recheck_format_1(self) -> Self:
        if not self.holdout or (holdout := rechecked(self.metric, self.holdout)) == self.holdout:
            return self
        blank = {"holdout": None, "holdout_interval": UNMEASURED.bounds, "holdout_gain": UNMEASURED}
        baselines = {name: each.model_copy(update=blank) for name, each in self.baselines.items()}
        return self.model_copy(update={"holdout": holdout, "baselines": baselines})

    @model_serializer(mode="wrap")
    def _spread(self, dump: Any) -> dict[str, Any]:
        fields = dump(self)
        return fields | {"baselines": list(self.baselines)} | fields["baselines"]


class Summary(Record):
    name: str
    digest: str
    created: float
    trials: dict[str, int]
    unfinished_trials: int
    holdout_openings: int
    # The members trained again with dev. Dev scores are from before that, holdout scores from after.
    with_dev: list[str] = Field(default_factory=list)
    trust: Trust | None = None  # Format 1 has none.
    tasks: dict[str, TaskSummary] = Field(min_length=1)


def read_summary(folder: StudyFolder) -> Summary | None:
    then = "`export` writes it again, without a new opening of the holdout"
    summary = read_result(folder.storage, SUMMARY, Summary, then)
    if summary and not summary.tasks.keys() <= folder.tasks.keys():
        raise damaged_result(folder.storage, SUMMARY, "its tasks are not this study's", then)
    return summary


def summarise(
    folder: StudyFolder,
    selection: Selection,
    baselines: Baselines,
    opened: Mapping[str, TaskScores],
    with_dev: Sequence[str] = (),
) -> Summary:
    """`opened` has the holdout scores of those tasks that have any."""
    trials, openings = folder.trials(), len(read_openings(folder.storage))
    tasks = {
        name: _of_task(entry, baselines[name], opened.get(name), folder.manifest["data"][name])
        for name, entry in selection.tasks.items()
    }
    facts = {name: trust_facts(folder, name, task.dev_estimate, task.holdout) for name, task in tasks.items()}
    return Summary(
        name=folder.study.name,
        digest=selection.digest,
        created=time.time(),
        trials=count_trials(trials),
        unfinished_trials=sum(trial.outcome is None for trial in trials),
        holdout_openings=openings,
        with_dev=list(with_dev),
        trust=judge(facts, openings),
        tasks=tasks,
    )


def _of_task(
    entry: TaskSelection,
    baselines: Mapping[str, Baseline],
    opened: TaskScores | None,
    data: dict[str, Any],
) -> TaskSummary:
    contest, compared = entry.contest, opened.baselines if opened else {}
    dev, holdout = contest.reliability, opened.holdout.reliability if opened else None
    errors = CalibrationErrors(dev=dev.error if dev else None, holdout=holdout.error if holdout else None)
    return TaskSummary(
        metric=contest.metric,
        combiner=contest.winner,
        members=len(entry.members),
        weights=dict(zip(entry.members, entry.weights, strict=True)),
        dev=contest.dev.score,
        dev_interval=contest.dev.bounds,
        dev_optimism=contest.optimism,
        dev_not_measured=contest.not_measured,
        holdout=opened.holdout if opened else None,
        calibration_error=errors if contest.classes else None,
        unknown_classes=data.get("unknown_classes", 0),
        dropped=[Dropped(**drop) for drop in data["dropped"] if drop["split"] != "train"],
        baselines={name: _of_baseline(baseline, compared.get(name)) for name, baseline in baselines.items()},
    )


def _of_baseline(baseline: Baseline, opened: Comparison | None) -> BaselineScores:
    return BaselineScores(
        checkpoint=baseline.checkpoint,
        dev=baseline.dev,
        holdout=opened.score if opened else None,
        holdout_interval=opened.bounds if opened else None,
        holdout_gain=opened.gain if opened else None,
        dev_gain=baseline.dev_gain,
    )


def trust_facts(folder: StudyFolder, name: str, dev: Estimate, holdout: Score | None) -> Facts:
    task, data = folder.tasks[name], folder.manifest["data"][name]
    return Facts(
        task.metric,
        dev,
        holdout,
        data["rows"]["holdout"],
        len(task.classes),
        near_copies=data.get("near_copies", {}).get("holdout", 0),
        unknown_classes=data.get("unknown_classes", 0),
        left_out=sum(drop["rows"] for drop in data["dropped"] if drop["split"] == "holdout"),
    )


def against_baselines(tasks: Mapping[str, TaskSummary]) -> list[str]:
    """Whether the ensemble beats each baseline, a sentence for each: on the holdout, or else on dev."""
    found: dict[tuple[str, str], dict[str, Estimate]] = {}
    for task, scores in tasks.items():
        for name, baseline in scores.baselines.items():
            gain = baseline.holdout_gain or baseline.dev_gain
            if gain and gain.score is not None:
                found.setdefault(("It" if baseline.holdout_gain else "On dev it", name), {})[task] = gain
    return [f"{subject} {_standing(title_of(name), gains)}." for (subject, name), gains in found.items()]


def _standing(title: str, gains: Mapping[str, Estimate]) -> str:
    better = [task for task, gain in gains.items() if gain.is_above(0)]
    worse = [task for task, gain in gains.items() if gain.is_below(0)]
    if worse:
        return f"is clearly worse than the {title} on {listed(worse)}" + (
            f", and clearly better on {listed(better)}" if better else ""
        )
    where = "any task" if len(gains) > 1 else listed(gains)
    if not better:
        verb = "clearly beat" if any((gain.score or 0) > 0 for gain in gains.values()) else "beat"
        return f"does not {verb} the {title} on {where}"
    return f"clearly beats the {title} on {listed(better)}" + " only" * (len(better) < len(gains))
