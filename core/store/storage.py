"""Files under one root, on a disk, a shared mount or a bucket. A file appears whole or not at all."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tunesemble.core.errors import InputError, RunError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

PARTIAL = ".partial-"


class StorageError(RunError):
    """The disk or the bucket failed. That is no fault of the trial that was using it."""


class Damaged(RunError):
    """A file does not hold what was written to it."""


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
        # For a disk, fsspec's `exists` answers every exception with False, even Ctrl-C.
        with self._reading(name):
            return Path(self.root, name).exists() if self.is_local else self.fs.exists(self.url(name))

    def list(self, name: str = "") -> list[str]:
        """Without hidden files: our drafts, and what file managers leave."""
        try:
            with self._reading(name):
                # Here fsspec would also stat every entry.
                url = self.url(name)
                paths = os.listdir(url) if self.is_local else self.fs.ls(url, detail=False)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return Path(self.url(name)).read_bytes() if self.is_local else self.fs.cat_file(self.url(name))

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise Damaged(f"{self.url(name)} is damaged: {error}.") from None

    def read_arrow(self, name: str) -> "pa.Table":
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        try:
            file = ParquetFile(pa.BufferReader(self.read(name)), page_checksum_verification=True)
            return file.read(use_threads=False)
        except FileNotFoundError:
            raise Damaged(f"{self.url(name)} is missing.") from None
        except (pa.ArrowException, OSError) as error:
            raise Damaged(f"{self.url(name)} is damaged: {str(error).strip().rstrip('.')}.") from None

    def read_table(self, name: str) -> "pd.DataFrame":
        return self.read_arrow(name).to_pandas()

    def _reading(self, name: str) -> AbstractContextManager[None]:
        return self._explained("read", name, FileNotFoundError, NotADirectoryError)

    @contextmanager
    def _explained(self, verb: str, name: str, *expected: type[Exception]) -> Iterator[None]:
        """Each protocol's client has exceptions of its own."""
        try:
            yield
        except expected:
            raise
        except Exception as error:
            raise self._failure(verb, name, error) from None

    def _failure(self, verb: str, name: str, error: Exception) -> StorageError:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
        comfort = " What was saved before is intact." if verb == "write" else ""
        return StorageError(f"Cannot {verb} {self.url(name)}: {cause}.{comfort}")

    def write(self, name: str, data: bytes, exclusive: bool = False) -> None:
        """With `exclusive`, raises FileExistsError instead of replacing a file."""
        with self.creating(name, exclusive) as path:
            path.write_bytes(data)

    def write_json(self, name: str, content: Any, exclusive: bool = False) -> None:
        self.write(name, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n", exclusive)

    def write_table(self, name: str, table: "pd.DataFrame") -> None:
        self.write(name, table.to_parquet(index=False, compression="zstd", write_page_checksum=True))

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
                with self._explained("write", name, OSError):
                    self._upload(draft, name, exclusive)
        except OSError as error:
            # A bucket reports a lost race as a failed precondition.
            if exclusive and (isinstance(error, FileExistsError) or not self.is_local) and self.exists(name):
                raise FileExistsError(self.url(name)) from None
            raise self._failure("write", name, error) from None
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
        with self._explained("remove", name), suppress(FileNotFoundError):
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
        try:
            target.hardlink_to(draft)
        except FileExistsError:
            raise
        except OSError:  # exFAT and many network mounts have no hard links.
            target.touch(exist_ok=False)
            draft.replace(target)
    elif draft.is_dir() and target.exists():
        old = draft.with_name(f"{draft.name}-old")
        try:
            target.rename(old)
            draft.rename(target)
        finally:
            if not target.exists():
                old.rename(target)
        shutil.rmtree(old)
    else:
        draft.replace(target)


def _remove_local(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
