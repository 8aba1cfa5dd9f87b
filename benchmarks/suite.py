"""What a user gets on their own data, beside logistic regression, SetFit and AutoGluon MultiModal.

    python benchmarks/suite.py examples/data/suite --sets banking emotion:macro_f1 --stages product table

Each set is a folder with train.csv and test.csv, whose columns are `text` and `label`, or for a multi-label
set `labels`, joined by |. The test file is read only once a model is finished. Each result is merged into the
results file as soon as it is measured. The peers are not run on multi-label sets.

    baselines   logistic regression on TF-IDF, and on frozen embeddings
    product     `init`, then `run` for --seconds, then `evaluate` and `predict`, each in its own process
    setfit      SetFit, as set up in suite_peers.py
    autogluon   AutoGluon MultiModal, likewise
    quarter     the product again, with a quarter of the time that each peer took, and that peer's encoder
    table       prints all the results so far as Markdown
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import snapshot_download
from sklearn.metrics import accuracy_score, f1_score
from suite_baselines import predict_baselines
from suite_tables import PEER_NAMES, tables

from tunesemble.core.data.examples import read_labelled
from tunesemble.core.data.kinds.label_sets import joined_labels
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.predictions import read_predictions
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.ensembling.scores import own_thresholds

HERE = Path(__file__).absolute().parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
METRICS = {"accuracy": accuracy_score, "macro_f1": partial(f1_score, average="macro")}
BINS = 10
ENCODER_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]

# A stage yields each result with its name, and again under the same name whenever it has more of it.
Results = Iterator[tuple[str, dict]]


@dataclass(frozen=True)
class DataSet:
    folder: Path
    metric: str

    @property
    def train(self) -> Path:
        return self.folder / "train.csv"

    @property
    def test(self) -> Path:
        return self.folder / "test.csv"

    @property
    def is_multilabel(self) -> bool:
        return "labels" in pd.read_csv(self.train, nrows=0)

    def score(self, predictions: object) -> float:
        test = read_table(self.test)
        if not self.is_multilabel:
            return round(METRICS[self.metric](test["label"], predictions), 4)
        flags = pd.concat([test["labels"], pd.Series(predictions, dtype=str)]).str.get_dummies("|")
        flags = flags.drop(columns="", errors="ignore")  # pandas makes a label of having none.
        return round(METRICS[self.metric](*np.split(flags.to_numpy(), 2)), 4)


def read_table(file: Path) -> pd.DataFrame:
    return pd.read_csv(file, dtype=str, keep_default_na=False)


def read_results(file: Path) -> dict:
    return json.loads(file.read_text()) if file.exists() else {}


def save(file: Path, data: DataSet, stage: str, name: str, result: dict) -> None:
    results = read_results(file)
    results.setdefault(data.folder.name, {"metric": data.metric}).setdefault(stage, {})[name] = result
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(file)


def new_folder(out: Path, data: DataSet, name: str) -> Path:
    """Never an old one, where `run` would resume and take no time."""
    folder = out.absolute() / data.folder.name / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder.mkdir(parents=True)
    return folder


def tunesemble(work: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "tunesemble", *map(str, arguments)]
    return subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE, text=True).stdout


def calibration_error(probabilities: pd.DataFrame, labels: pd.Series) -> float:
    """The gap between the top class's confidence and its accuracy, in equal-width bins weighted by size."""
    confidence = probabilities.max(axis=1).to_numpy()
    correct = probabilities.idxmax(axis=1).to_numpy() == labels.to_numpy()
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(labels))


def score_export(export: Path, data: DataSet) -> dict:
    work = export.parent.parent
    evaluation = json.loads(tunesemble(work, "evaluate", export, data.test, "--json"))
    predictions = work / f"{export.name}-test.parquet"
    tunesemble(work, "predict", export, data.test, "--out", predictions)
    table = pd.read_parquet(predictions)
    probabilities = table.filter(regex="^probability_")
    probabilities.columns = probabilities.columns.str.removeprefix("probability_")
    if data.is_multilabel:
        error = evaluation["reliability"]["error"]
    else:
        error = calibration_error(probabilities, read_table(data.test)["label"])
    return {
        "test": data.score(table["prediction"].astype(str)),
        "test_interval": [round(evaluation[end], 4) for end in ("low", "high")],
        "calibration_error": round(error, 4),
    }


def first_model(folder: StudyFolder, data: DataSet, started: float) -> dict:
    """Its score is null if the disk budget made the search drop its weights."""
    [task] = folder.tasks.values()
    first = min(folder.checkpoints().values(), key=lambda checkpoint: checkpoint.created)
    score = None
    if first.step in folder.trial(first.trial).kept:
        examples, _, _ = read_labelled(data.test, task)
        probabilities = StoredModel.of_checkpoint(folder, first).predict(task.name, examples)
        dev = folder.examples(task.name, "dev")
        if thresholds := own_thresholds(task, read_predictions(folder, first, task.name, dev["key"]), dev):
            score = data.score(joined_labels(task, probabilities > thresholds))
        else:
            score = data.score(np.array(task.classes)[probabilities.argmax(1)])
    return {"checkpoint": first.name, "seconds": round(first.created - started, 1), "test": score}


def run_product(data: DataSet, encoder: str, seconds: int, options: argparse.Namespace) -> Iterator[dict]:
    work = new_folder(options.out, data, f"{Path(encoder).name}-{seconds}s")
    (work / "data").mkdir()
    shutil.copy(data.train, work / "data")
    tunesemble(work, "init", "data")
    task = "labels" if data.is_multilabel else "label"  # `init` names it after the column.
    changes = [
        f"recipe.encoder={encoder}",
        f"tasks.{task}.metric={data.metric}",
        f"search.time={seconds}s",
        "search.trials=null",
        *options.set,
    ]
    started = time.time()
    printed = tunesemble(work, "run", "study.yaml", "--out=study", "--json", *(f"--set={c}" for c in changes))
    elapsed = time.time() - started

    study = work / "study"
    folder, holdout = StudyFolder(study), json.loads(printed)["tasks"][task]["holdout"]
    members = json.loads((study / "export" / "export.json").read_text())["members"].values()
    result = {
        "encoder": encoder,
        "budget": seconds,
        "changes": options.set,
        "cores": os.cpu_count(),
        "seconds": round(elapsed, 1),
        "trials": len(folder.trials()),
        "members": Counter(member["spec"]["recipe"]["encoder"] for member in members),
        "holdout": holdout and round(holdout["score"], 4),
        **score_export(study / "export", data),
    }
    yield result
    result["first_model"] = first_model(folder, data, started)
    yield result
    if options.refit:
        started = time.time()
        tunesemble(work, "refit", study)
        result["refit"] = {"seconds": round(time.time() - started, 1), **score_export(study / "refit", data)}
        yield result


def product(data: DataSet, options: argparse.Namespace) -> Results:
    name = ", ".join([Path(options.encoder).name, f"{options.seconds} s", *options.set])
    for result in run_product(data, options.encoder, options.seconds, options):
        yield name, result


def baselines(data: DataSet, options: argparse.Namespace) -> Results:
    train, texts = read_table(data.train), read_table(data.test)["text"]
    for name, predictions in predict_baselines(train, texts, data.metric, options.peer_encoder):
        yield name, {"test": data.score(predictions)}


def run_peer(peer: str, data: DataSet, options: argparse.Namespace) -> Results:
    if data.is_multilabel:
        return
    work = new_folder(options.out, data, peer)
    python = options.environments.absolute() / peer / "bin" / "python"
    # The download is not timed, and after it a peer has no need of a network.
    encoder = snapshot_download(options.peer_encoder, allow_patterns=ENCODER_FILES)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    command = [python, HERE / "suite_peers.py", peer, encoder, data.metric, data.train, data.test]
    # One thread wastes no CPU time on waiting. The peer is then charged as if it had used every core fully.
    environment["OMP_NUM_THREADS"] = "1"
    subprocess.run(command, cwd=work, env=environment, check=True, stdout=sys.stderr)
    output = json.loads((work / "peer.json").read_text())
    result = {
        "version": output["version"],
        "encoder": options.peer_encoder,
        "cores": os.cpu_count(),
        "seconds": round(output["cpu_seconds"] / (os.cpu_count() or 1), 1),
        "test": data.score(output["predictions"]),
    }
    yield peer, result


def quarter(data: DataSet, options: argparse.Namespace) -> Results:
    measured = read_results(options.results).get(data.folder.name, {})
    for peer in PEER_NAMES:
        if peer not in measured:
            print(f"{data.folder.name} has no result of {peer} to compare with.", file=sys.stderr)
            continue
        theirs = measured[peer][peer]
        for ours in run_product(data, theirs["encoder"], max(1, int(theirs["seconds"] / 4)), options):
            # A run can overshoot its budget, so the score and the time are judged apart.
            verdict = {
                "reached": ours["test"] >= theirs["test"],
                "in_time": ours["seconds"] <= theirs["seconds"] / 4,
            }
            yield peer, ours | verdict | {"peer": theirs}


STAGES = {
    "baselines": baselines,
    "product": product,
    **{peer: partial(run_peer, peer) for peer in PEER_NAMES},
    "quarter": quarter,
}


def choose_sets(options: argparse.Namespace) -> list[DataSet]:
    recorded = read_results(options.results)
    sets = []
    for given in options.sets or sorted(file.parent.name for file in options.suite.glob("*/train.csv")):
        name, _, metric = given.partition(":")
        known = recorded.get(name, {}).get("metric")
        data = DataSet(options.suite.absolute() / name, metric or known or "accuracy")
        if not (data.train.is_file() and data.test.is_file()):
            sys.exit(f"{data.folder} should hold train.csv and test.csv.")
        if data.is_multilabel and not (metric or known):
            data = DataSet(data.folder, "macro_f1")
        if data.metric not in METRICS:
            sys.exit(f"The metric of {name} should be one of {', '.join(METRICS)}, not {data.metric!r}.")
        if known not in (None, data.metric):
            sys.exit(f"{options.results} has {name} under {known}. Name another file with --results.")
        sets.append(data)
    return sets or sys.exit(f"No folder in {options.suite} holds a train.csv.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path, help="a folder of sets")
    parser.add_argument("--stages", nargs="+", choices=[*STAGES, "table"], default=[*STAGES, "table"])
    parser.add_argument(
        "--sets",
        nargs="+",
        metavar="NAME[:METRIC]",
        help="by default all; the metric is accuracy or macro_f1, by default that of earlier results",
    )
    parser.add_argument("--encoder", default=MINILM, help="the product's encoder, or auto")
    parser.add_argument("--peer-encoder", default=MINILM, help="the encoder of the baselines and peers")
    parser.add_argument("--environments", type=Path, default=Path("build"), help="holds one for each peer")
    parser.add_argument("--seconds", type=int, default=180, help="the product's time budget")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to `run`")
    parser.add_argument("--refit", action="store_true", help="also time and score `refit`")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"), help="keeps the study folders")
    parser.add_argument("--results", type=Path, default=HERE / "results" / "suite.json")
    options = parser.parse_args()
    # Without cached bytecode, every timed process would spend most of its start compiling libraries.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sets, failed = choose_sets(options), []
    for stage in filter(STAGES.get, options.stages):
        for data in sets:
            try:
                for name, result in STAGES[stage](data, options):
                    save(options.results, data, stage, name, result)
                    print(data.folder.name, stage, name, json.dumps(result), file=sys.stderr)
            except subprocess.CalledProcessError:  # The process has said why. The other sets can still run.
                failed.append(f"{stage} on {data.folder.name}")
    if "table" in options.stages:
        print(tables(read_results(options.results)))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
