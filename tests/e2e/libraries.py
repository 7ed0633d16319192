"""A cluster of its own for a test that runs one of Ray's libraries, whose actors are detached."""

import contextlib
import os
from pathlib import Path

from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import Cluster
from tests.support.ports import free_port

_ROOT = str(Path(__file__).parents[2])


@contextlib.contextmanager
def cluster_for(program, folder):
    env = {
        "PYTHONPATH": os.pathsep.join(filter(None, [_ROOT, os.environ.get("PYTHONPATH")])),
        # All nodes have one address, and only the head's proxy is to get requests.
        "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(free_port()),
        # On a busy machine, Serve would kill a proxy that is slow to start.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    }
    with (
        LocalHead(env=env) as head,
        contextlib.closing(Cluster(head, folder, program=program)) as cluster,
    ):
        yield cluster
