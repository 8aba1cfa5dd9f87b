"""Open a user's file, wherever it is and however it is compressed, and say plainly when that fails."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO
from urllib.parse import urlsplit

import fsspec
from fsspec.utils import infer_compression

from tunesemble.core.errors import InputError, nearest

# What the decompressors and the Parquet reader raise on a damaged file.
_DAMAGED = (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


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
            path = _existing(Path(source).expanduser())
            compression = infer_compression(source)
        try:
            yield stack.enter_context(fsspec.filesystem("file").open(str(path), compression=compression))
        except InputError:
            raise
        except _DAMAGED as error:
            raise InputError(f"{source}: cannot be read: {error}") from None


def _existing(path: Path) -> Path:
    if path.is_dir():
        raise InputError(f"{path}: this is a folder, not a file")
    if not path.exists():
        hint = nearest(path.name, (other.name for other in path.parent.glob("*")))
        raise InputError(f"{path}: no such file. {hint if hint.startswith('Did') else ''}".strip())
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
