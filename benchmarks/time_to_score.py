"""Score against wall time: tunesemble beside the stock search of peer_search.py, on rows that neither saw.

    python benchmarks/time_to_score.py examples/cs224n.yaml --seconds 240 --autogluon build/peer/bin/python

For each seed, tunesemble, the peer with length-grouped batches and the peer with random ones each search
for the same time with the machine to themselves; who goes first rotates. Each ensemble is then chosen from
the checkpoints that its side had at each twentieth of that time, and scored on a holdout of 20%. The score
to reach is the final one of the better peer. The clock starts with the process. Choosing and exporting the
ensemble is left out on all sides.

For a set of the suite, give its folder in place of the study file:

    python benchmarks/time_to_score.py SUITE/emotion --metric macro_f1 \\
        --encoder sentence-transformers/all-MiniLM-L6-v2 --seconds 900 --autogluon build/peer/bin/python
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
import peer
import torch
from safetensors.torch import load_file

from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import Dataset, TaskData, prepare
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.ensembling import fit
from tunesemble.search.tune.local_ray import private_ray_environment

HERE = Path(__file__).parent
ENCODER = "google/bert_uncased_L-2_H-128_A-2"
MOMENTS = 20
PEERS = {"peer_grouped": "grouped", "peer_random": "random"}
# The peer has no fitted heads and no baselines, and trains every layer.
PEER_LACKS = ["recipe.head_init=random", "recipe.frozen_layers=0", "search.baselines=false"]
AUTOGLUON = """
import json, sys, numpy
from ensembling import peer_weights
for line in sys.stdin:
    arrays, metric = json.loads(line)
    with numpy.load(arrays) as given:
        print(json.dumps(peer_weights(given["predictions"], given["labels"], metric).tolist()), flush=True)
"""


@dataclass(frozen=True)
class Candidate:
    seconds: float
    dev: np.ndarray
    holdout: Callable[[], np.ndarray]


Candidates = dict[str, list[Candidate]]


def our_candidates(out: Path, dataset: Dataset, started: float) -> Candidates:
    folder = StudyFolder(out)
    return {
        name: [
            Candidate(
                checkpoint.created - started,
                read_predictions(folder, checkpoint, name, data.dev["key"]),
                cache(partial(StoredModel.of_checkpoint(folder, checkpoint).predict, name, data.holdout)),
            )
            for checkpoint in folder.checkpoints().values()
            if name in checkpoint.scores
        ]
        for name, data in dataset.tasks.items()
    }


def peer_candidates(out: Path, dataset: Dataset, started: float) -> Candidates:
    def predict(record: Path, name: str) -> np.ndarray:
        spec = ModelSpec.model_validate_json(record.read_text())
        model = (
            peer.PeerModel(spec, peer.TUNED).to(torch.bfloat16 if peer.TUNED.half else torch.float32).eval()
        )
        model.load_state_dict(load_file(record.with_suffix(".safetensors")))
        tokenizer = peer.AutoTokenizer.from_pretrained(spec.recipe.encoder)
        sides = peer.tokenise(
            tokenizer, dataset.tasks[name].holdout, spec.recipe.pairs, spec.recipe.max_length
        )
        return model.predict(spec.place(name), sides)

    candidates: Candidates = {name: [] for name in dataset.tasks}
    for record in sorted(out.glob("*.json")):
        for name, dev in np.load(record.with_suffix(".npz")).items():
            candidates[name].append(
                Candidate(record.stat().st_mtime - started, dev, cache(partial(predict, record, name)))
            )
    return candidates


def our_ensemble(data: TaskData, candidates: list[Candidate]) -> np.ndarray:
    dev = data.dev
    ensemble = fit(
        [c.dev for c in candidates], dev["label"].to_numpy(), data.task.metric, groups=dev["group"].to_numpy()
    )
    return ensemble.scorable(ensemble.combine([candidates[member].holdout() for member in ensemble.members]))


def peer_ensemble(
    autogluon: subprocess.Popen, scratch: Path, data: TaskData, candidates: list[Candidate]
) -> np.ndarray:
    np.savez(
        scratch / "problem.npz", predictions=[c.dev for c in candidates], labels=data.dev["label"].to_numpy()
    )
    # Log loss for classes and Pearson for scores are AutoGluon's best settings in ensembling.py.
    metric = "log_loss" if data.task.classes else data.task.metric
    print(json.dumps([str(scratch / "problem.npz"), metric]), file=autogluon.stdin, flush=True)
    weights = json.loads(autogluon.stdout.readline())
    return sum(weight * each.holdout() for weight, each in zip(weights, candidates, strict=True) if weight)


def score_at(
    seconds: float, dataset: Dataset, candidates: Candidates, combine: Callable
) -> dict[str, float] | None:
    ready = {name: [each for each in found if each.seconds <= seconds] for name, found in candidates.items()}
    if not all(ready.values()):
        return None
    scores = {
        name: METRICS[data.task.metric].score(combine(data, ready[name]), data.holdout["label"].to_numpy())
        for name, data in dataset.tasks.items()
    }
    return {key: round(value, 4) for key, value in (scores | {"mean": fmean(scores.values())}).items()}


def suite_study(folder: Path, metric: str, scratch: Path) -> str:
    """Of the set's training file alone."""
    task = {"kind": "classification", "text": ["text"], "label": "label", "metric": metric}
    tasks = {folder.name: task | {"train": str(folder.absolute() / "train.csv")}}
    (study := scratch / "study.yaml").write_text(json.dumps({"name": folder.name, "tasks": tasks}))
    return str(study)


def search(command: list, seconds: float, terminate: bool) -> float:
    """Returns the time at which it started."""
    environment = os.environ | private_ray_environment() | {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
    started = time.time()
    with subprocess.Popen([sys.executable, *command], env=environment) as process:
        if terminate:
            time.sleep(seconds)
            process.terminate()
    if process.returncode != (130 if terminate else 0):
        raise subprocess.CalledProcessError(process.returncode, command)
    return started


def one_seed(options: argparse.Namespace, seed: int, autogluon: subprocess.Popen, scratch: Path) -> dict:
    changes = [f"recipe.encoder={options.encoder}", "split.holdout=0.2", "search.trials=null"]
    changes += [f"search.seed={seed}", *options.set]
    study, _ = load_study(options.study, changes)
    dataset = prepare(study.tasks, study.split)
    sides, result = deque(["ours", *PEERS]), {}
    sides.rotate(-seed)
    for name in sides:
        out, is_ours = scratch / f"{name}-{seed}", name == "ours"
        if is_ours:
            # Our budget is not the limit here, since it would set time aside for an export.
            own = [*(PEER_LACKS if options.same_space else ()), f"search.time={10 * options.seconds}s"]
            command = ["-m", "tunesemble", "search", options.study, "--out", out]
            read, combine = our_candidates, our_ensemble
        else:
            own = [*PEER_LACKS, f"search.time={options.seconds}s"]
            command = [HERE / "peer_search.py", options.study, out, "--batches", PEERS[name]]
            read, combine = peer_candidates, partial(peer_ensemble, autogluon, scratch)
        started = search([*command, *(f"--set={each}" for each in changes + own)], options.seconds, is_ours)
        candidates = read(out, dataset, started)
        moments = [options.seconds * step / MOMENTS for step in range(1, MOMENTS + 1)]
        result[name] = {f"{moment:g}": score_at(moment, dataset, candidates, combine) for moment in moments}
        print(name, seed, result[name], flush=True)
        shutil.rmtree(out)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", help="a study file, or the folder of a set of the suite")
    parser.add_argument("--metric", default="accuracy", help="for a set of the suite")
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--set", action="append", default=[], help="for all sides")
    parser.add_argument("--same-space", action="store_true", help="deny tunesemble what the peer lacks")
    parser.add_argument("--seconds", type=int, default=240)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--autogluon", required=True, help="a Python that has AutoGluon; see ensembling.py")
    parser.add_argument("--out", type=Path, help="by default results/time_to_score-NAME.json")
    options = parser.parse_args()
    out = options.out or HERE / "results" / f"time_to_score-{Path(options.study).stem}.json"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [Path(options.autogluon).absolute(), "-c", AUTOGLUON], cwd=HERE, **pipes
        ) as autogluon,
    ):
        if Path(options.study).is_dir():
            options.study = suite_study(Path(options.study), options.metric, Path(scratch))
        seeds = [one_seed(options, seed, autogluon, Path(scratch)) for seed in range(options.seeds)]
    means = {
        side: {
            moment: round(fmean(seed[side][moment]["mean"] for seed in seeds), 4)
            for moment in seeds[0][side]
            if all(seed[side][moment] for seed in seeds)
        }
        for side in ("ours", *PEERS)
    }
    finals = {name: means[name].get(str(options.seconds), -math.inf) for name in PEERS}
    better = max(finals, key=finals.__getitem__)
    if math.isinf(finals[better]):
        raise SystemExit("Neither peer had an ensemble for every seed in that time. Raise --seconds.")
    # The peer too may have reached its final score before the end.
    reached = {
        side: next((float(moment) for moment, score in means[side].items() if score >= finals[better]), None)
        for side in ("ours", better)
    }
    summary = {
        "cores": os.cpu_count(),
        **{key: vars(options)[key] for key in ("encoder", "set", "same_space")},
        "mean": means,
        "better_peer": better,
        "seconds_to_the_peers_final_score": reached,
    }
    print(summary)
    out.write_text(json.dumps(summary | {"seeds": seeds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
