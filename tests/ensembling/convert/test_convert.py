"""An export in other libraries' forms gives the export's predictions."""

import ast
import hashlib
import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save as save_arrays
from safetensors.torch import save
from sklearn.utils import murmurhash3_32
from support.cli import printed_by
from support.encoder_families import make_family
from support.studies import make_tables, snapshot

import tunesemble
from tunesemble import InputError, RunError
from tunesemble.core.config.exported import member_file, tokenizer_file
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained
from tunesemble.core.models.spec import ModelSpec, TfidfSpec
from tunesemble.core.models.tfidf import Tfidf
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.ensembling.combine.answers import Calibration
from tunesemble.ensembling.combine.blend import Blend
from tunesemble.ensembling.convert import onnx_folder
from tunesemble.ensembling.convert.bundle import modules
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.export.manifest import write_manifest
from tunesemble.ensembling.export.writing import export_selection
from tunesemble.ensembling.selection import freeze_ensemble
from tunesemble.ensembling.standalone.predictor import Predictor
from tunesemble.ensembling.standalone.runtime import Runtime
from tunesemble.ensembling.standalone.tfidf import murmur_hash

pytestmark = pytest.mark.slow

FRESH = make_tables(24, seed=7)
TEXTS = [*FRESH["topic"]["text"], "", " Café [SEP] 好\r\n", "good w1 " * 80]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
ONE, TWO = {"text": ("a",), "label": "y"}, {"text": ("a", "b"), "label": "y"}
TASKS = {
    "topic": Task(name="topic", kind="classification", metric="accuracy", classes=("x", "y", "z"), **ONE),
    "match": Task(name="match", kind="classification", metric="macro_f1", classes=("0", "1"), **TWO),
    "score": Task(name="score", kind="regression", metric="rmse", high=9, mean=3, std=2, **TWO),
    "tags": Task(
        name="tags", kind="multilabel", metric="macro_f1", classes=("p", "q"), shares=(0.3, 0.6), **ONE
    ),
}
THRESHOLDS = {"match": 0.4, "tags": [0.3, 0.55]}
PLUGIN = """
import torch
from tunesemble.plugins import ClassHead, register_head

@register_head("waves", "classification")
class Waves(ClassHead):
    def __init__(self, task, recipe, inputs):
        super().__init__(task, recipe, inputs)
        self.layer = torch.nn.Linear(inputs, len(task.classes))

    def forward(self, pooled, dropout):
        return 3 * self.layer(self.features(pooled)).sin()
"""


def inputs(task):
    return PAIRS if task.is_pair else TEXTS


def encoder_member(encoder, **recipe):
    """Its own layers are random, and large enough for a mistake to show."""
    values = {"encoder": str(encoder), "max_length": 40, "precision": "float32", "head": "linear"} | recipe
    spec = ModelSpec.of(Recipe().with_values(values), TASKS)
    weights = initial_weights(spec, find_pretrained(str(encoder)))
    random = torch.Generator().manual_seed(spec.recipe.seed)
    for name, value in weights.items():
        if not name.startswith("encoder.") or name.startswith("encoder.layers.1"):
            weights[name] = value + 0.2 * torch.randn(value.shape, generator=random)
    return spec, save({name: value.half().contiguous() for name, value in weights.items()})


def tfidf_member():
    arrays, numbers = {}, np.arange(len(TEXTS))
    labels = {"topic": numbers % 3, "match": numbers % 2, "score": numbers / 3}
    labels["tags"] = [["0", "1", "0|1", ""][number % 4] for number in numbers]
    for place, task in enumerate(TASKS.values()):
        rows = pd.DataFrame(inputs(task), columns=["text_a", "text_b"][: len(task.text)])
        arrays |= Tfidf.fit(rows.assign(label=labels[task.name]), task, False).to_arrays(str(place))
    return TfidfSpec.of(TASKS, "none"), save_arrays(arrays)


def export_of(folder, *members):
    """As if it had been copied away from its study."""
    storage, entries, tasks, count = Storage(folder), {}, {}, len(members)
    for name, (spec, weights) in zip("abcdef", members, strict=False):
        storage.write(member_file(name), weights)
        for digest in spec.tokenizers:
            storage.write(
                tokenizer_file(digest), find_pretrained(spec.recipe.encoder).tokenizer_json.encode()
            )
        entries[name] = {"spec": spec.model_dump(mode="json"), "sha256": hashlib.sha256(weights).hexdigest()}
    for task in members[0][0].tasks:
        blend = Blend(list(range(count)), [1 / count] * count, bias=None if task.classes else [0.5])
        calibration = Calibration(1.5, 0.3 * (task.name in THRESHOLDS)) if task.classes else None
        ensemble = Ensemble(
            "mean", blend, count, len(task.classes) or None, THRESHOLDS.get(task.name), calibration
        )
        tasks[task.name] = {"task": task.model_dump(mode="json"), "members": list(entries)}
        tasks[task.name]["combiner"] = ensemble.to_dict()
        if task.name == "match" and count > 1:
            tasks["match"]["combiner"]["cascade"] = [{"power": 1.0, "margin": 0.5}] * (count - 1)
    write_manifest(folder, {"format": 2, "digest": "", "tasks": tasks, "members": entries})
    return folder


def assert_same_predictions(export, converted):
    ours, theirs, alone = tunesemble.load(export), tunesemble.load(converted), Predictor(converted, threads=2)
    for name, task in ours.tasks.items():
        expected = ours.predict(inputs(task), name)
        assert expected.iloc[:, -1].std() > 1e-3
        pd.testing.assert_frame_equal(theirs.predict(inputs(task), name), expected, atol=1e-4)
        assert alone.predict(inputs(task), name) == pytest.approx(expected["prediction"].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def family(made_once):
    return lambda name: made_once(f"family-{name}", lambda folder: make_family(folder, name))


def test_every_kind_of_task_and_member_and_a_cascade(family, tmp_path):
    members = [
        encoder_member(family("bert"), pairs="cross", pooling="pooler", adapter="pal", adapter_size=24),
        encoder_member(family("roberta"), pairs="siamese", pooling="first", adapter="bottleneck"),
        encoder_member(family("bert"), pairs="cosine", pooling="mean"),
        tfidf_member(),
    ]
    result = tunesemble.convert(export_of(tmp_path / "export", *members), "onnx", out=tmp_path / "onnx")
    assert "made-up texts alone" in result["notes"][0]
    assert_same_predictions(tmp_path / "export", tmp_path / "onnx")


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "deberta-v2"])
def test_encoders_that_transformers_runs(family, tmp_path, name):
    export = export_of(tmp_path / "export", encoder_member(family(name), tasks=["match"], pairs="cross"))
    tunesemble.convert(export, "onnx", out=tmp_path / "onnx")
    assert_same_predictions(export, tmp_path / "onnx")


def test_shared_layers_are_stored_and_computed_once(family, tmp_path, monkeypatch):
    members = [encoder_member(family("bert"), tasks=["topic"], seed=seed) for seed in (1, 2)]
    tunesemble.convert(export_of(tmp_path / "export", *members), "onnx", out=tmp_path / "onnx")
    assert_same_predictions(tmp_path / "export", tmp_path / "onnx")
    rows, real = Counter(), Runtime._session

    def counting(runtime, graph, threads):
        run = real(runtime, graph, threads)
        return lambda values: (rows.update({graph: len(values.get("ids", ()))}), run(values))[1]

    monkeypatch.setattr(Runtime, "_session", counting)
    predictor = Predictor(tmp_path / "onnx", threads=1)
    predictor.predict(TEXTS)
    first, second = (member.plans["topic"]["encoder"] for member in predictor.runtime.members.values())
    assert first[0] == second[0] and first[1] != second[1]
    assert [rows[graph] for graph in (*first, second[1])] == [len(TEXTS)] * 3


@pytest.mark.parametrize(
    ("name", "pooling", "task"),
    [
        *(("bert", "mean", task) for task in TASKS),
        ("bert", "pooler", "topic"),
        ("roberta", "mean", "match"),
        ("xlm-roberta", "first", "match"),
        ("mpnet", "first", "topic"),
        ("modernbert", "mean", "topic"),
        ("deberta-v2", "first", "match"),
    ],
)
def test_transformers_gives_the_exports_answers(family, tmp_path, name, pooling, task):
    member = encoder_member(family(name), tasks=[task], pooling=pooling, pairs="cross")
    export = tunesemble.load(export_of(tmp_path / "export", member))
    tunesemble.convert(tmp_path / "export", "transformers", out=tmp_path / "stock")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "stock")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "stock")
    columns = [TEXTS[:-3], TEXTS[1:-2]][: len(TASKS[task].text)]
    logits = model(**tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")).logits.detach()
    table = export.predict(list(zip(*columns, strict=True)))
    if task == "score":
        np.testing.assert_allclose(logits[:, 0], table["prediction"], atol=1e-3)
        return
    expected = export.ensembles[task].scorable(table.filter(like="probability").to_numpy())
    np.testing.assert_allclose(logits.sigmoid() if task == "tags" else logits.softmax(1), expected, atol=1e-4)
    assert tuple(model.config.id2label.values()) == TASKS[task].classes
    assert len({file.stat().st_mode for file in (tmp_path / "stock").iterdir()}) == 1


def test_transformers_says_how_to_get_a_plain_model(family, tmp_path):
    export = export_of(tmp_path / "export", encoder_member(family("mpnet"), tasks=["topic"], pooling="mean"))
    with pytest.raises(InputError, match=r"has mean pooling.*distill STUDY .*--set recipe.pooling=first"):
        tunesemble.convert(export, "transformers", out=tmp_path / "stock")
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


@pytest.fixture(scope="module")
def converted(made_once, finished):
    return made_once("onnx", lambda folder: tunesemble.convert(finished, "onnx", out=folder))


def test_the_predictor_needs_three_libraries_and_load_needs_no_torch(finished, converted):
    script = f"""
import json, sys
for name in "torch transformers sklearn onnx".split(): sys.modules[name] = None
from predictor import Predictor
answers = Predictor(".").predict({TEXTS!r}, "topic", abstain_below=0.5)
assert not {{"tunesemble", "pandas", "scipy", "pydantic"}} & set(sys.modules)
import tunesemble
print(json.dumps([answers, tunesemble.load(".").predict({PAIRS!r}, "score")["prediction"].tolist()]))
"""
    done = subprocess.run([sys.executable, "-Bc", script], cwd=converted, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (topics, scores), export = json.loads(done.stdout), tunesemble.load(finished)
    expected = export.predict(TEXTS, "topic", abstain_below=0.5)["prediction"]
    assert np.mean(pd.Series(topics).fillna("") == expected.fillna("")) > 0.9  # The export may use bfloat16.
    np.testing.assert_allclose(scores, export.predict(PAIRS, "score")["prediction"], atol=0.1)
    assert (converted / "seen.bin").read_bytes() == (finished / "export/seen.bin").read_bytes()
    assert (
        abs(
            tunesemble.evaluate(converted, FRESH["score"], "score", against=finished)["against"]["gain"][
                "score"
            ]
        )
        < 0.01
    )


def test_the_predictor_refuses_bad_input_and_an_edited_manifest(converted, tmp_path):
    for texts, task, message in [
        (FRESH["topic"], "topic", "not a DataFrame"),
        ("good", "topic", "not a str"),
        (["good", None], "topic", "Item 2"),
        (["good", "a\ud800"], "topic", "Item 2 is not valid Unicode"),
        (["good"], ["same"], "one list of pairs"),
    ]:
        with pytest.raises(InputError, match=message):
            Predictor(converted).predict(texts, task)
    text = (converted / "export.json").read_text()
    for edited in (text.replace('"food"', '"drink"'), text[:-9], "[]"):
        (tmp_path / "export.json").write_text(edited)
        with pytest.raises(RunError, match="damaged or was edited"):
            Predictor(tmp_path)


def test_a_loaded_model_can_be_sent_to_another_process(converted):
    for model in (Predictor(converted), tunesemble.load(converted)):
        expected = model.predict(PAIRS, "score")
        assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(PAIRS, "score"), expected)


def test_the_command_fills_an_empty_folder_without_replacing_it(family, tmp_path, monkeypatch):
    export = export_of(tmp_path / "export", encoder_member(family("bert"), tasks=["topic"]))
    (tmp_path / "here").mkdir(mode=0o700)
    monkeypatch.chdir(tmp_path / "here")
    assert json.loads(printed_by("convert", export, "--to", "onnx", "-o", ".", "--json"))["to"] == "onnx"
    assert (tmp_path / "here").stat().st_mode & 0o777 == 0o700
    assert_same_predictions(export, ".")


def test_the_joined_modules_do_not_share_a_name():
    names = Counter()
    for source in modules().values():
        for node in ast.parse(source).body:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names.update(
                each.id
                for target in filter(None, targets)
                for each in ast.walk(target)
                if hasattr(each, "id")
            )
            names.update([node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else [])
    assert "Predictor" in names and [name for name, count in names.items() if count > 1] == []


@given(st.text())
def test_the_hash_is_scikit_learns(text):
    assert murmur_hash(text) == abs(murmurhash3_32(text))


def test_int8_reports_its_loss_and_ignores_the_batch(finished, converted, tmp_path):
    out = tmp_path / "int8"
    result = tunesemble.convert(finished, "onnx", out=out, int8=True, max_loss=0.1)["tasks"]["score"]
    assert result["loss"] == pytest.approx(result["exact"]["score"] - result["dev"]) and result["loss"] != 0
    model = Predictor(out, threads=2)
    together = model.predict_proba(TEXTS, "topic")
    np.testing.assert_allclose(
        [model.predict_proba([text], "topic")[0] for text in TEXTS], together, atol=1e-6
    )
    assert 1e-6 < abs(together - Predictor(converted).predict_proba(TEXTS, "topic")).max() < 0.2


def test_int8_that_loses_too_much_leaves_nothing(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("tunesemble.ensembling.convert.graph_files.LARGEST_WEIGHT", 0.4)
    with pytest.raises(RunError, match="raise --max-loss"):
        tunesemble.convert(finished, "onnx", out=tmp_path / "int8", int8=True)
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_graph_fails_the_proof(family, tmp_path, monkeypatch):
    export = export_of(tmp_path / "export", encoder_member(family("bert"), tasks=["topic"]))
    real = onnx_folder._arrays
    monkeypatch.setattr(onnx_folder, "_arrays", lambda model: {k: -v for k, v in real(model).items()})
    with pytest.raises(RunError, match="does not reproduce"):
        tunesemble.convert(export, "onnx", out=tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


def test_refusals_name_the_cause_and_change_nothing(finished, converted, tmp_path):
    before, moved = snapshot(converted), shutil.copytree(finished / "export", tmp_path / "moved")
    for source, options, message in [
        (finished, {"out": converted}, "already there"),
        (finished, {"out": finished / "refit"}, "its own results"),
        (converted, {}, "already been converted"),
        (moved, {"int8": True}, "Add --study"),
        (finished, {"to": "onxx"}, "Did you mean 'onnx'"),
        (finished, {"to": "transformers"}, "several tasks"),
    ]:
        with pytest.raises(InputError, match=message):
            tunesemble.convert(source, **{"to": "onnx", "out": tmp_path / "new"} | options)
    with pytest.raises(InputError, match="cannot be trained"):
        find_pretrained(str(converted))
    assert snapshot(converted) == before and not (tmp_path / "new").exists()
    damaged = shutil.copytree(converted, tmp_path / "damaged")
    for file in damaged.glob("graphs/*.bin"):
        file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(RunError, match="missing or damaged"):
        Predictor(damaged).predict(TEXTS, "topic")


def test_a_moved_export_and_a_bucket(finished, converted, tmp_path):
    moved, out = shutil.copytree(finished / "export", tmp_path / "moved"), f"memory://{tmp_path.name}/onnx"
    result = tunesemble.convert(moved, "onnx", out=out, study=finished)
    assert result["notes"] == [] and result["tasks"]["topic"]["checked_rows"] > 60
    pd.testing.assert_frame_equal(*(tunesemble.predict(each, TEXTS, "topic") for each in (out, converted)))


def test_a_users_head_needs_trust_to_convert_and_none_to_predict(study, tmp_path):
    (study.parent / "mine.py").write_text(PLUGIN)
    changes = {"plugins": [str(study.parent / "mine.py")], "recipe.head": "waves", "recipe.epochs": 1}
    tunesemble.train(study, out=tmp_path / "out", set=changes | {"recipe.precision": "float32"})
    folder = StudyFolder(tmp_path / "out").with_plugins()
    export = export_selection(folder, freeze_ensemble(folder, folder.study.ensemble), lambda path: None)
    with pytest.raises(InputError, match="--trust-code"):
        tunesemble.convert(tmp_path / "out", "onnx", out=tmp_path / "onnx")
    tunesemble.convert(tmp_path / "out", "onnx", out=tmp_path / "onnx", trust_code=True)
    made = tunesemble.predict(tmp_path / "onnx", TEXTS, "topic")
    pd.testing.assert_frame_equal(made, export.predict(TEXTS, "topic"), atol=1e-4)
