"""Score against wall time: tunesemble beside the stock search of peer_search.py, on rows that neither saw.

    python benchmarks/time_to_score.py examples/cs224n.yaml --seconds 240 --autogluon build/peer/bin/python

For each seed, each side searches for the same time with the machine to itself. Each side's ensemble is then
chosen from the checkpoints that it had at each eighth of that time, and scored on a holdout of 20%. The clock
starts with the process. Choosing and exporting the ensemble is left out on both sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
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
MOMENTS = 8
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
    tokenizer = peer.AutoTokenizer.from_pretrained(ENCODER)

    def predict(record: Path, name: str) -> np.ndarray:
        spec = ModelSpec.model_validate_json(record.read_text())
        model = (
            peer.PeerModel(spec, peer.TUNED).to(torch.bfloat16 if peer.TUNED.half else torch.float32).eval()
        )
        model.load_state_dict(load_file(record.with_suffix(".safetensors")))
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


def one_seed(options: argparse.Namespace, seed: int, autogluon: subprocess.Popen, scratch: Path) -> dict:
    changes = [f"recipe.encoder={ENCODER}", "split.holdout=0.2", "search.trials=null", f"search.seed={seed}"]
    # The peer has neither, and both sides must search the same space.
    changes += ["recipe.head_init=random", "search.baselines=false"]
    study, _ = load_study(options.study, changes)
    dataset = prepare(study.tasks, study.split)
    sides = {
        # Our budget is not the limit here, since it would set time aside for an export.
        "ours": (["-m", "tunesemble", "search", options.study, "--out"], 10, our_candidates, our_ensemble),
        "peer": (
            [HERE / "peer_search.py", options.study],
            1,
            peer_candidates,
            partial(peer_ensemble, autogluon, scratch),
        ),
    }
    result = {}
    for name, (command, stretch, read, combine) in sides.items():
        out, started = scratch / f"{name}-{seed}", time.time()
        settings = [f"--set={change}" for change in (*changes, f"search.time={options.seconds * stretch}s")]
        environment = os.environ | private_ray_environment() | {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
        search = subprocess.Popen([sys.executable, *command, out, *settings], env=environment)
        if name == "ours":
            time.sleep(options.seconds)
            search.terminate()
        search.wait()
        candidates = read(out, dataset, started)
        moments = [options.seconds * step / MOMENTS for step in range(1, MOMENTS + 1)]
        result[name] = {f"{moment:g}": score_at(moment, dataset, candidates, combine) for moment in moments}
        print(name, seed, result[name], flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--seconds", type=int, default=240)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--autogluon", required=True, help="a Python that has AutoGluon; see ensembling.py")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "time_to_score.json")
    options = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [Path(options.autogluon).absolute(), "-c", AUTOGLUON], cwd=HERE, **pipes
        ) as autogluon,
    ):
        seeds = [one_seed(options, seed, autogluon, Path(scratch)) for seed in range(options.seeds)]
    means = {
        side: {
            moment: round(fmean(seed[side][moment]["mean"] for seed in seeds), 4)
            for moment in seeds[0][side]
            if all(seed[side][moment] for seed in seeds)
        }
        for side in ("ours", "peer")
    }
    final = means["peer"][str(options.seconds)]
    reached = next((float(moment) for moment, score in means["ours"].items() if score >= final), None)
    summary = {"cores": os.cpu_count(), "mean": means, "seconds_to_the_peers_final_score": reached}
    print(summary)
    options.out.write_text(json.dumps(summary | {"seeds": seeds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
