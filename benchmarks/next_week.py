"""What an earlier study saves a search on newer data, in CPU seconds.

    python benchmarks/next_week.py examples/data/suite/emotion --metric macro_f1

The folder has train.csv and test.csv, whose columns are `text` and `label`. Last week's study has a random
three quarters of train.csv, and this week's all of it. This week is searched afresh, then with `--from`, then
also with last week's export as the encoder; those two get half of the fresh search's time. At each moment an
ensemble is chosen on dev from the checkpoints made by then, and scored on test.csv.

Trials run one at a time in this process, so Ray's start and the export are left out on all sides. So are the
linear baselines, which are the same on all sides and would hide what the search adds to a tiny encoder.
"""

import argparse
import json
import math
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import fmean

import pandas as pd
import torch

import tunesemble
from tunesemble.core.data.examples import read_labelled
from tunesemble.core.metrics import METRICS
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.records import Checkpoint, Outcome
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.training.trial import run_trial
from tunesemble.ensembling import fit
from tunesemble.pipeline import Plan
from tunesemble.search.proposer import Proposer
from tunesemble.search.pruning import reason_to_prune

TASK = "task"
OLD_SHARE = 0.75
MOMENTS = {"1/12": 1 / 12, "1/6": 1 / 6, "1/3": 1 / 3, "1/2": 1 / 2, "1": 1.0}
Timeline = list[tuple[float, Checkpoint]]


def search(study: dict, out: Path, earlier: Path | None = None, seconds: float = math.inf) -> Timeline:
    started, made = time.process_time(), []
    plan = Plan(study, out, (), earlier)
    with plan.opened(plan.space.encoders(), searching=True) as (folder, _):
        proposer = Proposer(plan.space)
        while proposal := proposer.next(folder.trials()):
            folder.add_trial(proposal)
            for checkpoint in run_trial(folder, proposal.number, torch.device("cpu")):
                if (spent := time.process_time() - started) > seconds:
                    return made
                made.append((spent, checkpoint))
                if reason := reason_to_prune(folder.trial(proposal.number), folder.trials()):
                    folder.end_trial(proposal.number, Outcome(state="pruned", reason=reason))
                    break
    return made


def scores(out: Path, made: Timeline, moments: dict[str, float], test_file: Path) -> dict[str, float | None]:
    folder = StudyFolder(out)
    task, dev = folder.tasks[TASK], folder.examples(TASK, "dev")
    test = read_labelled(test_file, task)[0]
    on_dev = [read_predictions(folder, checkpoint, TASK, dev["key"]) for _, checkpoint in made]
    on_test = cache(lambda place: StoredModel.of_checkpoint(folder, made[place][1]).predict(TASK, test))

    def score(seconds: float) -> float | None:
        if not (ready := sum(spent <= seconds for spent, _ in made)):
            return None
        ensemble = fit(on_dev[:ready], dev["label"].to_numpy(), task.metric, groups=dev["group"].to_numpy())
        combined = ensemble.scorable(ensemble.combine(list(map(on_test, ensemble.members))))
        return round(METRICS[task.metric].score(combined, test["label"].to_numpy()), 4)

    return {name: score(seconds) for name, seconds in moments.items()}


def one_seed(options: argparse.Namespace, seed: int, scratch: Path) -> dict:
    rows = pd.read_csv(options.data / "train.csv", dtype=str, keep_default_na=False)

    def study(train: pd.DataFrame, search_seed: int, encoder: str = options.encoder) -> dict:
        task = {"kind": "classification", "text": "text", "label": "label", "metric": options.metric}
        return {
            "tasks": {TASK: task | {"train": train}},
            "split": {"seed": seed},
            "recipe": {"encoder": encoder},
            "search": {"trials": options.trials, "seed": search_seed, "baselines": False},
            "ensemble": {"learn_dev": False},
        }

    earlier = scratch / "earlier"
    search(study(rows.sample(frac=OLD_SHARE, random_state=seed), 1000 + seed), earlier)
    tunesemble.export(earlier, holdout=False)
    made = {"fresh": search(study(rows, seed), scratch / "fresh")}
    seconds = made["fresh"][-1][0]
    for side, encoder in (("from", options.encoder), ("from_and_export", str(earlier / "export"))):
        made[side] = search(study(rows, seed, encoder), scratch / side, earlier, seconds / 2)
    result: dict = {"fresh_cpu_seconds": round(seconds, 1)}
    for side, timeline in made.items():
        moments = {name: share * seconds for name, share in MOMENTS.items() if share < 1 or side == "fresh"}
        result[side] = scores(scratch / side, timeline, moments, options.data / "test.csv")
    print(seed, result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--metric", default="accuracy")
    parser.add_argument("--encoder", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=2, help="those already in --out are not run again")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "next_week.json")
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings = {"data": options.data.name} | {k: getattr(options, k) for k in ("metric", "encoder", "trials")}
    known = json.loads(options.out.read_text()) if options.out.exists() else {}
    seeds = known["seeds"] if settings.items() <= known.items() else []
    for seed in range(len(seeds), options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            seeds.append(one_seed(options, seed, Path(scratch)))
        means = {
            side: {
                moment: round(fmean(each[side][moment] for each in seeds), 4)
                for moment in seeds[0][side]
                if all(each[side][moment] is not None for each in seeds)
            }
            for side in ("fresh", "from", "from_and_export")
        }
        options.out.write_text(json.dumps(settings | {"mean": means, "seeds": seeds}, indent=1) + "\n")
        print(means)


if __name__ == "__main__":
    main()
