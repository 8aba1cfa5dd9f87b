"""Searches on a Ray cluster, through its Jobs API. Each verb imports only what it needs.

`address` is the URL of Ray's dashboard. `job` is an id that `submit` returned; None is the latest.
"""

from __future__ import annotations

import builtins
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunesemble.api import Location
    from tunesemble.core.config.study_file import Changes, StudySource
    from tunesemble.search.jobs.client import JobClient

__all__ = ["list", "logs", "pull", "status", "stop", "submit"]


def _connect(address: str | None) -> JobClient:
    from tunesemble.search.jobs.client import JobClient

    return JobClient(address)


def submit(
    study: StudySource,
    *,
    address: str | None = None,
    out: Location | None = None,
    set: Changes = (),
    holdout: bool = True,
    wait: bool = False,
) -> dict[str, Any]:
    """Start `run` as a job and return its `status`, once the cluster has passed its checks.

    `out` is a bucket or a path on the cluster. With `wait`, return only when the job has ended.
    """
    from tunesemble.core.config.study_file import load_study
    from tunesemble.pipeline import Plan
    from tunesemble.reports.terminal import say
    from tunesemble.search.jobs.bundle import pack
    from tunesemble.search.jobs.lifecycle import describe_job, folder_on_cluster, refuse_unwise, send, watch

    with tempfile.TemporaryDirectory() as scratch:
        settings, frames = load_study(study, set)
        folder = folder_on_cluster(settings.name, os.fspath(out) if out else None)
        encoders = Plan(study, scratch, set).space.encoder_names()
        client = _connect(address)
        refuse_unwise(client, folder, is_default=not out)
        if os.environ.get("MLFLOW_TRACKING_URI") and not settings.tracking.uri:
            say(
                "MLFLOW_TRACKING_URI is not sent. Set tracking.uri, or the variable on the head.", stderr=True
            )
        job = send(client, settings.name, folder, pack(settings, frames, encoders, Path(scratch)), holdout)
    say(f"Submitted {job}, which goes on without this machine. Its study folder is {folder}", stderr=True)
    watch(client, job, wait, lambda line: say(line, stderr=True))
    return describe_job(client, client.search(job))


def list(*, address: str | None = None) -> builtins.list[dict[str, Any]]:
    """Every search submitted to the cluster, oldest first."""
    from tunesemble.search.jobs.lifecycle import describe_job

    client = _connect(address)
    return [describe_job(client, details) for details in client.searches()]


def status(job: str | None = None, *, address: str | None = None) -> dict[str, Any]:
    """The job's state, its study folder, and as `progress` the latest count of trials."""
    from tunesemble.search.jobs.lifecycle import describe_job

    client = _connect(address)
    details = client.search(job)
    return describe_job(client, details) | {"progress": client.record(details).progress}


def logs(job: str | None = None, *, address: str | None = None, follow: bool = False) -> Iterator[str]:
    """The log's lines so far; with `follow`, until the job ends."""
    from tunesemble.search.jobs.lifecycle import follow as follow_log

    client = _connect(address)
    name = str(client.search(job).submission_id)
    return follow_log(client, name) if follow else iter(client.get_job_logs(name).splitlines())


def stop(job: str, *, address: str | None = None) -> dict[str, Any]:
    """Stop the job and wait until it has. Submitting the study again resumes it."""
    from tunesemble.search.jobs.lifecycle import describe_job, wait_for_end

    client = _connect(address)
    client.stop_job(str(client.search(job).submission_id))
    wait_for_end(client, job)
    return describe_job(client, client.search(job))


def pull(
    job: str | None = None, *, address: str | None = None, out: Location | None = None, weights: bool = False
) -> str:
    """Copy the job's study folder here, and return the copy's path. `weights` adds every checkpoint's.

    A bucket's URL in place of `job` needs no cluster.
    """
    from tunesemble.search.jobs.lifecycle import describe_job, fetch
    from tunesemble.search.jobs.results import copy_results, receiving

    client = None if job and "://" in job else _connect(address)
    folder = describe_job(client, client.search(job))["folder"] if client else str(job)
    target = Path(out or Path("runs", Path(folder).name))
    with receiving(target) as draft:
        if client:
            fetch(client, folder, weights, draft)
        else:
            copy_results(folder, weights, draft)
    return str(target)
