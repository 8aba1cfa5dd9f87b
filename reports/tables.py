"""A study's trials, contest and scores as DataFrames."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.scores import UNMEASURED, Estimate
from tunesemble.core.store.folder import StudyFolder
from tunesemble.ensembling.selection import read_selection
from tunesemble.reports.notebook import FRAME
from tunesemble.reports.status import best_scores
from tunesemble.reports.summary import TaskSummary, read_summary

CONTEST = ("winner", "in_sample", "out_of_fold", "members", "rows_per_second", "bytes")
ESTIMATES = [f"{name}{end}" for name in ("dev", "holdout", "gain") for end in ("", "_low", "_high")]


@dataclass(frozen=True)
class Tables:
    """What `tunesemble.tables` returns. A table is empty until its stage has run.

    Attributes:
        trials: By trial: its state, its best `dev.TASK` scores, its encoder, and each key that was searched.
        contest: By task and combiner: the scores in sample and out of fold, and what serving costs.
        scores: By task and model, the ensemble first: `dev`, `holdout`, and the ensemble's paired `gain`
            over that model on the holdout, each with its 95% interval.
    """

    trials: pd.DataFrame
    contest: pd.DataFrame
    scores: pd.DataFrame

    def _repr_html_(self) -> str:
        parts = (f"<p><code>.{name}</code></p>{table._repr_html_()}" for name, table in vars(self).items())
        return FRAME.format("".join(parts))


def study_tables(folder: StudyFolder) -> Tables:
    return Tables(_trials(folder), _contest(folder), _scores(folder))


def _trials(folder: StudyFolder) -> pd.DataFrame:
    trials = folder.trials()
    keys = dict.fromkeys(["encoder", *(key for trial in trials for key in trial.proposal.chosen)])
    rows = [
        effective(trial.spec.recipe, folder.tasks)
        | {f"dev.{task}": score for task, score in best_scores(trial).items()}
        | {
            "trial": trial.number,
            "origin": trial.proposal.origin,
            "state": trial.state,
            "progress": trial.progress,
            "seconds": sum(checkpoint.train_seconds for checkpoint in trial.checkpoints),
            "reason": trial.outcome.reason if trial.outcome else "",
        }
        for trial in trials
    ]
    scores = (f"dev.{task}" for task in folder.tasks)
    columns = ["trial", "origin", "state", *scores, "progress", "seconds", *keys, "reason"]
    return pd.DataFrame(rows, columns=columns).set_index("trial")


def _contest(folder: StudyFolder) -> pd.DataFrame:
    selection = read_selection(folder)
    rows = [
        row.to_dict()
        | {"task": name, "combiner": row.name, "winner": row.name == task.contest.winner}
        | {"in_sample": task.contest.shown(row.in_sample), "out_of_fold": task.contest.shown(row.out_of_fold)}
        for name, task in (selection.tasks if selection else {}).items()
        for row in task.contest.table
    ]
    table = pd.DataFrame(rows, columns=["task", "combiner", *CONTEST]).set_index(["task", "combiner"])
    return table.astype({"in_sample": float, "out_of_fold": float})


def _scores(folder: StudyFolder) -> pd.DataFrame:
    summary = read_summary(folder)
    rows = [
        {"task": name, "metric": task.metric} | row
        for name, task in (summary.tasks if summary else {}).items()
        for row in _models(task)
    ]
    table = pd.DataFrame(rows, columns=["task", "model", "metric", *ESTIMATES]).set_index(["task", "model"])
    return table.astype(dict.fromkeys(ESTIMATES, float))


def _models(task: TaskSummary) -> Iterator[dict[str, Any]]:
    yield {"model": "ensemble"} | _columns("dev", task.dev_estimate) | _columns("holdout", task.holdout)
    for name, baseline in task.baselines.items():
        holdout = _columns("holdout", baseline.holdout_estimate) | _columns("gain", baseline.holdout_gain)
        yield {"model": name, "dev": baseline.dev} | holdout


def _columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    estimate = estimate or UNMEASURED
    return {name: estimate.score, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
