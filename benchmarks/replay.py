"""What the sampler, the pruner and the per-task turns each earn, replayed on recorded learning curves.

    tunesemble search STUDY --out DIR --set search.sampler=random --set search.prune=false
    python benchmarks/replay.py DIR

The real proposer and pruner run, but instead of being trained, a proposal takes the nearest recorded trial
that is still unused and pays its recorded time. Each replay has a share of the recorded time. It sees a
random half of dev, and its greedy ensemble is scored on the other half.
"""

import argparse
import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tunesemble.core.dimensions import Choices
from tunesemble.core.folder import StudyFolder
from tunesemble.core.metrics import METRICS
from tunesemble.core.predictions import read_predictions
from tunesemble.core.records import Checkpoint, Outcome, Trial
from tunesemble.ensembling import COMBINERS
from tunesemble.ensembling.sample import Sample
from tunesemble.search.proposer import Proposer
from tunesemble.search.pruning import reason_to_prune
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


def replay(recording: Recording, variant: str, seed: int, seconds: float, seen: dict) -> list[Trial]:
    sampler = "random" if variant == "no_sampler" else "tpe"
    study = recording.folder.study
    search = study.search.model_copy(
        update={"sampler": sampler, "seed": 1000 * seed, "trials": None, "time": 1}
    )
    space = Space(study.model_copy(update={"search": search}), recording.folder.tasks, recording.train_rows)
    proposer, unused, trials, clock = Proposer(space), list(recording.trials), [], 0.0
    if variant == "no_inheritance":
        proposer.sampler.inherited_share = 0
    if variant == "no_turns":
        proposer.sampler.turns = [None]
    while unused and (proposal := proposer.next(trials)):
        nearest = min(unused, key=lambda trial: distance(space, proposal.chosen, trial.proposal.chosen))
        unused.remove(nearest)
        trials.append(trial := Trial(proposal.model_copy(update={"spec": nearest.spec})))
        for checkpoint in nearest.checkpoints:
            if (clock := clock + recording.seconds(checkpoint)) > seconds:
                return trials
            scores = {
                n: recording.score(n, recording.outputs(checkpoint, n), seen[n]) for n in checkpoint.scores
            }
            trial.checkpoints.append(checkpoint.model_copy(update={"scores": scores, "created": clock}))
            if variant != "no_pruner" and reason_to_prune(trial, trials):
                trial.outcome = Outcome(state="pruned")
                break
        trial.outcome = trial.outcome or Outcome(state="complete")
    return trials


def unseen_score(recording: Recording, trials: list[Trial], name: str, seen: np.ndarray) -> float:
    outputs = np.stack(
        [recording.outputs(c, name) for t in trials for c in t.checkpoints if name in c.scores]
    )
    metric = METRICS[recording.folder.tasks[name].metric]
    sample = Sample(outputs[:, seen], recording.labels[name][seen], metric, np.arange(seen.sum()), 0)
    return metric.sign * recording.score(name, COMBINERS["greedy"].fit(sample, 5).apply(outputs), ~seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--share", type=float, default=0.33, help="of the recorded time, for each replay")
    parser.add_argument("--replays", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "replay.json")
    options = parser.parse_args()

    recording = Recording(options.folder)
    seconds = options.share * sum(recording.seconds(c) for t in recording.trials for c in t.checkpoints)
    scores, counts = (np.zeros((len(VARIANTS), options.replays)) for _ in range(2))
    for seed in range(options.replays):
        random = np.random.default_rng(seed)
        seen = {name: random.random(len(labels)) < 0.5 for name, labels in recording.labels.items()}
        for place, variant in enumerate(VARIANTS):
            trials = replay(recording, variant, seed, seconds, seen)
            scores[place, seed] = fmean(unseen_score(recording, trials, n, seen[n]) for n in seen)
            counts[place, seed] = len(trials)
    results: dict[str, Any] = {"recorded_trials": len(recording.trials), "replays": options.replays}
    for variant, own, count in zip(VARIANTS, scores, counts, strict=True):
        change = own - scores[0]
        results[variant] = {
            "trials": round(count.mean(), 1),
            "mean_score": round(own.mean(), 4),
            "change": round(change.mean(), 4),
            "standard_error": round(change.std(ddof=1) / len(change) ** 0.5, 4),
        }
        print(variant, json.dumps(results[variant]))
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
