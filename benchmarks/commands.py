"""Wall time of the quick commands, and what a search spends outside training and scoring.

    python benchmarks/commands.py examples/cs224n.yaml
    python benchmarks/commands.py

The fixed cost is a whole `run` with next to no work: the two baselines, and two trials of two steps with the
tiny encoder, on 700 rows. Without a study file, only that is measured.

The search is a fresh one with a time budget, from the command's start to its end. Training and scoring are
what the trials themselves timed, averaged over the cores, each of which runs one trial at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from tunesemble.core.store.folder import StudyFolder

REPEATS = 5
SAMPLE = Path(__file__).absolute().parents[1] / "app" / "sample" / "reviews-train.csv"
LEAST_WORK = {
    "name": "least-work",
    "tasks": {
        "reviews": {"kind": "classification", "text": ["text"], "label": "sentiment", "train": str(SAMPLE)}
    },
    "recipe": {"encoder": "google/bert_uncased_L-2_H-128_A-2", "epochs": 1, "max_rows": 64},
    "search": {"trials": 2, "checkpoints": 1},
}


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tunesemble", *map(str, arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - started


def spread(times: Iterable[float]) -> dict[str, float]:
    each = [round(taken, 2) for taken in times]
    return {"median": median(each), "low": min(each), "high": max(each)}


def repeated(*arguments: object) -> dict[str, float]:
    return spread(seconds(*arguments) for _ in range(REPEATS))


def fixed_cost(scratch: Path, runs: int) -> dict[str, dict[str, float]]:
    """The whole run, and its part after the last checkpoint."""
    (study := scratch / "study.yaml").write_text(json.dumps(LEAST_WORK))
    whole, after = [], []
    for out in (scratch / str(number) for number in range(runs)):
        whole.append(seconds("run", study, "--out", out))
        after.append(time.time() - max(each.created for each in StudyFolder(out).checkpoints().values()))
    return {"run": spread(whole), "after_the_last_checkpoint": spread(after)}


def busy_seconds(folder: StudyFolder) -> float:
    rows = {name: facts["rows"]["dev"] for name, facts in folder.manifest["data"].items()}
    return sum(
        checkpoint.train_seconds + sum(rows[name] * each for name, each in checkpoint.row_seconds.items())
        for checkpoint in folder.checkpoints().values()
    )


def on_study(options: argparse.Namespace, out: Path) -> dict[str, dict]:
    changes = {"recipe.encoder": options.encoder, "search.time": options.time, "search.trials": "null"}
    changes["resources.cpus_per_trial"] = 1
    wall = seconds("search", options.study, "--out", out, *(f"--set={k}={v}" for k, v in changes.items()))
    outside = 1 - busy_seconds(StudyFolder(out)) / os.cpu_count() / wall
    return {
        "search": {"encoder": options.encoder, "seconds": round(wall), "share_outside": round(outside, 3)},
        "help": repeated("--help"),
        "check": repeated("check", options.study),
        "status": repeated("status", out),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", nargs="?")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--time", default="7m")
    parser.add_argument("--runs", type=int, default=3, help="for the fixed cost")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "commands.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = {"fixed_cost": fixed_cost(Path(scratch), options.runs)}
        if options.study:
            results |= on_study(options, Path(scratch, "search"))
    print(results)
    earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
    options.out.write_text(json.dumps(earlier | results, indent=1) + "\n")


if __name__ == "__main__":
    main()
