"""Runs a search in a child process.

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
from tunesemble.core.folder import StudyFolder
from tunesemble.core.processes import end_descendants
from tunesemble.search.local_ray import private_ray_environment

VERDICT = "verdict.json"
WATCH_SECONDS = 1.0
# A socket's path may have about 100 bytes, and Ray adds 70 of its own.
LONGEST_TEMP_PATH = 16
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "100000000",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def run_search(folder: StudyFolder, budget_end: float, watch: Callable[[], None]) -> None:
    """Calls `watch` every second. However this ends, Ray has ended too."""
    parent = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="ts-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"))
    log = scratch / "driver.log"
    with log.open("wb") as output:
        driver = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tunesemble.search.driver",
                folder.storage.url(),
                str(budget_end),
                str(scratch),
            ],
            env=os.environ | TUNE_ENVIRONMENT | private_ray_environment(),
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
        if not (scratch / VERDICT).exists():
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise RunError(
                f"Ray's driver ended with status {driver.returncode}. Run again to resume.\n{tail}"
            )
        for kind, message in json.loads((scratch / VERDICT).read_text()).items():
            raise InputError(message) if kind == "input" else RunError(message)
    finally:
        if driver.poll() is None:
            end_descendants(psutil.Process(driver.pid))
            driver.kill()
        driver.communicate()
        shutil.rmtree(scratch, ignore_errors=True)
