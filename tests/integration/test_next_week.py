"""A study that follows another: its recipes, its export as the encoder, and the rows that it saw."""

import json
import runpy
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support.faults import search_without_ray
from support.studies import make_tables

import tunesemble
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import ENCODER_PATHS, find_pretrained, locate
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.pipeline import Plan
from tunesemble.search.cluster.shared_encoders import share_encoders
from tunesemble.search.jobs import bundle, entry
from tunesemble.search.proposer import Proposer

pytestmark = pytest.mark.slow
TABLES = make_tables(400)


def study_of(rows, encoder, **sections):
    """The first rows of each table, so that a larger study holds a smaller one's."""
    tasks = {
        name: {
            "kind": "regression" if name == "score" else "classification",
            "text": ["text"] if name == "topic" else ["first", "second"],
            "label": "label",
            "id": "id",
            "train": table[:rows],
        }
        for name, table in TABLES.items()
    }
    recipe = {"encoder": str(encoder), "epochs": 2, "head_init": "random"}
    search = {"checkpoints": 1, "baselines": False}
    return {"tasks": tasks, "recipe": recipe, "search": search, "ensemble": {"learn_dev": False}} | sections


@pytest.fixture(scope="module")
def first(made_once, encoder):
    def make(out):
        for rate in (1e-6, 3e-3, 1e-4):
            tunesemble.train(study_of(160, encoder), out=out, set={"recipe.learning_rate": rate})
        tunesemble.ensemble(out, max_total=1)
        tunesemble.export(out)

    return made_once("first-week", make)


def ids(source, *splits):
    if isinstance(source, Plan):
        return {i for data in source.dataset.tasks.values() for s in splits for i in getattr(data, s)["id"]}
    folder = StudyFolder(source)
    return {i for task in folder.tasks for split in splits for i in folder.read_split(task, split)["id"]}


def scored(source):
    return ids(source, "dev", "holdout")


def test_the_best_recipes_come_first_and_the_folder_remembers_them(first, encoder, tmp_path):
    study, old = study_of(260, encoder), StudyFolder(first).trials()
    plan = Plan(study, tmp_path, (), first)
    proposal = Proposer(plan.space).next([])
    best = max(old, key=lambda trial: trial.checkpoints[-1].scores["topic"])
    assert (proposal.origin, proposal.spec.recipe) == ("earlier", best.spec.recipe)
    assert [origin for origin, _ in plan.space.listed()[:4]] == ["earlier"] * 3 + ["given"]
    assert not scored(plan) & ids(first, "train", "dev") and ids(plan, "holdout") & ids(first, "holdout")
    with plan.opened([], searching=True):
        again = Plan(study, tmp_path, ())
    assert again.space.listed() == plan.space.listed() and scored(again) == scored(plan)
    fixed = Plan(study, tmp_path, {"space": {"learning_rate": {"low": 1e-5, "high": 1e-3}}})
    assert {values["learning_rate"] for values in fixed.space.earlier_points()} == {1e-5, 1e-4, 1e-3}


def first_predictions(export, task, old, examples):
    spec = ModelSpec.of(Recipe(encoder=str(export), head_init="random"), {task.name: task})
    weights = initial_weights(spec, find_pretrained(str(export)))
    model = load_model(spec, weights, torch.device("cpu"))
    tokenizer, length = old.tokenizer, spec.recipe.max_length
    sides = tokenizer.sequences(tokenizer.tokenise(examples, length), "cross", length)
    return predict_pooled(model, 0, pool_all(model, 0, sides))


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("topic", ("weather", "FOOD", "sport")),
        ("topic", ("art", "food", "sport", "weather")),
        ("topic", ("weather", "food")),
        ("match", ("1", "0")),
        ("match", ("0", "new", "1")),
        ("score", ()),
    ],
)
def test_a_model_starts_where_the_export_left_off_whatever_became_of_the_classes(first, name, classes):
    export, dev = tunesemble.load(first), StudyFolder(first).examples(name, "dev")
    (old,) = export.members.values()
    was, before = export.tasks[name], old.predict(name, dev)
    task = was.model_copy(update={"classes": classes} if classes else {"mean": 3.0, "std": 2.0})
    after = first_predictions(first / "export", task, old, dev)
    if classes:
        kept = [place for place, each in enumerate(classes) if each.lower() in was.classes]
        assert np.isin(after.argmax(1), kept).all()
        before, after = before[:, [was.classes.index(classes[p].lower()) for p in kept]], after[:, kept]
        before, after = (each / each.sum(1, keepdims=True) for each in (before, after))
    np.testing.assert_allclose(after, before, atol=2e-3)
    renamed = first_predictions(first / "export", was.model_copy(update={"name": "other"}), old, dev)
    assert np.abs(renamed - old.predict(name, dev)).max() > 0.01


def test_the_record_carries_through_exports_students_and_refits(first, encoder, tmp_path):
    second, third = tmp_path / "second", tmp_path / "third"
    only_new = study_of(280, first / "export")
    for task in only_new["tasks"].values():
        task["train"] = task["train"][160:]
    tunesemble.train(only_new, out=second, set={"recipe.epochs": 0})
    tunesemble.export(second, holdout=False)
    tunesemble.distill(second, set={"recipe.epochs": 1}, holdout=False)
    used = ids(first, "train", "dev") | ids(second, "train", "dev")
    plans = [Plan(study_of(400, second / name), third, ()) for name in ("export", "distilled")]
    for plan in (*plans, Plan(study_of(400, encoder), third, (), second)):
        assert not scored(plan) & used and scored(plan) & ids(second, "holdout")
    tunesemble.refit(second)
    for plan in (
        Plan(study_of(400, second / "refit"), third, ()),
        Plan(study_of(400, encoder), third, (), second),
    ):
        assert not scored(plan) & (used | ids(second, "holdout"))
    with pytest.raises(InputError, match="A student cannot start from"):
        tunesemble.distill(second, set={"recipe.encoder": str(second / "refit"), "recipe.epochs": 1})


def test_a_holdout_that_two_models_were_scored_on_counts_as_seen(first, encoder, tmp_path):
    copy = Path(shutil.copytree(first, tmp_path / "copy"))
    tunesemble.distill(copy)
    for start, earlier in ((copy / "distilled", None), (encoder, copy)):
        assert not scored(Plan(study_of(260, start), tmp_path / "out", (), earlier)) & ids(first, "holdout")


def test_a_cluster_gets_the_recipes_the_record_and_the_export(first, tmp_path, monkeypatch):
    export, there = Path(shutil.copytree(first / "export", tmp_path / "export")), tmp_path / "there"
    here = Plan(study_of(260, export), tmp_path / "out", (), first)
    listed, frames = here.space.listed(), {f"DataFrame {n}.train": t[:260] for n, t in TABLES.items()}
    here.inherited.pack(Storage(tmp_path / entry.EARLIER))
    pieces = bundle.pack(here.study, frames, here.space.encoder_names(), tmp_path)
    shutil.rmtree(export)
    for piece in pieces:
        monkeypatch.syspath_prepend(piece.parent)
    entry.unpack(len(pieces), there)
    monkeypatch.setenv(ENCODER_PATHS, json.dumps({str(export): str(there / "encoder-0")}))
    plan = Plan(there / entry.STUDY, tmp_path / "out", (), there / entry.EARLIER)
    assert scored(plan) == scored(here) and plan.space.listed() == listed
    shared = share_encoders(Storage(tmp_path / "shared"), [locate(str(export))])
    monkeypatch.setenv(ENCODER_PATHS, shared[ENCODER_PATHS])
    shutil.rmtree(there)
    assert initial_weights(plan.space.spec({}), find_pretrained(str(export)))


def test_what_cannot_be_followed_is_refused_before_anything_is_written(first, encoder, tmp_path):
    def refused(cause, start=encoder, out=tmp_path / "out", rows=260, **options):
        with pytest.raises((InputError, RunError), match=cause):
            tunesemble.search(study_of(rows, start), out=out, **options)

    refused("not a study folder", from_=tmp_path / "nowhere")
    refused("name it as recipe.encoder", from_=first / "export")
    refused("Name a new one with --out", from_=first, out=first)
    refused("too few new rows", from_=first, rows=50)
    refused("rows that earlier models saw", first / "export", out=first, rows=160, set={"split.dev": "auto"})
    export = Path(shutil.copytree(first / "export", tmp_path / "export"))
    next(export.glob("members/*")).write_bytes(b"other weights")
    refused("does not match its checksum", export)
    (export / "seen.bin").write_bytes(b"")
    refused(r"seen\.bin is missing or damaged", export)
    assert not (tmp_path / "out").exists()


def test_the_example_runs(encoder, tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "next_week.py"
    monkeypatch.setenv(ENCODER_PATHS, json.dumps({runpy.run_path(example)["ENCODER"]: str(encoder)}))
    monkeypatch.setattr("tunesemble.pipeline.Driver", nullcontext)
    monkeypatch.setattr("tunesemble.pipeline.run_search", lambda folder, *_, **__: search_without_ray(folder))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(example, run_name="__main__")
    printed, april = capsys.readouterr(), StudyFolder("runs/april")
    assert "april: accuracy" in printed.out and "From the study 'march'" in printed.err
    assert "account" in april.tasks["queue"].classes and april.trial(0).proposal.origin == "earlier"
    last = pd.to_numeric(april.read_split("queue", "holdout")["id"])
    assert set(last) == set(range(last.min(), 13 * 7 * 8 + 1))
    page = Path("runs/april/report.html").read_text()
    assert "split by time" in page and "seen by an earlier model" in page
