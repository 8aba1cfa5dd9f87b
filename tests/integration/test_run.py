"""The whole flow: results, resuming, and the rules that keep scores honest."""

import json
import shutil
import subprocess

import pandas as pd
import psutil
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score
from support.faults import run_without_ray
from support.studies import COMMAND, command, snapshot, write_study

import tunesemble
from tunesemble import InputError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.stored_model import StoredModel


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_a_run_leaves_a_summary_in_the_documented_form(finished):
    summary = summary_of(finished)
    assert set(summary["trials"]) == {"complete", "pruned", "failed"}
    assert (sum(summary["trials"].values()), summary["trials"]["failed"]) == (10, 0)
    assert summary["holdout_openings"] == 1
    assert (finished / "report.html").is_file()
    for name, metric in (("topic", "accuracy"), ("match", "accuracy"), ("score", "pearson")):
        task = summary["tasks"][name]
        holdout = task["holdout"]
        assert (task["metric"], holdout["rows"]) == (metric, 36)
        assert 1 <= task["members"] <= 5
        assert task["dev"] > 0.7
        for baseline in (task["best_single"], task["first_trial"]):
            assert baseline["holdout_gain"]["score"] == pytest.approx(holdout["score"] - baseline["holdout"])


def test_the_holdouts_intervals_agree_with_scipys(finished):
    tasks = summary_of(finished)["tasks"]
    for name in ("topic", "match"):
        found = tasks[name]["holdout"]
        wilson = stats.binomtest(round(found["score"] * found["rows"]), found["rows"]).proportion_ci(
            method="wilson"
        )
        assert (found["low"], found["high"]) == pytest.approx(tuple(wilson), abs=0.015)
    rows, found = pd.read_parquet(finished / "sealed" / "2-holdout.parquet"), tasks["score"]["holdout"]
    predicted = tunesemble.predict(finished, rows[["text_a", "text_b"]].to_numpy().tolist(), "score")[
        "prediction"
    ]
    resampled = stats.pearsonr(predicted, rows["label"]).confidence_interval(
        method=stats.BootstrapMethod(rng=0)
    )
    width = resampled.high - resampled.low
    assert (found["low"], found["high"]) == pytest.approx(tuple(resampled), abs=width / 3)


def test_the_holdout_score_is_that_of_the_export_on_the_users_own_rows(finished, finished_study):
    ids = pd.read_parquet(finished / "sealed" / "0-holdout.parquet")["id"]
    rows = pd.read_csv(finished_study.parent / "topic.csv").set_index("id").loc[ids]
    predicted = tunesemble.load(finished / "export").predict(rows["text"].tolist(), "topic")
    expected = accuracy_score(rows["label"], predicted["prediction"])
    assert summary_of(finished)["tasks"]["topic"]["holdout"]["score"] == pytest.approx(expected)


def test_a_baselines_holdout_score_is_that_of_its_own_checkpoint(finished):
    folder, task = StudyFolder(finished), summary_of(finished)["tasks"]["score"]
    rows = pd.read_parquet(finished / "sealed" / "2-holdout.parquet")
    for baseline in (task["best_single"], task["first_trial"]):
        model = StoredModel.of_checkpoint(folder, folder.checkpoints()[baseline["checkpoint"]])
        assert baseline["holdout"] == pytest.approx(
            rows["label"].corr(pd.Series(model.predict("score", rows)))
        )


def test_test_files_are_predicted_in_their_own_order(finished, finished_study):
    for task in ("topic", "match", "score"):
        test = finished_study.parent / f"{task}-test.csv"
        written = pd.read_csv(finished / "predictions" / f"{task}.csv")
        assert written["id"].tolist() == pd.read_csv(test)["id"].tolist()
        pd.testing.assert_frame_equal(
            written, tunesemble.predict(finished / "export", test, task), check_dtype=False
        )


def test_no_example_crosses_a_split(finished):
    def examples(pattern):
        tables = map(pd.read_parquet, finished.glob(pattern))
        return [frozenset(texts) for table in tables for texts in table.filter(like="text_").to_numpy()]

    splits = [examples(pattern) for pattern in ("data/*-train.*", "data/*-dev.*", "sealed/*-holdout.*")]
    assert sum(map(len, splits)) == len(set().union(*splits)) == 3 * 240


def test_status_shows_each_tasks_leader(finished):
    status = json.loads(command("status", finished, "--json").stdout)
    assert not status["running"]
    printed = command("status", finished).stdout
    for task, leader in status["leaders"].items():
        scores = [json.loads(path.read_text())["scores"] for path in finished.glob("trials/*/step-*.json")]
        assert leader["score"] == max(each[task] for each in scores if task in each)
        assert leader["checkpoint"] in printed


def test_running_again_trains_nothing_and_does_not_reopen_the_holdout(finished_study, finished_copy):
    before, trials = summary_of(finished_copy), snapshot(finished_copy / "trials")
    after = tunesemble.run(finished_study, out=finished_copy)
    assert snapshot(finished_copy / "trials") == trials
    assert (after["tasks"], after["holdout_openings"]) == (before["tasks"], 1)


def test_a_larger_budget_and_a_wider_space_extend_the_search_on_loopback(finished_study, finished_copy):
    trials = snapshot(finished_copy / "trials")
    changes = [
        "search.trials=12",
        "space={learning_rate: {low: 1e-4, high: 1e-2, log: true}, dropout: [0.05, 0.1]}",
    ]
    options = [part for change in changes for part in ("--set", change)]
    log = (finished_copy.parent / "log").open("w+")
    process = subprocess.Popen(
        [*COMMAND, "search", finished_study, "--out", finished_copy, *options], stderr=log
    )
    listeners, descendants = set(), set()
    while process.poll() is None:
        try:
            for child in psutil.Process(process.pid).children(recursive=True):
                descendants.add(child)
                listeners |= {link.laddr.ip for link in child.net_connections() if link.status == "LISTEN"}
            process.wait(0.5)
        except (psutil.Error, subprocess.TimeoutExpired):
            continue
    log.seek(0)
    messages = log.read()
    assert process.returncode == 0, messages
    assert listeners and listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "search.trials: 10 -> 12" in messages and "12/12 trials ended" in messages
    assert trials.items() <= snapshot(finished_copy / "trials").items()
    new = StudyFolder(finished_copy).trials()[10:]
    assert [set(trial.proposal.chosen) for trial in new] == [{"learning_rate", "dropout"}] * 2
    alive = psutil.wait_procs(descendants, timeout=20)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"split.seed": 1}, "The split has changed"),
        ({"tasks.score": None}, "The tasks have changed"),
        ({"tasks.score.metric": "rmse"}, "The metric of task 'score' has changed"),
    ],
)
def test_a_changed_study_is_refused_and_harms_nothing(finished_study, finished, change, message):
    before = snapshot(finished)
    with pytest.raises(InputError, match=message):
        tunesemble.run(finished_study, out=finished, set=change)
    assert snapshot(finished) == before


def test_changed_rows_are_refused_but_moved_and_shuffled_ones_are_not(finished_study, finished, tmp_path):
    for path in (*finished_study.parent.glob("*.csv"), finished_study):
        shutil.copy(path, tmp_path)
    table = pd.read_csv(tmp_path / "topic.csv").sample(frac=1, random_state=0)
    table.to_csv(tmp_path / "topic.csv", index=False)
    assert tunesemble.check(tmp_path / "study.yaml", out=finished)["tasks"]["topic"]["rows"]["train"] == 144
    table.iloc[0, table.columns.get_loc("text")] += " w1"
    table.to_csv(tmp_path / "topic.csv", index=False)
    with pytest.raises(InputError, match="The data of task 'topic' has changed"):
        tunesemble.run(tmp_path / "study.yaml", out=finished)


@pytest.mark.slow
def test_row_order_and_the_holdouts_labels_change_no_choice(tmp_path, encoder):
    """One trial at a time, so that the second search must repeat the first to the last bit."""
    settings = {"search": {"trials": 7, "seed": 3}, "recipe": {"epochs": 2}}
    first, second = tmp_path / "first", tmp_path / "second"
    run_without_ray(write_study(first, encoder, **settings), first / "out")

    study = write_study(second, encoder, **settings)
    for place, task in enumerate(("topic", "match", "score")):
        table = pd.read_csv(second / f"{task}.csv")
        sealed = table["id"].isin(
            pd.read_parquet(first / "out" / "sealed" / f"{place}-holdout.parquet")["id"]
        )
        table.loc[sealed, "label"] = table.loc[sealed, "label"].to_numpy()[::-1]
        table.sample(frac=1, random_state=0).to_csv(second / f"{task}.csv", index=False)
        pd.read_csv(second / f"{task}-test.csv")[::-1].to_csv(second / f"{task}-test.csv", index=False)
    run_without_ray(study, second / "out")

    def choices(folder):
        trials = StudyFolder(folder / "out").trials()
        return [(t.spec, t.state, [c.weights_sha256 for c in t.checkpoints]) for t in trials]

    assert choices(first) == choices(second)
    one, other = summary_of(first / "out"), summary_of(second / "out")
    assert one["digest"] == other["digest"]
    assert one["tasks"]["score"]["holdout"]["score"] != other["tasks"]["score"]["holdout"]["score"]
    for place, task in enumerate(one["tasks"]):
        sealed = [
            pd.read_parquet(each / "out/sealed" / f"{place}-holdout.parquet") for each in (first, second)
        ]
        assert sealed[0]["label"].tolist() != sealed[1]["label"].tolist()
        tables = [
            pd.read_csv(each / "out" / "predictions" / f"{task}.csv", index_col="id")
            for each in (first, second)
        ]
        pd.testing.assert_frame_equal(tables[0], tables[1][::-1], atol=1e-6)
