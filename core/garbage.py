"""Keeps Python's cycle collector off the libraries' objects, in processes that are ours alone.

Importing torch, pandas and MLflow makes a million objects that never die. By default the collector walks
them again and again during the imports, which takes over a second.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from tunesemble.core.registry import PLUGIN_MODULE

# New objects between two collections; Python's default is 2,000.
THRESHOLD = 100_000


def collect_rarely() -> None:
    """To be called before the heavy imports."""
    gc.set_threshold(THRESHOLD)


@cache  # Only once: what a later call froze could be a model.
def freeze_imports() -> None:
    """Later collections skip every object that exists now.

    Only for a process that ends by being killed: at an orderly exit, Triton reports them as leaks.
    """
    gc.freeze()


@contextmanager
def quick_exit() -> Iterator[None]:
    """After a `sys.exit` inside, threads and exit handlers finish as usual, but those objects are not freed.

    Freeing them one by one takes two seconds. A plugin may count on it, as for a file that it left open.
    """
    status = None

    def end() -> None:
        with suppress(OSError):  # Python reports output that could not be written.
            if isinstance(status, int) and not any(name.startswith(PLUGIN_MODULE) for name in [*sys.modules]):
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(status)

    atexit.register(end)  # The first handler runs last.
    try:
        yield
    except SystemExit as ending:
        status = ending.code or 0
        raise
