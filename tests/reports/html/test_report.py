import base64
import csv
import io
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from html import unescape

import numpy as np
import pandas as pd
import pytest
import typer
from support import made_up_study as made_up
from support.made_up_study import add_trials, finish, random_recipes, start, table, task

from tunesemble import cli
from tunesemble.core.config.dimensions import Choices, Range
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.ownership import rewriting
from tunesemble.reports.html import answer_search, answer_settings, answer_trust, page
from tunesemble.reports.html.evidence import Evidence
from tunesemble.reports.html.importance import importance
from tunesemble.reports.spreadsheet import as_csv


@pytest.fixture
def bucket():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a page's time, and other tests cover it."""
    monkeypatch.setattr(page, "MOST_TASKS_PLOTTED", 0)


class Report:
    def __init__(self, folder, write=True):
        self.storage = folder.storage
        if write:
            assert page.write_report(StudyFolder(self.storage.url())) == self.storage.url("report.html")
        self.html = self.storage.read("report.html").decode()
        self.verdicts = self._texts('<p class="verdict [a-z]+">(.*?)</p>')
        self.notices = " ".join(self._texts('<p class="notice">(.*?)</p>'))
        links = re.findall('download="(.*?)" href="data:text/csv;base64,(.*?)"', self.html)
        self.embedded = {unescape(name): base64.b64decode(content) for name, content in links}
        self.commands = self._texts("<code>(tunesemble .*?)</code>")

    def _texts(self, pattern):
        return [unescape(re.sub("<.*?>", "", found)) for found in re.findall(pattern, self.html, re.S)]

    def table(self, name):
        return pd.read_csv(io.BytesIO(self.storage.read(f"report/{name}.csv")))


def verdict(answer, folder):
    return answer.answer(Evidence(folder)).verdict.text


def by_rate(recipe):
    return 1.5 * (math.log10(recipe["learning_rate"]) + 5)


def test_a_real_run_without_its_sealed_rows_or_heavy_libraries(finished_copy):
    shutil.rmtree(finished_copy / "sealed")
    script = (
        "import sys, tunesemble; tunesemble.report(sys.argv[1]);"
        "print({'torch', 'ray', 'mlflow', 'optuna'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, finished_copy], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("set()\n", 0), done.stderr
    report = Report(StudyFolder(finished_copy), write=False)
    assert re.findall(r"</span> (.*\?)</h2>", report.html) == [
        "How good is the model?",
        "Can I trust that?",
        "What is in it?",
        "Which settings mattered?",
        "Would more search help?",
        "Where is it wrong?",
    ]
    assert sorted(report.embedded) == report.storage.list("report")
    assert report.embedded["scores.csv"] == report.storage.read("report/scores.csv")
    assert len(pd.read_csv(io.BytesIO(report.embedded["3-score-worst.csv"]))) == 5  # Only those shown.
    assert report.notices == ""

    scores = report.table("scores").set_index(["task", "model"])["holdout"]
    tasks = json.loads((finished_copy / "summary.json").read_text())["tasks"]
    for name, result in tasks.items():
        assert f"{result['holdout']['score']:.3f} on {name}" in report.verdicts[0]
        assert scores[name, "best single"] == pytest.approx(result["best_single"]["holdout"])
        assert scores[name, "first trial"] == pytest.approx(result["first_trial"]["holdout"])

    # The errors shown are the exported ensemble's own.
    contest = json.loads((finished_copy / "ensemble.json").read_text())["tasks"]["topic"]["contest"]
    (winner,) = (row for row in contest["table"] if row["name"] == contest["winner"])
    confusion = report.table("1-topic-confusion")
    right = confusion.query("true == predicted")["rows"].sum()
    assert right / confusion["rows"].sum() == pytest.approx(winner["in_sample"])
    assert len(report.table("1-topic-worst")) == confusion["rows"].sum() - right
    worst = report.table("3-score-worst")
    assert (worst["label"] - worst["predicted"]).abs().round(5).is_monotonic_decreasing


def test_each_stage_of_a_study(bucket, no_plots):
    folder = start(bucket)
    assert Report(folder).verdicts == ["There is no model yet: no trial has reached a checkpoint."]

    report = Report(add_trials(folder, [{}, {}], state="failed", steps=()))
    assert report.table("failures").to_numpy().tolist() == [["out of <memory>", 2, 0]]

    report = Report(add_trials(folder, [{"tasks": ["topic"]}], state="unfinished", steps=[0.5]))
    assert "No ensemble has been chosen" in report.notices
    assert "No trial has a checkpoint for score" in report.notices
    assert report.verdicts[0].startswith("On dev, which overestimates")
    assert report.verdicts[1].startswith("Not yet")
    assert "2 trials failed" in report.verdicts[4]

    made_up.freeze(add_trials(folder, random_recipes(3)))
    assert "has not been exported" in Report(folder).notices

    report = Report(finish(folder, baseline_skill=0.5))
    assert report.notices == ""
    assert "clearly beats the first trial on topic and score" in report.verdicts[0]
    exported = f"{report.table('scores')['holdout'][0]:.3f} on topic"

    report = Report(add_trials(folder, random_recipes(2), created=time.time()))
    assert "before the latest checkpoints of 2 trials" in report.notices
    assert exported in report.verdicts[0]

    made_up.freeze(folder, max_members=1)
    report = Report(folder)
    assert f"an earlier one, whose holdout score is {exported}" in report.notices
    assert "holdout" not in report.table("scores")
    assert len(report.table("1-topic-members")) == 1


def test_tables_of_an_earlier_report_go(tmp_path, no_plots):
    folder = start(tmp_path)
    with rewriting(folder.storage, "report") as draft:
        (draft / "old é.csv").write_text("a\n")
    assert list(Report(folder).embedded) == ["rows.csv"]
    assert folder.storage.list("report") == ["rows.csv"]


def test_commands_run_as_shown(tmp_path, no_plots):
    folder = add_trials(start(tmp_path / "it's here"), random_recipes(2))
    shown = Report(folder).commands
    made_up.freeze(folder)
    shown += Report(folder).commands
    assert {shlex.split(line)[1] for line in shown} >= {"export", "ensemble"}
    for _, verb, *arguments in map(shlex.split, shown):
        parsed = typer.main.get_command(cli.app).commands[verb].make_context(verb, arguments)
        assert folder.storage.url() in map(str, parsed.params.values())


def test_the_best_single_gets_one_answer_from_the_holdout(bucket, no_plots):
    folder = add_trials(start(bucket, {"score": task(table([0.5, 1.0, 4.0]))}), random_recipes(4))
    report = Report(finish(folder, skill=0.5, baseline_skill=5))  # On dev, the ensemble wins clearly.
    assert "It is clearly worse than the best single on score." in report.verdicts[0]
    behind = report.table("scores").set_index("model")["behind the ensemble by"]["best single"]
    answers = set(re.findall(r"(On [\w ]+), the ensemble&#39;s gain .*? is (\S+) .*?: (.*?)\.", report.html))
    assert answers == {("On the holdout", f"{behind:+.3f}", "a clear loss")}
    assert "clearly beats the best single" not in report.html


def test_a_page_without_rows_has_no_text_or_id_of_any_kind_of_task(bucket, no_plots):
    tasks = {
        name: task(
            table(labels, text=f"secret {name}")
            .rename_axis("id")
            .reset_index()
            .assign(id=lambda rows: "private" + rows["id"].astype(str)),
            id="id",
        )
        for name, labels in {"topic": ["a", "b"], "score": [0.5, 1.0, 4.0]}.items()
    }
    folder = finish(add_trials(start(bucket, tasks), random_recipes(2), lambda _: 0.5))
    whole, bare = (page.render(folder, with_rows)[0].decode() for with_rows in (True, False))
    for word in ("secret topic", "secret score", "private", "base64"):
        assert word in whole and word not in bare
    assert "Classes, weakest first" in bare


def test_an_edge_that_later_trials_went_beyond_is_none(bucket):
    folder = start(bucket, {"score": task(table([0.5, 1.0, 4.0]))})
    rates = [{"learning_rate": rate} for rate in (1e-4, 9e-4, 5e-3)]
    for recipes, expected in ((rates[:2], ["learning_rate"]), (rates[2:], [])):
        add_trials(folder, recipes, lambda recipe: 5 if recipe == rates[1] else 1)
        assert list(answer_settings.answer(Evidence(folder)).panels[0].blocks[-1].data["setting"]) == expected


def test_trust_follows_the_figures(bucket):
    folder = add_trials(start(bucket, {"topic": task(table(["a", "b", "c"], 2000))}), random_recipes(3))
    assert verdict(answer_trust, finish(folder, skill=2, max_members=1)).startswith("Yes")
    doubt = verdict(answer_trust, finish(folder, skill=0))
    assert "On topic, the holdout is worse than dev" in doubt
    assert "opened 2 times" in doubt


def test_lower_is_better_for_a_loss(bucket, no_plots):
    folder = start(bucket, {"score": task(table([0.5, 1.0, 4.0]), metric="rmse")})
    report = Report(finish(add_trials(folder, random_recipes(14), by_rate), skill=0.2))
    assert "guessing" not in report.verdicts[0]
    assert "holdout is worse than dev" in report.verdicts[1]
    progress = report.table("1-score-progress")
    assert progress["best so far"].tolist() == progress["dev"].cummin().tolist()
    assert report.table("1-score-slice-dropout").query("best")["dev"].tolist() == [progress["dev"].min()]


def test_no_holdout_and_a_model_that_guesses(bucket, no_plots):
    folder = start(bucket, {"topic": task(table(["a", "a", "a", "b"]))}, split={"holdout": 0})
    report = Report(finish(add_trials(folder, random_recipes(2), lambda _: 0)))
    assert "On topic it is not clearly better than guessing" in report.verdicts[0]
    assert report.verdicts[1].startswith("No. On topic, there is no holdout")


def test_overlaps_and_dropped_rows(bucket, no_plots):
    train = table(["a", "b"])
    dev = pd.concat([table(["a", "b"], 99, "dev"), table(["new"], 1, "odd"), train.head(7)])
    report = Report(add_trials(start(bucket, {"topic": task(train, dev=dev)}), [{}]))
    assert report.table("overlaps").to_numpy().tolist() == [["topic", "train and dev", 7]]
    assert report.table("dropped")[["split", "rows"]].to_numpy().tolist() == [["train", 7], ["dev", 1]]


def test_the_setting_that_mattered_and_its_edge(bucket):
    folder = start(bucket, {"score": task(table([0.5, 1.0, 4.0]))})
    add_trials(folder, random_recipes(11), by_rate)
    assert verdict(answer_settings, folder).startswith("There is too little to tell")
    add_trials(folder, [*random_recipes(20, 1), {"learning_rate": 9e-4}], lambda r: by_rate(r) ** 2)
    assert verdict(answer_settings, folder) == (
        "What mattered most was learning_rate for score. "
        "The best value of learning_rate is at the edge of its range."
    )


@pytest.mark.parametrize(
    ("key", "dimension", "value", "ends"),
    [
        ("learning_rate", Range(low=1e-5, high=1e-3, log=True), 5e-5, []),
        ("learning_rate", Range(low=1e-5, high=1e-3), 5e-5, ["low"]),
        ("learning_rate", Range(low=1e-5, high=1e-3), 5e-3, []),
        ("dropout", Choices([0.0, 0.1, 0.2]), 0.2, ["high"]),
        ("dropout", Choices([0.0, 0.1, 0.2]), 0.0, []),
        ("epochs", Choices([2, 3, 4]), 2, ["low"]),
        ("batch_size", Choices([1, 2, 3]), 1, []),
    ],
)
def test_an_edge_is_one_that_can_be_moved(key, dimension, value, ends):
    assert answer_settings.edge_table({key: value}, {key: dimension})["end"].tolist() == ends


def test_luck_is_rarely_called_important():
    random = np.random.default_rng(0)
    alarms = sum(
        importance(pd.DataFrame(random.random((16, 5))), pd.Series(random.random(16)))["clear"].any()
        for _ in range(100)
    )
    assert alarms <= 10


def test_a_setting_gets_no_credit_for_its_companion():
    random = np.random.default_rng(0)
    cause = random.normal(size=100)
    settings = pd.DataFrame({"companion": cause + random.normal(0, 0.5, 100), "cause": cause})
    ranking = importance(settings, pd.Series(cause + random.normal(0, 0.3, 100)))
    assert ranking[["setting", "clear"]].to_numpy().tolist() == [["cause", True], ["companion", False]]
    assert ranking["share"][0] > 0.8 > 0.02 > ranking["share"][1]


def test_whether_more_search_would_help(bucket):
    folder = add_trials(start(bucket, {"topic": task(table(["a", "b", "c"]))}), [{}] * 6, lambda _: 0.5)
    assert verdict(answer_search, folder).startswith("Perhaps")
    add_trials(folder, [{}] * 4, lambda _: 3, steps=[0.2, 1])
    assert re.match("Probably: .* More epochs may help topic", verdict(answer_search, folder))
    add_trials(folder, [{}] * 10, lambda _: 1)
    assert verdict(answer_search, folder).startswith("Probably not")


def test_an_ablation_has_means_and_spreads(bucket, no_plots):
    folder = start(bucket, space={"dropout": [0.0, 0.2]}, search={"sampler": "grid", "seeds": 3})
    recipes = [{"dropout": dropout, "seed": seed} for dropout in (0.0, 0.2) for seed in range(3)]
    report = Report(add_trials(folder, recipes, lambda recipe: 1 + 10 * recipe["dropout"]))
    scores = pd.Series([trial.checkpoints[0].scores["topic"] for trial in folder.trials()[3:]])
    best = report.table("1-topic-recipes").iloc[0]
    assert (best["recipe"], best["seeds"]) == ("dropout=0.2", 3)
    assert (best["dev"], best["dev (sd)"]) == pytest.approx((scores.mean(), scores.std()))
    assert f"± {scores.std():.3f}" in report.html
    assert "dropout=0.2 for topic and score" in report.verdicts[3]


def test_ten_tasks_and_thousands_of_classes(bucket, no_plots):
    tasks = {f"t{n}": task(table(["a", "b"], 100, f"t{n}")) for n in range(9)}
    tasks["wide"] = task(table([f"class {n}" for n in range(2000)], 8000))
    report = Report(add_trials(start(bucket, tasks, split={"dev": 0.1}), [{}]))
    assert "and 7 more" in report.verdicts[0]
    assert report.verdicts[5].startswith("It has most left to learn on wide")
    assert len(report.table("10-wide-classes")) == 2000
    assert len(report.html) < 350_000


@pytest.mark.slow
def test_a_thousand_trials_make_a_small_page(tmp_path):
    folder = add_trials(
        start(tmp_path, {"topic": task(table(["a", "b"]))}), random_recipes(1), steps=[0.5, 1]
    )
    records = {path.name: json.loads(path.read_text()) for path in (tmp_path / "trials/0000").glob("*.json")}
    for number, chosen in enumerate(random_recipes(999, 1), 1):
        (trial := tmp_path / f"trials/{number:04d}").mkdir()
        records["proposal.json"] |= {"number": number, "chosen": chosen}
        records["proposal.json"]["spec"]["recipe"] |= chosen
        for name, record in records.items():
            worse = {"trial": number, "scores": {"topic": 0.5 + chosen["dropout"]}} if "step" in name else {}
            (trial / name).write_text(json.dumps(record | worse))
    report = Report(folder)
    assert len(report.table("trials")) == 1000
    assert report.verdicts[3].startswith("What mattered most was dropout for topic")
    assert len(report.html) < 1_500_000


def test_no_cell_is_a_formula():
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1", "a=b", "é"]
    written = as_csv(pd.DataFrame({"=name": cells, "number": -0.5})).decode("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(written))
    assert header == ["'=name", "number"]
    assert rows == [[f"'{cell}", "-0.5"] for cell in cells[:6]] + [[cell, "-0.5"] for cell in cells[6:]]
