"""Keeps Python's cycle collector off the libraries' objects, in processes that are ours alone.

Importing torch, pandas and MLflow makes a million objects that never die. By default the collector walks
them again and again during the imports, and several times more at exit, which takes seconds in all.
"""

import atexit
import gc
from functools import cache

# New objects between two collections; Python's default is 2,000.
THRESHOLD = 100_000


def collect_rarely() -> None:
    """To be called before the heavy imports."""
    gc.set_threshold(THRESHOLD)
    atexit.register(gc.freeze)


@cache  # Only once: what a later call froze could be a model.
def freeze_imports() -> None:
    """Later collections skip every object that exists now."""
    gc.freeze()
