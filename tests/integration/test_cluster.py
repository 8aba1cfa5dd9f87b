"""Searches on a real Ray cluster: a head without CPUs, and workers with logical GPUs."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import psutil
import pytest
import requests
from support.faults import Running, open_folder, undisturbed_weights
from support.real_servers import BUCKET, Cluster, s3_server, wait_for
from support.studies import COMMAND, command, snapshot, write_study

import tunesemble
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import kept_checkpoints

SIGNATURE = "a-signature-that-must-not-leak"
ON_A_WORKER, ON_THE_HEAD = "so a worker does that", "Going on without a GPU"
# Its process's titles, between steps and during one.
WORKER = ("ray::Worker", "ray::ResourceTrainable")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as (environment, client):
        yield environment, client


@pytest.fixture(scope="module")
def cluster(s3):
    with Cluster(s3[0]) as cluster:
        cluster.head = cluster.start_head()
        cluster.worker = cluster.add_node(cpus=2, gpus=1)
        yield cluster


@pytest.fixture
def remotely(cluster, tmp_path):
    def run(*arguments, status=0, **environment):
        address = ("--address", cluster.dashboard)
        return command(
            *arguments, *address, status=status, env=cluster.environment | environment, cwd=tmp_path
        )

    yield run
    for job in all_jobs(cluster):  # After a failure, so that the next test finds the cluster free.
        if job["status"] in ("PENDING", "RUNNING") and job["submission_id"]:
            dashboard(cluster, f"/api/jobs/{job['submission_id']}/stop", "POST")


def dashboard(cluster, path, method="GET"):
    token = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
    return requests.request(method, cluster.dashboard + path, headers=token, timeout=120).json()


def all_jobs(cluster):
    return dashboard(cluster, "/api/jobs/")


def wait_during(cluster, job, condition):
    """Fails at once, with the log, if the job ends first."""
    looks = iter(range(10**9))

    def is_met():
        if next(looks) % 40 == 0 and dashboard(cluster, f"/api/jobs/{job}")["end_time"] and not condition():
            pytest.fail(dashboard(cluster, f"/api/jobs/{job}/logs")["logs"])
        return condition()

    wait_for(is_met)


def checkpoint_count(folder, trial):
    return len(list(folder.glob(f"trials/{trial:04d}/step-*.json")))


@contextmanager
def frozen_trials(node):
    """Holds a trial where it is, however slow the machine."""
    workers = node.named(WORKER)
    assert workers
    for worker in workers:
        worker.suspend()
    try:
        yield workers
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.resume()


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def weights(folder):
    return {name: checkpoint.weights_sha256 for name, checkpoint in StudyFolder(folder).checkpoints().items()}


def assert_no_secret(cluster, *folders):
    secrets = [SIGNATURE, *(cluster.environment[key] for key in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"))]
    jobs = all_jobs(cluster)
    logs = [
        dashboard(cluster, f"/api/jobs/{job['submission_id']}/logs") for job in jobs if job["submission_id"]
    ]
    files = [content for folder in folders for content in snapshot(folder).values()]
    assert files
    for content in (json.dumps([jobs, logs]).encode(), *files):
        assert not [secret for secret in secrets if secret.encode() in content]


def test_a_job_survives_its_sender_a_stop_and_a_dying_node(cluster, remotely, encoder, tmp_path):
    laptop, away = tmp_path / "laptop", tmp_path / "away"
    study = write_study(
        laptop,
        shutil.copytree(encoder, laptop / "encoder"),
        recipe={"epochs": 4},
        space={"learning_rate": [1e-3, 3e-3]},
        search={"trials": 2, "checkpoints": 8, "prune": False},
        resources={"gpus_per_trial": 1},
    )
    (laptop / ".gitignore").write_text("*\n")
    table = pd.read_csv(laptop / "topic.csv")
    table.assign(unused=[os.urandom(450_000) for _ in table.index]).to_parquet(laptop / "large.parquet")
    assert (laptop / "large.parquet").stat().st_size > 100 * 2**20
    folder = cluster.home / "tunesemble" / "runs" / "small"

    # The sender dies, and its files vanish, as soon as the job is accepted.
    with serving(laptop) as url:
        changes = ["tasks.topic.train=large.parquet", f"tasks.match.train={url}/match.csv?key={SIGNATURE}"]
        with subprocess.Popen(
            [*COMMAND, "submit", study, f"--address={cluster.dashboard}", *(f"--set={c}" for c in changes)],
            env=cluster.environment,
            cwd=laptop,
            stderr=subprocess.PIPE,
            text=True,
        ) as sender:
            announcement = sender.stderr.readline()
            assert announcement.startswith("Submitted"), announcement + sender.stderr.read()
            sender.kill()
    laptop.rename(away)
    first = announcement.split()[1].rstrip(",")
    wait_during(cluster, first, lambda: checkpoint_count(folder, 0))

    with frozen_trials(cluster.worker) as workers:
        away.rename(laptop)
        assert f"{first} is already working" in remotely("submit", study, status=2).stderr
        assert json.loads(remotely("jobs", "stop", first, "--json").stdout)["state"] == "stopped"
        stopped = tunesemble.status(folder)
        assert not stopped["running"] and stopped["history"][0]["state"] == "unfinished"
    wait_for(lambda: not any(worker.is_running() for worker in workers))
    saved = StudyFolder(folder).checkpoints()
    assert_no_secret(cluster, folder)

    # Trial 0 holds the only GPU, so trial 1 can make progress nowhere but on the new node.
    second = remotely("submit", study).stdout.strip()
    wait_during(cluster, second, lambda: checkpoint_count(folder, 0) > len(saved))
    with frozen_trials(cluster.worker):
        assert not checkpoint_count(folder, 1)
        late = cluster.add_node(cpus=1, gpus=1)
        try:
            wait_during(cluster, second, lambda: checkpoint_count(folder, 1))
        finally:
            late.kill()
        assert StudyFolder(folder).trial(1).state == "unfinished"
        saved |= StudyFolder(folder).checkpoints()
    log = remotely("jobs", "logs", second, "--follow").stdout

    listed = json.loads(remotely("jobs", "list", "--json").stdout)
    assert [(job["job"], job["state"]) for job in listed[-2:]] == [
        (first, "stopped"),
        (second, "succeeded"),
    ], log
    assert "2/2 trials ended" in remotely("jobs", "status").stdout
    pulled = tmp_path / remotely("jobs", "pull", second).stdout.strip()
    assert snapshot(pulled / "export") == snapshot(folder / "export")
    kept = kept_checkpoints(StudyFolder(pulled).trials())
    assert {checkpoint.name for checkpoint in kept} == tunesemble.load(pulled).members.keys()
    assert tunesemble.status(pulled)["trials"] == {"complete": 2, "pruned": 0, "failed": 0}
    assert saved.items() <= StudyFolder(pulled).checkpoints().items()
    assert weights(pulled) == undisturbed_weights(pulled, tmp_path / "undisturbed", range(2))
    wait_for(lambda: not list(cluster.folder.glob("session_*/logs/*.tar")))
    assert_no_secret(cluster, folder)


def test_trials_share_a_gpu_with_the_data_and_the_folder_in_a_bucket(cluster, remotely, s3, study, tmp_path):
    s3[1].put_file(str(study.parent / "topic.csv"), f"{BUCKET}/data/topic.csv")
    (study.parent / "topic.csv").unlink()
    out = f"s3://{BUCKET}/shared"
    plugin = Path(shutil.copy(Path(__file__).parents[2] / "examples/own_code/parts.py", tmp_path))
    changes = [
        "plugins=[parts.py]",
        "tasks.match.metric=f2",
        "recipe.head=mlp",
        "recipe.regularisers.logit_decay=0.01",
        f"tasks.topic.train=s3://{BUCKET}/data/topic.csv",
        "resources.gpus_per_trial=0.5",
        "search.trials=2",
        "recipe.epochs=2",
    ]
    sent = remotely("submit", study, "--out", out, *(f"--set={change}" for change in changes))
    job = sent.stdout.strip()
    plugin.unlink()
    assert "A trial takes 1 CPU and 0.5 GPUs; 2 fit now." in sent.stderr
    wait_during(cluster, job, lambda: len(cluster.worker.named(WORKER)) == 2)
    wait_during(cluster, job, lambda: dashboard(cluster, f"/api/jobs/{job}")["status"] == "SUCCEEDED")

    pulled = tmp_path / remotely("jobs", "pull", out, "--weights").stdout.strip()
    assert json.loads((pulled / "summary.json").read_text())["trials"]["complete"] == 2
    assert len(tunesemble.predict(pulled, ["bread"], "topic", trust_code=True)) == 1
    assert len(list(pulled.glob("trials/*/*.safetensors"))) == 4
    assert (
        ON_A_WORKER in (log := dashboard(cluster, f"/api/jobs/{job}/logs")["logs"]) and ON_THE_HEAD not in log
    )
    assert list(cluster.folder.glob("node-1/tunesemble/encoders/*/model.safetensors"))
    assert_no_secret(cluster, pulled, cluster.folder / "node-0")  # The head's cache holds the MLflow record.


def test_a_refit_outlives_its_worker_and_falls_back_to_the_head(cluster, study, tmp_path):
    changes = {"resources.gpus_per_trial": 1, "recipe.epochs": 1}
    tunesemble.train(study, out=tmp_path / "out", set=changes)
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address, "CUDA_VISIBLE_DEVICES": ""}
    with Running("refit", tmp_path / "out", **environment) as refit:
        for worker in refit.until(lambda: cluster.worker.named("ray::_call")):
            worker.kill()
        log = refit.ends(0)
    assert log.count(ON_A_WORKER) == 2 and "The worker was lost" in log and ON_THE_HEAD not in log
    assert "members trained" in log
    remote = snapshot(tmp_path / "out" / "refit" / "members")

    open_folder(study, tmp_path / "out", **changes, resources__cpus_per_trial=3)
    log = command("refit", tmp_path / "out", env=environment).stderr
    assert "a trial needs 3 CPUs" in log and ON_THE_HEAD in log
    assert remote and snapshot(tmp_path / "out" / "refit" / "members") == remote


def test_the_sender_hears_that_no_node_is_large_enough(cluster, remotely, study, tmp_path):
    refused = remotely(
        "submit", study, "--out", tmp_path / "out", "--set=resources.cpus_per_trial=3", status=2
    )
    assert "a trial needs 3 CPUs and 1 GPU" in refused.stderr and "2 CPUs and 1 GPU" in refused.stderr
    assert refused.stderr.count("a trial needs") == refused.stderr.count("Error: ") == 1
    assert not StudyFolder(tmp_path / "out").trials()
    error = json.loads(remotely("jobs", "status", "--json").stdout)["error"]
    assert refused.stderr.endswith(f" failed. {error}\n")


def test_a_node_that_cannot_see_the_folder_is_named_before_any_trial(cluster, s3, study):
    blind = cluster.add_node(cpus=1, gpus=1, AWS_SECRET_ACCESS_KEY="wrong")
    try:
        environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
        refused = command("search", study, "--out", f"s3://{BUCKET}/blind", status=2, env=environment)
    finally:
        blind.kill()
    assert f"The node 127.0.0.1 cannot see the study folder s3://{BUCKET}/blind" in refused.stderr
    assert not s3[1].exists(f"{BUCKET}/blind/trials")


def test_nothing_is_sent_with_a_wrong_token_or_a_bad_study(cluster, remotely, study):
    before = len(all_jobs(cluster))
    refused = remotely("jobs", "list", status=2, RAY_AUTH_TOKEN="0" * 64)
    assert "did not accept this machine's token" in refused.stderr
    assert "no column 'lable'" in remotely("submit", study, "--set=tasks.topic.label=lable", status=2).stderr
    assert len(all_jobs(cluster)) == before


def test_the_cluster_listens_on_loopback_alone(cluster):
    assert cluster.head.listening_addresses() | cluster.worker.listening_addresses() == {"127.0.0.1"}
