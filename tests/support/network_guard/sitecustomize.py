"""Loaded by every Python process that the tests start: it refuses and logs any address off this machine."""

import gc
import ipaddress
import os
import socket
import sys

LOG = os.environ["NETWORK_GUARD_LOG"]


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        with open(LOG, "a") as log:  # noqa: PTH123
            print(host, *sys.orig_argv[1:4], file=log)
        raise OSError(f"the tests allow no contact with {host}")


sys.addaudithook(audit)
# As in core/garbage.py, for Ray's and MLflow's own processes too. Most of them do little but import.
gc.set_threshold(100_000)
