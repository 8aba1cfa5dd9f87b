"""From checkpoints to a model that stands alone."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr
from support.cli import printed_by
from support.studies import command, make_tables, snapshot

import tunesemble
from tunesemble import InputError, RunError
from tunesemble.core.store.stored_model import StoredEncoder

FRESH = make_tables(60, seed=7)


def read_json(path):
    return json.loads(path.read_text())


def file_of(folder, checkpoint, suffix):
    _, trial, _, step = checkpoint.split("-")
    return folder / "trials" / trial / f"step-{step}.{suffix}"


@pytest.mark.parametrize(
    ("forge", "message"), [(False, "does not match its checksum"), (True, "does not reproduce")]
)
def test_a_swapped_checkpoint_fails_the_export_and_leaves_the_last_one(finished_copy, forge, message):
    member = read_json(finished_copy / "ensemble.json")["tasks"]["topic"]["members"][0]
    weights = file_of(finished_copy, member, "safetensors")
    other = next(path for path in sorted(weights.parent.glob("*.safetensors")) if path != weights)
    shutil.copy(other, weights)
    if forge:  # With a checksum to match, only predicting dev again can tell.
        record = file_of(finished_copy, member, "json")
        record.write_text(
            json.dumps(read_json(record) | {"weights_sha256": hashlib.sha256(other.read_bytes()).hexdigest()})
        )
    before = snapshot(finished_copy / "export")
    with pytest.raises(RunError, match=message):
        tunesemble.export(finished_copy)
    assert snapshot(finished_copy / "export") == before


def test_stored_predictions_are_joined_by_key(finished_copy):
    before = read_json(finished_copy / "ensemble.json")
    for seed, path in enumerate(finished_copy.glob("trials/*/*.parquet")):
        pd.read_parquet(path).sample(frac=1, random_state=seed).to_parquet(path, index=False)
    assert tunesemble.ensemble(finished_copy) == before


def test_only_checkpoints_with_weights_and_that_task_are_candidates(finished_copy):
    before = read_json(finished_copy / "ensemble.json")["tasks"]["score"]
    records = map(read_json, finished_copy.glob("trials/*/step-*.json"))
    assert before["candidates"] == sum("score" in record["scores"] for record in records)
    file_of(finished_copy, before["members"][0], "safetensors").unlink()
    after = tunesemble.ensemble(finished_copy)["tasks"]["score"]
    assert after["candidates"] == before["candidates"] - 1
    assert before["members"][0] not in after["members"]


def test_ensembling_again_needs_no_sealed_row_and_shows_the_contest(finished_copy):
    shutil.rmtree(finished_copy / "sealed")
    printed = printed_by("ensemble", finished_copy, "--combiner", "majority_vote", "--max-members", 3)
    assert all(name in printed for name in ("greedy", "stacking", "max cost"))
    assert "majority_vote was asked for" in printed and "rows a second" in printed
    assert len(read_json(finished_copy / "ensemble.json")["tasks"]["topic"]["members"]) == 3


def test_a_shared_member_is_stored_once_and_each_new_ensemble_counts_an_opening(finished, finished_copy):
    tunesemble.ensemble(finished_copy, max_total=1)
    sealed = tunesemble.export(finished_copy, holdout=False)
    assert (sealed["holdout_openings"], sealed["tasks"]["topic"]["holdout"]) == (1, None)
    assert len(list((finished_copy / "export" / "members").iterdir())) == 1
    assert tunesemble.export(finished_copy)["holdout_openings"] == 2

    ours, theirs = finished / "export", finished_copy / "export"
    result = tunesemble.evaluate(ours, FRESH["score"], "score", against=theirs)
    scores = [
        pearsonr(tunesemble.predict(e, FRESH["score"], "score")["prediction"], FRESH["score"]["label"])[0]
        for e in (ours, theirs)
    ]
    assert (result["score"], result["against"]["score"]) == pytest.approx(scores)
    gain = result["against"]["gain"]
    assert gain["low"] < gain["score"] == pytest.approx(scores[0] - scores[1])


def test_a_comparison_goes_in_chunks_and_a_shared_member_predicts_once(finished, monkeypatch):
    export = finished / "export"
    whole = tunesemble.evaluate(export, FRESH["score"], "score")
    calls, predict = [], StoredEncoder.predict

    def counted(model, task, examples, *others):
        calls.append(len(examples))
        return predict(model, task, examples, *others)

    for name, value in {"SHORTEST_TEXT": 1, "LONGEST_TEXT": 1, "CHUNK_CHARACTERS": 50}.items():  # 25 pairs
        monkeypatch.setattr(f"tunesemble.ensembling.export.committee.{name}", value)
    monkeypatch.setattr(StoredEncoder, "predict", counted)
    result = tunesemble.evaluate(export, FRESH["score"], "score", against=export)
    members = len(read_json(export / "export.json")["tasks"]["score"]["members"])
    assert calls == [25] * 2 * members + [10] * members
    assert result["score"] == result["against"]["score"] == pytest.approx(whole["score"])


def test_predict_and_evaluate_from_the_command_line(finished, tmp_path):
    table = FRESH["topic"].assign(id=[f"{number:04d}" for number in range(60)])
    table.to_csv(tmp_path / "rows.csv", index=False)
    printed = command("predict", finished / "export", tmp_path / "rows.csv", "--task", "topic").stdout
    predicted = pd.read_csv(io.StringIO(printed), dtype={"id": str})
    assert list(predicted) == [
        "id",
        "prediction",
        "probability_food",
        "probability_sport",
        "probability_weather",
    ]
    assert predicted["id"].tolist() == table["id"].tolist()
    assert predicted.filter(like="probability").sum(axis=1).tolist() == pytest.approx([1] * 60)
    result = json.loads(
        printed_by("evaluate", finished / "export", tmp_path / "rows.csv", "--task", "topic", "--json")
    )
    assert (result["metric"], result["rows"]) == ("accuracy", 60)
    assert (
        result["low"] < result["score"] == pytest.approx((predicted["prediction"] == table["label"]).mean())
    )


def test_a_rows_prediction_does_not_depend_on_the_other_rows(finished):
    export, pairs = (
        tunesemble.load(finished / "export"),
        FRESH["score"][["first", "second"]].to_numpy().tolist(),
    )
    together = export.predict([*pairs, ("", ""), ("w1 " * 500, "good")], "score")["prediction"]
    assert len(together) == 62 and np.isfinite(together).all()
    alone = [export.predict([pair], "score")["prediction"][0] for pair in pairs[:10]]
    assert together[:10].tolist() == pytest.approx(alone, abs=1e-4)


def test_predict_writes_the_courses_format_and_never_loses_a_file(finished, tmp_path):
    export, rows, out = finished / "export", tmp_path / "rows.csv", tmp_path / "para-test-output.csv"
    FRESH["match"][:2].to_csv(rows, index=False)
    first, second = tunesemble.predict(export, rows, "match")["prediction"]
    tunesemble.predict(export, rows, "match", out=out, submission="para")
    expected = f"id \t Predicted_Is_Paraphrase \nmatch-000 , {first} \nmatch-001 , {second} \n"
    assert out.read_text() == expected
    for task, target, message in (
        ("topic", out, "text"),
        ("mach", out, "Did you mean 'match'"),
        ("match", rows, "is the input"),
    ):
        with pytest.raises(InputError, match=message):
            tunesemble.predict(export, rows, task, out=target)
    assert out.read_text() == expected
    assert sorted(tmp_path.iterdir()) == [out, rows]


def test_no_rows_give_an_empty_table(finished):
    assert list(tunesemble.load(finished).predict([], "score")) == ["id", "prediction"]


def test_an_export_holds_no_pickle_no_path_and_no_request_for_tunesemble(finished):
    files = snapshot(finished / "export")
    assert not any(data.startswith(b"\x80") and path.suffix != ".safetensors" for path, data in files.items())
    assert not any(zipfile.is_zipfile(io.BytesIO(data)) for data in files.values())
    assert not any(str(finished.parent.parent).encode() in data for data in files.values())
    for name in ("requirements.txt", "python_env.yaml", "conda.yaml"):
        assert not any(
            "tunesemble" in line
            for line in (finished / "export" / name).read_text().splitlines()
            if line[:5] != "name:"
        )


LOAD_WITHOUT_TUNESEMBLE = """
import importlib.util, json, sys
sys.path[:] = [path for path in sys.path if "__editable__" not in path]
sys.meta_path[:] = [finder for finder in sys.meta_path if "__editable__" not in repr(finder)]
import mlflow, pandas
client = mlflow.MlflowClient()
client.create_registered_model("small")
client.create_model_version("small", sys.argv[1])
model = mlflow.pyfunc.load_model("models:/small/1")
table = model.predict(pandas.read_csv(sys.argv[2]), params={"task": "topic"})
needless = sorted({"ray", "optuna", "transformers", "ruamel", "huggingface_hub"} & set(sys.modules))
print(json.dumps([table["prediction"].tolist(), sys.modules["tunesemble"].__file__, needless]))
"""


def test_a_moved_export_loads_and_registers_through_mlflow(finished_copy, tmp_path):
    moved = shutil.move(finished_copy / "export", tmp_path / "moved")
    shutil.rmtree(finished_copy)
    FRESH["topic"].to_csv(tmp_path / "rows.csv", index=False)
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/registry.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    script = [sys.executable, "-c", LOAD_WITHOUT_TUNESEMBLE, moved, tmp_path / "rows.csv"]
    done = subprocess.run(script, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    predictions, code, needless = json.loads(done.stdout.splitlines()[-1])
    assert predictions == tunesemble.predict(moved, FRESH["topic"], "topic")["prediction"].tolist()
    assert code.endswith("code/tunesemble/__init__.py") and needless == []


def test_a_student_of_several_tasks_follows_the_teacher_and_may_keep_just_one(finished_copy):
    # The last task's head moves to the first place, and at this rate it stays as it was.
    still = {"recipe.tasks": ["score"], "recipe.learning_rate": 1e-9, "recipe.epochs": 0.1}
    alone = tunesemble.distill(finished_copy, set=still, student=True, holdout=False)
    *_, start, student = alone["tried"]
    assert list(tunesemble.load(finished_copy / "distilled").tasks) == ["score"]
    assert student["checkpoints"] == start["checkpoints"]
    assert student["loss"] == pytest.approx(start["loss"], rel=0.02)
    assert (alone["holdout_openings"], alone["tasks"]["score"]["holdout"]) == (1, None)

    printed = printed_by("distill", finished_copy, "--student")
    assert "opened 2 times" in printed and "faster" in printed
    assert (finished_copy / "distilled" / "MLmodel").is_file()
    student, teacher = (
        tunesemble.predict(finished_copy / name, FRESH["topic"], "topic") for name in ("distilled", "export")
    )
    # Not the classes: a teacher this small can be close to a tie on every row.
    student, teacher = (table.filter(like="probability_").to_numpy() for table in (student, teacher))
    assert np.square(student - teacher).mean() < 0.5 * teacher.var(axis=0).mean()


def test_rows_of_one_group_get_a_score_whose_unbounded_gain_is_null(finished):
    rows = FRESH["topic"].assign(text="ball w1")
    result = tunesemble.evaluate(finished, rows, "topic", against=finished)
    assert (result["low"], result["high"]) == (0, 1)
    assert result["against"]["gain"] == {"score": 0, "low": None, "high": None}


@pytest.mark.slow
def test_a_second_export_follows_new_trials_and_ids_and_spares_the_users_files(encoder, tmp_path):
    """The first recipe's cosine need not be centred on the labels, which a correlation cannot see."""
    rows, out = (
        make_tables()["score"].assign(label=lambda table: 1000 + 50 * table["label"]),
        tmp_path / "out",
    )
    task = {"kind": "regression", "text": ["first", "second"], "label": "label", "train": rows, "test": rows}
    study = {"tasks": {"t": task}, "recipe": {"encoder": encoder}, "search": {"checkpoints": 1}}
    study["ensemble"] = {"learn_dev": False}
    tunesemble.train(study, out=out, set={"recipe.pairs": "cosine", "recipe.epochs": 1})
    tunesemble.export(out)
    dev = rows.iloc[pd.read_parquet(out / "data/0-dev.parquet")["id"].astype(int) - 1]
    assert tunesemble.predict(out, dev)["prediction"].mean() == pytest.approx(dev["label"].mean())

    own = [out / "predictions/mine.csv", out / "report/mine.csv"]
    for path in own:
        path.write_text("mine")
    tunesemble.train(study, out=out, set={"recipe.epochs": 12, "tasks.t.id": "id"})
    summary = tunesemble.export(out)
    assert summary["tasks"]["t"]["best_single"]["checkpoint"].startswith("trial-0001")
    predicted = tunesemble.predict(out, rows)
    assert predicted["id"].tolist() == rows["id"].tolist()
    assert (predicted["prediction"] - rows["label"]).abs().mean() < 40
    assert [path.read_text() for path in own] == ["mine", "mine"]


def test_evaluate_counts_a_rare_unknown_class_as_wrong(finished):
    rows = FRESH["topic"].copy()
    rows.loc[0, "label"] = "never seen"
    result = tunesemble.evaluate(finished, rows, "topic")
    assert (result["rows"], result["unknown_classes"]) == (60, 1)
    assert result["score"] == pytest.approx(
        tunesemble.evaluate(finished, rows[1:], "topic")["score"] * 59 / 60
    )


def test_a_long_text_in_place_of_a_file_is_a_message(finished):
    with pytest.raises(InputError, match="no such file"):
        tunesemble.predict(finished, "a good ball " * 100, "topic")
