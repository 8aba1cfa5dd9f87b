"""Expected calibration error on fresh rows, before and after calibration.

    python benchmarks/calibration.py BANK

BANK is that of ensembling.py. Its probabilities are also made too flat and too sharp, by a power. A simulated
task adds many classes. Each figure is the mean of several draws of the models and the dev rows.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from tunesemble.core.reliability import reliability
from tunesemble.ensembling import fit

DRAWS, MODELS = 4, 6
POWERS = {"as is": 1.0, "too flat": 0.1, "too sharp": 5.0}
Task = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # dev, its labels, fresh, its labels


def simulated(classes: int, rows: int = 3000, dev: int = 500) -> Task:
    random = np.random.default_rng(0)
    labels, signal = random.integers(classes, size=rows), random.normal(size=(rows, classes))
    signal[np.arange(rows), labels] += np.sqrt(2 * np.log(classes)) + random.normal(size=rows)
    models = softmax(2 * signal + random.normal(size=(MODELS, rows, classes)), axis=-1).astype(np.float32)
    return models[:, :dev], labels[:dev], models[:, dev:], labels[dev:]


def errors(task: Task, power: float, rows: int | None, **options: str) -> list[float]:
    dev, dev_labels, fresh, fresh_labels = task
    found = []
    for random in map(np.random.default_rng, range(DRAWS)):
        models, some = random.permutation(len(dev))[:MODELS], random.permutation(len(dev_labels))[:rows]
        seen, new = (softmax(power * np.log(each[models] + 1e-30), axis=-1) for each in (dev[:, some], fresh))
        after = fit(seen, dev_labels[some], max_members=3, **options)
        before = replace(after, calibration=None)
        decisions = before.predict(new)
        assert (after.predict(new) == decisions).all()
        found.append(
            [reliability(e.predict_proba(new), decisions, fresh_labels).error for e in (before, after)]
        )
    return np.mean(found, axis=0).round(3).tolist()


def cases(bank: Path) -> Iterator[tuple[str, list[float]]]:
    keys = ("dev", "dev_labels", "fresh", "fresh_labels")
    tasks = {name: tuple(np.load(bank / f"{name}.npz")[key] for key in keys) for name in ("sst", "quora")}
    for name, task in (tasks | {"77 classes": simulated(77)}).items():
        for title, power in POWERS.items():
            yield f"{name}, {title}", errors(task, power, None)
            yield f"{name}, {title}, 50 dev rows", errors(task, power, 50)
        yield f"{name}, vote", errors(task, 1, None, combiner="majority_vote")
    yield "quora, threshold", errors(tasks["quora"], 1, None, metric="macro_f1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bank", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "calibration.json")
    options, results = parser.parse_args(), {}
    for case, (before, after) in cases(options.bank):
        results[case] = {"before": before, "after": after}
        print(case, before, after, flush=True)
    options.out.write_text(json.dumps(results, indent=1) + "\n")
