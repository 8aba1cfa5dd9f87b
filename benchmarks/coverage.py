"""How often the 95% intervals cover the truth, for each metric, in simulation.

OMP_NUM_THREADS=1 python benchmarks/coverage.py
"""

import argparse
import json
from pathlib import Path

import numpy as np

from tunesemble.core.intervals import interval, paired_interval
from tunesemble.core.metrics import METRICS, Metric
from tunesemble.core.probabilities import sigmoid
from tunesemble.ensembling.combine.blend import softmax

POPULATION = 2_000_000  # rows on which the true scores are measured
# name: (groups, rows in each)
DESIGNS = {"100 rows": (100, 1), "850 rows": (850, 1), "100 groups of 8": (100, 8)}


def draw(random: np.random.Generator, metric: Metric, groups: int, size: int) -> tuple[np.ndarray, ...]:
    """A model, a weaker one and the labels. Rows of one group share half their variance."""
    width = () if metric.kind == "regression" else (2,) if metric.two_classes_only else (3,)

    def noise() -> np.ndarray:
        shared = random.normal(size=(groups, *width)).repeat(size, axis=0)
        return (shared + random.normal(size=shared.shape)) / np.sqrt(2)

    signal = 1.5 * noise()
    model, weaker, truth = signal + 0.5 * noise(), signal + noise(), signal + noise()
    if not width:
        return model, weaker, truth
    prior = -np.arange(width[0]) * 0.7  # unequal classes
    if metric.kind == "multilabel":
        return sigmoid(model + prior), sigmoid(weaker + prior), truth + prior > 0
    return softmax(model + prior), softmax(weaker + prior), (truth + prior).argmax(1)


def coverage(metric: Metric, repeats: int) -> dict[str, dict[str, float]]:
    random = np.random.default_rng(0)
    model, weaker, labels = draw(random, metric, POPULATION, 1)
    score = metric.score(model, labels)
    gain = metric.sign * (score - metric.score(weaker, labels))
    results = {}
    for design, (count, size) in DESIGNS.items():
        groups, covered = np.arange(count).repeat(size), []
        for _ in range(repeats):
            model, weaker, labels = draw(random, metric, count, size)
            alone = interval(metric.name, model, labels, groups)
            paired = paired_interval(metric.name, model, weaker, labels, groups)
            covered.append([alone.low <= score <= alone.high, paired.low <= gain <= paired.high])
        results[design] = dict(zip(("score", "gain"), np.mean(covered, axis=0).tolist(), strict=True))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "coverage.json")
    options = parser.parse_args()
    results: dict[str, object] = {"repeats": options.repeats}
    for name, metric in METRICS.items():
        results[name] = coverage(metric, options.repeats)
        print(name, results[name], flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
