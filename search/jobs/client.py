"""Ray's Jobs API, with our code attached to each job and its failures in plain words."""

import logging
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from tunesemble.core.errors import InputError, RunError, nearest
from tunesemble.core.own_code import copy_code
from tunesemble.search.job_record import JobRecord

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
# Marks a job as a search of ours, and says where its results are.
FOLDER_KEY = "tunesemble_folder"
SECONDS_TO_CONNECT_AND_ANSWER = (20, 600)
# Ray kills a stopped job after 3 s unless told otherwise.
STOP_SECONDS = 60
# A head's dashboard answers some time before the agent that starts its jobs does.
AGENT_SECONDS = 60
NO_AGENT = "No available agent"
START_SCRIPT = r"""
# `python` is not Ray's own if Ray was started from a virtual environment that was not activated.
raylet=$(ps -o ppid= -p "$PPID" 2>/dev/null || sed -n 's/^PPid://p' "/proc/$PPID/status")
python=$(tr '\0' '\n' <"/proc/$((raylet))/cmdline" | sed -n 's/^--python_worker_command=\([^ ]*\) .*/\1/p')
exec "${python:-python}" -m tunesemble.search.jobs.entry "$@"
"""


def dashboard_address(given: str | None) -> str:
    from_environment = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    address = given or (from_environment if from_environment.startswith("http") else DEFAULT_ADDRESS)
    if "@" in address or "?" in address:
        raise InputError(
            "--address must hold no secret. Put the token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        )
    address = address if "://" in address else f"http://{address}"
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            f"--address takes the URL of Ray's dashboard, such as {DEFAULT_ADDRESS}, not {given!r}."
        )
    return address


class JobClient(JobSubmissionClient):
    def __init__(self, address: str | None) -> None:
        self.address = dashboard_address(address)
        self.uploaded: list[str] = []
        for chatty in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(chatty).setLevel(logging.ERROR)
        try:
            # Ray lets the environment override the address that it is given.
            with patch.dict(os.environ, RAY_API_SERVER_ADDRESS=self.address):
                super().__init__(self.address)
        except AuthenticationError as error:
            raise InputError(
                f"{self.address} did not accept this machine's token. {' '.join(str(error).split())}"
            ) from None
        except (RuntimeError, OSError, KeyError):
            raise InputError(
                f"No Ray dashboard answers at {self.address}. Is the cluster up, and its port forwarded?"
            ) from None

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        give_up = time.monotonic() + AGENT_SECONDS
        while time.monotonic() < give_up:
            try:
                answer = super()._do_request(
                    method, endpoint, timeout=SECONDS_TO_CONNECT_AND_ANSWER, **options
                )
            except requests.RequestException as error:
                raise self._lost(error) from None
            if answer.status_code != 500 or not answer.text.startswith(NO_AGENT):
                return answer
            time.sleep(1)
        raise RunError(
            f"The head at {self.address} takes no jobs, because its agent does not answer. On the head, "
            "/tmp/ray/session_latest/logs/dashboard_agent.log says why. If its port is in use, start the "
            "head with another --dashboard-agent-listen-port."
        )

    def _get(self, endpoint: str, query: dict[str, Any], stream: bool = False) -> requests.Response:
        answer = self._do_request("GET", endpoint, params=query, stream=stream)
        if not answer.ok:
            self._raise_error(answer)
        return answer

    def _lost(self, error: Exception) -> RunError:
        return RunError(f"Lost contact with {self.address} ({type(error).__name__}). Jobs there go on.")

    def _raise_error(self, r: requests.Response) -> None:
        raise RunError(f"{self.address} answered {r.status_code}: {r.text.strip()[-500:]}")

    def _upload_package_if_needed(self, *arguments: Any, **options: Any) -> str:
        """Ray drops an unused package after ten minutes, unless it is asked about it again."""
        self.uploaded.append(super()._upload_package_if_needed(*arguments, **options))
        for package in self.uploaded[:-1]:
            self._package_exists(package)
        return self.uploaded[-1]

    def start(
        self, job: str, arguments: Sequence[str], pieces: Sequence[Path] = (), folder: str | None = None
    ) -> None:
        """Runs `entry` on the head. All but the pieces can be read by anyone who may list jobs."""
        with tempfile.TemporaryDirectory() as code:
            copy_code(Path(code))
            Path(code, "start.sh").write_text(START_SCRIPT, newline="\n")
            self.submit_job(
                submission_id=job,
                entrypoint=shlex.join(["exec", "sh", "start.sh", *arguments]),
                runtime_env={
                    "working_dir": code,
                    **(
                        {"py_modules": list(map(str, pieces))} if pieces else {}
                    ),  # Ray fails on an empty list.
                    "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)},
                },
                metadata={FOLDER_KEY: folder} if folder else {},
            )

    def searches(self) -> list[JobDetails]:
        """Oldest first."""
        ours = (job for job in self.list_jobs() if job.submission_id and FOLDER_KEY in (job.metadata or {}))
        return sorted(ours, key=lambda job: job.start_time or 0)

    def search(self, job: str | None) -> JobDetails:
        """None stands for the latest."""
        known = {str(details.submission_id): details for details in self.searches()}
        if not known:
            raise InputError(f"No search has been submitted to {self.address}.")
        if job is not None and job not in known:
            raise InputError(f"{self.address} has no job {job!r}. {nearest(job, known)}")
        return known[job or list(known)[-1]]

    def is_one_machine(self) -> bool:
        """Whether trials can run, and only where the head's disk is."""
        answer = self._get("/api/v0/nodes", {"limit": 10_000})
        nodes = [node for node in answer.json()["data"]["result"]["result"] if node["state"] == "ALIVE"]
        addresses = {node["node_ip"] for node in nodes}
        return len(addresses) == 1 and any(node["resources_total"].get("CPU") for node in nodes)

    def record(self, job: JobDetails) -> JobRecord:
        """Empty until the job has written one."""
        name, node = f"job-driver-{job.submission_id}.json", job.driver_node_id
        if node is None:
            return JobRecord()
        # Listed first, since a request for a missing file gets the same answer as one to a broken node.
        found = self._get("/api/v0/logs", {"node_id": node, "glob": name}).json()["data"]["result"]
        if not any(found.values()):
            return JobRecord()
        return JobRecord.model_validate_json(b"".join(self.read_file(job, name)))

    def read_file(self, job: JobDetails, name: str, seconds: int = 60) -> Iterator[bytes]:
        """A file in the log folder of the job's node, in pieces."""
        query = {"node_id": job.driver_node_id, "filename": name, "lines": -1, "timeout": seconds}
        with self._get("/api/v0/logs/file", query, stream=True) as answer:
            try:
                yield from answer.iter_content(2**20)
            except requests.RequestException as error:
                raise self._lost(error) from None
