"""Chooses an ensemble for each task of a study folder, from dev predictions alone, and freezes it."""

import hashlib
import json
from typing import Any

import numpy as np

from tunesemble.core.config.study import Ensembling
from tunesemble.core.errors import InputError, RunError, nearest
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, kept_checkpoints
from tunesemble.ensembling.calibration import in_label_units
from tunesemble.ensembling.combine.combiners import COMBINERS
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.fitting import Problem, default_members, fit_tasks

SELECTION = "ensemble.json"


def check_settings(settings: Ensembling) -> None:
    if settings.combiner not in ("auto", *COMBINERS):
        raise InputError(
            f"ensemble.combiner: unknown combiner {settings.combiner!r}. "
            f"{nearest(settings.combiner, ['auto', *COMBINERS])}"
        )


def refuse_empty(folder: StudyFolder) -> None:
    trials = folder.trials()
    if not kept_checkpoints(trials):
        reasons = [trial.outcome.reason for trial in trials if trial.outcome and trial.state == "failed"]
        cause = f"The last trial failed: {reasons[-1]}" if reasons else "Run a search first."
        raise RunError(f"{folder.storage.url()} has no checkpoint to choose from. {cause}")


def choose(folder: StudyFolder, settings: Ensembling) -> dict[str, Any]:
    """The selection, as it is stored. A task that no trial has trained is left out."""
    refuse_empty(folder)
    made = len(folder.checkpoints())
    kept = {checkpoint.name: checkpoint for checkpoint in kept_checkpoints(folder.trials())}
    problems = _problems(folder, list(kept.values()))
    ensembles = fit_tasks(problems, seed=folder.study.split.seed % 2**32, **settings.model_dump())
    tasks = {
        name: _describe(
            name,
            in_label_units(ensembles[name], problem.predictions, problem.labels),
            [kept[member] for member in problem.names],
        )
        for name, problem in problems.items()
    }
    # Only what decides the predictions, so that a rerun which ends with the same ensemble has this digest.
    frozen = [
        (
            name,
            [kept[member].weights_sha256 for member in task["members"]],
            task["combiner"]["threshold"],
            task["combiner"]["blend"] | {"members": None},
        )
        for name, task in tasks.items()
    ]
    return {
        "digest": digest_of(frozen),
        "settings": settings.model_dump(),
        "checkpoints": made,
        "tasks": tasks,
    }


def _problems(folder: StudyFolder, kept: list[Checkpoint]) -> dict[str, Problem]:
    problems = {}
    for name, task in folder.tasks.items():
        if candidates := [checkpoint for checkpoint in kept if name in checkpoint.scores]:
            dev = folder.examples(name, "dev")
            predictions = np.stack(
                [read_predictions(folder, checkpoint, name, dev["key"]) for checkpoint in candidates]
            )
            names = [checkpoint.name for checkpoint in candidates]
            problems[name] = Problem(
                names, predictions, dev["label"].to_numpy(), task.metric, dev["group"].to_numpy()
            )
    return problems


def digest_of(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _describe(task: str, ensemble: Ensemble, candidates: list[Checkpoint]) -> dict[str, Any]:
    """Members by name instead of by index, each set of them with its cost to serve."""

    def named(row: dict[str, Any]) -> dict[str, Any]:
        members = [candidates[index] for index in row["members"]]
        return row | {
            "members": [member.name for member in members],
            "rows_per_second": 1 / sum(member.row_seconds[task] for member in members),
            "bytes": sum(member.weights_bytes for member in members),
        }

    contest = ensemble.contest
    return {
        **named({"members": ensemble.members}),
        "weights": ensemble.weights,
        "combiner": ensemble.to_dict(),
        "candidates": len(candidates),
        "contest": contest
        | {
            "table": [named(row) for row in contest["table"]],
            "by_size": [named(row) for row in contest["by_size"]],
            "best_single": contest["best_single"]
            | {"name": candidates[contest["best_single"]["index"]].name},
        },
    }


def members_of(selection: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(member for task in selection["tasks"].values() for member in task["members"]))


def needed_checkpoints(folder: StudyFolder) -> set[str]:
    """Those of the frozen ensemble, and those that greedy selection would use now.

    The whole contest would cost the driver more than all else that it does for a trial.
    """
    problems = _problems(folder, kept_checkpoints(folder.trials())).values()
    needed = {name for each in problems for name in default_members(each, folder.study.ensemble.max_members)}
    if folder.storage.exists(SELECTION):
        frozen = folder.storage.read_json(SELECTION)
        needed.update(members_of(frozen))
        needed.update(task["contest"]["best_single"]["name"] for task in frozen["tasks"].values())
    return needed
