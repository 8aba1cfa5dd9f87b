"""Training and prediction speed and peak memory, beside transformers. Runs without Ray, Optuna and MLflow.

    python benchmarks/throughput.py examples/cs224n.yaml --encoder NAME --steps 40

Each contender has a process of its own and trains the same recipe on the best device. After a warm-up
they take turns, so that a change in the machine's speed falls on all alike. Prediction is from raw text, on
dev. With `--steps 0` every contender trains the whole recipe, and its dev scores are reported too.
"""

import argparse
import json
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from tunesemble.core.dataset import Dataset, prepare
from tunesemble.core.hardware import best_device
from tunesemble.core.metrics import METRICS
from tunesemble.core.records import ModelSpec
from tunesemble.core.study_file import load_study

TURNS = 6
PEERS = {
    "peer": {},
    "peer_eager_attention": {"attention": "eager"},
    "peer_compiled": {"compiled": True},
    "default_transformers": {"half": False, "grouped": False},
}

Predict = Callable[[int, pd.DataFrame], np.ndarray]
# (steps in the whole recipe, a step that returns its number of examples, what makes the predictor)
Contender = tuple[int, Callable[[], int], Callable[[], Predict]]


def ours(spec: ModelSpec, dataset: Dataset) -> Contender:
    from tunesemble.core.inference import load_model, pool_all, predict_pooled
    from tunesemble.core.pretrained import find_pretrained
    from tunesemble.core.tokens import Encoded, load_vocabulary
    from tunesemble.core.training import Trainer

    pretrained = find_pretrained(spec.recipe.encoder)
    vocabulary = load_vocabulary(pretrained.tokenizer_json)

    def sides(examples: pd.DataFrame) -> list:
        return vocabulary.sequences(vocabulary.tokenise(examples), spec.recipe.pairs, spec.recipe.max_length)

    splits = [dataset.tasks[task.name].train for task in spec.tasks]
    trainer = Trainer(
        spec, pretrained, [Encoded(sides(s), s["label"].to_numpy()) for s in splits], best_device()
    )

    def step() -> int:
        trainer.step()
        return sum(len(rows) for _, rows in trainer.plan[trainer.steps_done - 1])

    def predictor() -> Predict:
        model = load_model(spec, trainer.learner.stored_weights(), best_device())
        return lambda place, examples: predict_pooled(model, place, pool_all(model, place, sides(examples)))

    return len(trainer.plan), step, predictor


def stock(spec: ModelSpec, dataset: Dataset, name: str) -> Contender:
    import peer

    tokenizer = peer.AutoTokenizer.from_pretrained(spec.recipe.encoder)

    def sides(examples: pd.DataFrame) -> peer.Sides:
        return peer.tokenise(tokenizer, examples, spec.recipe.pairs, spec.recipe.max_length)

    splits = [dataset.tasks[task.name].train for task in spec.tasks]
    trainer = peer.PeerTrainer(
        spec, [(sides(s), s["label"].to_numpy()) for s in splits], best_device(), peer.Setup(**PEERS[name])
    )

    def predictor() -> Predict:
        model = trainer.for_serving()
        return lambda place, examples: model.predict(place, sides(examples))

    return len(trainer.plan), trainer.step, predictor


def now() -> float:
    if best_device().type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    if best_device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Runner:
    """One contender, in its own process."""

    current: "Runner"

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        study, _ = load_study(options.study, [*options.set, f"recipe.encoder={options.encoder}"])
        dataset = prepare(study.tasks, study.split)
        self.spec = spec = ModelSpec.of(
            study.fixed, {task: data.task for task, data in dataset.tasks.items()}
        )
        planned, self.step, self.predictor = (
            ours(spec, dataset) if name == "ours" else stock(spec, dataset, name)
        )
        self.devs, self.rows = [dataset.tasks[task.name].dev for task in spec.tasks], options.rows
        self.stretch = (options.steps or planned) // TURNS
        for _ in range(max(2, self.stretch) if options.steps else planned % TURNS):
            self.step()
        Runner.current = self

    def train(self) -> int:
        return sum(self.step() for _ in range(self.stretch))

    def serve(self) -> int:
        self.predict_rows = self.predictor()
        return self.predict()

    def predict(self) -> int:
        return sum(len(self.predict_rows(place, dev[: self.rows])) for place, dev in enumerate(self.devs))

    def dev_scores(self) -> dict[str, float]:
        return {
            task.name: METRICS[task.metric].score(self.predict_rows(place, dev), dev["label"].to_numpy())
            for place, (task, dev) in enumerate(zip(self.spec.tasks, self.devs, strict=True))
        }


def timed(work: str) -> tuple[Any, float]:
    started = now()
    return getattr(Runner.current, work)(), now() - started


def rates(pools: dict[str, ProcessPoolExecutor], work: str, turns: int) -> dict[str, dict[str, float]]:
    taken = [{name: pool.submit(timed, work).result() for name, pool in pools.items()} for _ in range(turns)]
    results = {}
    for name in pools:
        counts, seconds = np.array([turn[name] for turn in taken]).T
        each = counts / seconds
        results[name] = {"mean": counts.sum() / seconds.sum(), "low": each.min(), "high": each.max()}
    return results


def measure(options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), Runner, (name, options)))
            for name in ("ours", *options.peers)
        }
        for pool in pools.values():
            pool.submit(now).result()  # Each warms up alone.
        train = rates(pools, "train", TURNS)
        rates(pools, "serve", 1)
        predict = rates(pools, "predict", TURNS // 2)
        return {
            name: {
                "train": train[name],
                "predict": predict[name],
                "peak_bytes": pool.submit(peak_bytes).result(),
                **({} if options.steps else {"dev": pool.submit(timed, "dev_scores").result()[0]}),
            }
            for name, pool in pools.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--encoder", required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rows", type=int, default=800, help="dev rows of each task to predict")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=[name for name in PEERS if name != "peer_compiled"]
    )
    parser.add_argument("--label", help="the key of this run in the results; by default the encoder")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "throughput.json")
    options = parser.parse_args()

    device = best_device()
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{platform.machine()} {device.type}"
    )
    run: dict[str, Any] = {
        "device": hardware,
        "threads": torch.get_num_threads(),
        "steps": options.steps,
        "set": options.set,
    }
    run |= json.loads(json.dumps(measure(options)), parse_float=lambda text: round(float(text), 4))
    for name in ("ours", *options.peers):
        print(name, run[name])
    if tuned := [run[name] for name in options.peers if name != "default_transformers"]:
        run["ratio_to_best_peer"] = {
            work: round(run["ours"][work]["mean"] / max(peer[work]["mean"] for peer in tuned), 2)
            for work in ("train", "predict")
        }
        print(run["ratio_to_best_peer"])
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    options.out.write_text(json.dumps(results | {options.label or options.encoder: run}, indent=1) + "\n")


if __name__ == "__main__":
    main()
