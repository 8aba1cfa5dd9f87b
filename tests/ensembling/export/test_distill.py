"""The one model that stands in for an ensemble. Nothing here starts Ray."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load
from support.cli import printed_by
from support.made_up_study import task
from support.studies import make_tables

import tunesemble
from tunesemble import InputError, RunError
from tunesemble.core.data.seen import NOTHING, record_of
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.ensembling.export.distilling import distiller, texts
from tunesemble.ensembling.export.distilling.judging import Candidate, Judge
from tunesemble.ensembling.export.distilling.soups import form_of
from tunesemble.ensembling.export.seen_rows import seen_by_export
from tunesemble.reports.html import page

pytestmark = pytest.mark.slow

ROWS, NEW = make_tables()["topic"], make_tables(60, seed=5)["topic"]


@pytest.fixture(autouse=True)
def no_plots_or_mlflow(monkeypatch):
    monkeypatch.setattr(page, "MOST_TASKS_PLOTTED", 0)
    monkeypatch.setattr("tunesemble.stages.Tracker", nullcontext)
    monkeypatch.setattr("tunesemble.reports.mlflow_model.add_mlflow_model", lambda draft: None)


@pytest.fixture
def studied(made_once, encoder, tmp_path):
    """A frozen head, and two trials that start from it and overshoot in different directions."""

    def copy(learn_dev=False):
        def make(folder):
            study = {
                "tasks": {"t": task(ROWS, test=NEW[["text"]][50:])},
                "recipe": {"encoder": str(encoder), "epochs": 2, "batch_size": 16, "learning_rate": 3e-3},
                "split": {"dev": 0.3},
                "search": {"checkpoints": 2},
                "ensemble": {"learn_dev": learn_dev, "combiner": "average"},
            }
            for changes in ({"recipe.epochs": 0}, {"recipe.seed": 1}, {"recipe.seed": 2}):
                tunesemble.train(study, out=folder / "out", set=changes)
            tunesemble.export(folder / "out")

        made = made_once(f"distill-{learn_dev}", make)
        return Path(shutil.copytree(made / "out", tmp_path / str(learn_dev)))

    return copy


@pytest.fixture
def lessons(monkeypatch):
    """The teacher and the text of each student."""
    given, train = [], distiller.train_student

    def watched(folder, teacher, spec, start, rows, report):
        given.append((teacher, rows["t"]))
        return train(folder, teacher, spec, start, rows, report)

    monkeypatch.setattr(distiller, "train_student", watched)
    return given


def only_member(out):
    (member,) = tunesemble.load(out / "distilled").members.values()
    return member


def test_a_soup_is_the_mean_of_its_checkpoints_and_is_scored_as_served(studied, monkeypatch):
    out = studied()
    # Every average lowers this loss, and no checkpoint has it.
    folder, real_loss, falling = StudyFolder(out), Judge.loss, iter(range(-10, -100, -1))
    checkpoints = folder.checkpoints()
    stored = [Judge(folder, ["t"]).stored(each)["t"] for each in checkpoints.values()]
    monkeypatch.setattr(
        Judge,
        "loss",
        lambda judge, made: (
            real_loss(judge, made) if any(np.array_equal(made["t"], s) for s in stored) else next(falling)
        ),
    )
    result = tunesemble.distill(out, student=False)
    assert (result["method"], result["holdout_openings"]) == ("soup", 2)
    assert sorted(result["tried"][-1]["checkpoints"]) == sorted(checkpoints)  # The frozen head too.
    parts = [load(StoredModel.of_checkpoint(folder, each).read_weights()) for each in checkpoints.values()]
    member = only_member(out)
    assert not member.spec.recipe.frozen
    for name, value in load(member.read_weights()).items():
        mean = torch.stack([part[name].double() for part in parts]).mean(0)
        torch.testing.assert_close(value.double(), mean, rtol=1e-3, atol=1e-6)
    holdout = folder.read_split("t", "holdout")
    served = tunesemble.predict(out / "distilled", holdout["text_a"].tolist()).filter(like="probability")
    accuracy = (served.to_numpy().argmax(1) == holdout["label"]).mean()
    assert result["tasks"]["t"]["holdout"]["score"] == accuracy


def test_a_ruined_student_is_delivered_only_if_it_is_demanded(studied):
    out, ruin = studied(), {"recipe.learning_rate": 3.0, "recipe.epochs": 1}
    safe = tunesemble.distill(out, set=ruin, holdout=False)
    assert safe["method"] != "student" and safe["tried"][-1]["method"] == "student"
    forced = tunesemble.distill(out, set=ruin, student=True, holdout=False)
    assert forced["method"] == "student"
    assert forced["tasks"]["t"]["dev"]["score"] < safe["tasks"]["t"]["dev"]["score"]
    ruin |= {"recipe.learning_rate": 1e30}
    assert "diverged" in tunesemble.distill(out, set=ruin, holdout=False)["notes"][0]
    with pytest.raises(RunError, match="diverged"):
        tunesemble.distill(out, set=ruin, student=True)


def test_a_lead_must_be_more_than_a_hair_and_not_cost_the_metric(studied):
    judge = Judge(StudyFolder(studied()), ["t"])
    labels = judge.dev["t"]["label"].to_numpy()
    right, wrong = ({"t": np.eye(3)[each] * 0.7 + 0.1} for each in (labels, (labels + 1) % 3))
    first = Candidate("checkpoint", None, [], right, loss=0.0)
    rivals = [(right, -0.001, False), (right, -0.1, True), (wrong, -0.1, False)]
    for made, loss, wins in rivals:
        rival = replace(first, method="soup", predictions=made, loss=loss)
        assert (judge.choose([first, rival]) is rival) == wins
    # Mere overconfidence is no loss, since the result is calibrated.
    noisy = np.random.default_rng(0).dirichlet([2, 2, 2], len(labels)) + 0.2 * np.eye(3)[labels]
    mild, sharp = ({"t": each / each.sum(1, keepdims=True)} for each in (noisy, noisy**3))
    assert judge.loss(sharp) == pytest.approx(judge.loss(mild), abs=0.02)


@pytest.mark.parametrize(("lead", "students"), [(10.0, 0), (-10.0, 1)])
def test_a_student_is_trained_only_if_the_ensemble_leads(studied, lessons, monkeypatch, lead, students):
    monkeypatch.setattr(distiller, "LEAST_TO_TEACH", lead)
    printed = printed_by("distill", studied(), "--no-holdout")
    assert len(lessons) == students and ("No student was trained" in printed) == (not students)


def test_a_form_that_no_checkpoint_has_takes_a_student(studied):
    out, plain = studied(), {"recipe.pooling": "first", "recipe.epochs": 1}
    with pytest.raises(InputError, match="only a student will do"):
        tunesemble.distill(out, set=plain, student=False)
    assert [each["method"] for each in tunesemble.distill(out, set=plain)["tried"]] == ["student"]
    spec = only_member(out).spec
    assert spec.pooling(spec.tasks[0]) == "first"
    assert form_of(spec) != form_of(StudyFolder(out).trial(1).spec) == form_of(StudyFolder(out).trial(0).spec)


def test_unlabelled_text_reaches_the_student_without_held_out_rows(studied, lessons, tmp_path):
    out = studied()
    folder = StudyFolder(out)
    held = [folder.read_split("t", split)["text_a"] for split in ("dev", "holdout", "test")]
    copies = [text.upper() + "!" for rows in held for text in rows[:5]]
    pd.DataFrame({"text": [*NEW["text"][:50], *copies]}).to_csv(tmp_path / "more.csv", index=False)
    options = "--unlabelled", tmp_path / "more.csv", "--student", "--set", "recipe.epochs=1"
    assert "15 of the 65 unlabelled rows are left out" in printed_by("distill", out, *options)
    ((_, rows),) = lessons
    assert set(NEW["text"][:50]) <= set(rows["text_a"])
    assert not set(rows["text_a"]) & {*copies, *pd.concat(held)}
    new = record_of([NEW[:50].rename(columns={"text": "text_a"})], has_groups=False)
    assert np.isin(new, seen_by_export(out / "distilled")).all()
    assert not np.isin(new, seen_by_export(out / "export")).all()
    assert not list(out.glob("cache/unlabelled*"))
    with pytest.raises(InputError, match="'text'"):
        tunesemble.distill(out, unlabelled=pd.DataFrame({"words": ["a b"], "more": ["c d"]}))


def test_the_choice_is_blind_to_members_that_learnt_dev_and_the_result_learns_it(studied, lessons):
    plain, learnt = studied(), studied(learn_dev=True)
    asked = {"set": {"recipe.epochs": 1}, "student": True, "holdout": False}
    before, after = tunesemble.distill(plain, **asked), tunesemble.distill(learnt, **asked)
    assert after["tried"] == before["tried"] and after["tasks"]["t"]["dev"] == before["tasks"]["t"]["dev"]
    dev = set(StudyFolder(learnt).examples("t", "dev")["text_a"])
    assert [dev <= set(rows["text_a"]) for _, rows in lessons] == [False, False, True]
    for student in (True, False):
        results = [tunesemble.distill(out, **asked | {"student": student}) for out in (plain, learnt)]
        assert [result["learnt_dev"] for result in results] == [False, True]
        assert only_member(plain).read_weights() != only_member(learnt).read_weights()


def test_new_pairs_are_related_and_never_a_held_out_pair():
    first = [f"about topic{row // 4} question{row}" for row in range(40)]
    second = [f"topic{row // 4} answer{row}" for row in range(40)]
    train = pd.DataFrame({"text_a": first, "text_b": second, "weight": 2.0})
    new = texts.student_rows(train, None, NOTHING, 0)[len(train) :]
    assert len(new) > len(train) / 2 and (new["weight"] == 1).all()
    assert all(a.split()[1] == b.split()[0] for a, b in zip(new["text_a"], new["text_b"], strict=True))
    swapped = new[:9].rename(columns={"text_a": "text_b", "text_b": "text_a"})
    left = texts.student_rows(train, None, record_of([swapped], has_groups=False), 0)[len(train) :]
    assert len(left) and left.merge(new[:9]).empty


def test_text_without_spaces_is_spliced_too():
    rows = pd.DataFrame({"text_a": ["天地玄黄宇宙洪荒", "あいうえおかきく"]})
    for text in texts.made_up(rows, 6, np.random.default_rng(0))["text_a"]:
        assert all(set(text) & set(source) for source in rows["text_a"])
