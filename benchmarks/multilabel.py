"""What many labels cost, in CPU seconds: to predict, and to hold the contest.

OMP_NUM_THREADS=1 python benchmarks/multilabel.py
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import tunesemble
from tunesemble.ensembling import fit

HERE = Path(__file__).parent
WORDS = " ".join(pd.read_csv(HERE.parent / "app/sample/reviews-train.csv")["text"]).split()
TRAIN_ROWS, PREDICTED_ROWS, TEXT_WORDS, LABELS_A_ROW = 1000, 1000, 16, 3
DEV_ROWS, MODELS = 5000, 30


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return round(time.process_time() - started, 2)


def predictor(labels: int, encoder: str, out: Path) -> Callable[[], object]:
    """An export of one model with that many labels, or with two classes for 1. Words decide the labels."""
    random = np.random.default_rng(0)
    picks = random.integers(len(WORDS), size=(TRAIN_ROWS + PREDICTED_ROWS, TEXT_WORDS))
    texts = [" ".join(WORDS[pick] for pick in row) for row in picks]
    tags = picks[:, 0] % 2 if labels == 1 else (picks[:, :LABELS_A_ROW] % labels).tolist()
    train = pd.DataFrame({"text": texts, "label": tags})[:TRAIN_ROWS]
    kind = "classification" if labels == 1 else "multilabel"
    study = {
        "tasks": {"t": {"kind": kind, "text": "text", "label": "label", "train": train}},
        "split": {"holdout": 0},
        "recipe": {"encoder": encoder, "epochs": 0},
        "ensemble": {"learn_dev": False},
    }
    tunesemble.train(study, out=out)
    tunesemble.export(out)
    model = tunesemble.load(out)
    model.predict(texts[:10])
    return partial(model.predict, texts[TRAIN_ROWS:])


def contest(labels: int) -> float:
    random = np.random.default_rng(0)
    signal = 2 * random.normal(size=(DEV_ROWS, labels)) - np.linspace(2, 8, labels)
    noises = np.linspace(0.7, 1.3, MODELS)
    models = np.array(
        [expit(signal + noise * random.normal(size=signal.shape)) for noise in noises], np.float32
    )
    return cpu_seconds(
        partial(fit, models, random.random(signal.shape) < expit(signal), "macro_f1", combiner="all")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "multilabel.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        predictors = {n: predictor(n, options.encoder, Path(scratch, str(n))) for n in (1, 500)}
        turns = [{n: cpu_seconds(predict) for n, predict in predictors.items()} for _ in range(3)]
    results = {
        "encoder": options.encoder,
        "predict_seconds_by_labels": {n: min(turn[n] for turn in turns) for n in predictors},
        "contest_seconds_by_labels": {n: contest(n) for n in (28, 100)},
    }
    print(text := json.dumps(results, indent=1))
    options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
