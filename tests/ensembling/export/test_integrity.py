"""Every file that a prediction depends on is checked, and exporting again harms nothing."""

import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import fsspec
import pandas as pd
import psutil
import pytest
from support.studies import make_tables, snapshot

import tunesemble
from tunesemble import InputError, RunError
from tunesemble.core.store.ownership import rewriting
from tunesemble.core.store.storage import Storage
from tunesemble.reports.mlflow_model import _load_pyfunc

ROWS = make_tables(6, seed=7)


def flip(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 1
    path.write_bytes(data)


def predict_all(model):
    return {task: model.predict(ROWS[task], task).to_dict() for task in model.tasks}


@pytest.fixture
def export(finished, tmp_path):
    return Path(shutil.copytree(finished / "export", tmp_path / "export"))


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "released/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "study"


@pytest.mark.parametrize("pattern", ["tokens/*/*", "members/*", "code/tunesemble/core/models/heads.py"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_file_is_named(export, pattern, harm):
    harm(file := next(export.glob(pattern)))
    with pytest.raises(RunError, match=file.name):
        predict_all(_load_pyfunc(str(export)).export)


def test_no_changed_byte_of_the_manifest_goes_unnoticed(export):
    file = export / "export.json"
    whole = file.read_bytes()
    for place in [*range(20), *random.Random(0).sample(range(len(whole)), 100)]:
        file.write_bytes(whole)
        flip(file, place)
        with pytest.raises((RunError, InputError), match=r"export\.json|newer"):
            tunesemble.load(export)
    file.write_bytes(whole.replace(b'"format": 2', b'"format": 1'))
    with pytest.raises(RunError, match=r"export\.json"):
        tunesemble.load(export)


@pytest.mark.parametrize(
    ("pattern", "old", "new"),
    [("export.json", "0.25", "0.35"), ("export.json", "food", "good"), ("tokens/*/*", "bread", "breed")],
)
def test_the_first_releases_export_is_checked(released, pattern, old, new):
    file = next((released / "export").glob(pattern))
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(RunError, match=file.name):
        tunesemble.load(released).predict(["bread"], "topic")


@pytest.mark.slow
def test_exporting_over_the_first_releases_files_keeps_the_users_and_a_loaded_model(released):
    notes = ["export/NOTES.md", "export/code/tunesemble/core/mine.py", "report/a.csv", "predictions/a.csv"]
    for name in notes:
        (released / name).write_text("mine")
    expected, model = predict_all(tunesemble.load(released)), tunesemble.load(released)
    tunesemble.ensemble(released, max_total=1)
    tunesemble.export(released, holdout=False)
    assert [(released / name).read_text() for name in notes] == ["mine"] * 4
    listed = json.loads((released / "export/export.json").read_text())["files"]
    assert set(map(str, snapshot(released / "export"))) - set(listed) == {
        "export.json",
        "NOTES.md",
        "code/tunesemble/core/mine.py",
    }
    assert not list(released.rglob("*.kept-*"))
    assert predict_all(model) == expected


def test_a_loaded_model_holds_no_descriptor_and_outlives_its_files(export):
    descriptors = psutil.Process().num_fds()
    model = tunesemble.load(export)
    assert psutil.Process().num_fds() <= descriptors
    expected = predict_all(pickle.loads(pickle.dumps(model)))
    shutil.rmtree(export)
    assert predict_all(model) == expected


def test_a_model_loaded_from_a_bucket_outlives_the_next_export(export, tmp_path):
    bucket = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(export), f"{bucket}/export", recursive=True)
    model = tunesemble.load(bucket)
    with rewriting(Storage(bucket), "export"):
        pass
    assert Storage(bucket).files("export") == set()
    assert predict_all(model) == predict_all(tunesemble.load(export))


@pytest.mark.slow
def test_a_studys_damaged_files_say_what_to_delete_and_are_then_remade(encoder, tmp_path):
    out, rows = tmp_path / "out", make_tables(100)["topic"]
    task = {"kind": "classification", "text": "text", "label": "label", "train": rows}
    study = {"tasks": {"t": task}, "recipe": {"encoder": encoder, "epochs": 1}, "search": {"checkpoints": 1}}
    tunesemble.train(study, out=out)
    for file in [*out.glob("tokens/*/*"), *out.glob("data/*")]:
        whole = file.read_bytes()
        flip(file, 100 if file.suffix == ".parquet" else -9)
        with pytest.raises(RunError, match=rf"{file.name} is damaged.*Delete it"):
            tunesemble.train(study, out=out)
        file.unlink()
        tunesemble.train(study, out=out)
        assert file.read_bytes() == whole


@pytest.mark.parametrize("name", ["predictions/topic.csv", "report/rows.csv", "export/rows.csv"])
def test_a_tasks_file_may_not_lie_where_results_go(finished_study, finished_copy, tmp_path, name):
    ROWS["topic"].to_csv(finished_copy / name, index=False)
    (tmp_path / "link.csv").symlink_to(finished_copy / name)
    with pytest.raises(InputError, match=r"tasks\.topic\.test .* where the study writes"):
        tunesemble.run(
            finished_study, out=finished_copy, set={"tasks.topic.test": str(tmp_path / "link.csv")}
        )
    assert len(pd.read_csv(finished_copy / name)) == 6
