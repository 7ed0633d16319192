"""What can be learned about the pod from inside it, without sending anything."""

import contextlib
import errno
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

from heliostat.errors import RefusedError
from heliostat.observability.ray_logs import ray_folder

LOOPBACK = "127.0.0.1"
# How `launch` tells `heliostat run` the bytes that it may use.
WORKER_MEMORY_VARIABLE = "HELIOSTAT_WORKER_MEMORY_BYTES"


def own_ip() -> str:
    """The address from which the API server is reached, which in a pod is the pod's."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST", "").strip("[]")
    if host in ("", "localhost"):
        return LOOPBACK
    try:
        version = ipaddress.ip_address(host).version
    except ValueError:
        # Some clouds give a name. The kubelet lists the pod's own name in /etc/hosts.
        return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    with socket.socket(socket.AF_INET if version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as s:
        # Connecting a datagram socket only looks the route up.
        s.connect((host, 443))
        return str(s.getsockname()[0])


def state_folder(namespace: str, name: str) -> Path:
    """A folder that lasts as long as the container, whatever its user and root file system."""
    parents = [ray_folder(), Path(os.environ.get("TMPDIR") or "/tmp"), Path("/dev/shm")]
    for parent in parents:
        folder = parent / f"heliostat_{namespace}_{name}"[:255]
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            # A full disk is waited for. Another folder would lack what is stored in this one.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                continue
        return folder
    raise RefusedError(
        f"none of {', '.join(map(str, parents))} can be written; mount a volume and name it in "
        "HELIOSTAT_STATE_DIR"
    )


def memory_limit_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The container's limit under cgroup v2. Under v1 the kernel spares the entry process."""
    folders = [cgroup]
    # A privileged container sees the host's whole tree, in which its own cgroup is further down.
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        folders += [cgroup / line.removeprefix("0::/") for line in lines if line.startswith("0::/")]
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            return int((folder / "memory.max").read_text())
    return None
