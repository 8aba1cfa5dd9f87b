"""What each method costs: its step time as a multiple of the plain step's, and its peak memory.

    python benchmarks/step_cost.py examples/cs224n.yaml sentence-transformers/all-MiniLM-L6-v2

All take turns on the same batches. They go over those batches twice and only the second time counts, since
the first builds kernels for every new shape.
"""

import argparse
import json
import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from turns import device_name, started

from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.data.tokens import Encoded, Tokenizer
from tunesemble.core.hardware import best_device, compute_dtype
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.trainer import Trainer

# name: (changes to the recipe, the most that it may cost in plain steps)
METHODS: dict[str, tuple[dict[str, Any], float | None]] = {
    "plain": ({}, None),
    "bregman_euclidean": ({"bregman.ratio": 0.01, "bregman.form": "euclidean"}, 1.3),
    "bregman_kl": ({"bregman.ratio": 1e4, "bregman.form": "kl"}, 1.3),
    "bregman_outputs": ({"bregman.ratio": 1}, 1.5),
    "gem": ({"surgery": "gem"}, 1.4),
    "perturbation": ({"perturbation.lambda": 1}, 2.3),
    "smart": ({"smart.lambda": 1}, 2.8),
    "pcgrad": ({"surgery": "pcgrad"}, None),
    "pal": ({"adapter": "pal"}, None),
}


class Runner:
    def __init__(self, spec: ModelSpec, data: list[Encoded]) -> None:
        self.trainer = Trainer(
            spec, initial_weights(spec, find_pretrained(spec.recipe.encoder)), data, best_device()
        )
        self.steps = len(spec.tasks) // len(self.trainer.plan[0])

    def train(self, turn: int) -> None:
        """One batch of every task, which for PCGrad is a single step."""
        self.trainer.steps_done = turn * self.steps % len(self.trainer.plan)
        for _ in range(self.steps):
            self.trainer.step()


def load(study_file: Path, encoder: str, methods: list[str]) -> tuple[dict[str, ModelSpec], list[Encoded]]:
    study, _ = load_study(study_file)
    dataset = prepare(study.tasks, study.split).tasks
    tasks = {name: own.task for name, own in dataset.items()}
    # Round robin gives PCGrad the same batches as the others, and GEM a new task at every step.
    recipe = study.fixed.with_values({"encoder": encoder, "sampling": "round_robin"})
    specs = {name: ModelSpec.of(recipe.with_values(METHODS[name][0]), tasks) for name in methods}
    tokenizer, plain = Tokenizer(find_pretrained(encoder).tokenizer_json), specs["plain"]
    data = []
    for task in plain.tasks:
        train = dataset[task.name].train
        sides = tokenizer.sequences(tokenizer.tokenise(train), recipe.pairs, plain.recipe.max_length)
        data.append(Encoded(sides, train["label"].to_numpy()))
    return specs, data


def measure(specs: dict[str, ModelSpec], data: list[Encoded], turns: int, clock: str) -> dict[str, Any]:
    with started({name: partial(Runner, spec, data) for name, spec in specs.items()}) as methods:
        taken = [methods.in_turn("train", turn) for turn in 2 * list(range(turns))][turns:]
        peaks = methods.peak_bytes().values()
    # [turns, methods], the plain step first
    seconds = np.array([[getattr(timed, clock) for timed in turn.values()] for turn in taken])
    results = {}
    for name, own, peak in zip(specs, seconds.T, peaks, strict=True):
        multiple, limit = float(own.sum() / seconds[:, 0].sum()), METHODS[name][1]
        results[name] = {
            "milliseconds": round(1000 * own.mean() / len(data), 1),
            "multiple": round(multiple, 2),
            "range_over_turns": np.quantile(own / seconds[:, 0], [0, 1]).round(2).tolist(),
            "limit": limit,
            "within_limit": None if limit is None else multiple <= limit,
            "peak_megabytes": round(peak / 1e6),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("encoder", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=18, help="timed batches for each method")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, help="fewer need less memory"
    )
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    parser.add_argument("--out", type=Path, help="by default results/step_cost-ENCODER.json")
    options = parser.parse_args()

    specs, data = load(options.study, options.encoder, list(dict.fromkeys(["plain", *options.methods])))
    turns, recipe, device = max(1, options.steps // len(data)), specs["plain"].recipe, best_device()
    results = measure(specs, data, turns, options.clock)
    setup = {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "device": device_name(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "precision": str(compute_dtype(recipe.precision, device)).removeprefix("torch."),
        "study": options.study.name,
        "encoder": options.encoder,
        "batch_size": recipe.batch_size,
        "steps": turns * len(data),
        "clock": options.clock,
    }
    out = options.out or Path(__file__).parent / "results" / f"step_cost-{Path(options.encoder).name}.json"
    out.write_text(json.dumps({"setup": setup, "methods": results}, indent=1) + "\n")
    print(f"{'method':20}{'ms':>8}{'multiple':>10}{'limit':>7}{'peak MB':>9}")
    for name, row in results.items():
        print(
            f"{name:20}{row['milliseconds']:8}{row['multiple']:10.2f}{row['limit'] or '':>7}"
            f"{row['peak_megabytes']:9}{'  over the limit' if row['within_limit'] is False else ''}"
        )


if __name__ == "__main__":
    main()
