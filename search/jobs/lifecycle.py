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
from tunesemble.search.jobs.bundle import may_hold_secret
from tunesemble.search.jobs.client import FOLDER_KEY, JobClient
from tunesemble.search.jobs.entry import OFFER_SECONDS

# On the head. A job's own working directory is deleted with it.
HOME = "~/tunesemble"
POLL_SECONDS = 0.5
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
    for job in client.searches():
        if (job.metadata or {})[FOLDER_KEY] == folder and not job.status.is_terminal():
            raise InputError(
                f"The job {job.submission_id} is already working on {folder}. Wait for it, or stop it."
            )


def send(client: JobClient, name: str, folder: str, pieces: Sequence[Path], holdout: bool) -> str:
    job = _new_id(name)
    options = [f"--out={folder}", *([] if holdout else ["--no-holdout"])]
    client.start(job, ["run", str(len(pieces)), *options], pieces, folder)
    return job


def _new_id(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40] or 'study'}-{uuid.uuid4().hex[:6]}"


def describe_job(client: JobClient, job: JobDetails) -> dict[str, Any]:
    started = (job.start_time or 0) / 1000
    return {
        "job": job.submission_id,
        "state": job.status.value.lower(),
        "folder": (job.metadata or {}).get(FOLDER_KEY),
        "started": started,
        "seconds": (job.end_time / 1000 if job.end_time else time.time()) - started,
        "error": _reason(client, job) if job.status == JobStatus.FAILED else None,
    }


def _reason(client: JobClient, job: JobDetails) -> str:
    """Ray's own message covers a job that crashed or never started, and one whose node is gone."""
    with suppress(RunError):
        if error := client.record(job).error:
            return error
    return (job.message or "").strip()


def raise_if_failed(client: JobClient, job: str) -> None:
    details = client.get_job_info(job)
    if details.status == JobStatus.FAILED:
        kind = InputError if details.driver_exit_code == 2 else RunError
        raise kind(f"The job {job} failed. {_reason(client, details)}")


def _poll(client: JobClient, job: str) -> Iterator[JobDetails]:
    """The job's details again and again, the last time when it has ended."""
    while not (details := client.get_job_info(job)).status.is_terminal():
        yield details
        time.sleep(POLL_SECONDS)
    yield details


def _whole_lines(log: str, job: JobDetails) -> list[str]:
    return (log if job.status.is_terminal() else log[: log.rfind("\n") + 1]).splitlines()


def follow(client: JobClient, job: str) -> Iterator[str]:
    """The log's lines as they appear, until the job ends."""
    shown = 0
    for details in _poll(client, job):
        lines = _whole_lines(client.get_job_logs(job), details)[shown:]
        shown += len(lines)
        yield from lines


def watch(client: JobClient, job: str, to_the_end: bool, show: Callable[[str], None]) -> None:
    """Until the cluster has passed its checks, so that the sender hears of a job that cannot run."""
    shown, was_accepted = 0, False
    for details in _poll(client, job):
        # In this order, an error that is in the log is in the record too.
        log, record = client.get_job_logs(job), client.record(details)
        before_error = log.encode()[: record.log_bytes_before_error].decode(errors="replace")
        for line in _whole_lines(before_error, details)[shown:]:
            shown += 1
            if not RAYS_OWN_LINE.search(line):
                show(line)
        # A look later, when the note that goes with it has been shown.
        if was_accepted and not (to_the_end or record.error):
            break
        was_accepted = record.accepted
    raise_if_failed(client, job)


def wait_for_end(client: JobClient, job: str) -> None:
    for _ in _poll(client, job):
        pass


def fetch(client: JobClient, folder: str, weights: bool, target: Path) -> None:
    """Through a short job of its own, since the sender may reach nothing but the dashboard."""
    job = _new_id("pull")
    client.start(job, ["offer", folder, *(["--weights"] if weights else [])])
    try:
        for details in _poll(client, job):
            if archive := client.record(details).archive:
                break
        else:
            raise_if_failed(client, job)
            raise RunError(f"The job {job} was stopped before it had packed the results.")
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            with Path(scratch, "results.tar").open("wb") as file:
                file.writelines(client.read_file(details, archive, OFFER_SECONDS))
            with tarfile.open(Path(scratch, "results.tar")) as tar:
                tar.extractall(target, filter="data")
    finally:
        with suppress(RunError):  # It then ends by itself.
            client.stop_job(job)
