"""Keeps the cluster away from the machine that runs the tests, and checks that it stayed away."""

import contextlib
import ctypes
import os
from pathlib import Path

PRIVATE_MOUNTS_AND_PROCESSES = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
)
"""Goes before a command. All that the command starts ends with it, or with its caller."""

_CLONE_NEWNET = 0x40000000
_SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
    "net/ipv4/ip_forward",
)
_FOLDERS = (
    *("/etc/cni", "/opt/cni", "/opt/containerd", "/run/containerd"),
    *("/var/lib/cni", "/var/lib/containers", "/var/lib/kubelet", "/var/log/pods"),
)
_OWN_NETWORK = Path("/proc/thread-self/ns/net")
_libc = ctypes.CDLL(None, use_errno=True)


def after(script):
    """Goes before a command, which then runs with the private mounts that `script` makes."""
    return (*PRIVATE_MOUNTS_AND_PROCESSES, "sh", "-ec", f'{script}\n"$@"', "sh")


@contextlib.contextmanager
def private_network():
    """Moves this thread, and the threads and processes that it starts, to an empty network."""
    with _OWN_NETWORK.open() as before:
        _call(_libc.unshare, _CLONE_NEWNET)
        try:
            yield
        finally:
            _call(_libc.setns, before.fileno(), _CLONE_NEWNET)


def traces(folder):
    """What the builds and the node would change if they got out. `folder` is the node's."""
    mounts = Path("/proc/self/mounts").read_text().splitlines()
    cgroups = Path("/sys/fs/cgroup")
    return {
        "sysctls": {name: Path("/proc/sys", name).read_text() for name in _SYSCTLS},
        "mounts": [
            m for m in mounts if any(p in m for p in (str(folder), "/run/netns", *_FOLDERS))
        ],
        "folders": [place for place in _FOLDERS if Path(place).exists()],
        "cgroups": [p for name in ("kube*", "k8s*") for p in cgroups.glob(f"*/{name}")]
        + [p for name in ("kube*", "k8s*") for p in cgroups.glob(name)],
    }


def process_namespace(pid):
    """Of the children of `pid`."""
    return str(Path(f"/proc/{pid}/ns/pid_for_children").readlink())


def processes_in(namespace):
    """Those of a namespace inside it are gone before its first process is."""
    found = []
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            alive = "\nState:\tZ" not in (link.parents[1] / "status").read_text()
            if alive and str(link.readlink()) == namespace:
                found.append(link.parts[2])
    return found


def _call(function, *arguments):
    if function(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
