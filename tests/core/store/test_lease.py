"""One holder at a time, and a clock that adds up."""

import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.faults import files_limited_to, wait_for

from tunesemble.core.errors import InputError, RunError
from tunesemble.core.store import lease
from tunesemble.core.store.lease import Busy, Lease
from tunesemble.core.store.storage import Storage

FIRST = "leases/000000.json"
HOLD = """
import sys, time
from tunesemble.core.store.lease import Lease
from tunesemble.core.store.storage import Storage
with Lease(Storage(sys.argv[1]), timed=True, started=time.time()):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path)


def rewrite(storage, **changes):
    storage.write_json(FIRST, storage.read_json(FIRST) | changes)


def test_a_killed_holders_lease_is_taken_at_once_and_its_drafts_go(storage, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as other:
        other.stdout.readline()
        (draft := tmp_path / f".partial-{uuid.uuid4().hex}").mkdir()
        with pytest.raises(Busy, match=f"process {other.pid} "), Lease(storage):
            pass
        assert draft.exists()
        other.kill()
    with Lease(storage):
        assert not draft.exists()


def test_of_many_at_once_one_wins(storage):
    together = threading.Barrier(8)

    def attempt(_):
        together.wait()
        try:
            with Lease(storage):
                together.wait()
            return True
        except Busy:
            together.wait()
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(attempt, range(8))) == 1


def test_another_machines_lease_lasts_until_it_expires(storage):
    with Lease(storage):
        pass
    rewrite(storage, host="elsewhere", released=False, renewed=time.time())
    with pytest.raises(Busy, match=r"on elsewhere.*free in \d+ s"), Lease(storage):
        pass
    rewrite(storage, renewed=time.time() - lease.EXPIRY_SECONDS - 1)
    assert lease.holder(storage) is None


def test_a_holder_that_was_given_up_for_dead_stops(storage):
    with Lease(storage) as sleeper:
        sleeper.confirm()
        rewrite(storage, host="elsewhere", renewed=0)
        with Lease(storage), pytest.raises(RunError, match="taken over"):
            sleeper.confirm()


def test_time_adds_up_over_timed_leases_even_before_they_end(storage, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    for timed, seconds in ((True, 10_000), (False, 50_000), (True, 20_000)):
        with Lease(storage, timed, time.time() - seconds):
            pass
    with Lease(storage, timed=True) as current:
        assert round(current.spent_before, -4) == 30_000
        so_far = lease.seconds_spent(storage)
        wait_for(lambda: lease.seconds_spent(storage) > so_far)


def test_a_lease_that_a_full_disk_left_unreleased_does_not_lock_out_its_own_process(storage):
    held = Lease(storage).__enter__()
    with files_limited_to(1):
        held.__exit__()
    assert not storage.read_json(FIRST)["released"]
    assert lease.holder(storage) is None


def test_a_damaged_lease_and_stray_files_lock_nobody_out(storage):
    for name in (FIRST, "leases/.DS_Store", "leases/notes.txt"):
        storage.write(name, b"")
    with Lease(storage) as held:
        assert (held.number, held.spent_before) == (1, 0)


def test_a_request_that_is_sent_twice_does_not_find_its_own_lease_busy(tmp_path, monkeypatch):
    storage = Storage(f"memory://{tmp_path.name}")
    put = storage.fs.put_file
    monkeypatch.setattr(storage.fs, "put_file", lambda *a, **k: (put(*a, **k), put(*a, **k)))
    with Lease(storage) as held, pytest.raises(Busy), Lease(storage):
        pass
    assert held.number == 0


def test_a_server_that_ignores_conditional_writes_is_refused(tmp_path, monkeypatch):
    storage = Storage(f"memory://{tmp_path.name}")
    put = storage.fs.put_file
    monkeypatch.setattr(
        storage.fs, "put_file", lambda source, target, **_: put(source, target)
    )  # As SFTP does.
    with pytest.raises(InputError, match="lacks conditional writes"), Lease(storage):
        pass
    assert lease.holder(storage) is None
