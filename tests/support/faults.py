"""What the tests of recovery share: a search without Ray, commands to signal, and MLflow's record as data."""

import math
import os
import resource
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import torch

import tunesemble
from support.studies import COMMAND
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.training.trial import run_trial
from tunesemble.pipeline import Plan
from tunesemble.reports.tracking.tracker import import_mlflow, tracking_uri
from tunesemble.search.cluster.placement import Placement
from tunesemble.search.space import Space
from tunesemble.search.tune.tuning import Dispatcher

CPU = torch.device("cpu")


def open_folder(study, out, searching=False, **changes):
    plan = Plan(study, out, {key.replace("__", "."): value for key, value in changes.items()})
    with plan.opened(plan.space.encoders(), searching) as (folder, _):
        return folder


def dispatcher_of(folder, slots=1, budget_end=math.inf):
    return Dispatcher(folder, Space.of_folder(folder), Placement(1, 0.0, slots), slots, budget_end)


@contextmanager
def one_thread():
    """As in a worker with one core. Sums are rounded differently with more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def play_trial(dispatcher, name, config, watch=lambda: None):
    """What Tune and a worker do with a suggestion."""
    with one_thread():
        for _ in run_trial(dispatcher.folder, config["number"], CPU, config["deadline"]):
            goes_on = dispatcher.goes_on(config["number"])
            watch()
            if not goes_on:
                break
    dispatcher.on_trial_complete(name, {})


def search_without_ray(folder, budget_end=math.inf, watch=lambda: None):
    dispatcher = dispatcher_of(folder, budget_end=budget_end)
    while (config := dispatcher.suggest("only")) != dispatcher.FINISHED:
        play_trial(dispatcher, "only", config, watch)
    if dispatcher.error:
        raise dispatcher.error
    return folder.trials()


def run_without_ray(study, out):
    """`run`, which finds its trials done. test_faults.py shows that Ray trains the same ones."""
    search_without_ray(open_folder(study, out, searching=True))
    return tunesemble.run(study, out=out)


def undisturbed_weights(folder, scratch, numbers):
    """The digests of those trials' checkpoints, when trained in one go in this process."""
    fresh = shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns("step-*", "outcome.json"))
    with one_thread():
        made = [each for number in numbers for each in run_trial(StudyFolder(fresh), number, CPU)]
    return {checkpoint.name: checkpoint.weights_sha256 for checkpoint in made}


def essence(trial):
    """All that a fault must leave as it would have been."""
    weights = [(c.step, c.weights_sha256, c.scores, c.train_losses) for c in trial.checkpoints]
    return trial.spec.recipe, weights, trial.state, trial.outcome and trial.outcome.reason


def wait_for(condition, seconds=300):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition was never met"
        time.sleep(0.05)
    return result


@contextmanager
def files_limited_to(size):
    """Longer writes really fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Running:
    """`tunesemble ARGUMENTS` in the background. All that it starts has ended when the block has."""

    def __init__(self, *arguments, **environment):
        self.mark, self.seen = uuid.uuid4().hex, set()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            env=os.environ | environment | {"STARTED_BY_TEST": self.mark},
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.log.close()

    @property
    def output(self):
        return os.pread(self.log.fileno(), 2**20, 0).decode()

    def family(self):
        """Orphans are known by their environment. Ray's workers overwrite theirs, so they are remembered."""
        for process in set(psutil.process_iter()) - self.seen:
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == self.mark:
                    self.seen.add(process)
        with suppress(psutil.Error):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self.seen if _is_alive(process)]

    def find(self, *words):
        """The descendant whose command line has all these words."""
        with suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                if all(word in " ".join(process.cmdline()) for word in words):
                    return process
        return None

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_for(met)

    def send(self, number):
        """To the whole group, as a terminal does."""
        self.family()
        os.killpg(self.process.pid, number)

    def ends(self, status):
        assert self.process.wait(300) == status, self.output
        assert "Traceback" not in self.output, self.output
        with suppress(AssertionError):
            wait_for(lambda: not self.family(), 60)
        assert [process.cmdline()[:3] for process in self.family()] == []
        return self.output


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def read_record(folder, uri=None):
    """The client, and this study's runs and models by name. Fails if a name occurs twice."""
    client = import_mlflow().MlflowClient(uri or tracking_uri(folder))
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, f"tags.`tunesemble.study` = '{folder.manifest['id']}'")
    models = client.search_logged_models(experiments, max_results=1000)
    models = [model for model in models if model.source_run_id in {run.info.run_id for run in runs}]
    runs_by_name, models_by_name = {run.info.run_name: run for run in runs}, {m.name: m for m in models}
    assert (len(runs_by_name), len(models_by_name)) == (len(runs), len(models))
    return client, runs_by_name, models_by_name


def assert_recorded_once(folder, uri=None):
    """MLflow says what the folder says: every trial, checkpoint and point of a curve, and each once."""
    client, runs, models = read_record(folder, uri)
    parent = runs.pop(f"study {folder.study.name}")
    trials = {f"trial-{trial.number:04d}": trial for trial in folder.trials()}
    assert runs.keys() == trials.keys()
    assert {name for name in models if not name.startswith("ensemble")} == folder.checkpoints().keys()
    for name, trial in trials.items():
        run = runs[name]
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert run.data.tags["state"] == trial.state
        assert float(run.data.params["learning_rate"]) == trial.spec.recipe.learning_rate
        outputs = client.get_run(run.info.run_id).outputs.model_outputs
        assert sorted(output.step for output in outputs) == [c.step for c in trial.checkpoints]
        points = [
            (point.step, point.value)
            for key in run.data.metrics
            if key.startswith("dev/")
            for point in client.get_metric_history(run.info.run_id, key)
        ]
        assert sorted(points) == sorted((c.step, s) for c in trial.checkpoints for s in c.scores.values())
        for checkpoint in trial.checkpoints:
            model = models[checkpoint.name]
            scores = [metric.value for metric in model.metrics if metric.key.startswith("dev/")]
            assert (model.status, sorted(scores)) == ("READY", sorted(checkpoint.scores.values()))
            weights = folder.storage.url(f"trials/{trial.number:04d}/step-{checkpoint.step}.safetensors")
            assert model.tags["location"] == (
                weights if checkpoint.step in trial.kept else "weights not kept"
            )
