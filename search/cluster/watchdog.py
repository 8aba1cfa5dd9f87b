"""Ends a worker process that has lost the head, before Ray gives its work to another.

Otherwise both would write the same files once the link was back, and on GPUs their weights would differ.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from urllib.parse import urlsplit

import ray

# The last miss comes within 11 s. Ray's head gives up on a node after five checks, 3 s apart.
MISSES = 3
PERIOD_SECONDS = 3
CONNECT_SECONDS = 2


@cache  # Once for each process.
def end_when_cut_off() -> None:
    head = urlsplit(f"//{ray.get_runtime_context().gcs_address}")
    # Resolved now, so that a name server's hiccup is not taken for a lost head.
    address = socket.getaddrinfo(head.hostname, head.port, type=socket.SOCK_STREAM)[0][4][:2]
    threading.Thread(target=watch, args=[address, partial(os._exit, 1)], daemon=True).start()


def watch(address: tuple[str, int], end: Callable[[], None]) -> None:
    """The head's kernel accepts a connection however busy Ray is. A pause of this process is no miss."""
    misses = 0
    while misses < MISSES:
        next_look = time.monotonic() + PERIOD_SECONDS
        try:
            socket.create_connection(address, CONNECT_SECONDS).close()
            misses = 0
        except OSError:
            misses += 1
        if misses < MISSES:
            time.sleep(max(0, next_look - time.monotonic()))
    end()
