"""Members with the same frozen layers store them once and compute them once."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load, load_file
from support.encoder_families import make_family
from support.faults import open_folder, search_without_ray
from support.studies import make_tables, write_study

import tunesemble
from tunesemble import RunError
from tunesemble.core.models.minbert.encoder import Layer
from tunesemble.core.models.model import Model, initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import stored_bytes
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.training.cost import products_per_token
from tunesemble.ensembling.export import committee
from tunesemble.ensembling.members import Chunk
from tunesemble.search.jobs.results import copy_results, receiving

pytestmark = pytest.mark.slow
ROWS = make_tables(40, seed=7)["match"]
RECIPES = [
    {"epochs": 0},
    {"frozen_layers": 1},
    {"frozen_layers": 2},
    {"frozen_layers": 2, "pooling": "first"},
]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """A study whose export has all of `RECIPES`, on an encoder of three layers."""
    top = tmp_path_factory.mktemp("shared")
    study = write_study(
        top / "data",
        make_family(top / "encoder", "bert", num_hidden_layers=3),
        rows=120,
        recipe={"epochs": 1, "pairs": "siamese", "tasks": ["match"], "precision": "float32"},
        search={"recipes": RECIPES, "checkpoints": 1, "sampler": "grid"},
        space={},
    )
    search_without_ray(open_folder(study, top / "out", searching=True))
    tunesemble.ensemble(top / "out", combiner="average", max_members=4, cascade=False)
    tunesemble.export(top / "out")
    return top / "out"


@pytest.fixture
def layer_rows(monkeypatch):
    """How many sequences have gone through each layer, by its number."""
    counts, forward = Counter(), Layer.forward

    def counting(layer, hidden, packed, *others):
        counts[layer.number] += len(packed.starts) - 1
        return forward(layer, hidden, packed, *others)

    monkeypatch.setattr(Layer, "forward", counting)
    return counts


def test_each_frozen_tensor_is_stored_once_and_a_member_is_still_read_whole(out):
    folder = StudyFolder(out)
    for top, members in ((out, "trials/*/*.safetensors"), (out / "export", "members/*")):
        files = [*top.glob(members), *top.glob("frozen/*")]
        names = Counter(name for file in files for name in load_file(file))
        assert [names[f"encoder.layers.{number}.qkv.weight"] for number in range(3)] == [1, 2, 4]
        assert names["encoder.words"] == 1
        assert sum(file.stat().st_size for file in files) == stored_bytes(folder.checkpoints().values())
    for checkpoint in folder.checkpoints().values():
        model = StoredModel.of_checkpoint(folder, checkpoint)
        assert load(model.read_weights()).keys() == Model(model.spec).roles.keys()


def test_shared_layers_run_once_and_change_no_prediction(out, layer_rows, monkeypatch):
    monkeypatch.setattr(committee, "CHUNK_CHARACTERS", 1000)
    export, alone = tunesemble.load(out), tunesemble.load(out)
    together = export.predict(ROWS)
    assert [layer_rows[number] / (2 * len(ROWS)) for number in range(3)] == [1, 2, 4]
    specs = [member.spec for member in export.members.values()]
    assert products_per_token(specs, "match") / products_per_token(specs[:1], "match") == pytest.approx(7 / 3)
    for member in alone.members.values():
        member.peers.clear()
    np.testing.assert_allclose(together["probability_1"], alone.predict(ROWS)["probability_1"], atol=1e-6)


@pytest.mark.parametrize("order", [1, -1])
def test_a_later_member_goes_on_from_shared_states_for_some_rows(out, layer_rows, order):
    examples = ROWS.rename(columns={"first": "text_a", "second": "text_b"})
    members = sorted(tunesemble.load(out).members.values(), key=lambda member: member.file)[::order]
    expected = [member.predict("match", examples) for member in members]
    chunk, asked = (
        Chunk("match", examples),
        [np.arange(30), np.arange(3, 30, 2), np.array([7, 35]), np.array([7])],
    )
    layer_rows.clear()
    for member, rows, whole in zip(members, asked, expected, strict=True):
        np.testing.assert_allclose(chunk.predict(member, rows), whole[rows], atol=1e-5)
    assert 2 * 31 <= layer_rows[0] <= 2 * 32


def test_a_study_remakes_a_damaged_layer_and_an_export_names_it(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy")
    first, second, *_ = sorted(copy.glob("frozen/*"))
    first.unlink(), second.write_bytes(b"")
    (copy / "export/frozen" / first.name).write_bytes(b"")
    with pytest.raises(RunError, match=f"{first.name} is damaged"):
        tunesemble.load(copy).predict(ROWS)
    tunesemble.export(copy)
    assert tunesemble.load(copy).predict(ROWS).equals(tunesemble.load(out).predict(ROWS))


def test_such_an_export_is_an_encoder_and_can_be_pulled_and_refitted(out, tmp_path):
    pretrained = find_pretrained(str(out / "export"))
    member = tunesemble.load(out).members[pretrained.source.member.name]
    inherited = initial_weights(member.spec, pretrained)
    assert all(
        torch.equal(inherited[name].half(), value) for name, value in load(member.read_weights()).items()
    )
    assert any(name.startswith("frozen/") for name, _, _ in pretrained.source.stamps)
    with receiving(tmp_path / "pulled") as fetched:
        copy_results(str(out), False, fetched)
    layers = {file.name for file in out.glob("frozen/*")}
    assert {file.name for file in tmp_path.glob("pulled/frozen/*")} == layers
    tunesemble.refit(tmp_path / "pulled")
    assert {file.name for file in tmp_path.glob("pulled/refit/frozen/*")} == layers
