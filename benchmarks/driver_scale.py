"""What one trial costs the driver at 10, 100 and 1,000 trials, and how long the commands take at those sizes.

Nothing is trained. The history is made up: three tasks of 1,000 dev rows, four checkpoints a trial, and
weights that claim bert-base's size, so that the default disk budget holds 90 of them. The last ten trials
before each size go through the real dispatcher, progress line, retention and MLflow record. Tune's own cost
comes from a real Ray that runs 1,000 trials which do nothing. All times are CPU seconds.
"""

import argparse
import json
import math
import os
import platform
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stderr
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.config.dimensions import Choices, Dimension
from tunesemble.core.store.folder import StudyFolder, checkpoint_file, trial_file
from tunesemble.core.store.predictions import write_predictions
from tunesemble.core.store.records import Checkpoint, Outcome, Proposal
from tunesemble.ensembling.selection import needed_checkpoints
from tunesemble.pipeline import Plan
from tunesemble.reports.progress import SearchProgress, StatusLine
from tunesemble.reports.tracking.tracker import DATABASE, import_mlflow
from tunesemble.search.cluster.placement import Placement
from tunesemble.search.retention import enforce_budget
from tunesemble.search.tune.launch import TUNE_ENVIRONMENT, end_session
from tunesemble.search.tune.local_ray import private_ray_environment

SIZES = (10, 100, 1000)
WINDOW = 10
RUNGS = 4
DEV_ROWS = 1000
WEIGHTS_BYTES = 220_000_000
TRIALS_IN_BUDGET = 20
CLASSES = {"sentiment": 5, "paraphrase": 2, "similarity": 0}
ENCODER = "google/bert_uncased_L-2_H-128_A-2"


def write_study(home: Path) -> Path:
    generator, tasks, rows = np.random.default_rng(0), {}, range(DEV_ROWS + 200)
    for name, classes in CLASSES.items():
        labels = generator.integers(classes, size=len(rows)) if classes else generator.random(len(rows))
        table = {"first": [f"{name} {row}" for row in rows], "second": "text", "label": labels}
        pd.DataFrame(table).to_csv(home / f"{name}.csv", index=False)
        tasks[name] = {
            "kind": "classification" if classes else "regression",
            "text": ["first"] if name == "sentiment" else ["first", "second"],
            "label": "label",
            "train": f"{name}.csv",
        }
    study = {"tasks": tasks, "split": {"dev": DEV_ROWS, "holdout": 0}, "recipe": {"encoder": ENCODER}}
    (home / "study.yaml").write_text(json.dumps(study | {"search": {"trials": SIZES[-1]}}))
    return home / "study.yaml"


class Simulation:
    """As in a search, the dispatcher and the watchers each have their own view of the folder."""

    def __init__(self, study: Path, out: Path) -> None:
        import_mlflow()
        from tunesemble.reports.tracking.record import MlflowRecord
        from tunesemble.search.tune.tuning import Dispatcher

        plan = Plan(study, out, ())
        with plan.opened(plan.space.encoders(), searching=False) as (self.folder, _):
            self.out, self.space = out, plan.space
        self.dispatcher = Dispatcher(StudyFolder(out), plan.space, Placement(1, 0, 1), 1, math.inf)
        self.progress = SearchProgress(self.folder, StatusLine(), SIZES[-1], math.inf)
        self.record = MlflowRecord(self.folder)
        self.dev = {name: self.folder.examples(name, "dev") for name in CLASSES}
        self.random, self.noise = random.Random(0), np.random.default_rng(0)
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds[part] += time.process_time() - started

    def play_trial(self) -> None:
        """Each beats the last, so that none is pruned. The watchers look at every checkpoint."""
        with self.timing("sampler"):
            number = self.dispatcher.suggest("trial")["number"]
        proposal = self.folder.trial(number).proposal
        for rung in range(1, RUNGS + 1):
            self.add_checkpoint(proposal, rung, 0.8 + number / 10_000, kept=True)
            if rung == RUNGS:
                self.write(trial_file(number, "outcome.json"), Outcome(state="complete"))
            with self.timing("pruner"):
                assert self.dispatcher.goes_on(number)
            with self.timing("folder"):
                self.folder.trials()
            with self.timing("progress"), redirect_stderr(StringIO()):
                self.progress.update()
            with self.timing("retention"):
                enforce_budget(self.folder, lambda: needed_checkpoints(self.folder))
            with self.timing("mlflow"):
                list(self.record.sync(active=True))
        with self.timing("pruner"):
            self.dispatcher.on_trial_complete("trial", {})

    def write(self, name: str, record: Any) -> None:
        (self.out / name).parent.mkdir(exist_ok=True)
        (self.out / name).write_text(record.model_dump_json(indent=1))

    def add_checkpoint(self, proposal: Proposal, rung: int, score: float, kept: bool) -> None:
        tasks = [task.name for task in proposal.spec.tasks]
        checkpoint = Checkpoint(
            trial=proposal.number,
            step=100 * rung,
            rung=rung / RUNGS,
            progress=rung / RUNGS,
            scores={task: score - self.random.random() / 100_000 for task in tasks},
            train_losses=dict.fromkeys(tasks, 1 / rung),
            train_seconds=1.0,
            row_seconds=dict.fromkeys(tasks, 1e-4),
            weights_sha256=uuid.uuid4().hex,
            weights_bytes=WEIGHTS_BYTES,
            created=time.time(),
        )
        self.write(checkpoint_file(checkpoint, "json"), checkpoint)
        if kept:
            (self.out / checkpoint_file(checkpoint, "safetensors")).touch()
        for place, task in enumerate(CLASSES):
            if task in tasks and kept:
                write_predictions(
                    self.folder, checkpoint, task, self.dev[task]["key"], self.predictions(task)
                )
            elif task in tasks:  # Never read, but listed.
                (self.out / checkpoint_file(checkpoint, f"dev-{place}.parquet")).touch()

    def predictions(self, task: str) -> np.ndarray:
        labels = self.dev[task]["label"].to_numpy()
        if not CLASSES[task]:
            return labels + self.noise.normal(0, 0.2, len(labels))
        odds = np.exp(np.eye(CLASSES[task])[labels] + self.noise.normal(size=(len(labels), CLASSES[task])))
        return (odds / odds.sum(1, keepdims=True)).astype(np.float32)

    def add_past_trial(self, number: int, kept: bool) -> None:
        def at_random(key: str, dimension: Dimension) -> Any:
            if isinstance(dimension, Choices):
                return self.random.choice(dimension.values)
            return dimension.nearest(self.random.uniform(dimension.low, dimension.high))

        while not self.space.is_sensible(values := self.space.draw(at_random)):
            pass
        spec = self.space.spec(values | {"seed": number})
        proposal = Proposal(
            number=number, origin="sampled", chosen=values, spec=spec, rungs=RUNGS, created=1.0
        )
        self.write(trial_file(number, "proposal.json"), proposal)
        for rung in range(1, RUNGS + 1):
            self.add_checkpoint(proposal, rung, self.random.uniform(0.5, 0.8), kept)
        self.write(trial_file(number, "outcome.json"), Outcome(state="complete"))

    def skip_to(self, count: int) -> None:
        """Adds past trials: some with weights if the disk budget has room, and the rest without."""
        first = len(self.folder.trials())
        if first == count:
            return
        with_weights = max(0, TRIALS_IN_BUDGET - first)
        copies = range(first + with_weights + 1, count)
        for number in range(first, copies.start):
            self.add_past_trial(number, kept=number < first + with_weights)
        list(self.record.sync(active=True))
        for number in copies:
            self.add_past_trial(number, kept=False)
        copy_run(self.out / DATABASE, copies.start - 1, copies)
        self.record = type(self.record)(self.folder)
        assert list(self.record.sync(active=True)) == []
        # A live dispatcher would have met these trials one by one.
        self.dispatcher.proposer.next(self.dispatcher.folder.trials())


def copy_run(database: Path, original: int, numbers: range) -> None:
    """Copies a trial's rows in SQL, since logging a thousand trials would take minutes."""
    with closing(sqlite3.connect(database)) as connection, connection:
        ask = connection.execute
        (run,) = ask(
            "SELECT run_uuid FROM tags WHERE key = 'tunesemble.run' AND value = ?", [str(original)]
        ).fetchone()
        ids = {
            run,
            *(row[0] for row in ask("SELECT model_id FROM logged_models WHERE source_run_id = ?", [run])),
        }
        tables = [row[0] for row in ask("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = [(table, row) for table in tables for row in ask(f"SELECT * FROM {table}") if ids & set(row)]
        for number in numbers:
            fresh = {old: old[:-32] + uuid.uuid4().hex for old in ids}
            for table, row in rows:
                ask(
                    f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", [fresh.get(v, v) for v in row]
                )
            ask(
                "UPDATE tags SET value = ? WHERE key = 'tunesemble.run' AND run_uuid = ?",
                [number, fresh[run]],
            )


def command_seconds(*arguments: object) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    done = subprocess.run(
        [sys.executable, "-m", "tunesemble", *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return used() - before


def run_empty_trials(scratch: Path) -> None:
    """In a process with the driver's environment. Outside the measured windows a trial has one step."""
    from ray import tune
    from ray.tune.search import Searcher

    from tunesemble.search.tune.driver import _start_local_ray

    clock = []

    class Empty(tune.Trainable):
        def step(self) -> dict[str, Any]:
            return {"done": self.iteration >= self.config["checkpoints"]}

        def reset_config(self, config: dict[str, Any]) -> bool:
            return True

    class Counter(Searcher):
        running = False

        def suggest(self, trial_id: str) -> Any:
            if self.running:
                return None
            clock.append(time.process_time())
            if len(clock) > SIZES[-1]:
                # The first trial waits for its worker to start.
                windows = {size: np.diff(clock[max(1, size - WINDOW) : size + 1]).mean() for size in SIZES}
                (scratch / "tune.json").write_text(json.dumps(windows))
                os._exit(0)
            self.running = True
            return {"checkpoints": RUNGS * any(size - WINDOW < len(clock) <= size for size in SIZES)}

        def on_trial_complete(self, *_: Any, **__: Any) -> None:
            self.running = False

        def save(self, checkpoint_path: str) -> None:
            Path(checkpoint_path).touch()

    _start_local_ray(scratch)
    tune.Tuner(
        Empty,
        tune_config=tune.TuneConfig(search_alg=Counter(), num_samples=-1, reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=str(scratch),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()


def tune_seconds() -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path.
        child = subprocess.Popen(
            [sys.executable, __file__, "--empty-trials", scratch],
            env=os.environ | TUNE_ENVIRONMENT | private_ray_environment(),
            start_new_session=True,
        )
        try:
            child.wait()
        finally:
            end_session(child.pid)
        return json.loads(Path(scratch, "tune.json").read_text())


def measure(home: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    study, out, tune = write_study(home), home / "out", tune_seconds()
    simulation = Simulation(study, out)
    for size in SIZES:
        simulation.skip_to(size - WINDOW)
        simulation.seconds.clear()
        for _ in range(WINDOW):
            simulation.play_trial()
        parts = {part: seconds / WINDOW for part, seconds in simulation.seconds.items()} | {
            "tune": tune[str(size)]
        }
        commands = {
            "status": command_seconds("status", out),
            "resume": command_seconds("search", study, "--out", out, "--set", f"search.trials={size}"),
            "report": command_seconds("report", out),
        }
        yield size, {"per_trial": parts | {"total": sum(parts.values())}, "commands": commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "driver_scale.json")
    parser.add_argument("--empty-trials", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.empty_trials:
        return run_empty_trials(options.empty_trials)
    packages = {package: version(package) for package in ("ray", "optuna", "mlflow")}
    results = {"setup": {"machine": f"{platform.machine()}, {os.cpu_count()} cores", **packages}}
    with tempfile.TemporaryDirectory() as home:
        for size, figures in measure(Path(home)):
            results[str(size)] = json.loads(
                json.dumps(figures), parse_float=lambda text: round(float(text), 4)
            )
            print(size, results[str(size)], flush=True)
    options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
