"""The time kept back for the export."""

import joblib
import pytest
from support.made_up_study import add_trials, start, table, task

from tunesemble.search.budget import reserved_seconds


@pytest.fixture
def folder(tmp_path):
    tasks = {"topic": task(table(["a", "b", "c"]))}
    return start(tmp_path, tasks, search={"time": 100_000}, ensemble={"learn_dev": False})


def changed(trial, **changes):
    trial.checkpoints[:] = [checkpoint.model_copy(update=changes) for checkpoint in trial.checkpoints]


@pytest.mark.parametrize(("encoder", "counts"), [("same", False), ("large", True)])
def test_another_encoders_best_is_allowed_for_though_many_score_higher(folder, encoder, counts):
    recipes = [{"encoder": "same"}] * 6 + [{"encoder": encoder, "dropout": 0.2}]
    trials = add_trials(folder, recipes, lambda recipe: 0.1 if "dropout" in recipe else 4).trials()
    before = reserved_seconds(folder, trials)
    changed(trials[-1], row_seconds={"topic": 1.0})
    rows = folder.row_counts("dev")["topic"] + folder.row_counts("holdout")["topic"]
    assert reserved_seconds(folder, trials) - before == pytest.approx(rows * counts, rel=0.01)


def test_less_is_kept_back_when_the_export_has_more_cores_than_a_trial(folder, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 4)
    trials, kept = add_trials(folder, [{}]).trials(), {}
    for device, threads in [("cpu", 1), ("cpu", 4), ("cuda", 1)]:
        changed(trials[0], row_seconds={"topic": 1.0}, threads=threads, device=device)
        kept[device, threads] = reserved_seconds(folder, trials)
    assert kept["cpu", 4] / 4 < kept["cpu", 1] < 0.7 * kept["cpu", 4]
    assert kept["cuda", 1] == kept["cpu", 4]
