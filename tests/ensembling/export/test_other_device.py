"""An export made in half precision predicts alike on a CPU without half precision."""

import numpy as np
import pytest
import torch
from support.studies import make_tables

import tunesemble
from tunesemble.core.models import inference
from tunesemble.core.store import stored_model
from tunesemble.core.store.folder import StudyFolder
from tunesemble.ensembling.export.writing import MEAN_TOLERANCE, export_selection
from tunesemble.ensembling.selection import choose


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_an_export_predicts_alike_on_a_plain_cpu(study, tmp_path, monkeypatch, precision):
    changes = {"recipe.precision": precision, "recipe.tasks": ["topic"], "recipe.learning_rate": 3e-3}
    tunesemble.train(study, out=tmp_path / "out", set=changes | {"recipe.epochs": 8})
    folder, fresh = StudyFolder(tmp_path / "out"), make_tables(60, seed=7)["topic"]
    # On a machine without half precision, `auto` would be float32 on both sides.
    monkeypatch.setattr(inference, "compute_dtype", lambda _, device: getattr(torch, precision))
    export = export_selection(folder, choose(folder, folder.study.ensemble), finish=lambda draft: None)
    there = export.predict(fresh).filter(like="probability").to_numpy()

    monkeypatch.setattr(stored_model, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(inference, "compute_dtype", lambda precision, device: torch.float32)
    here = tunesemble.load(tmp_path / "out").predict(fresh).filter(like="probability").to_numpy()
    assert 0 < np.abs(here - there).max(1).mean() < MEAN_TOLERANCE < there.std(0).min() / 5
