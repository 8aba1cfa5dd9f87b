"""Sets of labels with row weights, times and plugins, followed by a study that starts from their export."""

import numpy as np
import pandas as pd
import pytest
from support.studies import make_tables

import tunesemble
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import StudyFolder

PARTS = """
import numpy as np
from torch import nn
from tunesemble.plugins import LabelSetHead, Metric, Regulariser
from tunesemble.plugins import register_head, register_metric, register_regulariser

def brier_of_labels(probabilities, labels, weights):
    return weights @ np.square(probabilities - labels[:, : probabilities.shape[1]]).mean(1) / weights.sum()

register_metric(Metric.of(brier_of_labels, "multilabel", bounds=(0, 1), sign=-1))

@register_head("from_prior", "multilabel")
class FromPrior(LabelSetHead):
    def __init__(self, task, recipe, inputs):
        super().__init__(task, recipe, inputs)
        self.layer = nn.Linear(inputs, len(task.classes))

    def forward(self, pooled, dropout):
        return self.layer(self.features(pooled)) + self.prior

@register_regulariser("small_logits")
class SmallLogits(Regulariser):
    def penalty(self, clean):
        return self.strength * clean.output.square().mean()
"""
OLD, NEW = 160, 300
OWN = {"recipe.head": "from_prior", "recipe.regularisers.small_logits": 1e-3}


def tickets():
    """One a day. The label `added` begins after the old rows."""
    rows, day = make_tables(NEW)["topic"], np.arange(NEW)
    tags = [[label, *["added"] * (n >= OLD and n % 3 == 0)] for n, label in enumerate(rows["label"])]
    return rows.assign(id=day, label=tags, worth=day % 4, on=pd.date_range("2025-01-01", periods=NEW))


def study_of(rows, encoder):
    task = {"kind": "multilabel", "text": "text", "label": "label", "id": "id", "metric": "brier_of_labels"}
    return {
        "plugins": ["parts.py"],
        "tasks": {"tags": task | {"weight": "worth", "time": "on", "train": tickets()[:rows]}},
        "recipe": {"encoder": str(encoder), "epochs": 3, "learning_rate": 3e-3},
        "search": {"checkpoints": 1},
    }


@pytest.mark.slow
def test_a_later_study_scores_only_later_rows_and_every_verb_works_on_it(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    tunesemble.train(study_of(OLD, encoder), out="old", set=OWN)
    tunesemble.export("old")
    study = study_of(NEW, tmp_path / "old")
    tunesemble.train(study, out="new", set={"recipe.epochs": 0})
    tunesemble.train(study, out="new", set=OWN)
    tunesemble.ensemble("new", combiner="average")
    holdout = tunesemble.export("new")["tasks"]["tags"]["holdout"]

    splits = ("train", "dev", "holdout")
    train, dev, sealed = (StudyFolder("new").read_split("tags", s)["id"].astype(int) for s in splits)
    assert OLD < train.max() < dev.min() and dev.max() < sealed.min()
    assert (train % 4).all() and not (sealed % 4).all()

    rows, model = tickets().iloc[sealed], tunesemble.load("new", trust_code=True)
    labels = model.tasks["tags"].classes
    served = model.predict(rows)[[f"probability_{label}" for label in labels]].to_numpy()
    truth = np.array([[label in tags for label in labels] for tags in rows["label"]])
    assert "added" in labels
    assert holdout["score"] == pytest.approx(np.square(served - truth).mean(), abs=1e-6)
    assert tunesemble.tables("new").scores.loc[("tags", "ensemble"), "holdout"] == holdout["score"]

    tunesemble.distill("new", set={"recipe.head": OWN["recipe.head"], "recipe.epochs": 1})
    tunesemble.refit("new")
    for name in ("export", "distilled", "refit"):
        with pytest.raises(InputError, match="trust-code"):
            tunesemble.predict(f"new/{name}", rows)
        assert tunesemble.evaluate(f"new/{name}", rows, trust_code=True)["score"] < 0.25
    with pytest.raises(InputError, match="earlier model learned from"):
        tunesemble.check(study_of(NEW, encoder), out="next", from_="new")
