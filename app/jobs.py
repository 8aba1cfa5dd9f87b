"""Searches on a Ray cluster, through its Jobs API. Each verb imports only what it needs."""

from __future__ import annotations

import builtins
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunesemble.systems import refuses_windows

if TYPE_CHECKING:
    from tunesemble.api import Location
    from tunesemble.core.config.study_file import Changes, StudySource
    from tunesemble.search.jobs.client import JobClient

__all__ = ["list", "logs", "pull", "status", "stop", "submit"]


def _connect(address: str | None) -> JobClient:
    from tunesemble.search.jobs.client import JobClient

    return JobClient(address)


@refuses_windows
def submit(
    study: StudySource,
    *,
    address: str | None = None,
    out: Location | None = None,
    set: Changes = (),
    from_: Location | None = None,
    holdout: bool = True,
    wait: bool = False,
) -> dict[str, Any]:
    """Start `run` as a job on a Ray cluster. It goes on without this machine.

    Args:
        study: A study file, or a mapping with the same keys in which DataFrames may stand for files.
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.
        out: The study folder: a bucket's URL, or a path on the cluster.
        set: Changes to the study, as `{"search.trials": 8}` or `["search.trials=8"]`.
        from_: An earlier study's folder. Its best recipes are tried first, and the rows that it used stay
            out of dev and the holdout.
        holdout: Whether to score on the sealed holdout, which counts as an opening.
        wait: Whether to return when the job ends, and not once the cluster has passed its checks.

    Returns:
        The job's id as `job`, its `state`, and its study `folder`.

    Example:
        >>> job = tunesemble.submit("study.yaml", out="s3://bucket/first")["job"]
    """
    from tunesemble.core.config.study_file import load_study
    from tunesemble.core.store.storage import Storage
    from tunesemble.pipeline import Plan
    from tunesemble.reports.terminal import say
    from tunesemble.search.jobs.bundle import pack
    from tunesemble.search.jobs.entry import EARLIER
    from tunesemble.search.jobs.lifecycle import describe_job, folder_on_cluster, refuse_unwise, send, watch

    with tempfile.TemporaryDirectory() as scratch:
        settings, frames = load_study(study, set)
        folder = folder_on_cluster(settings.name, os.fspath(out) if out else None)
        plan = Plan(study, scratch, set, from_)
        encoders = plan.space.encoder_names()
        plan.inherited.pack(Storage(Path(scratch, EARLIER)))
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


@refuses_windows
def list(*, address: str | None = None) -> builtins.list[dict[str, Any]]:
    """List every search submitted to the cluster, oldest first.

    Args:
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.

    Returns:
        For each, its id as `job`, its `state`, and its study `folder`.

    Example:
        >>> [entry["job"] for entry in tunesemble.jobs.list()]
    """
    from tunesemble.search.jobs.lifecycle import describe_job

    client = _connect(address)
    return [describe_job(client, details) for details in client.searches()]


@refuses_windows
def status(job: str | None = None, *, address: str | None = None) -> dict[str, Any]:
    """Describe a job.

    Args:
        job: An id that `submit` returned. The default is the latest job.
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.

    Returns:
        Its id as `job`, its `state`, its study `folder`, and its latest `progress`.

    Example:
        >>> tunesemble.jobs.status()["state"]
    """
    from tunesemble.search.jobs.lifecycle import describe_job

    client = _connect(address)
    details = client.search(job)
    return describe_job(client, details) | {"progress": client.record(details).progress}


@refuses_windows
def logs(job: str | None = None, *, address: str | None = None, follow: bool = False) -> Iterator[str]:
    """Read a job's log.

    Args:
        job: An id that `submit` returned. The default is the latest job.
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.
        follow: Whether to wait for further lines until the job ends.

    Returns:
        An iterator over the lines.

    Example:
        >>> for line in tunesemble.jobs.logs(follow=True):
        ...     print(line)
    """
    from tunesemble.search.jobs.lifecycle import follow as follow_log

    client = _connect(address)
    name = str(client.search(job).submission_id)
    return follow_log(client, name) if follow else iter(client.get_job_logs(name).splitlines())


@refuses_windows
def stop(job: str, *, address: str | None = None) -> dict[str, Any]:
    """Stop a job and wait until it has. Submitting the study again resumes it.

    Args:
        job: An id that `submit` returned.
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.

    Returns:
        The job's id as `job`, its `state`, and its study `folder`.

    Example:
        >>> tunesemble.jobs.stop(tunesemble.jobs.status()["job"])
    """
    from tunesemble.search.jobs.lifecycle import describe_job, wait_for_end

    client = _connect(address)
    client.stop_job(str(client.search(job).submission_id))
    wait_for_end(client, job)
    return describe_job(client, client.search(job))


@refuses_windows
def pull(
    job: str | None = None, *, address: str | None = None, out: Location | None = None, weights: bool = False
) -> str:
    """Copy a job's study folder to this machine, finished or not.

    Results made here since the last pull stay, and the cluster's then go to `pulled/` beside them.

    Args:
        job: An id that `submit` returned, or a study folder's URL, which needs no cluster. The default is
            the latest job.
        address: The URL of Ray's dashboard. The default is `RAY_ADDRESS`, or else `http://127.0.0.1:8265`.
        out: The local folder. The default is `runs/NAME`.
        weights: Whether to fetch every checkpoint's weights, and not only the export's.

    Returns:
        The copy's path.

    Example:
        >>> model = tunesemble.load(tunesemble.jobs.pull("s3://bucket/first"))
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
