"""Where a study stands, as plain data."""

from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

from tunesemble.core.store import lease
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.openings import read_openings
from tunesemble.core.store.records import Trial, leader


def count_trials(trials: list[Trial]) -> dict[str, int]:
    """Without the baselines, so that the counts add up to `search.trials`."""
    return {
        state: sum(trial.state == state and not trial.is_baseline for trial in trials)
        for state in ("complete", "pruned", "failed")
    }


def best_scores(trial: Trial) -> dict[str, float]:
    return {task.name: best.scores[task.name] for task in trial.spec.tasks if (best := trial.best(task))}


def leaders(folder: StudyFolder, trials: list[Trial]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "metric": task.metric,
            "score": best.scores[name],
            "trial": best.trial,
            "checkpoint": best.name,
        }
        | (
            {"not_measured": why}
            if (why := folder.manifest["data"][name].get("not_measured", {}).get("dev"))
            else {}
        )
        for name, task in folder.tasks.items()
        if (best := leader(trials, task))
    }


def study_status(folder: StudyFolder) -> dict[str, Any]:
    trials = folder.trials()
    return {
        "name": folder.study.name,
        "running": lease.holder(folder.storage) is not None,
        "seconds": lease.seconds_spent(folder.storage),
        "trials": count_trials(trials),
        "leaders": leaders(folder, trials),
        "holdout_openings": len(read_openings(folder.storage)),
        "history": [
            {
                "trial": trial.number,
                "state": trial.state,
                "reason": trial.outcome.reason if trial.outcome else "",
                "progress": trial.progress,
                "seconds": sum(checkpoint.train_seconds for checkpoint in trial.checkpoints),
                "dev": best_scores(trial),
                "chosen": trial.proposal.chosen,
            }
            for trial in trials
        ],
        "recipes": over_seeds(trials) if folder.study.search.is_ablation else None,
    }


def over_seeds(trials: list[Trial]) -> list[dict[str, Any]]:
    """Each recipe's mean and sample standard deviation over its complete trials."""
    repeats: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.state == "complete" and not trial.is_baseline:
            repeats[repr(sorted((trial.spec.recipe.flat() | {"seed": None}).items()))].append(trial)
    rows = []
    for alike in repeats.values():
        scores = [best_scores(trial) for trial in alike]
        columns = {task: [each[task] for each in scores] for task in scores[0]}
        rows.append(
            {
                "chosen": {key: value for key, value in alike[0].proposal.chosen.items() if key != "seed"},
                "seeds": len(alike),
                "dev": {
                    task: {"mean": fmean(v), "std": stdev(v) if len(v) > 1 else None}
                    for task, v in columns.items()
                },
                "seconds": fmean(
                    sum(checkpoint.train_seconds for checkpoint in trial.checkpoints) for trial in alike
                ),
            }
        )
    return rows
