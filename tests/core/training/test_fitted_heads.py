"""Heads fitted on the frozen encoder: alone, and as the start of fine-tuning."""

import pytest
import torch
from support.faults import CPU, open_folder

import tunesemble
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.token_store import read_encoded
from tunesemble.core.training import fitted_heads
from tunesemble.core.training.fitted_heads import StartingPoint

BARELY = {"recipe.tasks": ["topic"], "recipe.epochs": 0.25, "recipe.learning_rate": 1e-7}


@pytest.mark.slow
def test_fine_tuning_starts_where_the_fitted_head_is(study, tmp_path):
    def dev(changes):
        return tunesemble.train(study, out=tmp_path / "out", set=BARELY | changes)["dev"]["topic"]

    alone = dev({"recipe.epochs": 0})
    assert alone > 0.7
    assert dev({"recipe.head_init": "fitted"}) == pytest.approx(alone, abs=0.02)
    assert dev({"recipe.head_init": "random"}) < 0.55


@pytest.mark.parametrize("changes", [{"recipe.adapter": "bottleneck"}, {"recipe.pairs": "cosine"}])
def test_heads_that_cannot_be_fitted_are_refused_alone(study, tmp_path, changes):
    with pytest.raises(tunesemble.InputError, match="only fits linear heads"):
        tunesemble.train(study, out=tmp_path / "out", set={"recipe.epochs": 0} | changes)


@pytest.fixture
def heads(study, tmp_path, monkeypatch):
    """Fits the heads of a recipe, and returns them with the number of rows that it embedded."""
    folder, pool_all, embedded = open_folder(study, tmp_path / "out"), fitted_heads.pool_all, []

    def counting(model, task, sides):
        embedded.append(len(sides[0].tokens))
        return pool_all(model, task, sides)

    def fit(values, **options):
        embedded.clear()
        spec = ModelSpec.of(
            folder.study.fixed.with_values({"head_init": "fitted", "pairs": "concat"} | values), folder.tasks
        )
        return StartingPoint(folder, spec, CPU).heads(read_encoded(folder, spec, "train"), **options), sum(
            embedded
        )

    monkeypatch.setattr(fitted_heads, "pool_all", counting)
    return fit


@pytest.mark.slow
def test_rows_are_embedded_once_for_all_recipes_that_read_them_alike(heads, tmp_path):
    first, rows = heads({})
    assert (len(first), rows) == (6, 3 * 144)
    again, rows = heads({"tasks": ["score"], "learning_rate": 1.0, "seed": 5})
    assert rows == 0 and torch.equal(again["heads.0.dense.weight"], first["heads.2.dense.weight"])
    balanced, rows = heads({"class_weights": "balanced"})
    assert rows == 0 and not torch.equal(balanced["heads.0.dense.bias"], first["heads.0.dense.bias"])
    assert [heads(each)[1] for each in ({"pairs": "siamese"}, {"pooling": "first"})] == [2 * 144, 3 * 144]
    for pairs in ("cosine", "cross"):
        assert heads({"pairs": pairs})[0].keys() == {"heads.0.dense.weight", "heads.0.dense.bias"}

    for file in (tmp_path / "out/cache").rglob("0-*"):
        file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    remade, rows = heads({})
    assert rows == 144 and torch.equal(remade["heads.0.dense.weight"], first["heads.0.dense.weight"])


@pytest.mark.slow
def test_chunks_change_nothing_and_a_deadline_stops_after_one(heads, monkeypatch):
    whole, _ = heads({"tasks": ["match"]})
    monkeypatch.setattr(fitted_heads, "CHUNK_ROWS", 50)
    torch.testing.assert_close(heads({"tasks": ["match"], "max_length": 60})[0], whole, atol=0.05, rtol=0.05)
    assert heads({"tasks": ["topic"]}, deadline=0)[1] == 50
