"""Keeps Python's cycle collector off the libraries' objects, in processes that are ours alone.

Importing torch, pandas and MLflow makes a million objects that never die. By default the collector walks
them again and again during the imports, which takes over a second.
"""

import gc
from functools import cache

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
