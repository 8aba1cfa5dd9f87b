"""How much of an ensemble's gain over its best checkpoint `distill` keeps, on rows that no choice saw.

    OMP_NUM_THREADS=1 python benchmarks/distillation.py DATA --work runs/distillation

DATA has the course's files in cs224n/ and the suite's in suite/. Studies in --work are used again.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd

import tunesemble
from tunesemble.core.config.sources import DEFAULT_READING
from tunesemble.core.data.examples import read_labelled
from tunesemble.core.store.folder import StudyFolder
from tunesemble.ensembling.export.baselines import best_single
from tunesemble.ensembling.export.committee import predict_together
from tunesemble.ensembling.export.distilling.distill import distill
from tunesemble.ensembling.export.distilling.distiller import Request
from tunesemble.ensembling.export.distilling.texts import read_unlabelled
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.export.writing import export_selection
from tunesemble.ensembling.scores import estimate
from tunesemble.ensembling.selection import freeze_ensemble, read_selection

HERE = Path(__file__).parent
ENCODER = "google/bert_uncased_L-2_H-128_A-2"
TRAIN_ROWS, DEV_ROWS, UNLABELLED_ROWS, TUNING_ROWS, FINAL_ROWS = 1200, 400, 2400, 1000, 3000
RATES = (3e-4, 1.5e-4, 6e-4, 4.5e-4)  # Across the default range. On pairs the last two use a cosine.


@dataclass(frozen=True)
class DataSet:
    train: str
    test: str
    text: tuple[str, ...]
    label: str
    metric: str


COURSE, SUITE, PAIR = "cs224n/{}-{}.csv", "suite/{}/{}.csv", ("sentence1", "sentence2")
SETS = {
    name: DataSet(files.format(stem, "train"), files.format(stem, test), *rest)
    for name, (files, stem, test, *rest) in {
        "sst": (COURSE, "ids-sst", "dev", ("sentence",), "sentiment", "accuracy"),
        "quora": (COURSE, "quora", "dev", PAIR, "is_duplicate", "accuracy"),
        "sts": (COURSE, "sts", "dev", PAIR, "similarity", "pearson"),
        "emotion": (SUITE, "emotion", "test", ("text",), "label", "macro_f1"),
        "banking": (SUITE, "banking", "test", ("text",), "label", "accuracy"),
    }.items()
}


def split_rows(data: Path, known: DataSet, seed: int) -> dict[str, pd.DataFrame]:
    """Every seed has the same `tuning` and `final` rows, and draws the others from what is left."""
    train, test = (
        pd.read_csv(data / file, sep="\t" if file.startswith("cs224n") else ",")[[*known.text, known.label]]
        for file in (known.train, known.test)
    )
    train, labelled = train.dropna().sample(frac=1, random_state=0), TRAIN_ROWS + DEV_ROWS
    spare = max(0, min(FINAL_ROWS - len(test), len(train) - TUNING_ROWS - labelled - UNLABELLED_ROWS))
    left = train[TUNING_ROWS + spare :].sample(frac=1, random_state=seed)
    return {
        "tuning": train[:TUNING_ROWS],
        "final": pd.concat([test.dropna(), train[TUNING_ROWS : TUNING_ROWS + spare]]),
        "labelled": left[:labelled],
        "unlabelled": left[labelled : labelled + UNLABELLED_ROWS][list(known.text)],
    }


def searched(out: Path, known: DataSet, labelled: pd.DataFrame, seed: int) -> StudyFolder:
    """A head on the frozen encoder and four trials, each with its own seed as in a search; exported."""
    if (out / "export").exists():
        return StudyFolder(out)
    kind = "regression" if known.metric == "pearson" else "classification"
    task = {"kind": kind, "text": known.text, "label": known.label, "metric": known.metric}
    study = {
        "tasks": {"t": task | {"train": labelled}},
        "split": {"dev": DEV_ROWS, "holdout": 0, "seed": seed},
        "recipe": {"encoder": ENCODER, "epochs": 4, "max_length": 64},
        "ensemble": {"learn_dev": False},  # It would add the gain from more rows to both sides.
    }
    is_pair = len(known.text) == 2
    recipes: list[dict] = [{"epochs": 0} | ({"pairs": "siamese"} if is_pair else {})]
    for number, rate in enumerate(RATES):
        cosine = {"pairs": "cosine"} if is_pair and number > 1 else {}
        recipes.append({"learning_rate": rate, "seed": len(RATES) * seed + number} | cosine)
    for recipe in recipes:
        tunesemble.train(study, out=out, set={f"recipe.{key}": value for key, value in recipe.items()})
    folder = StudyFolder(out)
    export_selection(folder, freeze_ensemble(folder, folder.study.ensemble), lambda draft: None)
    return folder


def measure(folder: StudyFolder, rows: pd.DataFrame, unlabelled: pd.DataFrame | None) -> dict:
    """The scores on `rows` of the best checkpoint, the ensemble and what `distill` returns."""
    task, export, selection = folder.tasks["t"], Export(folder.storage.url()), read_selection(folder)
    assert selection
    request = Request(
        unlabelled={} if unlabelled is None else read_unlabelled([unlabelled], [task], DEFAULT_READING),
        holdout=False,
    )
    started = time.process_time()
    result = distill(folder, export, {"t": None}, request, lambda draft: None, lambda text: None)
    seconds = time.process_time() - started
    examples, single = read_labelled(rows, task)[0], best_single(folder, selection, "t").load
    assert single
    committees = {
        "best_checkpoint": single(),
        "ensemble": export.scorable_committee("t"),
        "distilled": Export(result.export).scorable_committee("t"),
    }
    made = predict_together(list(committees.values()), examples)
    scores = {name: estimate(task, each, examples).score for name, each in zip(committees, made, strict=True)}
    return scores | {
        "rows": len(examples),
        "method": result.method,
        "student_trained": result.tried[-1].method == "student",
        "cpu_seconds": round(seconds, 1),
    }


def summary(runs: list[dict]) -> dict:
    gains = {name: [run[name] - run["best_checkpoint"] for run in runs] for name in ("ensemble", "distilled")}
    means = {
        name: {"mean": fmean(each), "standard_error": stdev(each) / len(each) ** 0.5, "least": min(each)}
        for name, each in gains.items()
    }
    return {"gain": means, "share_kept": means["distilled"]["mean"] / means["ensemble"]["mean"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--unlabelled", action="store_true", help="Give the student spare rows' text.")
    parser.add_argument("--on", choices=["tuning", "final"], default="final", help="Tune only on `tuning`.")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "distillation.json")
    options, runs = parser.parse_args(), []
    for seed in options.seeds:
        for name, known in SETS.items():
            rows = split_rows(options.data, known, seed)
            folder = searched(options.work / f"{name}-{seed}", known, rows["labelled"], seed)
            measured = measure(folder, rows[options.on], rows["unlabelled"] if options.unlabelled else None)
            runs.append({"task": name, "metric": known.metric, "seed": seed} | measured)
            print(runs[-1], flush=True)
    results = json.loads(options.out.read_text()) if options.out.exists() else {"encoder": ENCODER}
    results[options.on + "_with_unlabelled" * options.unlabelled] = summary(runs) | {"runs": runs}
    options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(summary(runs), indent=1))


if __name__ == "__main__":
    main()
