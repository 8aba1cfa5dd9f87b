"""How an encoder reaches a worker that shares no disk with the head."""

import os
import uuid

from tunesemble.core.models.pretrained import ENCODER_PATHS, Source, find_export
from tunesemble.core.store.storage import Storage
from tunesemble.search.cluster.shared_encoders import fetch_encoders, share_encoders


def test_an_export_comes_through_a_bucket_with_its_subfolders(tmp_path, monkeypatch):
    files = ("export.json", "members/a.safetensors", "tokens/0123/tokenizer.json")
    for file in files:
        Storage(tmp_path / "export").write(file, file.encode())
    source = Source("last week", tmp_path / "export", None, tuple((file, 0, 0) for file in files))
    shared = share_encoders(Storage(f"memory://{uuid.uuid4().hex}"), [source])
    monkeypatch.setenv(ENCODER_PATHS, shared[ENCODER_PATHS])
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "worker"))
    assert fetch_encoders() == ["last week"]
    copy = find_export("last week")
    assert copy.is_relative_to(tmp_path / "worker")
    assert tuple((copy / file).read_text() for file in files) == files
