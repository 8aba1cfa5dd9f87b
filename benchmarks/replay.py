"""What the sampler, the pruner and the per-task turns each earn, replayed on recorded learning curves.

    tunesemble search STUDY --out DIR --set search='{prune: false, trials: 22, sampler: random}'
    tunesemble search STUDY --out DIR --set search='{prune: false, trials: 43}'
    python benchmarks/replay.py DIR

The real proposer and pruner run, but instead of being trained, a proposal takes the nearest recorded trial
that is still unused and pays its recorded time. So the recording needs both random and guided trials. A
replay sees a random half of dev, and its greedy ensemble is scored on the other half: after all of its
trials, and at the time when the quickest variant ended.
"""

import argparse
import json
import math
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np

from tunesemble.core.config.dimensions import Choices
from tunesemble.core.metrics import METRICS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, Outcome, Trial
from tunesemble.ensembling import COMBINERS
from tunesemble.ensembling.combine.sample import Sample
from tunesemble.search.proposer import Proposer
from tunesemble.search.pruning import reason_to_prune
from tunesemble.search.sampler import Sampler
from tunesemble.search.space import Space

VARIANTS = ("all", "no_sampler", "no_inheritance", "no_pruner", "no_turns")
# A trial on other tasks stands in for a proposal only when there is no other.
OTHER_TASKS = 100


class Recording:
    def __init__(self, location: str) -> None:
        self.folder = folder = StudyFolder(location)
        self.trials = [trial for trial in folder.trials() if trial.state == "complete"]
        self.train_rows = Space.of_folder(folder).train_rows
        dev = {name: folder.examples(name, "dev") for name in folder.tasks}
        self.labels = {name: rows["label"].to_numpy() for name, rows in dev.items()}
        self.predictions = {
            (checkpoint.weights_sha256, name): read_predictions(folder, checkpoint, name, dev[name]["key"])
            for trial in self.trials
            for checkpoint in trial.checkpoints
            for name in checkpoint.scores
        }

    def seconds(self, checkpoint: Checkpoint) -> float:
        scoring = sum(each * len(self.labels[name]) for name, each in checkpoint.row_seconds.items())
        return checkpoint.train_seconds + scoring

    def outputs(self, checkpoint: Checkpoint, name: str) -> np.ndarray:
        return self.predictions[checkpoint.weights_sha256, name]

    def score(self, name: str, outputs: np.ndarray, rows: np.ndarray) -> float:
        return METRICS[self.folder.tasks[name].metric].score(outputs[rows], self.labels[name][rows])


def distance(space: Space, wanted: dict[str, Any], recorded: dict[str, Any]) -> float:
    total = 0.0
    for key in wanted.keys() & recorded.keys():
        dimension = space.dimensions[key]
        if isinstance(dimension, Choices):
            total += (wanted[key] != recorded[key]) * (OTHER_TASKS if key == "tasks" else 0.5)
        else:
            scale = math.log if dimension.log else float
            span = scale(dimension.high) - scale(dimension.low)
            total += abs(scale(wanted[key]) - scale(recorded[key])) / span
    return total


def replay(recording: Recording, variant: str, seed: int, count: int, seen: dict) -> list[Trial]:
    """A checkpoint's `created` is the time spent on training and scoring up to it."""
    sampler = "random" if variant == "no_sampler" else "tpe"
    study = recording.folder.study
    search = study.search.model_copy(update={"sampler": sampler, "seed": 1000 * seed, "trials": count})
    space = Space(study.model_copy(update={"search": search}), recording.folder.tasks, recording.train_rows)
    proposer, unused, trials, clock = Proposer(space), list(recording.trials), [], 0.0
    if variant == "no_turns":
        proposer.sampler.turns = [None]
    with patch(f"{Sampler.__module__}.INHERITED_SHARE", 0) if variant == "no_inheritance" else nullcontext():
        while unused and (proposal := proposer.next(trials)):
            nearest = min(unused, key=lambda trial: distance(space, proposal.chosen, trial.proposal.chosen))
            unused.remove(nearest)
            trials.append(trial := Trial(proposal.model_copy(update={"spec": nearest.spec})))
            for checkpoint in nearest.checkpoints:
                clock += recording.seconds(checkpoint)
                scores = {
                    n: recording.score(n, recording.outputs(checkpoint, n), seen[n])
                    for n in checkpoint.scores
                }
                trial.checkpoints.append(checkpoint.model_copy(update={"scores": scores, "created": clock}))
                if variant != "no_pruner" and reason_to_prune(trial, trials):
                    trial.outcome = Outcome(state="pruned")
                    break
            trial.outcome = trial.outcome or Outcome(state="complete")
    return trials


def unseen_score(recording: Recording, made: list[Checkpoint], name: str, seen: np.ndarray) -> float:
    outputs = np.stack(
        [recording.outputs(checkpoint, name) for checkpoint in made if name in checkpoint.scores]
    )
    metric = METRICS[recording.folder.tasks[name].metric]
    sample = Sample(outputs[:, seen], recording.labels[name][seen], metric, np.arange(seen.sum()), 0)
    return metric.sign * recording.score(name, COMBINERS["greedy"].fit(sample, 5).apply(outputs), ~seen)


def compare(recording: Recording, seed: int, count: int) -> dict[str, dict[str, float]]:
    """Each variant's figures, on the same halves of dev."""
    random = np.random.default_rng(seed)
    seen = {name: random.random(len(labels)) < 0.5 for name, labels in recording.labels.items()}
    made = {
        variant: [c for trial in replay(recording, variant, seed, count, seen) for c in trial.checkpoints]
        for variant in VARIANTS
    }
    quickest = min(checkpoints[-1].created for checkpoints in made.values())

    def mean_score(checkpoints: list[Checkpoint]) -> float:
        return fmean(unseen_score(recording, checkpoints, name, rows) for name, rows in seen.items())

    return {
        variant: {
            "seconds": checkpoints[-1].created,
            "score": mean_score(checkpoints),
            "score_at_equal_time": mean_score([c for c in checkpoints if c.created <= quickest]),
        }
        for variant, checkpoints in made.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--trials", type=int, default=16, help="in each replay")
    parser.add_argument("--replays", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "replay.json")
    options = parser.parse_args()

    recording = Recording(options.folder)
    runs = [compare(recording, seed, options.trials) for seed in range(options.replays)]
    results: dict[str, Any] = {
        "recorded_trials": len(recording.trials),
        "trials": options.trials,
        "replays": len(runs),
    }
    for variant in VARIANTS:
        results[variant] = {}
        for figure in runs[0][variant]:
            own, whole = (np.array([run[name][figure] for run in runs]) for name in (variant, "all"))
            results[variant][figure] = {
                "mean": round(own.mean(), 4),
                "change": round((own - whole).mean(), 4),
                "standard_error": round((own - whole).std(ddof=1) / len(runs) ** 0.5, 4),
            }
        print(variant, json.dumps(results[variant]))
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
