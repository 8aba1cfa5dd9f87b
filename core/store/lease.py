"""One driver at a time for a study folder, and the clock that adds up over resumes.

Each holder creates the next numbered file, exclusively, so that of two who find the last lease
dead only one wins. The files stay: together they are the record of time spent.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import psutil

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store.storage import Damaged, Storage, StorageError

RENEW_SECONDS = 5
EXPIRY_SECONDS = 90
# By start time. On a full disk a lease cannot be marked as released, and a notebook's process lives on.
_held_here: set[float] = set()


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
    if record["pid"] == os.getpid():
        return record["started"] in _held_here
    try:
        process = psutil.Process(record["pid"])
        # A younger process merely reuses the number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= record["started"] + 2
    except psutil.NoSuchProcess:
        return False


def _file(number: int) -> str:
    return f"leases/{number:06d}.json"


def _numbers(storage: Storage) -> list[int]:
    stems = (name.removesuffix(".json") for name in storage.list("leases"))
    return [int(stem) for stem in stems if stem.isdecimal()]


def _records(storage: Storage, numbers: list[int]) -> Iterator[dict]:
    """A live holder would mend a damaged lease within seconds, so one counts as ended."""
    for number in numbers:
        with suppress(Damaged):
            yield storage.read_json(_file(number))


def lease_records(storage: Storage) -> list[dict]:
    """Oldest first."""
    return list(_records(storage, _numbers(storage)))


def lease_key(record: dict) -> tuple:
    """The same in every copy of a folder, which a lease's number is not."""
    return record["host"], record["pid"], record["started"]


def add_leases(storage: Storage, records: list[dict]) -> None:
    """Takes in the leases of another copy of the folder, so that the time spent in both counts once."""
    numbers = _numbers(storage)
    known = {lease_key(record): number for number in numbers for record in _records(storage, [number])}
    free = count(max(numbers, default=-1) + 1)
    for record in records:
        key = lease_key(record)
        storage.write_json(_file(known[key] if key in known else next(free)), record)


def holder(storage: Storage) -> dict | None:
    return next(filter(_is_held, _records(storage, _numbers(storage)[-1:])), None)


def seconds_spent(storage: Storage) -> float:
    """Right to within one renewal, also after a crash."""
    records = lease_records(storage)
    return sum(record["renewed"] - record["started"] for record in records if record["timed"])


class Busy(InputError):
    """Another process holds the study folder."""


class Lease:
    def __init__(self, storage: Storage, timed: bool = False, started: float | None = None) -> None:
        """`timed` work counts against the search's time budget."""
        self.storage, self.started = storage, started or time.time()
        self.record = {"host": _host(), "pid": os.getpid(), "timed": timed, "started": self.started}
        self.done = threading.Event()
        self.renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "Lease":
        self.number = max(_numbers(self.storage), default=-1) + 1
        self.spent_before = seconds_spent(self.storage)
        if other := holder(self.storage):
            raise self._busy(other)
        _held_here.add(self.started)  # First, or another thread could take the new file for a dead lease.
        try:
            self._write(exclusive=True)
        except FileExistsError:
            # A request that is sent again, because its answer was lost, finds the file that it made.
            if lease_key(self.record) not in map(lease_key, _records(self.storage, [self.number])):
                raise self._busy(holder(self.storage)) from None
        if not self.storage.is_local:
            self._refuse_careless_server()
        self.renewer.start()
        self.storage.sweep()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()
        _held_here.discard(self.started)
        self.renewer.join()
        with suppress(RunError):  # On a full disk, others see the lease end with this process.
            self._write(released=True)

    def _refuse_careless_server(self) -> None:
        """SFTP and some S3 servers replace a file when asked only to create it. Two could then both win."""
        try:
            self._write(exclusive=True, released=True)
        except (FileExistsError, StorageError):  # Clients word the refusal differently.
            return
        raise InputError(
            f"{self.storage.url()} cannot hold a study: its server lacks conditional writes, so two runs "
            "could work on it at once. Give --out a disk, a shared mount, or a bucket that has them."
        )

    def _busy(self, other: dict | None) -> Busy:
        who = f"process {other['pid']} on {other['host'].split()[0]}" if other else "another process"
        message = f"{self.storage.url()} is in use by {who}. Wait for it, or choose another folder."
        if other and other["host"] != _host():
            wait = other["renewed"] + EXPIRY_SECONDS - time.time()
            message += f" If that process has died, the folder is free in {wait:.0f} s."
        return Busy(message)

    def confirm(self) -> None:
        """A holder that slept through the expiry must not write alongside its successor."""
        if self.storage.exists(_file(self.number + 1)):
            raise RunError(f"Another process has taken over {self.storage.url()}, so this one stops.")

    def _write(self, released: bool = False, exclusive: bool = False) -> None:
        record = self.record | {"renewed": time.time(), "released": released}
        self.storage.write_json(_file(self.number), record, exclusive)

    def _renew(self) -> None:
        while not self.done.wait(RENEW_SECONDS):
            with suppress(RunError):  # The next renewal may get through.
                self._write()
