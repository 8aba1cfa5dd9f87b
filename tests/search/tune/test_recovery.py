"""Faults within a trial, the dispatcher's answers to them, and the time budget. No Ray is started."""

import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.faults import (
    CPU,
    dispatcher_of,
    essence,
    files_limited_to,
    open_folder,
    play_trial,
    search_without_ray,
)
from support.studies import snapshot, write_study

import tunesemble
from tunesemble.core.errors import RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Lease
from tunesemble.core.store.records import Outcome
from tunesemble.core.store.storage import Damaged, StorageError
from tunesemble.core.training import trial as trial_module
from tunesemble.core.training.trainer import Trainer
from tunesemble.core.training.trial import run_trial
from tunesemble.search import budget
from tunesemble.search.proposer import has_work
from tunesemble.search.space import Space
from tunesemble.search.tune.tuning import ATTEMPTS, Pruner
from tunesemble.search.tune.worker import Worker

# With every kind of state that a resume has to carry.
STATEFUL = {"smart.lambda": 1, "bregman.ratio": 0.1, "task_weighting": "dynamic", "schedule": "plateau"}


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder):
    sections = {"recipe": {"epochs": 1}, "search": {"trials": 6, "checkpoints": 3, "recipes": [STATEFUL]}}
    return write_study(tmp_path_factory.mktemp("recovery"), encoder, rows=120, **sections)


@pytest.fixture(scope="module")
def begun(study):
    """A folder whose first trial has one checkpoint, and how that trial ends when left alone."""
    folder = open_folder(study, study.parent / "undisturbed")
    dispatcher_of(folder).suggest("first")
    checkpoints = run_trial(folder, 0, CPU)
    next(checkpoints)
    shutil.copytree(folder.storage.url(), study.parent / "begun")
    list(checkpoints)
    return study.parent / "begun", folder.trial(0)


@pytest.fixture
def folder(begun, tmp_path):
    return StudyFolder(shutil.copytree(begun[0], tmp_path / "out"))


@pytest.fixture
def steps(monkeypatch):
    """The numbers of the training steps that are made."""
    made, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, *a: (made.append(self.steps_done), step(self, *a)))
    return made


def files(folder, pattern):
    return sorted(Path(folder.storage.url("trials/0000")).glob(pattern))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.slow
def test_a_trial_goes_on_from_its_resume_state_and_clears_what_a_kill_left(folder, begun, steps):
    for name in ("step-7.safetensors", "step-7.resume", ".partial-" + "a" * 32, "progress.json"):
        folder.storage.write(f"trials/0000/{name}", b"half")
    list(run_trial(folder, 0, CPU))
    checkpoints = begun[1].checkpoints
    assert steps == list(range(checkpoints[0].step, checkpoints[-1].step))
    assert essence(folder.trial(0)) == essence(begun[1])
    assert [path.name for path in files(folder, "*")] == [
        path.name for path in sorted((begun[0].parent / "undisturbed/trials/0000").iterdir())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink])
def test_without_a_sound_resume_state_a_trial_starts_again_and_keeps_its_checkpoints(
    folder, begun, steps, damage
):
    damage(*files(folder, "*.resume"))
    first = folder.trial(0).checkpoints[0]
    assert list(run_trial(folder, 0, CPU, deadline=0)) == [] and steps == [0]
    list(run_trial(folder, 0, CPU))
    assert essence(folder.trial(0)) == essence(begun[1])
    assert folder.trial(0).checkpoints[0] == first


@pytest.mark.slow
@pytest.mark.parametrize("file", ["safetensors", "resume"])
def test_a_full_disk_leaves_the_trial_unfinished_and_able_to_go_on(folder, begun, file):
    before = snapshot(folder.storage.url())
    limit = files(folder, f"*.{file}")[0].stat().st_size - 100
    with pytest.raises(StorageError, match=f"Cannot write .*{file}: .*too large"), files_limited_to(limit):
        list(run_trial(folder, 0, CPU))
    assert before.items() <= snapshot(folder.storage.url()).items()
    list(run_trial(folder, 0, CPU))
    assert essence(folder.trial(0)) == essence(begun[1])


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written(folder, begun, monkeypatch):
    second, moved_on = begun[1].checkpoints[1].step, threading.Event()
    step, save_state = Trainer.step, trial_module.save_state

    def signalling(trainer, history):
        step(trainer, history)
        if trainer.steps_done == second + 2:
            moved_on.set()

    monkeypatch.setattr(Trainer, "step", signalling)
    monkeypatch.setattr(trial_module, "save_state", lambda *given: moved_on.wait(60) and save_state(*given))
    checkpoints = run_trial(folder, 0, CPU)
    assert next(checkpoints) == folder.trial(0).checkpoints[1] and moved_on.is_set()
    checkpoints.close()
    list(run_trial(folder, 0, CPU))  # From the state as it was at the checkpoint, not at the write.
    assert essence(folder.trial(0)) == essence(begun[1])


@pytest.mark.parametrize("name", ["proposal.json", "step-*.json"])
@pytest.mark.parametrize("content", ["", '{"number": 0}'])
@pytest.mark.slow
def test_a_damaged_record_is_named_with_a_way_out(folder, name, content):
    (record,) = files(folder, name)
    record.write_text(content)
    with pytest.raises(Damaged, match=f"{record} is missing or damaged.*delete {record.parent} to go on"):
        tunesemble.status(folder.storage.url())


def test_a_new_trial_never_inherits_the_checkpoints_of_one_that_lost_its_proposal(folder):
    files(folder, "proposal.json")[0].unlink()
    with pytest.raises(Damaged, match=r"proposal\.json is missing"):
        dispatcher_of(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "verb"), [("*.safetensors", "export"), ("*.dev-1.parquet", "ensemble")])
def test_a_damaged_checkpoint_is_named_and_the_advice_works(folder, pattern, verb):
    (weights,), location = files(folder, "*.safetensors"), folder.storage.url()
    truncate(*files(folder, pattern))
    with pytest.raises(RunError, match=f"{weights}"):
        getattr(tunesemble, verb)(location)
    assert not folder.storage.exists("export")
    weights.unlink()
    list(run_trial(folder, 0, CPU))
    assert tunesemble.ensemble(location)["tasks"]["match"]["candidates"] == 2


def out_of_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture
def waits(monkeypatch):
    waited = []
    clock = SimpleNamespace(time=time.time, perf_counter=time.perf_counter, sleep=waited.append)
    monkeypatch.setattr(trial_module, "time", clock)
    return waited


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "waited"), [(out_of_memory, [2, 15, 2]), (lambda: 1 / 0, [0, 0, 0])])
def test_passing_errors_cost_a_trial_nothing_but_time(folder, begun, monkeypatch, waits, fault, waited):
    first, second, _ = (checkpoint.step for checkpoint in begun[1].checkpoints)
    faulty_steps, learn = [first + 1, first + 1, second + 1], Trainer.learn

    def flaky(trainer, batches):
        if [trainer.steps_done] == faulty_steps[:1]:
            faulty_steps.pop(0)
            fault()
        learn(trainer, batches)

    monkeypatch.setattr(Trainer, "learn", flaky)
    list(run_trial(folder, 0, CPU))
    assert essence(folder.trial(0)) == essence(begun[1])
    assert waits == waited
    assert ["in flaky" in path.read_text() for path in files(folder, "error-*.txt")] == [True] * 3


def test_a_gpu_fault_ends_the_worker_and_not_the_trial(folder, monkeypatch):
    """Tune never reuses an actor whose step has raised, and the dispatcher then tries the trial again."""

    def fault(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(trial_module, "_attempt", fault)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    worker = SimpleNamespace(checkpoints=run_trial(folder, 0, torch.device("cuda")))
    with pytest.raises(RunError, match=r"The GPU failed .*illegal memory access"):
        Worker.step(worker)
    assert folder.trial(0).state == "unfinished" and len(files(folder, "error-*.txt")) == 1


def test_a_trial_with_no_time_to_wait_for_memory_stays_unfinished(folder, monkeypatch, waits):
    monkeypatch.setattr(Trainer, "learn", out_of_memory)
    assert list(run_trial(folder, 0, CPU, deadline=0)) == waits == []
    assert folder.trial(0).state == "unfinished"


def test_a_trial_that_runs_out_of_memory_fails_alone(folder, monkeypatch, waits):
    learn = Trainer.learn
    monkeypatch.setattr(Trainer, "learn", lambda t, b: (out_of_memory if t.recipe.seed == 1 else learn)(t, b))
    trials = search_without_ray(folder)
    failed = {trial.number: trial.outcome.reason for trial in trials if trial.state == "failed"}
    assert len(trials) == 6 and list(failed) == [1] and failed[1].startswith("out of memory")
    assert b"in out_of_memory" in folder.storage.read(failed[1].rpartition(" ")[2])


def test_divergence_is_noticed_before_the_next_rung(study, tmp_path, steps, monkeypatch):
    monkeypatch.setattr(trial_module, "PROGRESS_SECONDS", -1)
    changes = {"search__recipes": [{"learning_rate": 1e30}], "recipe__epochs": 30, "search__trials": 1}
    (trial,) = search_without_ray(open_folder(study, tmp_path, **changes))
    assert (trial.state, trial.checkpoints) == ("failed", []) and "diverged" in trial.outcome.reason
    assert len(steps) < 10


def test_a_search_whose_trials_all_fail_alike_stops_early(study, tmp_path, monkeypatch):
    def broken(trainer, _):
        raise ValueError(f"no kernel for size {trainer.recipe.seed}")

    monkeypatch.setattr(Trainer, "learn", broken)
    folder = open_folder(study, tmp_path)
    with pytest.raises(RunError, match="first 3 trials all failed alike: ValueError: no kernel"):
        search_without_ray(folder)
    assert len(folder.trials()) == 3


@pytest.mark.slow
def test_quick_failures_do_not_stop_a_search_in_which_a_slower_trial_succeeds(study, tmp_path):
    folder = open_folder(study, tmp_path)
    dispatcher = dispatcher_of(folder, slots=4)
    configs = [dispatcher.suggest(str(number)) for number in range(4)]
    for number in (1, 2, 3):
        folder.end_trial(number, Outcome(state="failed", reason="out of memory"))
        dispatcher.on_trial_complete(str(number), {})
    assert dispatcher.suggest("held back") is None
    play_trial(dispatcher, "0", configs[0])
    assert dispatcher.suggest("4")["number"] == 4 and not dispatcher.error


@pytest.mark.parametrize(
    ("crash", "cause"),
    [
        ("The actor is dead because its worker process has died.", "lack of memory"),
        ('  File "worker.py", line 9, in step\nImportError: no torch\n', "ImportError: no torch"),
    ],
)
def test_a_trial_fails_only_if_its_process_keeps_dying_at_the_same_place(folder, tmp_path, crash, cause):
    (error_file := tmp_path / "error.txt").write_text(crash)
    dispatcher = dispatcher_of(folder)

    def die(times):
        for _ in range(times):
            assert dispatcher.suggest("id")["number"] == 0
            Pruner(dispatcher).on_trial_error(None, SimpleNamespace(trial_id="id", error_file=error_file))
            dispatcher.on_trial_complete("id", error=True)

    die(ATTEMPTS - 1)
    next(run_trial(folder, 0, CPU))
    die(ATTEMPTS)
    assert folder.trial(0).state == "failed" and cause in folder.trial(0).outcome.reason
    assert files(folder, "*.resume") == []
    assert folder.storage.read(folder.trial(0).outcome.reason.rpartition(" ")[2]).decode() == crash


def test_a_full_disk_in_the_driver_ends_the_search_with_its_message(study, tmp_path):
    dispatcher = dispatcher_of(open_folder(study, tmp_path))
    with files_limited_to(10):
        answer = dispatcher.suggest("id")
    assert answer == dispatcher.FINISHED and "Cannot write" in str(dispatcher.error)


def test_a_verdict_that_a_crash_cut_off_is_reached_on_resume(study, tmp_path):
    recipes = [{"learning_rate": 5e-3, "seed": seed} for seed in range(7)] + [{"learning_rate": 1e-9}]
    folder = open_folder(study, tmp_path, search__trials=8, search__recipes=recipes, recipe__tasks=["score"])
    pruned = next(trial for trial in search_without_ray(folder) if trial.state == "pruned")
    folder.storage.remove(f"trials/{pruned.number:04d}/outcome.json")
    assert essence(search_without_ray(StudyFolder(tmp_path))[pruned.number]) == essence(pruned)


def test_a_paused_trial_goes_on_under_a_larger_budget_to_the_same_weights(study, begun, tmp_path, steps):
    folder = open_folder(study, tmp_path, search__time=1, search__trials=2)
    (paused,) = search_without_ray(folder, budget_end=0)
    assert paused.state == "unfinished" and [c.rung for c in paused.checkpoints] == [None]
    assert not has_work(folder, Space.of_folder(folder), 0)
    list(run_trial(folder, 0, CPU))
    assert steps == list(range(begun[1].checkpoints[-1].step))
    assert folder.trial(0).checkpoints[-1].weights_sha256 == begun[1].checkpoints[-1].weights_sha256
    assert len(search_without_ray(open_folder(study, tmp_path, search__time="1d", search__trials=2))) == 2


@pytest.mark.slow
def test_time_spent_in_earlier_runs_counts(study, folder, capsys):
    with Lease(folder.storage, timed=True, started=time.time() - 3600):
        pass
    summary = tunesemble.run(study, out=folder.storage.url(), set={"search.time": "1h"})
    assert (sum(summary["trials"].values()), summary["unfinished_trials"]) == (0, 1)
    assert "Time ran out with trial 0 at 3" in capsys.readouterr().err


def slow_down(folder, row_seconds):
    (record,) = files(folder, "step-*.json")
    name = f"trials/0000/{record.name}"
    speeds = dict.fromkeys(folder.tasks, row_seconds)
    folder.storage.write_json(name, folder.storage.read_json(name) | {"row_seconds": speeds})
    return StudyFolder(folder.storage.url())


def test_the_slower_prediction_is_the_more_time_is_left_for_the_export(study, folder):
    open_folder(study, folder.storage.url(), search__time=100_000)
    end = time.time() + 100_000
    left = {
        s: end - dispatcher_of(slow_down(folder, s), 1, end).suggest("id")["deadline"] for s in (0, 1, 1e6)
    }
    predicted = sum(
        rows
        for facts in folder.manifest["data"].values()
        for k, rows in facts["rows"].items()
        if k != "train"
    )
    assert left[0] == pytest.approx(budget.FIXED_SECONDS, abs=0.1)
    assert predicted < left[1] < 3 * predicted
    assert left[1e6] == pytest.approx(budget.LARGEST_SHARE * 100_000)


def test_a_trial_stops_at_a_checkpoint_that_shows_the_export_to_be_slower_than_was_thought(study, folder):
    open_folder(study, folder.storage.url(), search__time=100_000)
    end = time.time() + 20_000
    assert dispatcher_of(slow_down(folder, 0), 1, end).goes_on(0)
    assert not dispatcher_of(slow_down(folder, 1e6), 1, end).goes_on(0)
    assert folder.trial(0).state == "unfinished"


def test_a_trial_that_paused_for_a_guessed_reserve_goes_on_before_any_new_one(study, tmp_path):
    folder = open_folder(study, tmp_path, search__time=100_000)
    dispatcher = dispatcher_of(folder, budget_end=time.time() + 9_000)  # Within the blind 10%.
    play_trial(dispatcher, "first", dispatcher.suggest("first"))
    assert folder.trial(0).state == "unfinished"
    assert dispatcher.suggest("again")["number"] == 0
