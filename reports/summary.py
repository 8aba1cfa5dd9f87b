"""summary.json: a finished run in figures."""

import time
from typing import Any

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import first_baseline
from tunesemble.reports.status import count_trials

SUMMARY = "summary.json"


def summarise(folder: StudyFolder, selection: dict[str, Any], holdout: dict[str, Any]) -> dict[str, Any]:
    """`holdout` has the scores of an opening by task; a task without any is absent from it."""
    trials = folder.trials()
    tasks = {}
    for name, entry in selection["tasks"].items():
        contest, opened = entry["contest"], holdout.get(name, {})
        single, first = contest["best_single"], first_baseline(trials, folder.tasks[name])
        assert first is not None
        tasks[name] = {
            "metric": folder.tasks[name].metric,
            "combiner": contest["winner"],
            "members": len(entry["members"]),
            "weights": dict(zip(entry["members"], entry["weights"], strict=True)),
            "dev": contest["dev"]["score"],
            "dev_interval": {key: contest["dev"][key] for key in ("low", "high")},
            "dev_optimism": contest["optimism"],
            "holdout": opened.get("holdout"),
            "dropped": [d for d in folder.manifest["data"][name]["dropped"] if d["split"] != "train"],
            "best_single": _baseline(single["name"], single["score"], opened.get("best_single"))
            | {"dev_gain": contest["gain"]},
            "first_trial": _baseline(first.name, first.scores[name], opened.get("first_trial")),
        }
    return {
        "name": folder.study.name,
        "digest": selection["digest"],
        "created": time.time(),
        "trials": count_trials(trials),
        "unfinished_trials": sum(trial.outcome is None for trial in trials),
        "holdout_openings": len(folder.openings()),
        "tasks": tasks,
    }


def _baseline(checkpoint: str, dev: float, opened: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "checkpoint": checkpoint,
        "dev": dev,
        "holdout": opened and opened["score"],
        "holdout_interval": opened and {key: opened[key] for key in ("low", "high")},
        "holdout_gain": opened and opened["gain"],
    }
