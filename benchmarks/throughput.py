"""Training and prediction speed and peak memory, beside transformers. Runs without Ray, Optuna and MLflow.

    python benchmarks/throughput.py examples/cs224n.yaml --encoder NAME --steps 40

Each contender trains the same recipe on the best device. After a warm-up they take turns. Prediction is from
raw text, on dev. With `--steps 0` every contender trains the whole recipe, and dev scores are reported too.
The ratio is to the fastest peer. time_to_score.py compares what they learn in equal time.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from turns import Timed, device_name, started

from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import Dataset, prepare
from tunesemble.core.hardware import best_device
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import ModelSpec

TURNS = 6
PEERS = {
    "peer": {},
    "peer_random_batches": {"grouped": False},
    "peer_eager_attention": {"attention": "eager"},
    "peer_compiled": {"compiled": True},
    "default_transformers": {"half": False, "grouped": False},
}
TUNED_PEERS = [name for name in PEERS if name != "default_transformers"]

Predict = Callable[[int, pd.DataFrame], np.ndarray]
# (steps in the whole recipe, a step that returns its number of examples, what makes the predictor)
Contender = tuple[int, Callable[[], int], Callable[[], Predict]]


@dataclass(frozen=True)
class Work:
    study: str
    encoder: str
    steps: int
    rows: int
    changes: list[str]


def ours(spec: ModelSpec, dataset: Dataset) -> Contender:
    from tunesemble.core.data.tokens import Encoded, load_tokenizer
    from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
    from tunesemble.core.models.model import initial_weights
    from tunesemble.core.models.pretrained import find_pretrained
    from tunesemble.core.training.trainer import Trainer

    pretrained = find_pretrained(spec.recipe.encoder)
    tokenizer = load_tokenizer(pretrained.tokenizer_json)

    def sides(examples: pd.DataFrame) -> list:
        return tokenizer.sequences(tokenizer.tokenise(examples), spec.recipe.pairs, spec.recipe.max_length)

    splits = [dataset.tasks[task.name].train for task in spec.tasks]
    trainer = Trainer(
        spec,
        initial_weights(spec, pretrained),
        [Encoded(sides(s), s["label"].to_numpy()) for s in splits],
        best_device(),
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


class Runner:
    def __init__(self, name: str, work: Work) -> None:
        study, _ = load_study(work.study, [*work.changes, f"recipe.encoder={work.encoder}"])
        dataset = prepare(study.tasks, study.split)
        self.spec = spec = ModelSpec.of(study.fixed, dataset.definitions)
        planned, self.step, self.predictor = (
            ours(spec, dataset) if name == "ours" else stock(spec, dataset, name)
        )
        self.devs, self.rows = [dataset.tasks[task.name].dev for task in spec.tasks], work.rows
        self.stretch = (work.steps or planned) // TURNS
        self.first_steps = max(2, self.stretch) if work.steps else planned % TURNS

    def warm_up(self) -> int:
        return sum(self.step() for _ in range(self.first_steps))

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


def rate(turns: list[Timed]) -> dict[str, float]:
    counts, seconds, _ = np.array(turns).T
    each = counts / seconds
    return {"mean": counts.sum() / seconds.sum(), "low": each.min(), "high": each.max()}


def measure(work: Work, names: list[str]) -> dict[str, Any]:
    with started({name: partial(Runner, name, work) for name in names}, together=True) as contenders:
        warm_ups = contenders.in_turn("warm_up")
        train = [contenders.in_turn("train") for _ in range(TURNS)]
        contenders.in_turn("serve")
        predict = [contenders.in_turn("predict") for _ in range(TURNS // 2)]
        peaks = contenders.peak_bytes()
        dev = {} if work.steps else contenders.in_turn("dev_scores")
    return {
        name: {
            "train": rate([turn[name] for turn in train]),
            "predict": rate([turn[name] for turn in predict]),
            "peak_bytes": peaks[name],
            "warm_up_seconds": warm_ups[name].wall,
            "train_with_warm_up": rate([turn[name] for turn in (warm_ups, *train)])["mean"],
            **({"dev": dev[name].result} if dev else {}),
        }
        for name in names
    }


def measure_shared(work: Work, name: str, counts: list[int]) -> dict[int, float]:
    """The total training rate of each number of processes on one device, after their warm-up."""
    builders = {str(number): partial(Runner, name, work) for number in range(max(counts))}
    with started(builders, together=True) as sharers:
        sharers.at_once("warm_up")
        return {
            count: rate([sharers.at_once("train", count) for _ in range(TURNS // 2)])["mean"]
            for count in counts
        }


def as_json(results: dict[str, Any]) -> str:
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 4))
    return json.dumps(rounded, indent=1) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--encoder", required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rows", type=int, default=800, help="dev rows of each task to predict")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=["peer", "peer_random_batches", "peer_eager_attention"]
    )
    parser.add_argument("--label", help="the key of this run in the results; by default the encoder")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "throughput.json")
    options = parser.parse_args()

    run: dict[str, Any] = {
        "device": device_name(),
        "threads": torch.get_num_threads(),
        "steps": options.steps,
        "set": options.set,
    }
    work = Work(options.study, options.encoder, options.steps, options.rows, options.set)
    run |= measure(work, ["ours", *options.peers])
    if tuned := [run[name] for name in options.peers if name in TUNED_PEERS]:
        run["ratio_to_best_peer"] = {
            kind: round(run["ours"][kind]["mean"] / max(peer[kind]["mean"] for peer in tuned), 2)
            for kind in ("train", "predict")
        }
    print(as_json(run))
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    options.out.write_text(as_json(results | {options.label or options.encoder: run}))


if __name__ == "__main__":
    main()
