"""The MLflow record, in the study folder's own database and on a real server."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browser import chromium
from support.faults import (
    CPU,
    Running,
    assert_recorded_once,
    dispatcher_of,
    files_limited_to,
    open_folder,
    read_record,
    search_without_ray,
    wait_for,
)
from support.real_servers import free_ports, served
from support.studies import write_study

import tunesemble
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Lease
from tunesemble.core.store.records import Outcome
from tunesemble.core.training.trial import run_trial
from tunesemble.reports.tracking import tracker as tracking
from tunesemble.reports.tracking.tracker import Tracker, import_mlflow, tracking_uri

# The first two would be the same key once MLflow's forbidden characters are gone.
NAMES = {"topic": "a/b.c (é)", "match": "a@b%c (é)", "score": "score"}
KEYS = ["a_b_c _é_.0", "a_b_c _é_.1", "score"]


def catch_up(folder):
    with Lease(folder.storage), Tracker(folder):
        pass


@pytest.fixture(scope="module")
def study(tmp_path_factory, encoder):
    search = {"trials": 3, "recipes": [{}, {"learning_rate": 1e30}, {"smart.lambda": 1.0}]}
    folder = tmp_path_factory.mktemp("mlflow")
    path = write_study(
        folder, encoder, rows=120, name="it's 100% odd/ish", recipe={"epochs": 1}, search=search
    )
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"tasks": {NAMES[k]: v for k, v in content["tasks"].items()}}))
    return path


@pytest.fixture(scope="module")
def recorded(study):
    """A complete, a failed and a pruned trial, and an export."""
    folder = open_folder(study, study.parent / "my study #1? 50%25 é")
    search_without_ray(folder)
    folder.end_trial(2, Outcome(state="pruned", reason="at 50% of its steps"))
    tunesemble.export(folder.storage.url())
    return StudyFolder(folder.storage.url())


@pytest.fixture
def moved(recorded, tmp_path):
    return StudyFolder(shutil.copytree(recorded.storage.url(), tmp_path / "moved"))


def test_every_trial_has_its_recipe_its_curves_and_its_fate(recorded):
    assert_recorded_once(recorded)
    client, runs, _ = read_record(recorded)
    first, trial = runs["trial-0000"].data, recorded.trial(0)
    assert json.loads(first.tags["recipe"]) == trial.spec.recipe.model_dump(mode="json")
    assert {
        "encoder",
        "seed",
        "smart.lambda",
        "bregman.ratio",
        f"task_weights.{KEYS[0]}",
    } <= first.params.keys()
    assert set(first.metrics) == {f"{kind}/{key}" for kind in ("dev", "best", "train_loss") for key in KEYS}
    assert first.metrics["best/score"] == max(c.scores["score"] for c in trial.checkpoints)
    fates = [(runs[f"trial-000{n}"].info.status, runs[f"trial-000{n}"].data.tags) for n in range(3)]
    assert [status for status, _ in fates] == ["FINISHED", "FAILED", "KILLED"]
    assert fates[1][1]["mlflow.note.content"].startswith("Failed (training diverged")
    assert fates[2][1]["mlflow.note.content"] == "Pruned (at 50% of its steps)"
    assert (
        len(
            client.search_runs(
                [runs["trial-0000"].info.experiment_id], order_by=[f"metrics.`best/{KEYS[0]}`"]
            )
        )
        == 4
    )


def test_the_export_is_recorded_with_its_scores(recorded):
    _, runs, models = read_record(recorded)
    parent, summary = runs[f"study {recorded.study.name}"], recorded.storage.read_json("summary.json")
    (export,) = (model for model in models.values() if model.source_run_id == parent.info.run_id)
    assert (parent.info.status, export.tags["location"]) == ("FINISHED", recorded.storage.url("export"))
    assert parent.data.metrics["ensemble_holdout/score"] == summary["tasks"]["score"]["holdout"]["score"]


def test_locations_follow_a_moved_folder_dropped_weights_and_a_newer_export(moved):
    moved.drop_weights(moved.trials()[2].checkpoints[0])
    tunesemble.ensemble(moved.storage.url(), combiner="average")
    tunesemble.export(moved.storage.url())
    assert_recorded_once(moved)
    exports = [model.tags["location"] for name, model in read_record(moved)[2].items() if "ensemble" in name]
    assert sorted(exports) == [moved.storage.url("export"), "replaced by a later export"]


def test_leaders_members_and_settings_that_are_off_are_marked(moved):
    def marks():
        _, runs, models = read_record(moved)
        tasks = moved.storage.read_json("summary.json")["tasks"]
        members = {name for task in tasks.values() for name in task["weights"]}
        assert {name for name, model in models.items() if "ensemble_weight" in model.tags} == members
        tagged = {name for name, run in runs.items() if "ensemble_weight" in run.data.tags}
        assert tagged == {name[:10] for name in members}
        for name, weight in tasks["score"]["weights"].items():
            assert f"score {weight:.0%}" in models[name].tags["ensemble_weight"]
        return runs

    runs = marks()
    for task, key in zip(moved.tasks, KEYS, strict=True):
        best = max(moved.checkpoints().values(), key=lambda checkpoint: checkpoint.scores.get(task, -1))
        leaders = [name for name, run in runs.items() if key in run.data.tags.get("leader", "").split(", ")]
        assert leaders == [best.name[:10]]
    off, on = (runs[f"trial-000{number}"].data.params for number in (0, 2))
    assert (off["smart.epsilon"], off["loss_scaling"]) == ("0.0", "off")
    assert float(on["smart.epsilon"]) == moved.trial(2).spec.recipe.smart.epsilon > 0
    tunesemble.ensemble(moved.storage.url(), max_members=1)
    tunesemble.export(moved.storage.url())
    marks()


ROWS = pd.DataFrame({"first": ["good w1", "good w2"], "second": ["good good w3", "w4"]})


@pytest.fixture
def registry(monkeypatch, tmp_path):
    """MLflow as a user's script has it. It returns what a registered model predicts for ROWS."""
    monkeypatch.syspath_prepend(tmp_path)  # Only so that MLflow's own change to the path is undone.

    def predict(uri, name, register=None):
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_TRACKING_URI", uri)
            if register:
                import_mlflow().register_model(register.model_uri, name)
            model = import_mlflow().pyfunc.load_model(f"models:/{name}/1", suppress_warnings=True)
        return model.predict(ROWS, params={"task": "score"})["prediction"].tolist()

    return predict


def exports(folder, uri=None):
    return [model for name, model in read_record(folder, uri)[2].items() if name.startswith("ensemble")]


def test_a_registered_model_takes_no_space_and_outlives_a_move_and_later_exports(moved, registry, tmp_path):
    def weights(root):
        return {file.stat().st_ino for file in Path(root).rglob("*.safetensors")}

    catch_up(moved)
    expected = tunesemble.predict(moved.storage.url(), ROWS, "score")["prediction"].tolist()
    first = weights(moved.storage.url("export"))
    assert weights(moved.storage.url("mlflow-artifacts")) == first
    assert registry(tracking_uri(moved), "ours", register=exports(moved)[0]) == expected

    root = Path(moved.storage.url()).rename(tmp_path / "else where é")
    for settings in ({"max_members": 1}, {"combiner": "average"}):
        tunesemble.ensemble(root, **settings)
        tunesemble.export(root)
    folder = StudyFolder(root)
    assert len(exports(folder)) == 3
    assert weights(root / "mlflow-artifacts") == first | weights(root / "export")  # The second's are gone.
    assert tunesemble.predict(root, ROWS, "score")["prediction"].tolist() != expected
    assert registry(tracking_uri(folder), "ours") == expected


def with_tracking(folder, **tracking):
    manifest = folder.storage.read_json("study.json")
    manifest["study"]["tracking"] = tracking
    folder.storage.write_json("study.json", manifest)
    return StudyFolder(folder.storage.url())


def test_a_replaced_export_is_freed_though_uploads_have_been_turned_off(moved):
    root = Path(with_tracking(moved, upload=False).storage.url())
    assert any((root / "mlflow-artifacts").rglob("*.safetensors"))
    tunesemble.ensemble(root, max_members=1)
    tunesemble.export(root)
    assert not any((root / "mlflow-artifacts").rglob("*.safetensors"))


def test_finishing_a_models_files_keeps_those_that_the_user_logged(moved):
    catch_up(moved)
    (manifest,) = Path(moved.storage.url("mlflow-artifacts")).rglob("export.json")
    manifest.unlink()
    manifest.with_name("card.md").write_text("mine")
    catch_up(moved)
    assert manifest.samefile(moved.storage.url("export/export.json"))
    assert manifest.with_name("card.md").read_text() == "mine"


def test_a_model_in_a_shared_database_outlives_the_study_folder(moved, registry, tmp_path):
    uri = f"sqlite:///{tmp_path}/team/shared.db"
    catch_up(folder := with_tracking(moved, uri=uri))
    (model,), expected = exports(folder), tunesemble.predict(folder.storage.url(), ROWS, "score")
    shutil.rmtree(folder.storage.url())
    assert registry(uri, "shared", register=model) == expected["prediction"].tolist()


def test_a_database_that_is_deleted_cut_short_or_damaged_is_rebuilt(moved, capsys):
    database = Path(moved.storage.url("mlflow.db"))
    catch_up(moved)
    database.unlink()
    with files_limited_to(20_000):
        catch_up(moved)
    message = capsys.readouterr().err
    assert "record is behind" in message and "Traceback" not in message and not database.exists()
    database.write_bytes(b"not a database" * 100)
    catch_up(moved)
    assert_recorded_once(moved)
    assert moved.storage.read("mlflow.db.damaged").startswith(b"not a database")


def test_a_running_trial_is_followed_and_an_interrupted_one_waits(study, moved):
    folder = open_folder(study, moved.storage.url(), search__trials=4)

    def statuses():
        runs = read_record(folder)[1]
        return [
            runs[name].info.status for name in (f"study {folder.study.name}", "trial-0003") if name in runs
        ]

    with Lease(folder.storage, timed=True), Tracker(folder) as tracker:
        tracker.start()
        checkpoint = next(run_trial(folder, dispatcher_of(folder).suggest("id")["number"], CPU))
        wait_for(lambda: checkpoint.name in read_record(folder)[2] and statuses() == ["RUNNING"] * 2)
    assert statuses() == ["SCHEDULED"] * 2
    search_without_ray(folder)
    catch_up(folder)
    assert statuses() == ["FINISHED"] * 2
    assert_recorded_once(folder)


def test_what_the_user_deletes_stays_deleted_and_blocks_nothing(moved):
    client, runs, _ = read_record(moved)
    client.delete_run(runs["trial-0001"].info.run_id)
    catch_up(moved)
    assert read_record(moved)[1].keys() == runs.keys() - {"trial-0001"}
    client.delete_experiment(runs["trial-0000"].info.experiment_id)
    catch_up(moved)
    assert_recorded_once(moved)


def test_a_run_that_a_late_request_doubled_is_removed(moved):
    client, runs, _ = read_record(moved)
    first = runs["trial-0000"]
    tags = {key: first.data.tags[key] for key in ("tunesemble.study", "tunesemble.run")}
    client.create_run(first.info.experiment_id, first.info.start_time, tags, "trial-0000")
    catch_up(moved)
    assert_recorded_once(moved)


def test_a_trial_that_takes_a_deleted_ones_number_gets_a_run_of_its_own(study, moved):
    shutil.rmtree(moved.storage.url("trials/0002"))
    folder = open_folder(study, moved.storage.url(), search__seed=5)
    search_without_ray(folder)
    client, runs, _ = read_record(folder)
    catch_up(folder)
    twins = client.search_runs([runs["trial-0002"].info.experiment_id], "run_name = 'trial-0002'")
    assert sorted(run.data.params["seed"] for run in twins) == ["2", "7"]
    (old,) = (run for run in twins if run.data.params["seed"] == "2")
    models = client.search_logged_models([old.info.experiment_id], f"source_run_id = '{old.info.run_id}'")
    assert {model.tags["location"] for model in models} == {"its trial was deleted"}


WATCHING_IMPORTS = """
import json, sys, threading
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Lease
from tunesemble.reports.tracking.tracker import Tracker

def note(event, arguments):
    if event == "import" and threading.current_thread() is tracker.thread:
        late.append(arguments[0])

folder, late = StudyFolder(sys.argv[1]), []
with Lease(folder.storage), Tracker(folder) as tracker:
    print(folder.study.name, flush=True)
    sys.stdin.read()
    tracker.start()
    sys.addaudithook(note)
print(json.dumps([name for name in late if name in sys.modules]))
"""


@pytest.fixture(scope="module")
def two_at_once(study, tmp_path_factory):
    """Two studies of one name, recorded by two processes in one new file. Each lists its thread's imports."""
    root = tmp_path_factory.mktemp("shared")
    uri = f"sqlite:///{root}/new/shared.db"
    folders = [open_folder(study, root / name, search__trials=1, tracking__uri=uri) for name in "ab"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = []
    for folder in folders:
        search_without_ray(folder)
        runs.append(subprocess.Popen([sys.executable, "-c", WATCHING_IMPORTS, folder.storage.url()], **pipes))
    assert all(run.stdout.readline() for run in runs)
    with ThreadPoolExecutor() as pool:
        return folders, list(pool.map(subprocess.Popen.communicate, runs))


def test_two_studies_that_create_one_database_at_once_are_both_recorded(two_at_once):
    folders, outputs = two_at_once
    assert [errors for _, errors in outputs] == ["", ""]
    for folder in folders:
        assert_recorded_once(folder)
    assert len({run.info.experiment_id for f in folders for run in read_record(f)[1].values()}) == 1


def test_an_experiment_that_appears_just_after_the_look_for_it_is_joined(moved, monkeypatch):
    from tunesemble.reports.tracking import record

    answers = [lambda *_: None, record.find_experiment]
    monkeypatch.setattr(record, "find_experiment", lambda *arguments: answers.pop(0)(*arguments))
    assert record.MlflowRecord(moved).experiment == read_record(moved)[1]["trial-0000"].info.experiment_id


def test_once_started_the_thread_imports_nothing_that_the_main_one_might(two_at_once):
    late = {name for printed, _ in two_at_once[1] for name in json.loads(printed)}
    assert late
    assert {
        name for name in late if not name.startswith(("mlflow.store.", "sqlalchemy.", "alembic."))
    } == set()


@pytest.fixture(scope="module")
def ui(recorded, tmp_path_factory):
    """`tunesemble ui`, which is also the real `mlflow server` for the tests of other studies."""
    copy = shutil.copytree(recorded.storage.url(), tmp_path_factory.mktemp("ui") / "a b%")
    with Running("ui", copy, "--port", free_ports(1)[0]) as running:
        running.link = running.until(lambda: re.search(r"(http://127.0.0.1:\d+)/\S+\n", running.output))
        running.folder = copy
        yield running
        running.send(signal.SIGINT)
        running.ends(130)


def test_ui_serves_on_loopback_and_links_to_a_view_of_this_studys_trials(ui, recorded):
    link, server = ui.link[0].strip(), ui.link[1]
    listening = {c.laddr.ip for p in ui.family() for c in p.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    client, runs, _ = read_record(recorded, server)
    experiment, key = re.search(r"experiments/(\d+)/runs.*viewStateShareKey=(\w+)", link).groups()
    view = json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{key}"])
    shown = client.search_runs([experiment], view["searchFilter"], order_by=[view["orderByKey"]])
    assert [run.info.run_name for run in shown] == sorted(runs)
    assert view["columnOrder"][:4] == [*(f"metrics.`best/{key}`" for key in KEYS), "tags.`state`"]
    with pytest.raises(InputError, match="in use"):
        tunesemble.ui(recorded.storage.url(), port=int(server.rpartition(":")[2]))


def test_a_server_gets_the_model_and_a_report_but_no_text(moved, ui, registry, tmp_path):
    manifest, server = moved.storage.read_json("study.json"), ui.link[1]
    manifest["study"]["tracking"] = {"uri": server, "upload": False}
    manifest["study"]["name"], manifest["id"] = "remote", "f" * 32
    moved.storage.write_json("study.json", manifest)
    moved.storage.write("export/NOTES.md", b"mine")
    catch_up(folder := StudyFolder(moved.storage.url()))
    client, runs, _ = read_record(folder, server)
    (model,), run = exports(folder, server), runs["study remote"].info.run_id
    assert model.artifact_location.startswith("mlflow-artifacts:")
    assert client.list_logged_model_artifacts(model.model_id) == client.list_artifacts(run) == []

    manifest["study"]["tracking"]["upload"] = True
    moved.storage.write_json("study.json", manifest)
    catch_up(StudyFolder(moved.storage.url()))
    expected = tunesemble.predict(moved.storage.url(), ROWS, "score")["prediction"].tolist()
    assert registry(server, "remote", register=model) == expected
    stored = {
        file.name: file.read_bytes() for file in (ui.folder / "mlartifacts").rglob("*") if file.is_file()
    }
    assert b"How good is the model?" in stored["report.html"] and "NOTES.md" not in stored
    texts = [text.encode() for task in folder.tasks for text in folder.examples(task, "dev")["text_a"]]
    assert any(text in moved.storage.read("report.html") for text in texts)
    assert not any(text in content for content in stored.values() for text in texts)

    with served("models:/remote/1", tmp_path, MLFLOW_TRACKING_URI=server) as ask:
        records = ROWS.to_dict("records")
        answer = ask({"dataframe_records": records, "params": {"task": "score"}}).json()
        assert [row["prediction"] for row in answer["predictions"]] == pytest.approx(expected, abs=1e-4)
        for task, cause in {
            "scroe": "Did you mean 'score'?",
            NAMES["topic"]: "needs the column 'text'",
        }.items():
            refusal = ask({"dataframe_records": records, "params": {"task": task}})
            assert refusal.status_code == 400 and cause in refusal.json()["message"]


def test_the_ui_in_a_browser(ui, recorded):
    link, server = ui.link[0].strip(), ui.link[1]
    outside = []
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        context = browser.new_context(viewport={"width": 2600, "height": 900})
        context.set_default_timeout(60_000)
        elsewhere = re.compile(f"^(?!(blob:)?{re.escape(server)}/)")
        context.route(elsewhere, lambda route: (outside.append(route.request.url), route.abort()))
        # Asked about its assistant, the server would look for model providers at other addresses.
        context.route(re.compile("/mlflow/assistant"), lambda route: route.abort())
        page = context.new_page()

        def has_its_columns():
            settings = ("smart.lambda", "smart.epsilon", "bregman.ratio", "loss_scaling")
            for column in ("best/score", "leader", "ensemble_weight", *settings):
                expect(page.locator(".ag-header-cell", has_text=column).first).to_be_visible()

        page.goto(link)
        has_its_columns()
        page.get_by_role("link", name="trial-0002", exact=True).click()
        expect(page.locator(".ag-header-cell", has_text="leader")).to_have_count(0)
        expect(page.get_by_text("Pruned (at 50% of its steps)").first).to_be_visible()
        page.go_back()
        has_its_columns()
        page.reload()
        has_its_columns()

        page.goto(f"{page.url}&compareRunsMode=CHART")
        epsilon = page.locator(".parcoords .dimension", has_text="smart.eps").first
        expect(epsilon).to_be_attached()
        ticks = [float(tick) for tick in epsilon.locator(".tick text").all_text_contents()]
        assert min(ticks) == 0 < max(ticks) <= recorded.trial(2).spec.recipe.smart.epsilon

        page.go_back()
        page.get_by_role("link", name=f"study {recorded.study.name}").click()
        page.goto(f"{server}/{page.get_by_role('link', name='report.html').first.get_attribute('href')}")
        expect(page.frame_locator("iframe").locator("#q1 h2")).to_contain_text("How good is the model?")

        # On a server of the user's own there is only MLflow's shared view, which one press keeps.
        page.evaluate("localStorage.clear()")
        page.goto(link.replace("/study/#", "/#"))
        page.get_by_role("button", name="Override saved view").click()
        page.wait_for_url(lambda url: "viewStateShareKey" not in url)
        page.reload()
        has_its_columns()
    assert outside == []


@contextmanager
def lossy_link(server):
    """Passes every request on, but loses the answer to the first of each kind. Yields those kinds too."""
    lost = set()

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            request = urllib.request.Request(
                server + self.path, body, {"Content-Type": "application/json"}, method=self.command
            )
            try:
                answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
            except urllib.error.HTTPError as error:
                answer = error
            kind = re.sub(r"m-\w{32}|\?.*", "", self.path)
            with answer:
                if kind in lost:
                    self.send_response(answer.status)
                    self.end_headers()
                    self.wfile.write(answer.read())
            lost.add(kind)

        do_GET = do_POST = do_PATCH = relay

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_port}", lost
        relay.shutdown()


def test_calls_that_fail_after_taking_effect_double_nothing(study, ui, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "SYNC_SECONDS", 0.01)
    monkeypatch.setattr(tracking, "LONGEST_PAUSE", 0.01)
    folder = open_folder(study, tmp_path, name="lossy")
    search_without_ray(folder)
    with lossy_link(ui.link[1]) as (address, lost):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        with Lease(folder.storage), Tracker(folder) as tracker:
            tracker.start()
            wait_for(lambda: tracker.runs_written >= 2 and not tracker.problem)
    assert {"create", "log-batch", "outputs", "logged-models"} <= {kind.rpartition("/")[2] for kind in lost}
    assert_recorded_once(folder, ui.link[1])
    assert not (tmp_path / "mlflow.db").exists()


def test_a_server_that_hangs_holds_nothing_up_and_the_record_catches_up(
    study, ui, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ui.link[1])
    folder = open_folder(study, tmp_path, search__trials=1)
    search_without_ray(folder)
    catch_up(folder)
    folder, server = open_folder(study, tmp_path), ui.family()
    try:
        for process in server:
            process.suspend()
        with monkeypatch.context() as patch, Lease(folder.storage, timed=True), Tracker(folder) as tracker:
            tracker.start()
            patch.setattr(tracking, "PATIENCE_SECONDS", 0.1)
            assert len(search_without_ray(folder)) == 3
    finally:
        for process in server:
            with suppress(Exception):
                process.resume()
    assert "The MLflow record is behind" in capsys.readouterr().err
    tracker.thread.join()
    tunesemble.ui(tmp_path)
    assert capsys.readouterr().out.startswith(f"{ui.link[1]}/#/experiments/")
    assert_recorded_once(folder)


def test_a_server_that_is_down_fails_no_export_and_its_password_is_not_shown(moved, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}")
    assert tunesemble.export(moved.storage.url())["holdout_openings"] == 1
    with pytest.raises(RunError, match="Connection refused") as refused:
        tunesemble.ui(moved.storage.url())
    message = capsys.readouterr().err
    assert "record is behind" in message and "hunter2" not in message + str(refused.value)
