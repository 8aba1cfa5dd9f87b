"""Open a user's file, wherever it is and however it is compressed, and say plainly when that fails."""

import glob
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, cast
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import infer_compression

from tunesemble.core.errors import InputError, nearest

# What the decompressors and the Parquet reader raise on a damaged file.
_DAMAGED = (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_NOTES = re.compile(r"(read_?me|licen[cs]e|copying|citation)(\.(txt|md|rst|cff))?", re.IGNORECASE)


@contextmanager
def open_bytes(source: str) -> Iterator[BinaryIO]:
    """A seekable, decompressed stream. Faults met while it is read become InputError too."""
    with ExitStack() as stack:
        if "://" in source:
            # Readers seek, which not every server allows, so they work on a copy.
            path = Path(stack.enter_context(TemporaryDirectory())) / "download"
            _download(source, path)
            compression = infer_compression(urlsplit(source).path)
        else:
            path = _existing(Path(os.path.expanduser(source)))  # noqa: PTH111 - Path raises for ~x.
            compression = infer_compression(source)
        try:
            if compression == "zip":
                yield stack.enter_context(_only_member(stack.enter_context(zipfile.ZipFile(path)), source))
            else:
                yield stack.enter_context(fsspec.filesystem("file").open(str(path), compression=compression))
        except InputError:
            raise
        except _DAMAGED as error:
            raise InputError(f"{source}: cannot be read: {error}") from None


def _only_member(archive: zipfile.ZipFile, source: str) -> BinaryIO:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.", name)]
    names = [name for name in names if not _NOTES.fullmatch(Path(name).name)] or names
    if len(names) != 1:
        raise InputError(
            f"{source} holds {len(names)} files, not one: {names[:10]}. Unpack it, and name the one to read."
        )
    try:
        return cast(BinaryIO, archive.open(names[0]))
    except RuntimeError as error:  # A password, or a method that Python lacks.
        raise InputError(f"{source}: cannot be read: {error}") from None


def _existing(path: Path) -> Path:
    if os.path.isdir(path):  # noqa: PTH112 - Path raises for a name that is too long.
        raise InputError(f"{path}: this is a folder, not a file")
    if not os.path.exists(path):  # noqa: PTH110
        hint = nearest(path.name, glob.glob("*", root_dir=path.parent))  # noqa: PTH207
        raise InputError(f"{path!s:.300}: no such file. {hint if hint.startswith('Did') else ''}".strip())
    return path


def _download(url: str, target: Path) -> None:
    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.get_file(path, str(target))
    except FileNotFoundError:
        raise InputError(f"{url}: no such file") from None
    except Exception as error:  # each protocol's client has exceptions of its own
        raise InputError(f"{url}: cannot be fetched: {error}") from None
    if not target.is_file():
        raise InputError(f"{url}: this is a folder, not a file")
