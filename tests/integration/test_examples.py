"""`demo` and every file in examples/, with a local encoder and synthetic stand-ins for the data."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from ruamel.yaml import YAML
from support.studies import command, make_tables, snapshot

import tunesemble

ROOT = Path(__file__).parents[2]
EXAMPLES, SAMPLE = ROOT / "examples", ROOT / "app" / "sample"
# examples/data is where users put their own copy of the course's files.
FILES = [
    path
    for path in sorted(EXAMPLES.rglob("*"))
    if path.is_file() and not {"data", "__pycache__"} & {*path.relative_to(EXAMPLES).parts}
]
# Each has a test of its own, here or in the test file of its feature.
OTHERS = ["make_sample.py", "next_week.py", "multilabel.py", "notebook.ipynb", "row_weights.py"]
OTHERS += ["own_code/parts.py", "own_code/study.yaml"]
STUDIES = [path for path in FILES if path.suffix == ".yaml" and str(path.relative_to(EXAMPLES)) not in OTHERS]


def test_every_example_is_of_a_kind_that_is_checked_here():
    assert STUDIES and set(FILES) - set(STUDIES) == {EXAMPLES / name for name in OTHERS}


def stand_in(task, seed):
    kind = "score" if task["kind"] == "regression" else "topic" if len(task["text"]) == 1 else "match"
    table = make_tables(80, seed)[kind]
    return table.set_axis([*task["text"], task["label"], task.get("id", "id")], axis="columns")


@pytest.mark.slow
@pytest.mark.parametrize("path", STUDIES, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_an_example_study_passes_check(path, encoder, tmp_path):
    tasks = YAML(typ="safe").load(path)["tasks"]
    changes = {"recipe.encoder": str(encoder)}
    for name, task in tasks.items():
        for seed, role in enumerate(role for role in ("train", "dev", "holdout", "test") if role in task):
            stand_in(task, seed).to_csv(file := tmp_path / f"{name}-{role}.csv", index=False)
            changes[f"tasks.{name}.{role}"] = str(file)
    result = tunesemble.check(path, out=tmp_path / "out", set=changes)
    assert list(result["tasks"]) == list(tasks)
    assert all(task["rows"]["train"] and task["rows"]["dev"] for task in result["tasks"].values())


def test_make_sample_reproduces_the_bundled_sample(tmp_path):
    (tmp_path / "examples").mkdir()
    (made := tmp_path / "app" / "sample").mkdir(parents=True)
    runpy.run_path(shutil.copy(EXAMPLES / "make_sample.py", tmp_path / "examples"), run_name="__main__")
    assert snapshot(made) == {name: data for name, data in snapshot(SAMPLE).items() if name.suffix != ".yaml"}


def test_demo_runs_from_any_folder_to_test_predictions(encoder, tmp_path):
    study = YAML(typ="safe").load(SAMPLE / "demo.yaml")
    environment = os.environ | {"TUNESEMBLE_ENCODERS": json.dumps({study["recipe"]["encoder"]: str(encoder)})}
    shorter = ["--set=search.trials=2", "--set=search.checkpoints=1", "--set=recipe.epochs=1"]
    printed = command("demo", *shorter, cwd=tmp_path, env=environment).stdout
    out = tmp_path / "runs" / "demo"
    assert json.loads((out / "summary.json").read_text())["trials"] == {
        "complete": 2,
        "pruned": 0,
        "failed": 0,
    }
    assert (out / "report.html").is_file()
    for name, task in study["tasks"].items():
        assert name in printed
        predicted = pd.read_csv(out / "predictions" / f"{name}.csv")
        assert predicted["id"].tolist() == pd.read_csv(SAMPLE / task["test"])["id"].tolist()
