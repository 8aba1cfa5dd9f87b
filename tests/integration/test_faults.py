"""One study goes through every fault in turn, on real processes, and must end as if none had happened."""

import resource
import signal
import sys

import pytest
from support.cli import ONE_CORE
from support.faults import Running, assert_recorded_once, essence, open_folder, search_without_ray
from support.studies import command, write_study

import tunesemble
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.stored_model import StoredModel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")


class Ordeal:
    def __init__(self, study, out):
        self.study, self.out, self.saved = study, out, {}

    def start(self):
        self.note_checkpoints()
        self.old_drafts = set(self.out.glob(".partial-*"))
        # One core, so that the order of trials is that of the undisturbed search.
        return Running("run", self.study, "--out", self.out, **ONE_CORE)

    def records(self):
        return set(self.out.glob("trials/*/step-*.json"))

    def note_checkpoints(self):
        """Those noted earlier must be the very same still."""
        now = {path: path.read_bytes() for path in self.records()}
        assert self.saved.items() <= now.items()
        self.saved = now

    def has_advanced(self):
        return self.records() > self.saved.keys()

    def is_exporting(self):
        return any(path.is_dir() for path in set(self.out.glob(".partial-*")) - self.old_drafts)

    def stopped_worker(self, run):
        """The worker, suspended while its trial has a resume state."""

        def catch():
            worker = any(self.out.glob("trials/*/*.resume")) and run.find("ray::", ".train")
            if worker:
                worker.suspend()
                if any(t.checkpoints and not t.outcome for t in StudyFolder(self.out).trials()):
                    return worker
                worker.resume()
            return None

        return run.until(catch)


def test_a_study_ends_the_same_after_every_fault(tmp_path, encoder):
    diverging, hopeless = {"learning_rate": 1e30}, {"tasks": ["score"], "learning_rate": 1e-9}
    recipes = [{}, diverging, *({"seed": seed} for seed in range(10, 14)), hopeless]
    search = {"trials": 10, "checkpoints": 3, "recipes": recipes}
    study = write_study(tmp_path, encoder, rows=120, recipe={"epochs": 2}, search=search)
    ordeal = Ordeal(study, out := tmp_path / "out")

    with ordeal.start() as run:  # SIGTERM while Ray is starting.
        run.until(lambda: ordeal.records() and run.find("gcs_server"))
        run.send(signal.SIGTERM)
        run.ends(130)

    with ordeal.start() as run:  # A second run, a killed worker, and Ctrl-C.
        worker = ordeal.stopped_worker(run)
        assert f"in use by process {run.process.pid}" in command("run", study, "--out", out, status=2).stderr
        ordeal.note_checkpoints()
        worker.kill()
        run.until(ordeal.has_advanced)
        run.send(signal.SIGINT)
        run.ends(130)

    with ordeal.start() as run:  # kill -9 of Ray's driver.
        run.until(ordeal.has_advanced)
        run.family()
        run.find("tunesemble.search.tune.driver").kill()
        assert "Run again to resume" in run.ends(1)

    with ordeal.start() as run:  # kill -9 of the command.
        run.until(ordeal.has_advanced)
        run.send(signal.SIGKILL)
        run.ends(-signal.SIGKILL)

    with ordeal.start() as run:  # The disk is full.
        run.until(ordeal.has_advanced)
        worker = ordeal.stopped_worker(run)
        worker.rlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        worker.resume()
        assert f"Error: Cannot write {out}/trials/" in run.ends(1)

    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)):
        with ordeal.start() as run:  # The search ends, and the export is cut short.
            run.until(ordeal.is_exporting)
            run.send(number)
            run.ends(status)

    summary = tunesemble.run(study, out=out)
    ordeal.note_checkpoints()
    folder = StudyFolder(out)
    undisturbed = search_without_ray(open_folder(study, tmp_path / "undisturbed"))
    assert list(map(essence, folder.trials())) == list(map(essence, undisturbed))
    assert summary["trials"]["pruned"] > 0 and summary["holdout_openings"] == 1
    assert [trial.number for trial in undisturbed if trial.state == "failed"] == [1]
    for checkpoint in folder.checkpoints().values():
        StoredModel.of_checkpoint(folder, checkpoint).read_weights()
    assert [*out.rglob("*.resume"), *out.rglob(".partial-*")] == []
    assert_recorded_once(folder)
