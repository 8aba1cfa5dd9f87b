"""Ending what we started."""

from contextlib import suppress

import psutil


def end_descendants(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for descendant in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
