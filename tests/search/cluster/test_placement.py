"""What trials ask for, waiting for nodes, and what is refused without a cluster."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import requests
from support.faults import open_folder
from support.real_servers import free_ports
from support.studies import make_tables, snapshot

import tunesemble
from tunesemble import InputError, RunError, jobs
from tunesemble.core.config.study import Resources
from tunesemble.core.config.study_file import load_study
from tunesemble.core.training.cost import cpu_memory_need, gpu_memory_need, largest_batch
from tunesemble.pipeline import Plan
from tunesemble.search.cluster import autoscaler, watchdog
from tunesemble.search.cluster.joining import join_cluster
from tunesemble.search.cluster.notes import NODE_STARTING
from tunesemble.search.cluster.placement import Node, Placement, host_need, largest_batches, place
from tunesemble.search.cluster_use import trains_on_cluster_gpus
from tunesemble.search.jobs import bundle as bundle
from tunesemble.search.jobs import client as job_client
from tunesemble.search.jobs import entry as job_entry
from tunesemble.search.jobs.client import JobClient, dashboard_address
from tunesemble.search.jobs.lifecycle import folder_on_cluster, refuse_unwise
from tunesemble.search.jobs.results import copy_results, receiving
from tunesemble.search.space import Space

GIB = 2**30
HEAD = Node(cpus=0, gpus=0, memory=8 * GIB)
CARD = Node(cpus=8, gpus=1, memory=32 * GIB, gpu_memory=24 * GIB)


@pytest.fixture
def plan(study, tmp_path):
    return Plan(study, tmp_path / "out", ())


@pytest.fixture
def spec(plan):
    return plan.space.sample_specs[0]


def memory_on_a_cpu(spec):
    return cpu_memory_need(spec, largest_batch(spec))


def test_short_texts_let_more_trials_share_a_card(study, tmp_path):
    folder = open_folder(study, tmp_path / "out")
    specs = Space.of_folder(folder).sample_specs
    card = replace(CARD, gpu_memory=3.999 * max(gpu_memory_need(s, largest_batch(s)) for s in specs))
    assert place(Resources(), [card], specs, 100).gpus == 0.5
    assert place(Resources(), [card], specs, 100, largest_batches(folder, specs)).gpus == 0.25


@pytest.mark.parametrize(("fitting", "share"), [(0.5, 1), (1.5, 1), (2.5, 0.5), (3.5, 0.5), (9, 0.25)])
@pytest.mark.slow
def test_the_default_share_of_a_gpu_follows_the_memory_need(spec, fitting, share):
    node = replace(CARD, gpu_memory=fitting * gpu_memory_need(spec, largest_batch(spec)))
    assert place(Resources(), [HEAD, node], [spec], 100) == Placement(1, share, int(1 / share))


def test_a_gpu_is_not_shared_if_its_size_is_unknown_or_another_would_idle(spec):
    assert place(Resources(), [replace(CARD, gpu_memory=None)], [spec], 100).gpus == 1
    assert place(Resources(), [CARD] * 4, [spec], 4).gpus == 1


@pytest.mark.parametrize(("fitting", "share"), [(0.5, 1), (3.5, 1), (4.5, 0.5), (8.5, 0.25)])
def test_cards_are_shared_only_as_far_as_the_hosts_memory_allows(spec, fitting, share):
    node = replace(CARD, gpus=2, memory=fitting * host_need(spec))
    assert place(Resources(), [HEAD, node], [spec], 100).gpus == share


def test_no_node_has_cores_for_more_trials_than_its_memory_holds(spec):
    nodes = [Node(8, 0, 9 * memory_on_a_cpu(spec)), Node(16, 0, 3.5 * memory_on_a_cpu(spec))]
    assert 16 // place(Resources(), nodes, [spec], 100).cpus == 3


def test_a_given_request_is_kept(spec):
    assert place(Resources(gpus_per_trial=0.3, cpus_per_trial=2), [CARD], [spec], 100) == Placement(2, 0.3, 3)
    assert place(Resources(gpus_per_trial=0), [CARD], [spec], 100) == Placement(2, 0, 4)


def test_cores_are_shared_only_as_far_as_memory_allows(spec):
    assert place(Resources(), [Node(8, 0, 2.5 * memory_on_a_cpu(spec))], [spec], 100) == Placement(4, 0, 2)


def test_a_trial_must_fit_on_one_node(spec):
    with pytest.raises(InputError, match="needs 12 CPUs and 1 GPU, but the nodes have 16 CPUs and 0 GPUs; 8"):
        place(Resources(gpus_per_trial=1, cpus_per_trial=12), [Node(16, 0, GIB), CARD], [spec], 1)


@pytest.fixture
def cloud(monkeypatch):
    """An autoscaler on a simulated clock."""
    cloud = SimpleNamespace(now=1, launches_at=10**9, joins_at=10**9, demands=[], notes=[])

    def sleep(seconds):
        cloud.now += seconds

    monkeypatch.setattr(autoscaler, "time", SimpleNamespace(time=lambda: cloud.now, sleep=sleep))
    monkeypatch.setattr(autoscaler, "live_nodes", lambda: [HEAD] + [CARD] * (cloud.now >= cloud.joins_at))
    monkeypatch.setattr(autoscaler, "is_launching", lambda: cloud.now >= cloud.launches_at)
    monkeypatch.setattr("ray.util.placement_group", cloud.demands.extend)
    monkeypatch.setattr("ray.util.remove_placement_group", lambda _: cloud.demands.clear())
    return cloud


def test_a_node_that_is_being_started_is_waited_for_aloud(cloud):
    cloud.launches_at, cloud.joins_at = 10, 600
    assert autoscaler.wait_for_node(1, 1, cloud.notes.append)
    assert (cloud.now, cloud.notes[1:], cloud.demands) == (600, [NODE_STARTING], [])


@pytest.mark.parametrize(("launches_at", "error"), [(10**9, InputError), (10, RunError)])
def test_no_wait_for_a_node_is_endless(cloud, launches_at, error):
    cloud.launches_at = launches_at
    with pytest.raises(error, match="a trial needs 1 CPU and 1 GPU"):
        autoscaler.wait_for_node(1, 1, cloud.notes.append)
    assert not cloud.demands


def test_a_search_that_loses_every_node_says_so_and_ends(cloud):
    assert "Run again to resume" in str(autoscaler.until_nodes_are_gone(1, 1, cloud.notes.append))
    assert len(cloud.notes) == 1


def test_a_worker_ends_once_it_has_missed_the_head_several_times_in_a_row(monkeypatch):
    answers, ended = [True, False, False, True, False, False, False, True], []

    def connect(*_):
        if not answers.pop(0):
            raise TimeoutError
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setattr(watchdog, "socket", SimpleNamespace(create_connection=connect))
    monkeypatch.setattr(watchdog, "PERIOD_SECONDS", 0)
    watchdog.watch(("127.0.0.1", 1), lambda: ended.append(len(answers)))
    assert ended == [1]


@pytest.mark.parametrize(
    ("address", "wanted", "device", "goes"),
    [
        ("auto", None, "cuda", True),
        ("auto", None, "cpu", False),
        ("auto", 0, "cuda", False),
        ("http://127.0.0.1:8265", 1, "cuda", False),
        ("local", 1, "cuda", False),
    ],
)
def test_an_export_goes_to_a_worker_only_on_a_cluster_that_trains_on_gpus(
    monkeypatch, address, wanted, device, goes
):
    monkeypatch.setenv("RAY_ADDRESS", address)
    folder = SimpleNamespace(study=SimpleNamespace(resources=Resources(gpus_per_trial=wanted)))
    trial = SimpleNamespace(checkpoints=[SimpleNamespace(device=device)])
    assert trains_on_cluster_gpus(folder, [trial]) == goes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "out", "message"),
    [
        ("http://127.0.0.1:8265", "out", "use `tunesemble submit`"),
        ("127.0.0.1:{port}", "out", "no Ray head answers"),
        ("auto", "runtime_resources/working_dir_files/job/runs", "the job's temporary folder"),
    ],
)
def test_a_run_refuses_an_unusable_cluster_or_folder(study, tmp_path, monkeypatch, address, out, message):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("it went on to join"))
    plan = Plan(study, tmp_path / out, ())
    with plan.opened([], searching=False) as (folder, _), pytest.raises(InputError, match=message):
        join_cluster(address.format(port=free_ports(1)[0]), folder, set(), tmp_path)


@pytest.mark.parametrize(
    ("out", "folder"),
    [
        (None, "~/tunesemble/runs/a%2Fb"),
        ("mine", "~/tunesemble/mine"),
        ("~/mine", "~/mine"),
        ("/mnt/shared/", "/mnt/shared"),
        ("s3://bucket/mine/", "s3://bucket/mine"),
    ],
)
def test_a_folder_on_the_cluster_is_never_relative_to_the_job(out, folder):
    assert folder_on_cluster("a/b", out) == folder


@pytest.mark.parametrize("out", ["s3://key:hunter2@bucket/x", "s4://bucket/x", "memory://x"])
def test_an_unusable_folder_is_refused_without_echoing_a_secret(out):
    with pytest.raises(InputError, match="--out") as refusal:
        folder_on_cluster("study", out)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "nodes", [[("10.0.0.1", {"CPU": 4}), ("10.0.0.2", {"CPU": 4})], [("10.0.0.1", {"memory": 1})]]
)
def test_the_heads_disk_is_no_default_where_workers_are_elsewhere(nodes):
    listed = [{"state": "ALIVE", "node_ip": ip, "resources_total": has} for ip, has in nodes]
    answer = SimpleNamespace(ok=True, json=lambda: {"data": {"result": {"result": listed}}})
    client = JobClient.__new__(JobClient)
    client._do_request = lambda *_, **__: answer
    with pytest.raises(InputError, match="Give --out a bucket"):
        refuse_unwise(client, "~/tunesemble/runs/study", is_default=True)


def test_a_head_that_is_still_starting_is_waited_for_but_not_for_ever(cloud, monkeypatch):
    def dashboard(*_, **__):
        answer = requests.Response()
        answer.status_code = 200 if cloud.now >= cloud.joins_at else 500
        answer._content = b"[]" if answer.ok else b"No available agent to submit job, please try again later."
        return answer

    clock = SimpleNamespace(monotonic=autoscaler.time.time, sleep=autoscaler.time.sleep)
    monkeypatch.setattr(job_client, "time", clock)
    monkeypatch.setattr("ray.job_submission.JobSubmissionClient._do_request", dashboard)
    client = JobClient.__new__(JobClient)
    client.address = "http://127.0.0.1:8265"
    with pytest.raises(RunError, match=r"takes no jobs.*dashboard_agent\.log"):
        client._do_request("POST", "/api/jobs/")
    cloud.joins_at = cloud.now + 30
    assert client._do_request("POST", "/api/jobs/").ok


def test_the_given_address_beats_the_environments(monkeypatch):
    given, other = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    monkeypatch.setenv("RAY_ADDRESS", other)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    assert dashboard_address(None) == other
    asked = []

    def refuse(client, method, url, **_):
        asked.append(url)
        raise ConnectionError

    monkeypatch.setattr("requests.Session.request", refuse)
    with pytest.raises(InputError, match=f"No Ray dashboard answers at {given}"):
        jobs.list(address=given)
    assert asked[0].startswith(given)


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://me:hunter2@127.0.0.1", "127.0.0.1:x"])
def test_an_unusable_dashboard_address_is_refused(address):
    with pytest.raises(InputError, match="--address") as refusal:
        dashboard_address(address)
    assert "hunter2" not in str(refusal.value)


def test_a_parcel_gives_the_same_splits_from_files_and_dataframes(study, tmp_path, monkeypatch):
    pd.read_csv(study.parent / "match.csv").to_csv(study.parent / "match.csv.gz", index=False)
    changes = {
        "tasks.score.train": make_tables()["score"],
        "tasks.match.train": study.parent / "match.csv.gz",
    }
    monkeypatch.setattr(bundle, "PIECE_BYTES", 10_000)
    here = Plan(study, tmp_path / "out", changes)
    pieces = bundle.pack(*load_study(study, changes), [], tmp_path)
    assert len(pieces) > 1

    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    job_entry.unpack(len(pieces), tmp_path / "there")
    shutil.rmtree(study.parent)
    there = Plan(tmp_path / "there" / job_entry.STUDY, tmp_path / "out", ())
    assert there.study.model_dump(exclude={"tasks"}) == here.study.model_dump(exclude={"tasks"})
    for name, data in here.dataset.tasks.items():
        assert there.dataset.tasks[name].fingerprint == data.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["not a study", "another study", "more trials"])
def test_a_pull_overwrites_nothing_else(plan, study, tmp_path, difference):
    with plan.opened([], searching=False):
        target = shutil.copytree(tmp_path / "out", tmp_path / "target")
    manifest = json.loads((target / "study.json").read_text())
    if difference == "not a study":
        (target / "study.json").unlink()
    elif difference == "another study":
        (target / "study.json").write_text(json.dumps(manifest | {"id": "other"}))
    else:
        tunesemble.train(study, out=target, set={"recipe.epochs": 1})
    before = snapshot(target)
    with pytest.raises(InputError, match="--out"), receiving(target) as draft:
        copy_results(str(tmp_path / "out"), False, draft)
    assert snapshot(target) == before
