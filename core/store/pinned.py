"""Files that stay readable as they were when opened, though a later export replaces or removes them."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from tunesemble.core.store.storage import Storage


class PinnedStorage(Storage):
    """Each file is mapped, which takes no memory, time or file descriptor until it is read.

    A bucket's files can only be pinned by downloading them.
    """

    def __init__(self, location: str, names: Iterable[str]) -> None:
        super().__init__(location)
        self._pinned: dict[str, tuple[os.stat_result, pa.Buffer]] = {}
        for name in names:
            with suppress(FileNotFoundError), self._reading(name):  # Whoever reads it reports it.
                if self.is_local:
                    self._pinned[name] = _mapped(self.url(name))
                else:
                    with tempfile.TemporaryDirectory() as scratch:
                        self.download(name, Path(scratch, "copy"))
                        self._pinned[name] = _mapped(f"{scratch}/copy")

    def __reduce__(self) -> tuple:
        return PinnedStorage, (self.url(), list(self._pinned))

    def read(self, name: str) -> bytes:
        if name not in self._pinned:
            return super().read(name)
        identity, content = self._pinned[name]
        if self.is_local:
            # A file that is still in place may have been cut short, and then its mapping would crash us.
            with suppress(OSError), Path(self.url(name)).open("rb") as file:
                if os.path.samestat(os.fstat(file.fileno()), identity):
                    return file.read()
        return content.to_pybytes()


def _mapped(path: str) -> tuple[os.stat_result, pa.Buffer]:
    # Unlike the standard library's before 3.13, Arrow's mapping outlives the file's descriptor.
    with pa.memory_map(path) as file:
        return os.fstat(file.fileno()), file.read_buffer()
