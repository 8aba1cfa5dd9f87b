"""The MLflow UI on one study, served on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import webbrowser
from contextlib import suppress

import psutil

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.processes import end_descendants
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.lease import Busy, Lease
from tunesemble.reports.terminal import say
from tunesemble.reports.tracking import study_link
from tunesemble.reports.tracking.tracker import (
    DATABASE,
    Tracker,
    chosen_uri,
    describe,
    import_mlflow,
    local_home,
    prepare_shared_database,
    tracking_uri,
    without_password,
)
from tunesemble.reports.tracking.view import runs_page

HOST = "127.0.0.1"
START_SECONDS = 120


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _runs_page(folder: StudyFolder) -> str:
    mlflow = import_mlflow()
    from tunesemble.reports.tracking.record import find_experiment

    experiment = None
    # A client would start to create the database, alongside the search that is doing so.
    if chosen_uri(folder) or (local_home(folder) / DATABASE).exists():
        try:
            prepare_shared_database(chosen_uri(folder))
            experiment = find_experiment(mlflow.MlflowClient(tracking_uri(folder)), folder)
        except Exception as error:
            raise RunError(f"Cannot read from MLflow: {describe(error)}") from None
    if experiment is None:
        raise RunError("MLflow has no record of this study yet. Try again in a moment.")
    return runs_page(folder, experiment)


def serve_ui(folder: StudyFolder, port: int, browser: bool) -> None:
    """Blocks until interrupted. For a study on an MLflow server, only gives the link."""
    uri = tracking_uri(folder)
    if not uri.startswith("http") and _listening(port):
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    # A search that is running keeps the record up to date itself.
    with suppress(Busy), Lease(folder.storage), Tracker(folder):
        pass
    page = _runs_page(folder)
    if uri.startswith("http"):
        _announce(without_password(uri).rstrip("/") + page, browser)
        say(
            'Press "Override saved view" there once, to keep its columns after Back or a reload.', stderr=True
        )
        return
    # The address goes by environment, since it may hold a password.
    environment = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    local_home(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "mlflow",
                "server",
                "--host",
                HOST,
                "--port",
                str(port),
                "--workers",
                "1",
                "--app-name",
                study_link.APP,
            ],
            env=os.environ | environment,
            cwd=local_home(folder),
            stdout=log,
            stderr=log,
        )
        try:
            give_up = time.time() + START_SECONDS
            while server.poll() is None and not _listening(port) and time.time() < give_up:
                time.sleep(0.2)
            if _listening(port):
                _announce(f"http://{HOST}:{port}{study_link.PATH}{page}", browser)
                say("Press Ctrl-C to stop.", stderr=True)
                server.wait()
            log.seek(0)
            ending = without_password(log.read().decode(errors="replace"))[-1500:]
            raise RunError(f"The MLflow server ended:\n{ending}")
        finally:
            if server.poll() is None:
                end_descendants(psutil.Process(server.pid))
                server.kill()
                server.wait()


def _announce(link: str, browser: bool) -> None:
    say(link)
    if browser:
        webbrowser.open(link)
