"""`check`, `train`, and what bad input does."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from support.cli import printed_by
from support.studies import command, make_tables, snapshot

import tunesemble
from tunesemble import InputError, RunError


def test_check_describes_the_data_and_writes_nothing(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    result = json.loads(printed_by("check", study, "--json", "--set", "recipe.max_length=12"))
    topic = result["tasks"]["topic"]
    assert topic["rows"] == {"train": 144, "dev": 60, "holdout": 36, "test": 20}
    assert (topic["classes"], topic["skipped"]) == (["food", "sport", "weather"], 0)
    assert topic["truncated"] == {"train": 0, "dev": 0}
    assert 0 < result["tasks"]["match"]["truncated"]["train"] <= 144
    assert result["seconds"]["search"] == pytest.approx(4 * result["seconds"]["trial"])
    assert snapshot(tmp_path) == before


def test_truncation_is_counted_exactly_and_shown(study, capsys):
    from tunesemble.reports.views.check import show

    result = tunesemble.check(
        study, set={"recipe.max_length": 8, "split.holdout": 0, "recipe.cosine.margin": 0.3}
    )
    too_long = sum(len(text.split()) + 2 > 8 for text in make_tables()["topic"]["text"])
    show(result)
    printed = capsys.readouterr().out
    assert f"{too_long} at 8 tokens" in printed
    assert "recipe.cosine.margin has no effect" in printed


WITHOUT_THE_SEARCH_STACK = """
import sys
sys.modules.update(dict.fromkeys(["ray", "optuna", "mlflow"]))
from tunesemble.cli import main
main()
"""


def test_train_runs_without_ray_optuna_or_mlflow_and_repeats_itself(study, tmp_path):
    arguments = ["train", study, "--json", "--set", "recipe.epochs=8"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_SEARCH_STACK, *arguments], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    first = json.loads(done.stdout)
    assert set(first["dev"]) == {"topic", "match", "score"} and first["dev"]["match"] > 0.7
    again = tunesemble.train(study, out=tmp_path / "runs" / "small", set=["recipe.epochs=8"])
    assert (again["trial"], again["curve"]) == (1, first["curve"])


@pytest.mark.slow
def test_every_method_at_once_trains_and_exports_with_any_task_names(encoder, tmp_path):
    tables = make_tables(120)
    study = {
        "tasks": {
            "../[red]a.b": {
                "kind": "classification",
                "text": "text",
                "label": "label",
                "metric": "log_loss",
                "train": tables["topic"],
                "test": tables["topic"],
            },
            "größe (1)": {
                "kind": "regression",
                "text": ["first", "second"],
                "label": "label",
                "metric": "rmse",
                "train": tables["score"],
            },
        },
        "recipe": {
            "encoder": encoder,
            "smart.lambda": 1,
            "bregman": {"ratio": 1},
            "surgery": "gem",
            "adapter": "pal",
            "adapter_size": 24,
            "task_weights": {"../[red]a.b": 2},
        },
    }
    trained = tunesemble.train(study, out=tmp_path / "out")
    for task, best in trained["dev"].items():  # Lower is better for both.
        assert best == min(point["dev"][task] for point in trained["curve"])
    summary = tunesemble.export(tmp_path / "out")
    assert summary["tasks"]["größe (1)"]["first_trial"]["dev"] == trained["dev"]["größe (1)"]
    assert [path.name for path in (tmp_path / "out" / "predictions").iterdir()] == ["..%2F[red]a.b.csv"]
    assert "../[red]a.b" in printed_by("status", tmp_path / "out")


@pytest.mark.slow
def test_a_diverging_recipe_is_a_failed_run(study, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        tunesemble.train(study, out=tmp_path / "out", set={"recipe.learning_rate": 1e6})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("tasks.topic.train=absent.csv", "absent.csv"),
        ("tasks.topic.label=lable", "'lable'"),
        ("recipe.learning_rat=1", "Did you mean 'learning_rate'"),
        ("recipe.smart.lamda=1", "Did you mean 'lambda'"),
        ("serach.trials=1", "Did you mean 'search'"),
        ("search.trials=0", "search.trials"),
        ("search.time=soon", "write a time as"),
        ("space.learning_rate={low: 1e-3, high: 1e-4}", "must be below high"),
        ("space.dropout={low: 0, high: 0.5, log: true}", "must start above 0"),
        ("space.dropout={low: 0, high: 1.5}", "less than 1"),
        ("space.pairs={low: 0, high: 1}", "space.pairs"),
        ("space.pairs=[cross, cosinus]", "cosinus"),
        ("space.pairs=[]", "give a list of choices"),
        ("space.smart.epsilon=[0.1, 0.2]", "needs smart.lambda above 0"),
        ("space.tasks=[[topic], [scor]]", "Did you mean 'score'"),
        ("recipe.task_weights.scor=2", "Did you mean 'score'"),
        ("recipe.encoder=/no/such/folder", "neither a folder nor"),
        ("recipe={frozen: true, pairs: cosine, tasks: [score], encoder: ENCODER}", "nothing to train"),
        ("search.sampler=grid", "a grid needs a list of choices"),
        ("ensemble.combiner=stack", "Did you mean 'stacking'"),
        ("tracking.uri=http://me:secret@127.0.0.1:1", "MLFLOW_TRACKING_URI"),
        ("tracking.uri=http://a-token@127.0.0.1:1", "MLFLOW_TRACKING_URI"),
        ("tracking.uri=postgresql://127.0.0.1:1/m?password=x", "MLFLOW_TRACKING_URI"),
        ("search.trials", "dotted.key=value"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_named_before_anything_is_written(study, encoder, tmp_path, change, message):
    with pytest.raises(InputError) as error:
        tunesemble.run(study, out=tmp_path / "out", set=[change.replace("ENCODER", str(encoder))])
    assert message in str(error.value)
    assert not (tmp_path / "out").exists()


def test_bad_input_exits_2_with_one_line(study, tmp_path):
    pd.read_csv(study.parent / "topic.csv").assign(label="food").to_csv(
        study.parent / "topic.csv", index=False
    )
    done = command("run", study, "--out", tmp_path / "out", status=2)
    assert done.stdout == "" and len(done.stderr.splitlines()) == 1
    assert "needs two classes" in done.stderr


def test_a_folder_that_is_not_a_study_is_left_alone(study):
    before = snapshot(study.parent)
    for verb in (
        lambda: tunesemble.run(study, out=study.parent),
        lambda: tunesemble.train(study, out=study),
        lambda: tunesemble.status(study.parent),
    ):
        with pytest.raises(InputError, match="not a study folder"):
            verb()
    assert snapshot(study.parent) == before


def test_a_folder_from_a_later_format_is_refused(finished_copy):
    for manifest, verb in (("export/export.json", tunesemble.load), ("study.json", tunesemble.status)):
        path = finished_copy / manifest
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
        with pytest.raises(InputError, match="newer tunesemble"):
            verb(finished_copy)
