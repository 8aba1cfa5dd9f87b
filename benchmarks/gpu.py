"""Everything that is to be checked and measured on a GPU. Runs without Ray, Optuna and MLflow.

    python benchmarks/gpu.py examples/cs224n.yaml

First the reference tests run on the best device. Then come training and prediction beside the tuned peer,
eager and compiled; the total rate of several processes that share the card, for the peer and for us; and the
step with SMART. The results are rewritten after each stage, so that a run which is cut short leaves its part.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from throughput import TUNED_PEERS, Work, as_json, measure, measure_shared
from turns import device_name

from tunesemble.core.hardware import best_device

ROOT = Path(__file__).parent.parent
REFERENCE_TESTS = (
    "tests/core/models",
    "tests/core/training",
    "tests/core/config/test_recipe.py",
    "tests/ensembling/export/test_other_device.py",
)


def reference_tests_pass() -> bool:
    environment = os.environ | {"TUNESEMBLE_TEST_DEVICE": best_device().type}
    return (
        subprocess.call([sys.executable, "-m", "pytest", "-q", *REFERENCE_TESTS], cwd=ROOT, env=environment)
        == 0
    )


def stages(work: Work, peers: list[str], sharers: list[int]) -> Iterator[dict[str, Any]]:
    """`ours`, `peer` and `peer_shared` are training examples a second."""
    alone = measure(work, ["ours", *peers])
    rates = {name: alone[name]["train"]["mean"] for name in alone}
    best_peer = max(peers, key=rates.__getitem__)
    yield {"ours": rates["ours"], "peer": rates[best_peer], "best_peer": best_peer, "alone": alone}
    shared = {count: measure_shared(work, best_peer, count) for count in sharers}
    yield {"peer_shared": max(rate["mean"] for rate in shared.values()), "peer_by_processes": shared}
    yield {"ours_by_processes": {count: measure_shared(work, "ours", count) for count in sharers}}
    yield {"smart": measure(replace(work, changes=["recipe.smart.lambda=1"]), ["ours"])["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rows", type=int, default=3000, help="dev rows of each task to predict")
    parser.add_argument("--peers", nargs="+", choices=TUNED_PEERS, default=TUNED_PEERS)
    parser.add_argument("--sharers", nargs="+", type=int, default=[2, 4, 8], help="numbers of processes")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--out", type=Path, help="by default results/gpu.json")
    options = parser.parse_args()
    if best_device().type == "cpu" and not options.out:
        parser.error("there is no GPU here. To try the script on a CPU, give --out.")

    results: dict[str, Any] = {
        "device": device_name(),
        "torch": torch.__version__,
        "encoder": options.encoder,
    }
    if not options.skip_tests:
        results["reference_tests_pass"] = reference_tests_pass()
    work = Work(options.study, options.encoder, options.steps, options.rows, [])
    for stage in stages(work, options.peers, options.sharers):
        print(as_json(stage), flush=True)
        results |= stage
        (options.out or ROOT / "benchmarks" / "results" / "gpu.json").write_text(as_json(results))
    sys.exit(results.get("reference_tests_pass") is False)


if __name__ == "__main__":
    main()
