"""Files appear whole or not at all, and a fault of the disk or the bucket is a plain message."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from support.faults import files_limited_to
from support.studies import snapshot

from tunesemble.core.store.storage import Damaged, Storage, StorageError


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path):
    return Storage(tmp_path / "a [b] 100%" if request.param == "disk" else f"memory://{tmp_path.name}")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(tmp_path, mode):
    storage = Storage(tmp_path)
    storage.write("file", b"old")
    (tmp_path / "file").chmod(mode)
    with storage.creating("file") as draft:
        draft.write_bytes(b"new")
        assert draft.stat().st_mode & 0o077 == 0
    assert (tmp_path / "file").stat().st_mode & 0o777 == mode


def test_only_our_drafts_are_swept(tmp_path):
    for name in (".partial-notes", ".partial-" + "0" * 32):
        (tmp_path / name).touch()
    Storage(tmp_path).sweep()
    assert [path.name for path in tmp_path.iterdir()] == [".partial-notes"]


def test_a_buckets_local_drafts_are_swept_once_nobody_can_be_writing_them(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    old, fresh = (tmp_path / f".partial-{digit * 32}" for digit in "01")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    Storage("memory://bucket").sweep()
    assert list(tmp_path.iterdir()) == [fresh]


def test_only_a_broken_link_to_a_server_that_has_answered_is_waited_for(tmp_path, monkeypatch):
    def fail(*_):
        raise fault

    storage, waits = Storage(f"memory://{tmp_path.name}"), []
    monkeypatch.setattr("tunesemble.core.store.storage.time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(storage.fs, "cat_file", fail)
    for fault, is_waited_for in [(TimeoutError, False), (PermissionError, False), (TimeoutError, True)]:  # noqa: B007
        with pytest.raises(StorageError):
            storage.read("file")
        assert (sum(waits) > 60) == is_waited_for
        storage.write("file", b"")


def test_an_interrupted_draft_leaves_the_old_file(storage):
    storage.write("file", b"old")
    with pytest.raises(KeyboardInterrupt), storage.creating("file") as path:
        path.write_bytes(b"new")
        raise KeyboardInterrupt
    assert storage.read("file") == b"old"
    assert not path.exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_only_one_exclusive_write_wins(storage, has_links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    storage.write("file", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write("file", b"second", exclusive=True)
    assert storage.read("file") == b"first"


def test_a_full_disk_harms_nothing(tmp_path):
    storage = Storage(tmp_path)
    storage.write("file", b"old")
    with pytest.raises(StorageError, match=r"Cannot write .*file: File too large"), files_limited_to(1000):
        storage.write("file", bytes(2000))
    assert snapshot(tmp_path) == {Path("file"): b"old"}


def test_ctrl_c_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    storage = Storage(tmp_path)
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(os, "stat", interrupted)
        storage.exists("file")


@pytest.mark.parametrize("verb", ["exists", "list", "read", "remove", "write"])
def test_a_bucket_clients_own_exceptions_become_a_message(verb, monkeypatch):
    def unreachable(*_, **__):
        raise LookupError("no credentials")

    storage = Storage("memory://bucket")
    for method in ("exists", "ls", "cat_file", "rm_file", "put_file"):
        monkeypatch.setattr(storage.fs, method, unreachable)
    with pytest.raises(StorageError, match=r"bucket/file: no credentials"):
        getattr(storage, verb)("file", *[b""] * (verb == "write"))


def test_a_changed_byte_in_a_table_is_noticed(storage):
    storage.write_table("table", pd.DataFrame({"value": [(n * 0.6180339887) % 1 for n in range(2000)]}))
    data = bytearray(storage.read("table"))
    data[len(data) // 4] ^= 1
    storage.write("table", bytes(data))
    with pytest.raises(Damaged, match="table is damaged"):
        storage.read_table("table")
