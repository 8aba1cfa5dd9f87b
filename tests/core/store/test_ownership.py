"""Only files that we wrote are deleted or replaced."""

import pytest

from tunesemble.core.store.ownership import own_files, rewriting
from tunesemble.core.store.storage import Storage

OLD = {"export.json": b"1", "members/a.safetensors": b"a", "code/old/x.py": b"x", "MLmodel": b"1"}
NEW = {"export.json": b"2", "members/b.safetensors": b"b", "MLmodel": b"2"}
USERS = {"NOTES.md": b"n", ".env": b"e", "members/mine.safetensors": b"m", "code/old/mine.py": b"p"}


@pytest.fixture(params=["disk", "bucket"])
def storage(request, tmp_path):
    return Storage(tmp_path / "a [b] 100%" if request.param == "disk" else f"memory://{tmp_path.name}")


def rewrite(storage, files):
    with rewriting(storage, "export") as draft:
        for name, data in files.items():
            Storage(draft).write(name, data)


def contents(storage):
    return {name: storage.read(f"export/{name}") for name in storage.files("export")}


@pytest.mark.parametrize("crash_at", range(9))
def test_a_users_files_stay_in_place_through_a_crash_at_any_step(storage, crash_at, monkeypatch):
    rewrite(storage, OLD)
    for name, data in USERS.items():
        storage.write(f"export/{name}", data)
    steps = iter(range(100))

    def crashing(method):
        def step(*arguments):
            if next(steps) == crash_at:
                raise KeyboardInterrupt
            return method(*arguments)

        return step

    with monkeypatch.context() as patch:
        for name in ("put", "remove", "write_json"):
            patch.setattr(storage, name, crashing(getattr(storage, name)))
        try:
            rewrite(storage, NEW)
        except KeyboardInterrupt:
            now = contents(storage)
            assert USERS.items() <= now.items()
            assert f"members/{'a' if now['export.json'] == b'1' else 'b'}.safetensors" in now
    rewrite(storage, NEW)
    assert contents(storage) == NEW | USERS
    assert own_files(storage, "export") == set(NEW)


def test_a_users_file_with_one_of_our_names_is_kept(storage, caplog):
    rewrite(storage, OLD)
    for edit in (b"first", b"second"):
        storage.write("export/MLmodel", edit)
        storage.write("export/code/old/x.py", b"edited")
        rewrite(storage, NEW)
    kept = {"MLmodel.kept-1": b"first", "MLmodel.kept-2": b"second", "code/old/x.py": b"edited"}
    assert contents(storage) == NEW | kept
    assert "kept as 'MLmodel.kept-2'" in caplog.text


def test_a_folder_that_is_a_link_stays_one(tmp_path):
    (tmp_path / "big disk").mkdir()
    (tmp_path / "export").symlink_to(tmp_path / "big disk")
    for files in (OLD, NEW):
        rewrite(Storage(tmp_path), files)
    assert sorted(path.name for path in (tmp_path / "big disk").iterdir()) == [
        "MLmodel",
        "export.json",
        "members",
    ]
    assert contents(Storage(tmp_path)) == NEW
