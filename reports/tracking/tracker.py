"""Where a study's MLflow record lives, and keeping it up to date without ever holding up the search."""

import hashlib
import logging
import os
import re
import sqlite3
import threading
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from filelock import FileLock

from tunesemble.core.store import lease
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.storage import Storage
from tunesemble.reports.terminal import say

DATABASE = "mlflow.db"
SQLITE = "sqlite:///"
SYNC_SECONDS = 2.0
LONGEST_PAUSE = 60.0
# At the end, how long to wait for a server that shows no sign of life; and for anything after Ctrl-C.
PATIENCE_SECONDS = 30.0
PATIENCE_IF_INTERRUPTED = 2.0
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The defaults block one call for four minutes. We retry the whole sync instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",  # A server answers an upload once it has stored the file.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def import_mlflow() -> Any:
    for key, value in MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(key, value)
    import mlflow

    # They log tracebacks for errors that they also raise.
    for noisy in ("mlflow.store", "alembic"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    return mlflow


def local_home(folder: StudyFolder) -> Path:
    """SQLite needs a real disk, so a study in a bucket keeps its record in this machine's cache."""
    if folder.storage.is_local:
        return Path(folder.storage.url())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tunesemble" / hashlib.sha256(folder.manifest["id"].encode()).hexdigest()[:16]


def chosen_uri(folder: StudyFolder) -> str | None:
    """The user's own server or database."""
    uri = folder.study.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE)).is_absolute():
        return _sqlite_uri(Path.cwd()) + "/" + uri.removeprefix(SQLITE)  # The UI's server runs elsewhere.
    return uri


def tracking_uri(folder: StudyFolder) -> str:
    return chosen_uri(folder) or _sqlite_uri(local_home(folder) / DATABASE)


def _sqlite_uri(path: Path) -> str:
    return SQLITE + quote(str(path))


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)\S*@|(?<=[?&])\w+=[^\s&]*", "", text)


def describe(error: Exception) -> str:
    """The root cause, since MLflow wraps it in three layers of addresses."""
    cause: BaseException = error
    while deeper := cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__):
        cause = deeper
    return without_password(str(cause)).strip().partition("\n")[0][:200] or type(cause).__name__


def sqlite_file(uri: str | None) -> Path | None:
    from sqlalchemy import make_url

    return Path(path) if uri and uri.startswith("sqlite") and (path := make_url(uri).database) else None


def prepare_shared_database(uri: str | None) -> None:
    """Creates or migrates the user's SQLite file, if `uri` is one. MLflow fails if two do so at once."""
    if database := sqlite_file(uri):
        with FileLock(f"{database}.lock"):
            if not database.exists():
                _create_database(database)
            _open_and_disconnect(database)


def prepare_database(home: Path) -> None:
    """Creates the database if there is none. A damaged one is set aside, as it may hold the user's notes."""
    database = home / DATABASE
    if database.exists():
        if _is_sound(database):
            return
        if (home / f"{DATABASE}.damaged").exists():
            Storage(home).set_aside(f"{DATABASE}.damaged")
        database.replace(f"{database}.damaged")
    _create_database(database)
    _open_and_disconnect(database)  # This process may still be connected to a deleted predecessor.


def _create_database(database: Path) -> None:
    # SQLite would play an old database's journal into the new one.
    Path(f"{database}-journal").unlink(missing_ok=True)
    # Creation takes seconds, and MLflow cannot finish one that was cut short.
    with Storage(database.parent).creating(database.name) as draft:
        _open_and_disconnect(draft)


def _open_and_disconnect(database: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(_sqlite_uri(database), artifact_root(database.parent)).engine.dispose()


def artifact_root(home: Path) -> str:
    """Without one, a database would put artifacts in the working directory."""
    return (home / "mlflow-artifacts").as_uri()


def _is_sound(database: Path) -> bool:
    try:
        with closing(sqlite3.connect(database, timeout=PATIENCE_SECONDS)) as connection:
            has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone()
            return bool(has_tables) and connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError:  # Locked or out of reach, which says nothing about its content.
        raise
    except sqlite3.DatabaseError:
        return False


class Tracker:
    """Copies the study folder into MLflow on the way out and, after `start`, all along. Needs the lease."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder = folder
        self.imported, self.ending, self.abandoned = (threading.Event() for _ in range(3))
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.record: Any = None
        self.runs_written = 0
        self.problem: str | None = None

    def __enter__(self) -> Self:
        self.searching = bool((held := lease.holder(self.folder.storage)) and held["timed"])
        return self

    def start(self) -> None:
        """Returns once the thread has imported its libraries. Does nothing the second time.

        When two threads import modules that import each other, Python hands one of them a half-made module.
        """
        if self.thread.ident is None:
            self.thread.start()
            self.imported.wait()

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.ending.set()
        try:
            if kind is KeyboardInterrupt:  # The next run catches up.
                if self.thread.is_alive():
                    self.thread.join(PATIENCE_IF_INTERRUPTED)
                return
            self.start()
            self._wait()
        finally:
            self.abandoned.set()
        if problem := "no answer" if self.thread.is_alive() else self.problem:
            say(
                f"The MLflow record is behind ({problem}). "
                "Nothing is lost: the next `run` or `ui` catches up.",
                stderr=True,
            )

    def _wait(self) -> None:
        """For as long as the record gains or an upload lasts. Our own database always answers in the end."""
        patience, written = PATIENCE_SECONDS if chosen_uri(self.folder) else None, -1
        while self.thread.is_alive() and (
            written < self.runs_written or getattr(self.record, "uploading", False)
        ):
            written = self.runs_written
            self.thread.join(patience)

    def _work(self) -> None:
        pause = SYNC_SECONDS
        while not self.abandoned.is_set():
            last = self.ending.is_set()
            try:
                self._sync(active=self.searching and not last)
                self.problem, pause = None, SYNC_SECONDS
            except Exception as error:
                if not (self.problem or self.ending.is_set()):
                    say(f"Cannot write to MLflow for now ({describe(error)}). The work goes on.", stderr=True)
                # A call that failed may yet have taken effect, so read the server's state afresh.
                self.record, self.problem, pause = None, describe(error), min(2 * pause, LONGEST_PAUSE)
            if last:
                return
            self.ending.wait(pause)

    def _sync(self, active: bool) -> None:
        if self.record is None:
            try:
                import_mlflow()
                # MLflow would import its database side, with SQLAlchemy and SciPy, only on first use.
                import_module("mlflow.store.tracking.sqlalchemy_store")
                from tunesemble.reports.tracking.record import MlflowRecord
            finally:
                self.imported.set()
            prepare_shared_database(chosen_uri(self.folder))
            self.record = MlflowRecord(self.folder)
        for _ in self.record.sync(active):
            self.runs_written += 1
            if self.abandoned.is_set():  # The lease is gone, and its next holder writes too.
                return
