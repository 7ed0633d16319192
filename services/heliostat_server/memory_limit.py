"""Has the kernel refuse this process more memory than the sidecar's container can spare.

Under cgroup v2 an OOM kill takes the whole container, which Kubernetes does not restart. With
`RLIMIT_DATA` the allocation fails first, however sudden it is. That limit counts private memory
that is mapped, even if it is never touched, so such mappings are kept small or allowed for.

The limit does not cover what is run with `kubectl exec`. A kubelet with `singleProcessOOMKill`
(Kubernetes 1.32) would spare the supervisor in any case.
"""

import contextlib
import ctypes
import importlib
import os
import re
import resource
from pathlib import Path

from heliostat.observability import out_of_memory
from heliostat_server.numpy_threads import load_numpy
from heliostat_server.sidecar.pod import WORKER_MEMORY_VARIABLE

# The default is 8 MiB, and on a host with many cores gRPC and asyncio can start 50 threads.
THREAD_STACK_BYTES = 2**20
_PTHREAD_ATTR_BYTES = 128
# Large enough that OpenBLAS does not take its short cut for small matrices.
_MATRIX_SIDE = 200


def apply() -> None:
    """Does nothing outside the sidecar. Call it before threads start, after logging is set up."""
    if not (allowed := os.environ.get(WORKER_MEMORY_VARIABLE, "")).isdecimal():
        return
    _shrink_thread_stacks()
    _map_numpys_buffers()
    untouched = max(_status_bytes("VmData") - _status_bytes("RssAnon"), 0)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = int(allowed) + untouched
    if hard == resource.RLIM_INFINITY or limit < hard:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    out_of_memory.make_fatal()


def _shrink_thread_stacks() -> None:
    """Unlike `threading.stack_size`, this covers gRPC's own threads too."""
    with contextlib.suppress(OSError, AttributeError):
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(_PTHREAD_ATTR_BYTES)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(THREAD_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


def _map_numpys_buffers() -> None:
    """OpenBLAS maps 32 MiB when it is loaded and as much at first use. Plans touch little of it."""
    load_numpy()
    square = importlib.import_module("numpy").ones((_MATRIX_SIDE, _MATRIX_SIDE))
    square.dot(square)


def _status_bytes(field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
