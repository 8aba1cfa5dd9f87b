"""Every verb's time on awkward synthetic inputs, and on ten times as many rows.

Each input has a process of its own, with one thread and the tiny encoder. Times are CPU seconds in Python,
after the imports. Training is capped at 1,000 rows a task, since throughput.py measures that; what remains
of `train` is reading, tokenising and scoring dev. `predict` and `evaluate` read the whole file.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import tunesemble

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
WORDS = "the a film was good bad slow fast order late price old new small large very not and but fine".split()  # noqa: SIM905
# name: (tasks, rows of each at the larger size, words in a text, classes)
INPUTS = {
    "million_rows": (1, 1_000_000, 6, 3),
    "long_texts": (1, 2_000, 1_000, 2),
    "many_classes": (1, 50_000, 10, 1_000),
    "ten_tasks": (10, 10_000, 10, 3),
}


def write_tables(folder: Path, tasks: int, rows: int, words: int, classes: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir()
    for task in range(tasks):
        texts = [" ".join(text) for text in np.array(WORDS, object)[random.integers(20, size=(rows, words))]]
        table = pd.DataFrame({"text": texts, "label": random.integers(classes, size=rows)})
        table.to_csv(folder / f"task{task}.csv", index=False)


def time_verbs(home: Path) -> dict[str, float]:
    study, out, table = home / "study.yaml", home / "out", home / "data" / "task0.csv"
    changes = {
        "recipe.encoder": ENCODER,
        "recipe.epochs": 1,
        "recipe.max_rows": 1000,
        "search.checkpoints": 2,
    }
    verbs = {
        "init": lambda: tunesemble.init(home / "data", out=study),
        "check": lambda: tunesemble.check(study, out=out, set=changes),
        "train": lambda: tunesemble.train(study, out=out, set=changes),
        "ensemble": lambda: tunesemble.ensemble(out),
        "export": lambda: tunesemble.export(out),
        "report": lambda: tunesemble.report(out),
        "status": lambda: tunesemble.status(out),
        "predict": lambda: tunesemble.predict(out, table, "task0", out=home / "predictions.csv"),
        "evaluate": lambda: tunesemble.evaluate(out, table, "task0"),
    }
    seconds = {}
    for name, verb in verbs.items():
        if name == "export":  # One member, so that both sizes predict with as many.
            tunesemble.ensemble(out, max_members=1)
        started = time.process_time()
        verb()
        seconds[name] = round(time.process_time() - started, 2)
    return seconds


def measure(shapes: list[tuple[int, int, int, int]]) -> list[dict[str, float]]:
    results = []
    for shape in [(1, 100, 5, 2), *shapes]:  # The first pays for the imports.
        with tempfile.TemporaryDirectory() as home:
            write_tables(Path(home, "data"), *shape)
            seconds = time_verbs(Path(home))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        results.append({"rows": shape[0] * shape[1], **seconds, "peak_gigabytes": round(peak, 2)})
    return results[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "growth.json")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in options.inputs:
            tasks, rows, *rest = INPUTS[name]
            results[name] = pool.submit(measure, [(tasks, rows // 10, *rest), INPUTS[name]]).result()
            print(name, *results[name], sep="\n  ", flush=True)
            options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
