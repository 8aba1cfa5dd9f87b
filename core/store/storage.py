"""Files under one root, on a disk, a shared mount or a bucket. A file appears whole or not at all."""

import json
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import fsspec
from fsspec.core import split_protocol, strip_protocol
from fsspec.implementations.local import LocalFileSystem

from tunesemble.core.errors import InputError, RunError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

PARTIAL = ".partial-"
_DRAFT = re.compile(rf"{re.escape(PARTIAL)}[0-9a-f]{{32}}(-journal)?")  # SQLite adds the suffix.
# The wait before each further attempt to reach a bucket. Together they outlast a minute's outage.
RETRY_SECONDS = (1, 4, 15, 45)
# By name, since each client has its own classes: Python's, aiohttp's and botocore's.
_BROKEN_LINK = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError"),
    *("HTTPClientError", "IncompleteReadError"),
}
# Drafts for a bucket share the machine's temporary folder with other writers', so only age marks a dead one.
ABANDONED_SECONDS = 24 * 3600


class StorageError(RunError):
    """The disk or the bucket failed. That is no fault of the trial that was using it."""


class Damaged(RunError):
    """A file does not hold what was written to it."""


def file_name(name: str) -> str:
    """A user's name for something as one path component, unchanged unless it could not be one."""
    safe = "".join(quote(char, safe="") if char in '/\\:*?"<>|%' or char < " " else char for char in name)
    return safe if safe.strip(".") else safe.replace(".", "%2E")


def canonical(location: str | os.PathLike[str]) -> str:
    """One spelling for each place: without `~`, `file://`, symbolic links or a protocol's other names."""
    text = os.fspath(location)
    if "://" in text:
        text = text.rpartition("::")[2]  # A chain of URLs, such as a cache or an archive, ends at the file.
    try:
        kind = fsspec.get_filesystem_class(split_protocol(text)[0])
    except (ImportError, ValueError):
        return text  # Whoever opens it says what is wrong.
    path = strip_protocol(text)
    if issubclass(kind, LocalFileSystem):
        return path if "\0" in path else os.path.realpath(path)
    protocol = kind.protocol if isinstance(kind.protocol, str) else kind.protocol[0]
    return path if "://" in path else f"{protocol}://{path}"


def same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    places = canonical(first), canonical(second)
    with suppress(OSError):  # Hard links, and disks that ignore case.
        return Path(places[0]).samefile(places[1])
    return places[0] == places[1]


class Storage:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        try:
            # Other processes write here too, so a remembered listing would go stale.
            self.fs, self.root = fsspec.url_to_fs(os.fspath(location), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use {location}: {error}") from None
        self.is_local = isinstance(self.fs, LocalFileSystem)
        self._has_answered = False

    def _request(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """s3fs does not retry the pieces of a large read. A server that has never answered is no outage."""
        waits = iter(RETRY_SECONDS if self._has_answered and not self.is_local else ())
        while True:
            try:
                answer = call(*arguments, **options)
            except Exception as error:
                if not _is_broken_link(error) or (wait := next(waits, None)) is None:
                    raise
                time.sleep(wait)
            else:
                self._has_answered = True
                return answer

    def url(self, name: str = "") -> str:
        path = f"{self.root}/{name}".rstrip("/")
        return path if self.is_local else self.fs.unstrip_protocol(path)

    def exists(self, name: str) -> bool:
        # For a disk, fsspec's `exists` answers every exception with False, even Ctrl-C.
        with self._reading(name):
            url = self.url(name)
            return Path(self.root, name).exists() if self.is_local else self._request(self.fs.exists, url)

    def list(self, name: str = "") -> list[str]:
        """Without hidden files: our drafts, and what file managers leave."""
        try:
            with self._reading(name):
                # Here fsspec would also stat every entry.
                url = self.url(name)
                paths = os.listdir(url) if self.is_local else self._request(self.fs.ls, url, detail=False)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def files(self, name: str = "") -> set[str]:
        """Every file below a folder, hidden or not, relative to that folder."""
        with self._reading(name):
            top = os.path.realpath(self.url(name)) if self.is_local else f"{self.root}/{name}".rstrip("/")
            return {path.removeprefix(f"{top}/") for path in self._request(self.fs.find, top) if path != top}

    def read(self, name: str) -> bytes:
        with self._reading(name):
            url = self.url(name)
            return Path(url).read_bytes() if self.is_local else self._request(self.fs.cat_file, url)

    def download(self, name: str, target: Path) -> None:
        """Copies a file to a local path, without holding it in memory."""
        with self._reading(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._request(self.fs.get_file, self.url(name), str(target))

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
        table = self.read_arrow(name)
        try:
            return table.to_pandas()
        except Exception as error:  # No checksum covers the description of the columns.
            raise Damaged(f"{self.url(name)} is damaged: {error!r}.") from None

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
    def drafting(self) -> Iterator[Path]:
        """A private local folder for files that `put` may then move here."""
        draft = Path(self.root if self.is_local else tempfile.gettempdir(), _draft_name())
        try:
            draft.mkdir(mode=0o700, parents=True)
            yield draft
        except OSError as error:
            raise self._failure("write", "", error) from None
        finally:
            _remove_local(draft)

    def put(self, source: Path, name: str) -> None:
        """Moves a local file here."""
        with self.creating(name) as draft:
            if draft.exists():
                shutil.copymode(draft, source)
            shutil.move(source, draft)

    @contextmanager
    def creating(self, name: str, exclusive: bool = False) -> Iterator[Path]:
        """A local path at which to make a file, or a new folder. It becomes `name` if the block succeeds.

        A file that replaces another takes its permissions, and is private until then.
        """
        target = Path(self.root, name)
        draft = (target.parent if self.is_local else Path(tempfile.gettempdir())) / _draft_name()
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            if not self.is_local or target.is_file():
                draft.touch(mode=0o600)
            yield draft
            if self.is_local:
                _move_into_place(draft, target, exclusive)
            else:
                with self._explained("write", name, OSError):
                    mode = "create" if exclusive else "overwrite"
                    self._request(self.fs.put_file, str(draft), self.url(name), mode=mode)
        except OSError as error:
            # A bucket reports a lost race as a failed precondition.
            if exclusive and (isinstance(error, FileExistsError) or not self.is_local) and self.exists(name):
                raise FileExistsError(self.url(name)) from None
            raise self._failure("write", name, error) from None
        finally:
            _remove_local(draft)

    def set_aside(self, name: str) -> str:
        """Renames a file that may matter to the user, to a name that nothing has. Returns that name."""
        path = PurePosixPath(name)
        names = (str(path.with_stem(f"{path.stem}.kept-{number}")) for number in count(1))
        free = next(other for other in names if not self.exists(other))
        with self._explained("move", name):
            if self.is_local:
                Path(self.root, name).rename(Path(self.root, free))
            else:
                self.fs.cp_file(self.url(name), self.url(free))
                self.fs.rm_file(self.url(name))
        return free

    def remove(self, name: str) -> None:
        with self._explained("remove", name), suppress(FileNotFoundError):
            self._request(self.fs.rm_file, self.url(name))

    def sweep(self, name: str = "") -> None:
        """Remove what a killed writer left half done in this folder. Only for the folder's sole writer."""
        for draft in (Path(self.root, name) if self.is_local else Path(tempfile.gettempdir())).glob(
            f"{PARTIAL}*"
        ):
            with suppress(OSError):
                if _DRAFT.fullmatch(draft.name) and (
                    self.is_local or draft.stat().st_mtime < time.time() - ABANDONED_SECONDS
                ):
                    _remove_local(draft)
        if "s3" in self.fs.protocol:
            with suppress(Exception):  # The keys may not allow it, and the work does not depend on it.
                self._abort_uploads(name)

    def _abort_uploads(self, name: str) -> None:
        """The pieces of a large file that was never completed are in no listing, but are billed."""
        bucket, _, prefix = f"{self.root}/{name}".rstrip("/").partition("/")
        found = self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/".lstrip("/"))
        for upload in found.get("Uploads", []):
            if upload["Key"].endswith((".safetensors", ".resume")):  # Any other may be the user's.
                self.fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def _is_broken_link(error: BaseException | None) -> bool:
    return error is not None and (
        any(kind.__name__ in _BROKEN_LINK for kind in type(error).__mro__) or _is_broken_link(error.__cause__)
    )


def _draft_name() -> str:
    return f"{PARTIAL}{uuid.uuid4().hex}"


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
    else:
        _keep_permissions(target, draft)
        draft.replace(target)


def _keep_permissions(old: Path, new: Path) -> None:
    try:
        before = old.stat()
    except FileNotFoundError:
        return
    mode = stat.S_IMODE(before.st_mode)
    if new.stat().st_gid != before.st_gid:
        try:
            os.chown(new, -1, before.st_gid)
        except OSError:  # Another group must not gain this one's rights.
            mode &= ~stat.S_IRWXG
    with suppress(OSError):  # exFAT and many network mounts have no modes.
        new.chmod(mode)


def _remove_local(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
