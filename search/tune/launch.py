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

import psutil

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.search.tune.local_ray import private_ray_environment

# Files in which the driver says how it ended, and what the user should hear meanwhile.
VERDICT = "verdict.json"
NOTES = "notes.txt"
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


def cluster_address() -> str | None:
    """Ray sets it in every job."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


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


def run_search(folder: StudyFolder, budget_end: float, watch: Callable[[], None]) -> None:
    """Calls `watch` every second. However this ends, the trials and our own Ray have ended too."""
    parent = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="ts-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"))
    log, notes = scratch / "driver.log", (scratch / NOTES).open("w+")
    private = {} if cluster_address() else private_ray_environment()
    with log.open("wb") as output:
        driver = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tunesemble.search.tune.driver",
                folder.storage.url(),
                str(budget_end),
                str(scratch),
            ],
            env=os.environ | TUNE_ENVIRONMENT | private,
            cwd=scratch,  # Ray puts this on every worker's import path, so not the user's own folder.
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches only us.
        )
    try:
        while driver.poll() is None:
            watch()
            with suppress(subprocess.TimeoutExpired):
                driver.wait(WATCH_SECONDS)
            sys.stderr.write(notes.read())
        if not (scratch / VERDICT).exists():
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise RunError(
                f"Ray's driver ended with status {driver.returncode}. Run again to resume.\n{tail}"
            )
        for kind, message in json.loads((scratch / VERDICT).read_text()).items():
            raise InputError(message) if kind == "input" else RunError(message)
    finally:
        end_session(driver.pid)
        driver.communicate()
        notes.close()
        shutil.rmtree(scratch, ignore_errors=True)
