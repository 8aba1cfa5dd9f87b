"""Ensembling beside AutoGluon's ensemble selection: quality on a bank of real predictions, speed, and scale.

    make build/peer/bin/python
    OMP_NUM_THREADS=1 build/peer/bin/python benchmarks/ensembling.py BANK

BANK holds checkpoints.csv (checkpoint, trial) and, for each task, TASK.npz with `checkpoint`, `dev`,
`dev_labels`, `fresh` and `fresh_labels`.
"""

import argparse
import csv
import json
import os
import platform
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from tunesemble.core.metrics import METRICS
from tunesemble.ensembling import COMBINERS, fit
from tunesemble.ensembling.combine.blend import softmax
from tunesemble.ensembling.combine.greedy import ROUNDS
from tunesemble.ensembling.combine.sample import Sample

TASKS = {"sst": "accuracy", "quora": "accuracy", "sts": "pearson"}
PEER_METRICS = {
    "macro_f1": "f1_macro",
    "matthews": "mcc",
    "pearson": "pearsonr",
    "spearman": "spearmanr",
    "rmse": "root_mean_squared_error",
}


def peer_weights(predictions: np.ndarray, labels: np.ndarray, metric: str) -> np.ndarray:
    """AutoGluon's selection at its default of 25 rounds, with no limit on members."""
    from autogluon.core.metrics import get_metric
    from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection

    problem = "regression" if predictions.ndim == 2 else "multiclass"
    if predictions.shape[2:] == (2,):
        problem, predictions = "binary", np.ascontiguousarray(predictions[..., 1])
    scorer = get_metric(PEER_METRICS.get(metric, metric), problem)
    return EnsembleSelection(ROUNDS, problem, scorer).fit(list(predictions), labels).weights_


def quality(bank: Path, draws: int) -> dict[str, Any]:
    """Each draw fits on 70% of the trials and 80% of dev, and scores on all the fresh rows."""
    with (bank / "checkpoints.csv").open() as file:
        trial_of = {int(row["checkpoint"]): int(row["trial"]) for row in csv.DictReader(file)}
    results = {}
    for task, metric in TASKS.items():
        arrays = dict(np.load(bank / f"{task}.npz"))
        trials = np.array([trial_of[checkpoint] for checkpoint in arrays["checkpoint"]])
        outcomes, winners = zip(
            *(one_draw(arrays, trials, metric, seed) for seed in range(draws)), strict=True
        )
        results[task] = {"winners": dict(Counter(winners))}
        for name in outcomes[0]:
            fresh, members = np.transpose([outcome[name] for outcome in outcomes])
            gains = fresh - [outcome["best_single"][0] for outcome in outcomes]
            results[task][name] = {
                "fresh": fresh.mean(),
                "gain": gains.mean(),
                "gain_standard_error": gains.std(ddof=1) / np.sqrt(draws),  # over draws; the rows are fixed
                "members": members.mean(),
            }
    return results


def one_draw(
    arrays: dict[str, np.ndarray], trials: np.ndarray, metric: str, seed: int
) -> tuple[dict[str, tuple[float, int]], str]:
    random = np.random.default_rng(seed)

    def share(items: np.ndarray, fraction: float) -> np.ndarray:
        return np.sort(random.choice(items, round(fraction * len(items)), replace=False))

    models = np.isin(trials, share(np.unique(trials), 0.7))
    rows = share(np.arange(len(arrays["dev_labels"])), 0.8)
    dev, labels, fresh = arrays["dev"][models][:, rows], arrays["dev_labels"][rows], arrays["fresh"][models]
    score = partial(METRICS[metric].score, labels=arrays["fresh_labels"])

    ensemble = fit(dev, labels, metric, combiner="all")
    outcome = {
        "best_single": (score(fresh[ensemble.contest["best_single"]["index"]]), 1),
        "default": (score(ensemble.combine(fresh[ensemble.members])), len(ensemble.members)),
    }
    for name, peer_metric in (
        ("autogluon", metric),
        ("autogluon_smooth", "log_loss" if dev.ndim == 3 else "rmse"),
    ):
        weights = peer_weights(dev, labels, peer_metric)
        outcome[name] = score(np.tensordot(weights, fresh, 1)), np.count_nonzero(weights)
    return outcome, ensemble.combiner


def synthetic(models: int, rows: int, classes: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Models that see the same signal through noise of their own."""
    random = np.random.default_rng(0)
    signal = random.normal(size=(rows, classes) if classes else rows)
    predictions = np.empty((models, *signal.shape), np.float32)
    for model in range(models):
        seen = signal + random.uniform(0.5, 1.5) * random.normal(size=signal.shape)
        predictions[model] = softmax(seen) if classes else seen
    if classes:
        return predictions, (signal + random.gumbel(size=signal.shape)).argmax(1)
    return predictions, signal + random.normal(size=rows)


def timed(work: Callable[[], object], repeats: int) -> dict[str, float]:
    """The best of `repeats`."""
    wall, cpu = [], []
    for _ in range(repeats):
        started, used = time.perf_counter(), time.process_time()
        work()
        wall.append(time.perf_counter() - started)
        cpu.append(time.process_time() - used)
    return {"seconds": min(wall), "cpu_seconds": min(cpu)}


def unlimited_greedy(predictions: np.ndarray, labels: np.ndarray, metric: str) -> None:
    sample = Sample(predictions, labels, METRICS[metric], np.arange(len(labels)))
    COMBINERS["greedy_metric"].fit(sample, sample.models)


def speed() -> dict[str, Any]:
    """The same work on both sides: 25 rounds on the metric itself, all 200 models tried in every round."""
    results = {}
    for name, metric in METRICS.items():
        if metric.kind == "multilabel":  # The peer has no such problem type.
            continue
        for classes in [None] if metric.kind == "regression" else [2] if metric.two_classes_only else [5, 2]:
            problem = (*synthetic(200, 1101, classes), name)
            ours, peer = (
                timed(partial(unlimited_greedy, *problem), 3),
                timed(partial(peer_weights, *problem), 3),
            )
            ratio = peer["cpu_seconds"] / ours["cpu_seconds"]
            case = f"{name}, {classes} classes" if classes else name
            results[case] = {"ours": ours, "autogluon": peer, "times_faster": ratio}
    return results


def large_contest(metric: str) -> dict[str, float]:
    result = timed(partial(fit, *synthetic(500, 20_000, 5), metric, combiner="all"), 1)
    unit = 1 if sys.platform == "darwin" else 1024
    return {**result, "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def scale() -> dict[str, Any]:
    """The whole contest on 500 x 20,000 x 5. Each has a new process, so that the peak memory is its own."""
    metrics = ["accuracy", "macro_f1", "log_loss"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return dict(zip(metrics, pool.map(large_contest, metrics), strict=True))


def noise() -> dict[str, Any]:
    """Accuracy of 300 models that guess on 200 rows of two classes, as a mean of 100 seeds. Chance is 0.5."""
    randoms = map(np.random.default_rng, range(100))
    contests = [
        fit(each.random((300, 200)), each.integers(2, size=200), combiner="all").contest for each in randoms
    ]
    return {
        "greedy_in_sample": np.mean([contest["table"][0]["in_sample"] for contest in contests]),
        "greedy_out_of_fold": np.mean([contest["table"][0]["out_of_fold"] for contest in contests]),
        "dev": np.mean([contest["dev"]["score"] for contest in contests]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bank", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["scale", "quality", "speed", "noise"])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "ensembling.json")
    options = parser.parse_args()
    parts = {
        "scale": scale,
        "quality": partial(quality, options.bank, options.draws),
        "speed": speed,
        "noise": noise,
    }

    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    results["setup"] = {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "threads": os.environ.get("OMP_NUM_THREADS"),
        **{package: version(package) for package in ("numpy", "autogluon.core")},
    }
    for part in options.parts or parts:
        results[part] = json.loads(json.dumps(parts[part]()), parse_float=lambda text: round(float(text), 5))
        for case, figures in results[part].items():
            print(part, case, figures, flush=True)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
