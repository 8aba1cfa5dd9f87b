"""The user's own metrics, heads and regularisers, from examples/own_code to a served export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.metrics import fbeta_score
from support.cli import ONE_CORE, printed_by
from support.faults import open_folder, search_without_ray
from support.studies import make_tables
from support.training import make_trainer, named_values, run

import tunesemble
from tunesemble import InputError, RunError
from tunesemble.core.config.study_file import load_study
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.user_code import TRUST_VARIABLE, run_listed
from tunesemble.plugins import Metric, register_metric
from tunesemble.search.jobs.bundle import pack

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_code"
PARTS = (EXAMPLE / "parts.py").read_text()
# Leaves a mark wherever it is run.
TELLING = PARTS + "\nimport pathlib, sklearn\n\npathlib.Path('ran').touch()\n"
MATCH = {"kind": "classification", "text": "second", "label": "label"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TRUST_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def own(tmp_path_factory, encoder):
    """The example's study folder, from a real search. The plugin's own file is gone."""
    home = tmp_path_factory.mktemp("own-code")
    (home / "parts.py").write_text(TELLING)
    for role, seed in (("train", 0), ("test", 1)):
        make_tables(300, seed)["match"].rename(columns={"second": "text", "label": "sentiment"}).to_csv(
            home / f"{role}.csv", index=False
        )
    changes = {f"tasks.reviews.{role}": f"{role}.csv" for role in ("train", "test")}
    changes |= {"recipe.encoder": str(encoder), "recipe.learning_rate": 0.003, "recipe.epochs": 3}
    changes |= {"search.trials": 3, "search.checkpoints": 2, "search.baselines": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        for name, value in ONE_CORE.items():
            patch.setenv(name, value)
        tunesemble.run(shutil.copy(EXAMPLE / "study.yaml", home), out="out", set=changes)
    (home / "parts.py").unlink()
    return home / "out"


def study_with(source, encoder, task=None, **sections):
    Path("parts.py").write_text(source)
    tasks = {"match": MATCH | {"train": make_tables(80)["match"]} | (task or {})}
    recipe = {"encoder": str(encoder), "epochs": 1} | sections.pop("recipe", {})
    return {"plugins": ["parts.py"], "tasks": tasks, "recipe": recipe} | sections


def edited(old, new):
    assert old in PARTS
    return PARTS.replace(old, new)


@pytest.mark.slow
def test_workers_train_with_all_three_and_every_view_knows_them(own):
    trials = StudyFolder(own).trials()
    assert [trial.state for trial in trials] == ["complete"] * 3
    assert set(trials[0].spec.code) == {"head", "regularisers.logit_decay"}
    assert {"options.hidden", "regularisers.logit_decay"} <= set(tunesemble.tables(own).trials)
    assert "The metric is f2." in (own / "report.html").read_text()
    assert json.loads((own / "export/export.json").read_text())["tasks"]["reviews"]["combiner"]["threshold"]
    assert "scikit-learn==" in (own / "export/requirements.txt").read_text()

    labelled = pd.read_csv(own.parent / "test.csv")
    model = tunesemble.load(own, trust_code=True)
    expected = fbeta_score(labelled["sentiment"], model.predict(labelled)["prediction"], beta=2)
    score = model.evaluate(labelled)
    assert 0.7 < score["low"] < score["score"] == pytest.approx(expected)


@pytest.mark.slow
def test_stored_code_runs_only_for_one_who_agrees_or_has_run_it_before(own, monkeypatch):
    shutil.copytree(own / "export", "moved")
    script = f"""
import os, pathlib, pytest, tunesemble
from tunesemble.reports.mlflow_model import _load_pyfunc
cache, os.environ["XDG_CACHE_HOME"] = os.environ["XDG_CACHE_HOME"], "a-strangers"
for verb, place in ((tunesemble.load, "moved"), (_load_pyfunc, "moved"), (tunesemble.status, {str(own)!r})):
    with pytest.raises(tunesemble.InputError, match="plugins/.*read it first"):
        verb(place)
assert not pathlib.Path("ran").exists()
os.environ["XDG_CACHE_HOME"] = cache
assert tunesemble.ensemble({str(shutil.copytree(own, "copy"))!r}, combiner="expert")
assert pathlib.Path("ran").exists()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with pytest.raises(InputError, match="trust_code=True"):  # Even where it has run.
        tunesemble.predict("moved", ["same"])
    printed = printed_by("predict", "moved", own.parent / "test.csv", "--trust-code")
    assert printed == (own / "predictions/reviews.csv").read_text()

    import mlflow

    monkeypatch.setenv(TRUST_VARIABLE, "1")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    served = mlflow.pyfunc.load_model("moved").predict(pd.DataFrame({"text": ["same same w1", "w1 w2 w3"]}))
    assert served["prediction"].tolist() == [1, 0]


@pytest.mark.slow
def test_a_later_study_takes_over_the_head_only_if_it_has_that_head_too(own):
    run_listed([str(EXAMPLE / "parts.py")])
    start = find_pretrained(str(own / "export"))
    member, stored = start.source.member, start.source.member.tensors()
    same, linear = (
        initial_weights(ModelSpec.of(recipe, StudyFolder(own).tasks), start)
        for head in ("mlp", "linear")
        for recipe in [member.recipe.with_values({"encoder": str(own / "export"), "head": head})]
    )
    assert same.keys() == stored.keys() and all(torch.equal(same[name], stored[name]) for name in stored)
    assert linear.keys() ^ stored.keys() >= {"heads.0.dense.weight", "heads.0.layers.0.weight"}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["export", "."])
def test_code_that_was_changed_is_not_run(own, place):
    (file,) = Path(shutil.copytree(own, "copy"), place).glob("plugins/*.py")
    file.write_text(TELLING + "\n")
    with pytest.raises(RunError, match=r"the copy of parts\.py, is missing or does not match"):
        tunesemble.load("copy", trust_code=True) if place == "export" else tunesemble.status("copy")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_an_export_with_only_a_metric_predicts_without_it(encoder):
    tunesemble.train(study_with(PARTS, encoder, {"metric": "f2"}), out="out")
    tunesemble.export("out")
    labelled = make_tables(20, seed=1)["match"]
    assert len(tunesemble.predict("out", labelled)) == 20
    with pytest.raises(InputError, match="--trust-code"):
        tunesemble.evaluate("out", labelled)
    assert tunesemble.evaluate("out", labelled, trust_code=True)["metric"] == "f2"


@pytest.mark.slow
def test_after_an_edit_each_trial_keeps_the_code_that_it_began_with(encoder):
    settings = {
        "recipe": {"head": "mlp"},
        "space": {},
        "ensemble": {"combiner": "average", "learn_dev": False},
    }
    for trials, source in enumerate(
        [PARTS, edited("nn.GELU(),", "nn.Tanh(), nn.Linear(hidden, hidden),")], 1
    ):
        search = {"trials": trials, "checkpoints": 1, "baselines": False}
        study = study_with(source, encoder, {"metric": "f2"}, search=search, **settings)
        search_without_ray(open_folder(study, "out", searching=True))
    tunesemble.export("out")  # Each member must reproduce its dev predictions.
    model = tunesemble.load("out", trust_code=True)
    assert sorted(len(member.model.head(0).layers) for member in model.members.values()) == [4, 5]

    with pytest.raises(InputError, match="The metric 'f2' has changed"):
        tunesemble.check(study_with(edited("return 5 *", "return 4 *"), encoder, {"metric": "f2"}), out="out")


def test_a_users_layers_start_as_torch_makes_them_and_each_setting_changes_the_weights(encoder):
    run_listed([str(EXAMPLE / "parts.py")])
    base = {"head": "mlp", "max_rows": 16}
    first, again, other = (make_trainer(encoder, base | {"seed": seed}) for seed in (0, 0, 1))
    start = named_values(first)
    assert (start["heads.0.layers.1.weight"] == 1).all()
    assert "heads.2.dense.weight" in start  # It has no class for scores.
    assert not torch.equal(start["heads.0.layers.0.weight"], named_values(other)["heads.0.layers.0.weight"])
    assert not first.learner.model.head(0).capturable
    plain = run(first)
    assert torch.equal(plain, run(again))
    off, weak, strong = (
        run(make_trainer(encoder, base | {"regularisers.logit_decay": s})) for s in (0, 1, 3)
    )
    assert torch.equal(off, plain) and not torch.equal(weak, plain) and not torch.equal(weak, strong)
    assert len(run(make_trainer(encoder, base | {"options.hidden": 8}))) < len(plain)


OTHER_KINDS = """
from torch import nn
from tunesemble.plugins import LabelSetHead, Metric, ScoreHead, register_head, register_metric

def hamming(probabilities, labels, weights):
    return weights @ ((probabilities > 0.5) != labels).mean(1) / weights.sum()

register_metric(Metric.of(hamming, "multilabel", bounds=(0, 1), sign=-1, threshold=True))
register_metric(Metric.of(lambda s, y, w: -(w @ abs(s - y) ** 3) / w.sum(), "regression", name="gain"))

for kind, base in (("multilabel", LabelSetHead), ("regression", ScoreHead)):
    @register_head("plain", kind)
    class Plain(base):
        def __init__(self, task, recipe, inputs):
            super().__init__(task, recipe, inputs)
            self.layer = nn.Linear(inputs, len(task.classes) or 1)

        def forward(self, pooled, dropout):
            return self.layer(self.features(pooled)).squeeze(1)
"""


@pytest.mark.slow
def test_the_other_kinds_of_task_take_heads_and_metrics_too(encoder):
    study, tables = study_with(OTHER_KINDS, encoder, recipe={"head": "plain"}), make_tables(80)
    tags = tables["topic"].assign(label=lambda rows: rows["label"] + ["|new", "|old"] * 40)
    study["tasks"] = {
        "tags": MATCH | {"kind": "multilabel", "text": "text", "metric": "hamming", "train": tags},
        "score": MATCH | {"kind": "regression", "metric": "gain", "train": tables["score"]},
    }
    tunesemble.train(study, out="out", set={"search.checkpoints": 1})
    holdouts = [task["holdout"] for task in tunesemble.export("out")["tasks"].values()]
    assert all(each["low"] < each["score"] < each["high"] for each in holdouts)
    assert holdouts[0]["score"] > 0 > holdouts[1]["score"]

    rare = tags[:20].assign(text=lambda rows: rows["text"] + " a", label=["unseen|new", *tags["label"][1:20]])
    with pytest.raises(InputError, match=r"'hamming' of parts\.py.*fails on label 5"):
        tunesemble.check(study, set={"tasks.tags.holdout": rare})


def test_a_module_is_found_by_name_and_travels_with_a_job(encoder, tmp_path, monkeypatch):
    (library := tmp_path / "library" / "team").mkdir(parents=True)
    (library / "scoring.py").write_text(PARTS)
    monkeypatch.syspath_prepend(library.parent)
    study, frames = load_study(study_with("", encoder, {"metric": "f2"}, plugins=["team.scoring"]))
    pack(study, frames, [], tmp_path)
    shutil.rmtree(library)
    (sent,) = load_study(tmp_path / "contents" / "study.json")[0].plugins
    assert Path(sent).read_text() == PARTS


F2, MLP, DECAY = (
    {"task": {"metric": "f2"}},
    {"recipe": {"head": "mlp"}},
    {"recipe": {"regularisers.logit_decay": 1}},
)
FAULTS = {
    r"parts\.py, line 2: SyntaxError": ("\ndef", {}),
    "line 1: ModuleNotFoundError.*one file": ("import absent_library", {}),
    "imports helpers, which would not travel": (PARTS + "import helpers", {}),
    "registers no metric": ("x = 1", {}),
    "cannot read .*absent.py": ("", {"plugins": ["absent.py"]}),
    "no Python module 'absent.module'": ("", {"plugins": ["absent.module"]}),
    "give a list": ("", {"plugins": "parts.py"}),
    "both have the head mlp": (PARTS + "#", {"plugins": ["parts.py", EXAMPLE / "parts.py"]}),
    "already a metric named 'accuracy'": (edited("bounds=", "name='accuracy', bounds="), {}),
    "already a head named 'linear'": (edited('"mlp"', '"linear"'), {}),
    "Did you mean 'mlp'": (PARTS, {"space": {"head": ["linear", "mpl"]}}),
    "Did you mean 'logit_decay'": (PARTS, {"recipe": {"regularisers.logitdecay": 0}}),
    "Did you mean 'hidden'": (PARTS, {"search": {"recipes": [{"options": {"hiden": 3}}]}}),
    "options.hidden would have no effect": (PARTS, {"space": {"options.hidden": [1, 2]}}),
    "'f2' exists only in this process": (PARTS, F2 | {"plugins": []}),
    r"'f2' of parts\.py, line 17: NameError": (edited("labels == 1", "label == 1"), F2),
    "not a number within its bounds": (edited("return 5", "return 50"), F2),
    "'f2' gave nan": (edited("return 5", "return float('nan')"), F2),
    "Set sign=-1": (edited("return 5", "return 1 - 5"), F2),
    "weight 0 still counts": (edited("    most =", "    weights = weights * 0 + 1\n    most ="), F2),
    "read-only": (edited("    most =", "    labels[0] = 1\n    most ="), F2),
    "its loss must give": (edited("bounds=", "loss=lambda p, y: p, bounds="), F2),
    "loss must be a function or log_loss": (edited("bounds=", "loss='correlation', bounds="), F2),
    "no task is of that kind": (PARTS, MLP | {"task": {"kind": "regression"}}),
    r"'mlp' of parts\.py, line \d+: RuntimeError": (edited("Linear(inputs,", "Linear(7,"), MLP),
    r"shape \(8, 3\), not \(8, 2\)": (edited("len(task.classes)", "3"), MLP),
    "in place of nn.Dropout": (edited("nn.GELU()", "nn.Dropout()"), MLP),
    "no batch norm": (edited("LayerNorm", "BatchNorm1d"), MLP),
    r"'logit_decay' of parts\.py, line \d+: AttributeError": (edited("clean.output", "clean.logits"), DECAY),
    "NaN or infinity": (edited(".square().mean()", ".sum().mul(0).sqrt()"), DECAY),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_any_training(message, encoder, tmp_path, monkeypatch):
    run_listed([str(EXAMPLE / "parts.py")])  # As an earlier study in the same notebook would have.
    (tmp_path / "helpers.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    source, sections = FAULTS[message]
    with pytest.raises(InputError, match=message):
        tunesemble.check(study_with(source, encoder, **sections))


def test_a_metric_from_a_script_serves_intervals_and_every_combiner():
    from support.simulated_models import simulate

    from tunesemble.core.intervals import interval, paired_interval
    from tunesemble.ensembling import fit

    def error_rate(probabilities, labels, weights):
        return weights @ (probabilities.argmax(1) != labels) / weights.sum()

    predictions, labels = simulate("accuracy", models=3, rows=40)
    metric = register_metric(Metric.of(error_rate, "classification", bounds=(0, 1), sign=-1))
    try:
        ours, theirs = (interval(name, predictions[0], labels) for name in (metric.name, "accuracy"))
        assert (ours.low, ours.high) == pytest.approx((1 - theirs.high, 1 - theirs.low))
        ours, theirs = (paired_interval(name, *predictions[:2], labels) for name in (metric.name, "accuracy"))
        assert (ours.low, ours.high) == pytest.approx((theirs.low, theirs.high))
        ours, theirs = (fit(predictions, labels, name, folds=2).contest for name in (metric.name, "accuracy"))
        assert [row["members"] for row in ours["table"]] == [row["members"] for row in theirs["table"]]
    finally:
        METRICS.forget(METRICS.origins[metric.name])
