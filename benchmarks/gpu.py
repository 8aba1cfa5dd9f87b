"""Everything that is to be checked and measured on a GPU. Runs without Ray, Optuna and MLflow.

    python benchmarks/gpu.py examples/cs224n.yaml

tests    The reference tests, which include graphs against the eager step, resuming, and an export on a CPU.
speed    Training and prediction beside the tuned peer, eager and compiled, and several peers on one card.
methods  Our step without graphs, with SMART and in several processes.
scores   Whole trials of a small pretrained encoder, with and without graphs and in each precision.

Each stage adds to the results, so a run that is cut short leaves its part.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from throughput import TUNED_PEERS, Work, as_json, measure, measure_shared
from turns import device_name

from tunesemble.core.hardware import best_device
from tunesemble.core.training.graphs import SWITCH

ROOT = Path(__file__).parent.parent
REFERENCE_TESTS = (
    "tests/core/models/test_encoder.py",
    "tests/core/models/test_heads.py",
    "tests/core/models/test_transformers_backbone.py",
    "tests/core/training",
    "tests/core/config/test_recipe.py",
    "tests/ensembling/export/test_other_device.py",
)
SMART = ["recipe.smart.lambda=1"]
SHORT_STEPS = 600

Results = Iterator[dict[str, Any]]


def tests(work: Work, options: argparse.Namespace) -> Results:
    environment = os.environ | {"TUNESEMBLE_TEST_DEVICE": best_device().type}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=8", *REFERENCE_TESTS]
    yield {"reference_tests_pass": subprocess.call(command, cwd=ROOT, env=environment) == 0}


def speed(work: Work, options: argparse.Namespace) -> Results:
    """In examples a second. `ours` and `peer` count the warm-up; `peer_shared` is spared it."""
    alone = measure(work, ["ours", *options.peers])
    best = max(alone[name]["train_with_warm_up"] for name in options.peers)
    yield {"steps": work.steps, "ours": alone["ours"]["train_with_warm_up"], "peer": best, "alone": alone}
    fastest = max(options.peers, key=lambda name: alone[name]["train"]["mean"])
    shared = measure_shared(replace(work, steps=min(work.steps, SHORT_STEPS)), fastest, options.sharers)
    yield {"peer_shared": max(shared.values()), "shared_peer": fastest, "peer_by_processes": shared}


def ours(work: Work, changes: list[str], graphs: bool = True) -> dict[str, Any]:
    with patch.dict(os.environ, {SWITCH: str(int(graphs))}):
        return measure(replace(work, changes=changes), ["ours"])["ours"]


def methods(work: Work, options: argparse.Namespace) -> Results:
    work = replace(work, steps=min(work.steps, SHORT_STEPS))
    yield {"without_graphs": ours(work, [], graphs=False), "smart": ours(work, SMART)}
    yield {"ours_by_processes": measure_shared(work, "ours", options.sharers[:2])}


def scores(work: Work, options: argparse.Namespace) -> Results:
    work = replace(work, encoder=options.small_encoder, steps=0)
    runs = {
        "bfloat16": ours(work, ["recipe.precision=bfloat16"]),
        "float16": ours(work, ["recipe.precision=float16"]),
        "bfloat16 without graphs": ours(work, ["recipe.precision=bfloat16"], graphs=False),
    }
    yield {"small_encoder": {"name": options.small_encoder, **runs}}


STAGES = {stage.__name__: stage for stage in (tests, speed, methods, scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--small-encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--rows", type=int, default=3000, help="dev rows of each task to predict")
    parser.add_argument("--peers", nargs="+", choices=TUNED_PEERS, default=["peer", "peer_compiled"])
    parser.add_argument("--sharers", nargs="+", type=int, default=[2, 4, 8], help="numbers of processes")
    parser.add_argument("--out", type=Path, help="by default results/gpu.json")
    options = parser.parse_args()
    if best_device().type == "cpu" and not options.out:
        parser.error("there is no GPU here. To try the script on a CPU, give --out.")

    out = options.out or ROOT / "benchmarks" / "results" / "gpu.json"
    results = json.loads(out.read_text()) if out.exists() else {}
    results |= {"device": device_name(), "torch": torch.__version__, "encoder": options.encoder}
    work = Work(options.study, options.encoder, options.steps, options.rows, [])
    for stage in options.stages:
        for part in STAGES[stage](work, options):
            print(json.dumps(json.loads(as_json(part))), flush=True)
            results |= part
            out.write_text(as_json(results))
    sys.exit(results.get("reference_tests_pass") is False)


if __name__ == "__main__":
    main()
