"""Searches as Ray jobs: sending one, following it, stopping it and fetching its results."""

import re
import tarfile
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from fsspec.registry import known_implementations
from ray.job_submission import JobDetails, JobStatus

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.storage import file_name
from tunesemble.search.cluster.notes import CHECKS_PASSED, NODE_STARTING
from tunesemble.search.jobs.bundle import may_hold_secret
from tunesemble.search.jobs.client import FOLDER_KEY, JobClient
from tunesemble.search.jobs.entry import OFFER_SECONDS, OFFERED

# On the head. A job's own working directory is deleted with it.
HOME = "~/tunesemble"
POLL_SECONDS = 1.0
RAYS_OWN_LINE = re.compile("^Running entrypoint for job|Runtime env is setting up")


def folder_on_cluster(name: str, out: str | None) -> str:
    out = (out or f"runs/{file_name(name)}").removeprefix("file://")
    if may_hold_secret(out):
        raise InputError("--out is shown in the list of jobs, so it must hold no password or signature.")
    protocol, is_url, _ = out.partition("://")
    if is_url and protocol not in known_implementations.keys() - {"memory", "http", "https"}:
        raise InputError(
            f"--out takes a path on the cluster or a bucket such as s3://NAME/PATH, not {out!r}."
        )
    return out.rstrip("/") if is_url else str(PurePosixPath("" if out.startswith("~") else HOME, out))


def refuse_unwise(client: JobClient, folder: str, is_default: bool) -> None:
    if is_default and not client.is_one_machine():
        raise InputError(
            f"This cluster's workers are on other machines, which would not see {folder} on the head. "
            "Give --out a bucket (s3://NAME/PATH) or a path on a mount that all nodes share."
        )
    for job in map(describe_job, client.searches()):
        if job["folder"] == folder and job["state"] in ("pending", "running"):
            raise InputError(f"The job {job['job']} is already working on {folder}. Wait for it, or stop it.")


def send(client: JobClient, name: str, folder: str, pieces: Sequence[Path], holdout: bool) -> str:
    job = _new_id(name)
    options = [f"--out={folder}", *([] if holdout else ["--no-holdout"])]
    client.start(job, ["run", str(len(pieces)), *options], pieces, folder)
    return job


def _new_id(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40] or 'study'}-{uuid.uuid4().hex[:6]}"


def describe_job(job: JobDetails) -> dict[str, Any]:
    started = (job.start_time or 0) / 1000
    return {
        "job": job.submission_id,
        "state": job.status.value.lower(),
        "folder": (job.metadata or {}).get(FOLDER_KEY),
        "started": started,
        "seconds": (job.end_time / 1000 if job.end_time else time.time()) - started,
        "error": _reason(job) if job.status == JobStatus.FAILED else None,
    }


def _reason(job: JobDetails) -> str:
    """Ray's message ends with the log's last lines, where the command line has said what went wrong."""
    return re.split(r"^Error: ", job.message or "", maxsplit=1, flags=re.MULTILINE)[-1].strip()


def raise_if_failed(client: JobClient, job: str) -> None:
    details = client.get_job_info(job)
    if details.status == JobStatus.FAILED:
        kind = InputError if details.driver_exit_code == 2 else RunError
        raise kind(f"The job {job} failed. {_reason(details)}")


def follow(client: JobClient, job: str) -> Iterator[str]:
    """The log's lines as they appear, until the job ends."""
    shown, ended = 0, False
    while not ended:
        time.sleep(POLL_SECONDS if shown else POLL_SECONDS / 4)
        ended = client.get_job_status(job).is_terminal()
        lines = client.get_job_logs(job).splitlines(keepends=True)
        whole = [line.rstrip("\n") for line in lines[shown:] if ended or line.endswith("\n")]
        shown += len(whole)
        yield from whole


def watch(client: JobClient, job: str, to_the_end: bool, show: Callable[[str], None]) -> None:
    """Until the cluster has passed its checks, so that the sender hears of a job that cannot run."""
    for line in follow(client, job):
        if line.startswith("Error: "):
            wait_for_end(client, job)
            break
        if not RAYS_OWN_LINE.search(line):
            show(line)
        if not to_the_end and line.startswith((CHECKS_PASSED, NODE_STARTING)):
            return
    raise_if_failed(client, job)


def wait_for_end(client: JobClient, job: str) -> None:
    while not client.get_job_status(job).is_terminal():
        time.sleep(POLL_SECONDS / 4)


def fetch(client: JobClient, folder: str, weights: bool, target: Path) -> None:
    """Through a short job of its own, since the sender may reach nothing but the dashboard."""
    job = _new_id("pull")
    client.start(job, ["offer", folder, *(["--weights"] if weights else [])])
    try:
        offer = next((line for line in follow(client, job) if line.startswith(OFFERED)), None)
        if offer is None:
            raise_if_failed(client, job)
            raise RunError(f"The job {job} was stopped before it had packed the results.")
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            client.download(job, offer.removeprefix(OFFERED), Path(scratch, "results.tar"), OFFER_SECONDS)
            with tarfile.open(Path(scratch, "results.tar")) as tar:
                tar.extractall(target, filter="data")
    finally:
        with suppress(RunError):  # It then ends by itself.
            client.stop_job(job)
