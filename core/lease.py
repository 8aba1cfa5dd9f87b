"""One driver at a time for a study folder, and the clock that adds up over resumes.

Each holder creates the next numbered file, exclusively, so that of two who find the last lease
dead only one wins. The files stay: together they are the record of time spent.
"""

import os
import socket
import threading
import time
from contextlib import suppress

import psutil

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.storage import Storage

RENEW_SECONDS = 5
EXPIRY_SECONDS = 90


def _host() -> str:
    """Process numbers mean something only within one namespace, and containers may share a host name."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"  # noqa: PTH115
    return socket.gethostname()


def _is_held(record: dict) -> bool:
    if record["released"]:
        return False
    if record["host"] != _host():
        return time.time() < record["renewed"] + EXPIRY_SECONDS
    try:
        process = psutil.Process(record["pid"])
        # A younger process merely reuses the number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= record["started"] + 2
    except psutil.NoSuchProcess:
        return False


def holder(storage: Storage) -> dict | None:
    names = storage.list("leases")
    record = storage.read_json(f"leases/{names[-1]}") if names else None
    return record if record and _is_held(record) else None


def seconds_spent(storage: Storage) -> float:
    """Right to within one renewal, also after a crash."""
    records = (storage.read_json(f"leases/{name}") for name in storage.list("leases"))
    return sum(record["renewed"] - record["started"] for record in records if record["timed"])


class Busy(InputError):
    """Another process holds the study folder."""


class Lease:
    def __init__(self, storage: Storage, timed: bool = False, started: float | None = None) -> None:
        """`timed` work counts against the search's time budget."""
        self.storage = storage
        self.record = {"host": _host(), "pid": os.getpid(), "timed": timed, "started": started or time.time()}
        self.done = threading.Event()
        self.renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        names = self.storage.list("leases")
        self.number = int(names[-1].removesuffix(".json")) + 1 if names else 0
        self.spent_before = seconds_spent(self.storage)
        try:
            if holder(self.storage):
                raise FileExistsError
            self._write(exclusive=True)
        except FileExistsError:
            other = holder(self.storage)
            who = f"process {other['pid']} on {other['host'].split()[0]}" if other else "another process"
            raise Busy(
                f"{self.storage.url()} is in use by {who}. Wait for it, or choose another folder."
            ) from None
        self.renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()
        self.renewer.join()
        with suppress(RunError):  # On a full disk the lease ends with this process instead.
            self._write(released=True)

    def confirm(self) -> None:
        """A holder that slept through the expiry must not write alongside its successor."""
        if self.storage.exists(f"leases/{self.number + 1:06d}.json"):
            raise RunError(f"Another process has taken over {self.storage.url()}, so this one stops.")

    def _write(self, released: bool = False, exclusive: bool = False) -> None:
        record = self.record | {"renewed": time.time(), "released": released}
        self.storage.write_json(f"leases/{self.number:06d}.json", record, exclusive)

    def _renew(self) -> None:
        while not self.done.wait(RENEW_SECONDS):
            with suppress(RunError):  # The next renewal may get through.
                self._write()
