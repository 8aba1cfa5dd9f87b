"""Runs a search in a child process, on the cluster that RAY_ADDRESS names or else on a Ray of its own.

Ray reads its settings at import, installs signal handlers and prints freely. In a process of its own
it can be held to loopback whatever the caller has imported, and it leaves the caller as it was.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.search.cluster.notes import Note, Stage, Verdict
from tunesemble.search.cluster_use import cluster_address, trains_on_cluster_gpus
from tunesemble.search.job_record import update_job_record
from tunesemble.search.tune.local_ray import private_ray_environment

# Files in which the driver says how it ended, what the user should hear meanwhile, and that Ray is starting.
VERDICT = "verdict.json"
NOTES = "notes.jsonl"
RAY_STARTING = "ray-starting"
# Ray gives its own processes 15 to 30 s to come up, which no setting changes and a busy machine can exceed.
START_ATTEMPTS = 5
WATCH_SECONDS = 1.0
# A socket's path may have about 100 bytes, and Ray adds 70 of its own.
LONGEST_TEMP_PATH = 16
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "100000000",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class _RayDidNotStart(Exception):
    pass


def end_session(leader: int) -> None:
    """Unlike a walk down the tree of processes, this also finds those whose parent has died."""
    while members := [process for process in psutil.process_iter() if _is_live_member(process, leader)]:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def _is_live_member(process: psutil.Process, leader: int) -> bool:
    with suppress(OSError, psutil.Error):
        is_other = process.pid != os.getpid()
        return is_other and os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE
    return False


class Driver:
    """The child process. It starts Ray at once, and then waits for its work.

    However the block ends, the trials and our own Ray have ended too.
    """

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        self.scratch = Path(
            tempfile.mkdtemp(prefix="ts-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp")
        )
        self.log, self.notes = self.scratch / "driver.log", (self.scratch / NOTES).open("w+")
        private = {} if cluster_address() else private_ray_environment()
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tunesemble.search.tune.driver", str(self.scratch)],
                bufsize=0,
                env=os.environ | TUNE_ENVIRONMENT | private,
                # Ray puts this on every worker's import path, so not the user's own folder.
                cwd=self.scratch,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches only us.
            )
        self.has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.has_ended:  # By now its number could be another process's.
            end_session(self.process.pid)
            self.process.communicate()
            self.notes.close()
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.has_ended = True

    def run(self, folder: StudyFolder, work: list[str], watch: Callable[[], None]) -> Verdict:
        assert self.process.stdin
        with self:
            with suppress(BrokenPipeError):  # The verdict says why it has ended already.
                self.process.stdin.write(f"{json.dumps([folder.storage.url(), *work])}\n".encode())
            while self.process.returncode is None:
                watch()
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(WATCH_SECONDS)
                for note in map(Note.model_validate_json, self.notes.readlines()):
                    print(note.text, file=sys.stderr, flush=True)
                    if note.accepts_job:
                        update_job_record(accepted=True)
            return _verdict(self.scratch, self.log, self.process.returncode)


def run_search(
    folder: StudyFolder, budget_end: float, watch: Callable[[], None], started: Driver | None = None
) -> None:
    """Calls `watch` every second. The first attempt uses the driver that has been `started` ahead, if any."""
    for attempt in range(1, START_ATTEMPTS + 1):
        try:
            (started or Driver()).run(folder, ["search", str(budget_end)], watch)
            return
        except _RayDidNotStart as cause:
            if attempt == START_ATTEMPTS:
                raise RunError(
                    f"Ray did not start in {attempt} attempts. The machine may be too busy or short of "
                    f"memory; run again when it is quieter, and nothing is lost. The last cause: {cause}"
                ) from None
            print("Ray did not start, as can happen on a busy machine. Trying again.", file=sys.stderr)
            started = None


def with_a_gpu(function: Callable[..., Any], folder: StudyFolder, *arguments: Any) -> Any:
    """`function(folder, *arguments)`: on a worker if the cluster has GPUs and this machine none, else here.

    The function is found by its name. Its arguments and its result travel as JSON, and the rest through the
    study folder, whose lease the caller holds. After a worker's death it is called again.
    """
    from tunesemble.core.hardware import best_device

    if trains_on_cluster_gpus(folder, folder.trials()) and best_device().type == "cpu":
        stage = Stage(function=f"{function.__module__}:{function.__name__}", arguments=list(arguments))
        if result := Driver().run(folder, ["stage", stage.model_dump_json()], lambda: None).result:
            return json.loads(result)
    return function(folder, *arguments)


def _verdict(scratch: Path, log: Path, status: int) -> Verdict:
    """Raises if the driver failed."""
    has_verdict = (scratch / VERDICT).exists()
    verdict = Verdict.model_validate_json((scratch / VERDICT).read_bytes()) if has_verdict else Verdict()
    if (scratch / RAY_STARTING).exists():  # Ray raises, or ends the process from its C++ side.
        raise _RayDidNotStart(verdict.error or f"its driver ended with status {status}.")
    if not has_verdict:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
        raise RunError(f"Ray's driver ended with status {status}. Run again to resume.\n{tail}")
    if verdict.error:
        raise (InputError if verdict.is_bad_input else RunError)(verdict.error)
    return verdict
