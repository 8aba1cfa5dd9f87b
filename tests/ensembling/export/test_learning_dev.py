"""An export of the default flow: baselines as members, learning from dev, and `refit`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load
from support.faults import open_folder, search_without_ray
from support.studies import make_tables, snapshot, write_study

import tunesemble
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.store.token_store import encode
from tunesemble.core.training import retraining
from tunesemble.search.jobs.results import copy_results, receiving

pytestmark = pytest.mark.slow

TFIDF = "trial-0001-step-0"


def own_study(folder, encoder, **ensemble):
    search = {"trials": 1, "baselines": True}
    study = write_study(folder, encoder, recipe={"head_init": "fitted"}, search=search, ensemble=ensemble)
    settings = json.loads(study.read_text())
    settings["tasks"] = {name: settings["tasks"][name] for name in ("topic", "score")}
    study.write_text(json.dumps(settings))
    return study


@pytest.fixture(scope="module")
def exported(made_once, encoder):
    def make(folder):
        study = own_study(folder, encoder, learn_dev="auto", combiner="average")
        search_without_ray(open_folder(study, folder / "out", searching=True))
        tunesemble.export(folder / "out")

    return made_once("learning-dev", make) / "out"


@pytest.fixture
def copy(exported, tmp_path):
    return Path(shutil.copytree(exported, tmp_path / "copy"))


def likelihood(model, rows):
    return model.predict("topic", rows)[range(len(rows)), rows["label"]].mean()


def test_the_summary_has_both_baselines_and_counts_only_trials(exported):
    summary = json.loads((exported / "summary.json").read_text())
    assert summary["trials"] == {"complete": 1, "pruned": 0, "failed": 0}
    topic = summary["tasks"]["topic"]
    names = [topic[key]["checkpoint"][:10] for key in ("frozen_encoder", "tfidf", "first_trial")]
    assert names == ["trial-0000", "trial-0001", "trial-0002"]
    assert topic["tfidf"]["holdout"] > 0.8 and TFIDF in topic["weights"]
    assert "TF-IDF" in (exported / "report.html").read_text()
    assert "scikit-learn==" in (exported / "export/requirements.txt").read_text()


def test_members_learn_from_dev_and_a_refit_from_the_holdout_too(copy):
    folder = StudyFolder(copy)
    before = snapshot(copy / "export") | snapshot(copy / "openings")
    export, refitted = tunesemble.load(copy), tunesemble.load(tunesemble.refit(copy)["export"])
    assert snapshot(copy / "export") | snapshot(copy / "openings") == before
    assert set(export.manifest["with_dev"]) == set(export.members) == set(refitted.members)

    dev, holdout = folder.examples("topic", "dev"), pd.read_parquet(copy / "sealed/0-holdout.parquet")
    original = StoredModel.of_checkpoint(folder, folder.checkpoints()[TFIDF])
    assert likelihood(export.members[TFIDF], dev) > likelihood(original, dev) + 0.04
    assert likelihood(refitted.members[TFIDF], holdout) > likelihood(export.members[TFIDF], holdout) + 0.04
    assert refitted.evaluate(make_tables(200, seed=5)["topic"], "topic")["score"] > 0.8

    # Both have memorised dev, so int8 is judged on the checkpoints that they came from.
    judged = [
        tunesemble.convert(copy / name, "onnx", out=copy.parent / name, int8=True, max_loss=1)
        for name in ("export", "refit")
    ]
    assert judged[0]["tasks"] == judged[1]["tasks"] and "as they were before" in judged[1]["notes"][0]


def test_the_holdout_teaches_the_export_nothing(exported, copy):
    for file in [*copy.rglob("*.with-dev.*"), *copy.glob("sealed/*-holdout.parquet")]:
        file.unlink()
    tunesemble.export(copy, holdout=False)
    assert snapshot(copy / "export/members") == snapshot(exported / "export/members")


def test_without_dev_it_is_another_model_and_another_opening(exported, copy):
    assert tunesemble.export(copy)["holdout_openings"] == 1
    summary = tunesemble.run(exported.parent / "study.yaml", out=copy, set={"ensemble.learn_dev": False})
    assert (summary["with_dev"], summary["holdout_openings"]) == ([], 2)
    model = tunesemble.load(copy).members[TFIDF]
    assert model.sha256 == StudyFolder(copy).checkpoints()[TFIDF].weights_sha256


def test_a_member_that_collapses_with_dev_is_exported_as_it_was(copy, monkeypatch):
    for file in copy.glob("trials/0002/*.with-dev.*"):
        file.unlink()
    start = retraining.StartingPoint.weights
    monkeypatch.setattr(
        retraining.StartingPoint, "weights", lambda *a: {k: 0 * v for k, v in start(*a).items()}
    )
    folder = StudyFolder(copy)
    assert retraining.with_dev(folder, folder.trial(2).checkpoints) == {}


def test_a_pulled_study_has_its_members_own_weights(exported, tmp_path):
    with receiving(tmp_path / "pulled") as draft:
        copy_results(str(exported), False, draft)
    folder = StudyFolder(tmp_path / "pulled")
    for name in tunesemble.load(exported).members:
        StoredModel.of_checkpoint(folder, folder.checkpoints()[name]).read_weights()


def test_on_small_data_a_classifier_learns_dev_by_a_new_head_as_confident_as_the_old(tmp_path, encoder):
    recipe = {"tasks": ["topic"], "epochs": 12, "learning_rate": 5e-3}
    study = write_study(tmp_path, encoder, recipe=recipe, search={"checkpoints": 1})
    tunesemble.train(study, out=tmp_path / "out")
    folder, fresh = StudyFolder(tmp_path / "out"), make_tables(300, seed=5)["topic"]
    [old] = folder.checkpoints().values()
    dev = folder.examples("topic", "dev")
    dev = dev.assign(label=dev["label"].where(dev["label"] != 0, 1))

    def taught(rows):
        [(_, data)] = retraining.retrain(folder, [old], {"topic": rows})
        return load(data)

    def probabilities(weights):
        model = load_model(spec := folder.trial(old.trial).spec, weights, torch.device("cpu"))
        [rows] = encode(folder, spec, {"topic": fresh.rename(columns={"text": "text_a"})})
        return predict_pooled(model, 0, pool_all(model, 0, rows.sides))

    before, after = load(StoredModel.of_checkpoint(folder, old).read_weights()), taught(dev[:0])
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"heads.0.dense.weight", "heads.0.dense.bias"}
    assert probabilities(after).max(1).mean() == pytest.approx(probabilities(before).max(1).mean(), abs=0.03)
    assert (probabilities(taught(pd.concat([dev] * 8))).argmax(1) == 0).mean() < 0.1
    assert (probabilities(after).argmax(1) == 0).mean() > 0.2
