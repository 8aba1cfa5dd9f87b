"""Wall time of the quick commands, and the share of a search that is spent outside training and scoring.

    python benchmarks/commands.py examples/cs224n.yaml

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
from pathlib import Path
from statistics import median

from tunesemble.core.store.folder import StudyFolder

REPEATS = 5


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "tunesemble", *map(str, arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - started


def repeated(*arguments: object) -> dict[str, float]:
    each = [round(seconds(*arguments), 2) for _ in range(REPEATS)]
    return {"median": median(each), "low": min(each), "high": max(each)}


def busy_seconds(folder: StudyFolder) -> float:
    rows = {name: facts["rows"]["dev"] for name, facts in folder.manifest["data"].items()}
    return sum(
        checkpoint.train_seconds + sum(rows[name] * each for name, each in checkpoint.row_seconds.items())
        for checkpoint in folder.checkpoints().values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--time", default="7m")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "commands.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        changes = {"recipe.encoder": options.encoder, "search.time": options.time, "search.trials": "null"}
        changes["resources.cpus_per_trial"] = 1
        wall = seconds("search", options.study, "--out", out, *(f"--set={k}={v}" for k, v in changes.items()))
        outside = 1 - busy_seconds(StudyFolder(out)) / os.cpu_count() / wall
        results = {
            "search": {
                "encoder": options.encoder,
                "seconds": round(wall),
                "share_outside": round(outside, 3),
            },
            "help": repeated("--help"),
            "check": repeated("check", options.study),
            "status": repeated("status", out),
        }
    print(results)
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
