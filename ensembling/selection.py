"""Chooses an ensemble for each task of a study folder, from dev predictions alone, and freezes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.config.study import Ensembling
from tunesemble.core.config.task import Task
from tunesemble.core.data.kinds import label_array
from tunesemble.core.errors import InputError, RunError, nearest
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, kept_checkpoints, stored_bytes
from tunesemble.core.store.results import damaged_result, read_result
from tunesemble.ensembling.combine.combiners import COMBINERS, CONTESTS
from tunesemble.ensembling.combine.work import Costs, Work
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.fitting import Problem, default_members, fit_tasks
from tunesemble.ensembling.label_units import in_label_units
from tunesemble.ensembling.learning_dev import members_to_retrain
from tunesemble.ensembling.member_work import member_work
from tunesemble.ensembling.records import (
    Contest,
    Selection,
    Source,
    TaskSelection,
    checkpoints_digest,
    choice_digest,
)

SELECTION = "ensemble.json"


def check_settings(settings: Ensembling) -> None:
    if settings.combiner not in (*CONTESTS, *COMBINERS):
        raise InputError(
            f"ensemble.combiner: unknown combiner {settings.combiner!r}. "
            f"{nearest(settings.combiner, [*CONTESTS, *COMBINERS])}"
        )


def refuse_empty(folder: StudyFolder) -> None:
    trials = folder.trials()
    if not kept_checkpoints(trials):
        reasons = [trial.outcome.reason for trial in trials if trial.outcome and trial.state == "failed"]
        cause = f"The last trial failed: {reasons[-1]}" if reasons else "Run a search first."
        raise RunError(f"{folder.storage.url()} has no checkpoint to choose from. {cause}")


def read_selection(folder: StudyFolder) -> Selection | None:
    then = "`ensemble` or `export` chooses again"
    selection = read_result(folder.storage, SELECTION, Selection, then)
    if selection and not selection.tasks.keys() <= folder.tasks.keys():
        raise damaged_result(folder.storage, SELECTION, "its tasks are not this study's", then)
    return selection


def freeze_ensemble(folder: StudyFolder, settings: Ensembling) -> Selection:
    selection = choose(folder, settings)
    folder.storage.write_json(SELECTION, selection.to_dict())
    return selection


def choose(folder: StudyFolder, settings: Ensembling) -> Selection:
    """A task that no trial has trained is left out."""
    refuse_empty(folder)
    made = folder.checkpoints()
    kept = {checkpoint.name: checkpoint for checkpoint in kept_checkpoints(folder.trials())}
    problems = with_costs(folder, dev_problems(folder, list(kept.values())))
    tasks = {
        name: _describe(
            name, ensemble, [kept[member] for member in problems[name].names], problems[name].costs or ()
        )
        for name, ensemble in fit_problems(folder, problems, settings).items()
    }
    named = {task.contest.best_single.name for task in tasks.values()}.union(
        *(row.members for task in tasks.values() for row in task.contest.rows)
    )
    shares = [
        (kept[m], w) for task in tasks.values() for m, w in zip(task.members, task.weights, strict=True)
    ]
    with_dev = members_to_retrain(folder, settings, shares)
    return Selection(
        with_dev=with_dev,
        digest=choice_digest(
            tasks, {name: checkpoint.weights_sha256 for name, checkpoint in kept.items()}, with_dev
        ),
        tasks=tasks,
        settings=settings,
        checkpoints=len(made),
        checkpoints_digest=checkpoints_digest(made),
        sources={name: Source.model_validate(kept[name]) for name in sorted(named)},
    )


def fit_problems(
    folder: StudyFolder, problems: dict[str, Problem], settings: Ensembling
) -> dict[str, Ensemble]:
    """Each task's ensemble, ready to export."""
    ensembles = fit_tasks(
        problems, seed=folder.study.split.seed % 2**32, **settings.model_dump(exclude={"learn_dev"})
    )
    return {
        name: in_label_units(ensembles[name], each.predictions, each.labels)
        for name, each in problems.items()
    }


def dev_problem(task: Task, dev: pd.DataFrame, predictions: Mapping[str, np.ndarray]) -> Problem:
    """`predictions` has each candidate's for the `dev` examples, by its name."""
    stacked = np.stack(list(predictions.values()))
    return Problem(list(predictions), stacked, label_array(dev, task), task.metric, dev["group"].to_numpy())


def dev_problems(folder: StudyFolder, kept: list[Checkpoint]) -> dict[str, Problem]:
    problems = {}
    for name, task in folder.tasks.items():
        if candidates := [checkpoint for checkpoint in kept if name in checkpoint.scores]:
            dev = folder.examples(name, "dev")
            problems[name] = dev_problem(
                task,
                dev,
                {each.name: read_predictions(folder, each, name, dev["key"]) for each in candidates},
            )
    return problems


def with_costs(folder: StudyFolder, problems: dict[str, Problem]) -> dict[str, Problem]:
    specs = {each.name: trial.spec for trial in folder.trials() for each in trial.checkpoints}
    return {
        task: replace(
            problem,
            costs=member_work([specs[name] for name in problem.names], task, folder.examples(task, "dev")),
        )
        for task, problem in problems.items()
    }


def _describe(task: str, ensemble: Ensemble, candidates: list[Checkpoint], costs: Costs) -> TaskSelection:
    """Members by name instead of by index, each set of them with its cost to serve."""
    work = Work.read(costs, len(candidates))
    alone, timed = work.added([]), np.array([each.row_seconds[task] for each in candidates])
    # A timing depends on what ran beside it, so checkpoints that do the same work share their median.
    pace = np.array([np.median(timed[np.isclose(alone, each)]) for each in alone]) / alone

    def served(row: dict[str, Any]) -> dict[str, Any]:
        members = row["members"]
        return {
            "members": [candidates[index].name for index in members],
            "rows_per_second": 1 / float(pace[members] * work.in_turn(members) @ row["reach"]),
            "bytes": stored_bytes([candidates[index] for index in members]),
        }

    contest = ensemble.contest
    named: dict[str, Any] = {
        key: [row | served(row) for row in contest[key]] for key in ("table", "by_size", "frontier")
    }
    named["best_single"] = contest["best_single"] | {"name": candidates[contest["best_single"]["index"]].name}
    return TaskSelection(
        **served(contest["by_size"][-1]),
        weights=ensemble.weights,
        combiner=ensemble,
        candidates=len(candidates),
        contest=Contest.model_validate(contest | named),
    )


def needed_checkpoints(folder: StudyFolder) -> set[str]:
    """Those of the frozen ensemble, and those that greedy selection would use now.

    The whole contest would cost the driver more than all else that it does for a trial.
    """
    problems = with_costs(folder, dev_problems(folder, kept_checkpoints(folder.trials()))).values()
    limits = folder.study.ensemble.model_dump(include={"max_members", "max_cost", "cascade"})
    needed = {name for each in problems for name in default_members(each, **limits)}
    if frozen := read_selection(folder):
        checkpoints, singles = (
            folder.checkpoints(),
            [t.contest.best_single.name for t in frozen.tasks.values()],
        )
        needed.update(name for name in (*frozen.members, *singles) if frozen.checkpoint(name, checkpoints))
    return needed
