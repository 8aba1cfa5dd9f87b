"""Files under one root, on a disk, a shared mount or a bucket. A file appears whole or not at all."""

import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tunesemble.core.errors import InputError, RunError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL = ".partial-"


class StorageError(RunError):
    """A write failed. That is no fault of the trial that was writing."""


def file_name(name: str) -> str:
    """A user's name for something as one path component, unchanged unless it could not be one."""
    safe = "".join(quote(char, safe="") if char in '/\\:*?"<>|%' or char < " " else char for char in name)
    return safe if safe.strip(".") else safe.replace(".", "%2E")


class Storage:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            # Other processes write here too, so a remembered listing would go stale.
            self.fs, self.root = fsspec.url_to_fs(os.fspath(location), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use {location}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def url(self, name: str = "") -> str:
        path = f"{self.root}/{name}".rstrip("/")
        return path if self.is_local else self.fs.unstrip_protocol(path)

    def exists(self, name: str) -> bool:
        return self.fs.exists(self.url(name))

    def list(self, name: str = "") -> list[str]:
        try:
            paths = self.fs.ls(self.url(name), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith(PARTIAL))

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.url(name))

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise RunError(f"{self.url(name)} is damaged: {error}") from None

    def read_table(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        try:
            return pd.read_parquet(io.BytesIO(self.read(name)))
        except (ValueError, OSError) as error:
            raise RunError(f"{self.url(name)} is missing or damaged: {error}") from None

    def write(self, name: str, data: bytes, exclusive: bool = False) -> None:
        """With `exclusive`, raises FileExistsError instead of replacing a file."""
        with self.creating(name, exclusive) as path:
            path.write_bytes(data)

    def write_json(self, name: str, content: Any, exclusive: bool = False) -> None:
        self.write(name, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n", exclusive)

    def write_table(self, name: str, table: "pd.DataFrame") -> None:
        self.write(name, table.to_parquet(index=False, compression="zstd"))

    @contextmanager
    def creating(self, name: str, exclusive: bool = False) -> Iterator[Path]:
        """A local path at which to make a file or a folder. It becomes `name` if the block succeeds."""
        target = Path(self.root, name)
        draft = (
            target.parent if self.is_local else Path(tempfile.gettempdir())
        ) / f"{PARTIAL}{uuid.uuid4().hex}"
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if self.is_local:
                _move_into_place(draft, target, exclusive)
            else:
                self._upload(draft, name, exclusive)
        except OSError as error:
            if exclusive and isinstance(error, FileExistsError) and self.exists(name):
                raise
            cause = error.strerror or error
            raise StorageError(
                f"Cannot write {self.url(name)}: {cause}. What was saved before is intact."
            ) from None
        finally:
            _remove_local(draft)

    def _upload(self, draft: Path, name: str, exclusive: bool) -> None:
        if not draft.is_dir():
            self.fs.put_file(str(draft), self.url(name), mode="create" if exclusive else "overwrite")
            return
        # A bucket cannot swap folders. New files go up before stale ones go, the shallow manifests last.
        files = sorted(
            (path for path in draft.rglob("*") if path.is_file()), key=lambda path: -len(path.parts)
        )
        fresh = {f"{self.root}/{name}/{path.relative_to(draft).as_posix()}": path for path in files}
        for remote, path in fresh.items():
            self.fs.put_file(str(path), remote)
        for stale in set(self.fs.find(self.url(name))) - set(fresh):
            self.fs.rm_file(stale)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.url(name))

    def sweep(self, name: str = "") -> None:
        """Remove what a killed writer left half done in this folder. Only for the folder's sole writer."""
        if self.is_local:
            for leftover in Path(self.root, name).glob(f"{PARTIAL}*"):
                _remove_local(leftover)


def _move_into_place(draft: Path, target: Path, exclusive: bool) -> None:
    # Flushed first, or a power cut could leave a marker whose files are empty.
    for file in [draft] if draft.is_file() else filter(Path.is_file, draft.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    if exclusive:
        target.hardlink_to(draft)
    elif draft.is_dir() and target.exists():
        old = target.rename(draft.with_name(f"{draft.name}-old"))
        draft.rename(target)
        shutil.rmtree(old)
    else:
        draft.replace(target)


def _remove_local(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
