"""Loopback ports for the servers that tests start."""

import contextlib
import itertools
import os
import random
import socket

# Above Ray's worker ports and below the system's own, so that nothing takes one by chance while
# its server is down. Each process of a parallel run has its own thousand.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(20_000 + _worker % 12 * 1000 + random.randrange(500))


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def free_port():
    return next(filter(is_free, _ports))


def free_address():
    return f"127.0.0.1:{free_port()}"
