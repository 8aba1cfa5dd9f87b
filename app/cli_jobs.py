"""The commands for Ray jobs."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from tunesemble import jobs
from tunesemble.cli_options import From, Holdout, Json, Set, Study

Address = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Ray's dashboard; by default RAY_ADDRESS or http://127.0.0.1:8265."),
]
Job = Annotated[str | None, typer.Argument(metavar="JOB", help="A job's id; by default the latest.")]

group = typer.Typer(help="Follow the searches on a Ray cluster.", no_args_is_help=True, rich_markup_mode=None)


def register(app: typer.Typer) -> None:
    app.command()(submit)
    app.add_typer(group, name="jobs")


def _print(result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
        return
    from tunesemble.reports.terminal import duration, say, show_table

    def row(job: dict[str, Any]) -> list[str]:
        started = f"{datetime.fromtimestamp(job['started']):%Y-%m-%d %H:%M}"
        return [job["job"], job["state"], started, duration(job["seconds"]), job["folder"]]

    is_one = isinstance(result, dict)
    show_table(["job", "state", "started", "time", "folder"], map(row, [result] if is_one else result))
    if is_one and (news := result["error"] or result.get("progress")):
        say(news)


def submit(
    study: Study,
    address: Address = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="A bucket, or a path on the cluster; by default on the head's disk."
        ),
    ] = None,
    changes: Set = None,
    from_: From = None,
    holdout: Holdout = True,
    wait: Annotated[bool, typer.Option("--wait", help="Show the job's log until it ends.")] = False,
    as_json: Json = False,
) -> None:
    """Start `run` on a Ray cluster and print the job's id. Submit again to resume."""
    job = jobs.submit(
        study, address=address, out=out, set=changes or (), from_=from_, holdout=holdout, wait=wait
    )
    print(json.dumps(job, indent=1) if as_json else job["job"])
    if job["state"] == "stopped":
        raise typer.Exit(1)


@group.command("list")
def list_jobs(address: Address = None, as_json: Json = False) -> None:
    """List the submitted searches."""
    _print(jobs.list(address=address), as_json)


@group.command()
def status(job: Job = None, address: Address = None, as_json: Json = False) -> None:
    """Show a job's state and progress."""
    _print(jobs.status(job, address=address), as_json)


@group.command()
def logs(
    job: Job = None,
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's log."""
    from tunesemble.reports.terminal import say

    for line in jobs.logs(job, address=address, follow=follow):
        say(line)


@group.command()
def stop(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")],
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Stop a job. Its checkpoints stay, and submitting again resumes."""
    _print(jobs.stop(job, address=address), as_json)


@group.command()
def pull(
    job: Annotated[
        str | None,
        typer.Argument(metavar="JOB", help="A job's id, by default the latest; or a bucket's URL."),
    ] = None,
    address: Address = None,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="DIR", help="Where to; by default runs/NAME.")
    ] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Also every checkpoint's weights.")] = False,
) -> None:
    """Copy a job's export, predictions, report and records to this machine."""
    print(jobs.pull(job, address=address, out=out, weights=weights))
