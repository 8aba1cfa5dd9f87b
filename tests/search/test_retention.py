"""Weights stay within the disk budget, and what is needed stays regardless."""

import shutil
from pathlib import Path

import pytest
from support.faults import CPU, dispatcher_of, open_folder, search_without_ray
from support.studies import write_study

import tunesemble
from tunesemble.core.store.records import first_baseline, kept_checkpoints, leader
from tunesemble.core.training.trial import run_trial
from tunesemble.ensembling.records import Selection
from tunesemble.ensembling.selection import needed_checkpoints
from tunesemble.search.retention import enforce_budget


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder):
    sections = {"search": {"trials": 6, "checkpoints": 5, "prune": False}, "ensemble": {"max_members": 2}}
    study = write_study(tmp_path_factory.mktemp("retention"), encoder, recipe={"epochs": 2}, **sections)
    search_without_ray(open_folder(study, study.parent / "out"))
    return study


@pytest.fixture
def out(study, tmp_path):
    return Path(shutil.copytree(study.parent / "out", tmp_path / "out"))


def kept(folder):
    return {checkpoint.name for checkpoint in kept_checkpoints(folder.trials())}


def size(out):
    return sum(path.stat().st_size for path in out.glob("trials/*/*.safetensors"))


def enforce(folder):
    enforce_budget(folder, lambda: needed_checkpoints(folder))


@pytest.mark.slow
def test_weights_fit_the_budget_and_all_else_stays(study, out):
    budget, others = size(out) * 6 // 10, {*out.glob("trials/*/*.json"), *out.glob("trials/*/*.parquet")}
    folder = open_folder(study, out, search__disk=budget)
    members = Selection.model_validate(tunesemble.ensemble(out, combiner="greedy")).members
    (out / "ensemble.json").unlink()
    enforce(folder)
    assert 0.7 * budget < size(out) <= budget
    assert all(path.exists() for path in others)
    assert set(members) <= kept(folder)
    for task in folder.tasks.values():
        assert {leader(folder.trials(), task).name, first_baseline(folder.trials(), task).name} <= kept(
            folder
        )


@pytest.mark.slow
def test_nothing_goes_while_the_budget_holds(study, out):
    before = size(out)
    enforce_budget(open_folder(study, out, search__disk=before), pytest.fail)
    assert size(out) == before


@pytest.mark.slow
def test_an_export_and_a_newer_frozen_selection_both_survive_the_smallest_budget(study, out):
    tunesemble.export(out)
    before = tunesemble.predict(out / "export", study.parent / "topic-test.csv", "topic")
    newer = tunesemble.ensemble(out, combiner="average", max_members=4)
    folder, everything = open_folder(study, out, search__disk=1), size(out)
    enforce(folder)
    assert size(out) < everything
    assert tunesemble.predict(out / "export", study.parent / "topic-test.csv", "topic").equals(before)
    summary = tunesemble.export(out)
    assert summary["digest"] == newer["digest"]
    for task in summary["tasks"].values():
        assert None not in (task["best_single"]["holdout"], task["first_trial"]["holdout"])


def test_a_running_trial_keeps_its_latest_checkpoint_and_resume_state(study, out):
    hopeless = [{"learning_rate": 1e-9}]
    folder = open_folder(study, out, search__disk=1, search__trials=7, search__recipes=hopeless)
    checkpoints = run_trial(folder, dispatcher_of(folder).suggest("id")["number"], CPU)
    first, latest = next(checkpoints), next(checkpoints)
    enforce_budget(folder, set)
    assert latest.name in kept(folder) and first.name not in kept(folder)
    assert (out / f"trials/0006/step-{latest.step}.resume").exists()


def test_over_budget_for_good_an_ensemble_is_chosen_only_when_there_is_news(study, out):
    folder, asked = open_folder(study, out, search__disk=1, search__trials=7), []
    spare = sorted(kept(folder))[-10:]

    def needed():
        asked.append(True)
        return set(spare)

    for _ in range(3):
        enforce_budget(folder, needed)
    assert len(asked) == 1 and set(spare) <= kept(folder)
    search_without_ray(folder)
    for _ in range(3):
        enforce_budget(folder, needed)
    assert len(asked) == 2
