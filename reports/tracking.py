"""Where a study's MLflow record lives, and keeping it up to date without ever holding up the search."""

import hashlib
import logging
import os
import threading
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tunesemble.core.folder import StudyFolder
from tunesemble.reports.terminal import say

SYNC_SECONDS = 2.0
LONGEST_PAUSE = 60.0
# At the end, how long to wait for a server that shows no sign of life.
PATIENCE_SECONDS = 30.0
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The defaults block one call for four minutes. We retry the whole sync instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def import_mlflow() -> Any:
    for key, value in MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(key, value)
    import mlflow

    for noisy in ("mlflow.store", "alembic"):
        logging.getLogger(noisy).setLevel(logging.WARNING)
    return mlflow


def local_home(folder: StudyFolder) -> Path:
    """SQLite needs a real disk, so a study in a bucket keeps its record in this machine's cache."""
    if folder.storage.is_local:
        return Path(folder.storage.url())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tunesemble" / hashlib.sha256(folder.manifest["id"].encode()).hexdigest()[:16]


def tracking_uri(folder: StudyFolder) -> str:
    if chosen := folder.study.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
        return chosen
    local_home(folder).mkdir(parents=True, exist_ok=True)
    return "sqlite:///" + quote(str(local_home(folder) / "mlflow.db"))


class Tracker:
    """Copies the study folder into MLflow from a thread, and once more on the way out."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.ending = threading.Event()
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.record: Any = None
        self.error: Exception | None = None

    def __enter__(self) -> "Tracker":
        self.thread.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.ending.set()
        writes = None
        while self.thread.is_alive() and writes != (writes := (self.record and self.record.writes,)):
            self.thread.join(PATIENCE_SECONDS)
            if kind is KeyboardInterrupt:  # The next run catches up.
                return
        if self.thread.is_alive() or self.error:
            cause = type(self.error).__name__ if self.error else "no answer"  # Its text may quote a password.
            say(
                f"The MLflow record is behind ({cause}). Nothing is lost: the next `run` or `ui` catches up.",
                stderr=True,
            )

    def _work(self) -> None:
        pause = SYNC_SECONDS
        while True:
            last = self.ending.is_set()
            try:
                self._sync(active=not last)
                self.error, pause = None, SYNC_SECONDS
            except Exception as error:
                # A call that failed may yet have taken effect, so read the server's state afresh.
                self.record, self.error, pause = None, error, min(2 * pause, LONGEST_PAUSE)
            if last:
                return
            self.ending.wait(pause)

    def _sync(self, active: bool) -> None:
        if self.record is None:
            import_mlflow()
            from tunesemble.reports.mlflow_record import MlflowRecord

            self.record = MlflowRecord(self.folder)
        self.record.sync(active)
