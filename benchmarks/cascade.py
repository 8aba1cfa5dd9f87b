"""Score for cost, on a bank of real predictions: limits on cost, and five combiners beside all fifteen.

    OMP_NUM_THREADS=1 python benchmarks/cascade.py BANK [--studies DIR ...]

BANK is as for ensembling.py: each draw fits on 70% of the trials and 80% of dev, and is scored on the fresh
rows. For a study folder, each draw fits on 60% of dev and is scored on the rest.
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tunesemble.core.metrics import METRICS
from tunesemble.core.reliability import reliability
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import kept_checkpoints
from tunesemble.ensembling import Problem, fit_tasks
from tunesemble.ensembling.combine.answers import recentre
from tunesemble.ensembling.combine.work import Work
from tunesemble.ensembling.selection import dev_problems, with_costs

TASKS = {"sst": "accuracy", "quora": "accuracy", "sts": "pearson"}
# With the first two, predicting counts as free, so that every member sees every row.
SETTINGS: dict[str, dict[str, Any]] = {
    "all_combiners": {"combiner": "all"},
    "whole": {},
    "default": {"max_cost": None},
    "cost_2": {"max_cost": 2},
}


class Draw(NamedTuple):
    dev: Problem
    fresh: np.ndarray
    labels: np.ndarray


def from_bank(bank: Path, task: str, draws: int) -> Iterator[Draw]:
    arrays = dict(np.load(bank / f"{task}.npz"))
    trials = pd.read_csv(bank / "checkpoints.csv", index_col="checkpoint")["trial"][arrays["checkpoint"]]
    for random in map(np.random.default_rng, range(draws)):
        models = trials.isin(random.permutation(trials.unique())[: round(0.7 * trials.nunique())]).to_numpy()
        rows = random.permutation(len(arrays["dev_labels"]))[: round(0.8 * len(arrays["dev_labels"]))]
        names = list(map(str, np.flatnonzero(models)))
        dev = arrays["dev"][models][:, rows], arrays["dev_labels"][rows]
        problem = Problem(names, *dev, TASKS[task], costs=[1] * len(names))
        yield Draw(problem, arrays["fresh"][models], arrays["fresh_labels"])


def from_study(location: Path, draws: int) -> Iterator[Draw]:
    """Its first task."""
    folder = StudyFolder(location)
    problems = with_costs(folder, dev_problems(folder, kept_checkpoints(folder.trials())))
    problem = next(iter(problems.values()))
    predictions, labels = np.asarray(problem.predictions), np.asarray(problem.labels)
    for random in map(np.random.default_rng, range(draws)):
        seen, rest = np.split(random.permutation(len(labels)), [round(0.6 * len(labels))])
        dev = replace(problem, predictions=predictions[:, seen], labels=labels[seen], groups=None)
        yield Draw(dev, predictions[:, rest], labels[rest])


def measure(draw: Draw, options: dict[str, Any]) -> dict[str, float]:
    started = time.process_time()
    ensemble = fit_tasks(
        {"": draw.dev if "max_cost" in options else replace(draw.dev, costs=None)}, **options
    )[""]
    seconds, members, single = (
        time.process_time() - started,
        ensemble.members,
        ensemble.contest["best_single"],
    )
    reach = np.zeros(len(members))

    def ask(place: int, rows: np.ndarray | slice) -> np.ndarray:
        made = draw.fresh[members[place], rows]
        reach[place] = len(made) / len(draw.labels)
        return made

    combined, metric = ensemble.run(ask), METRICS[draw.dev.metric]
    score = metric.score(ensemble.scorable(combined), draw.labels)
    work = Work.read(draw.dev.costs, len(draw.fresh)).relative_to(single["index"])
    figures = {
        "fresh": score,
        "gain": score - metric.score(recentre(draw.fresh[single["index"]], single["threshold"]), draw.labels),
        "cost": work.in_turn(members) @ reach,
        "fit_cpu_seconds": seconds,
    }
    if ensemble.kind == "classification":
        figures["calibration_error"] = reliability(combined, ensemble.decide(combined), draw.labels).error
    return figures


def compare(draws: list[Draw]) -> dict[str, Any]:
    tables = {name: pd.DataFrame([measure(d, options) for d in draws]) for name, options in SETTINGS.items()}
    results: dict[str, Any] = {"draws": len(draws), "dev_rows": len(draws[0].dev.labels)}
    for name, table in tables.items():
        error = (table["fresh"] - tables["whole"]["fresh"]).sem()  # over draws, which share rows
        results[name] = table.mean().round(5).to_dict() | {"standard_error_against_whole": round(error, 5)}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bank", type=Path)
    parser.add_argument("--tasks", nargs="*", default=list(TASKS), choices=TASKS)
    parser.add_argument("--studies", nargs="*", type=Path, default=[])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "cascade.json")
    options = parser.parse_args()
    cases = {task: from_bank(options.bank, task, options.draws) for task in options.tasks}
    cases |= {study.name: from_study(study, options.draws) for study in options.studies}
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    for name, draws in cases.items():
        results[name] = compare(list(draws))
        print(name, pd.DataFrame({key: results[name][key] for key in SETTINGS}).T.to_string(), flush=True)
        options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
