"""Find a cluster's instances in the process table."""

import hashlib
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from heliostat.rpc.address import Address
from heliostat_instances.providers.process import children, process_tree
from heliostat_instances.providers.process.process_tag import (
    MARKER_VARIABLE,
    RAYLET_PID_VARIABLE,
    ProcessTag,
)

_ANCHOR_ARGUMENTS = [children.command(program)[1:] for program in ("keeper", "launcher")]

Identity = tuple[int, float]
"""A process id, and a number that differs when that id is used again."""


@dataclass(slots=True)
class Found:
    """The live processes of one instance."""

    marker: ProcessTag
    anchors: list[psutil.Process] = field(default_factory=list)
    """Its keeper and its launcher or raylet. The node is up while any of them is."""
    others: list[psutil.Process] = field(default_factory=list)
    """Agents and workers. They may have ended since they were listed."""


class _Marked(NamedTuple):
    process: psutil.Process
    marker: ProcessTag
    is_anchor: bool


def cluster_key(cluster_name: str, gcs: Address) -> str:
    """What sets this cluster apart from every other whose processes can be seen from here."""
    # From a host, the processes of containers show too, and each has a 127.0.0.1 of its own.
    network = Path("/proc/self/ns/net")
    scope = network.readlink() if gcs.is_loopback and network.is_symlink() else ""
    return hashlib.sha256(f"{cluster_name}\0{gcs}\0{scope}".encode()).hexdigest()[:16]


def shows_marker(process: psutil.Process) -> bool:
    try:
        return MARKER_VARIABLE in process.environ()
    except (psutil.Error, OSError):
        return False


class ProcessTable:
    """Reads each process once, so that a scan costs little more than a listing of ids."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._read: dict[Identity, _Marked | None] = {}
        self._blank: set[Identity] = set()

    def scan(self) -> dict[str, Found]:
        """By instance id. Raises `OSError` if any process could not be told apart."""
        read: dict[Identity, _Marked | None] = {}
        blank = set()
        for identity in _identities():
            if identity in self._read:
                read[identity] = self._read[identity]
                continue
            try:
                read[identity] = self._inspect(identity[0])
            except _BlankError:
                # Kernel threads stay blank. A process that is in mid-exec needs a second look.
                if identity in self._blank:
                    read[identity] = None
                blank.add(identity)
        self._read, self._blank = read, blank
        found: dict[str, Found] = {}
        for process, marker, is_anchor in filter(None, read.values()):
            instance = found.setdefault(marker.instance_id, Found(marker))
            if not is_anchor:
                instance.others.append(process)
            elif process_tree.is_alive(process):
                instance.anchors.append(process)
        return {
            instance_id: instance
            for instance_id, instance in found.items()
            if instance.anchors or any(map(process_tree.is_alive, instance.others))
        }

    def _inspect(self, pid: int) -> _Marked | None:
        try:
            process = psutil.Process(pid)
            if process.uids().real != os.getuid():
                return None
            env = process.environ()
            if not env:
                raise _BlankError
            marker = ProcessTag.decode(env.get(MARKER_VARIABLE, ""))
            if marker is None or marker.cluster_key != self._key:
                return None
            is_anchor = _is_anchor(process)
        except (psutil.Error, ProcessLookupError, FileNotFoundError):
            raise _BlankError from None
        return _Marked(process, marker, is_anchor)


class _BlankError(Exception):
    """Nothing can be read of the process just now."""


def _is_anchor(process: psutil.Process) -> bool:
    # The launcher turns into the raylet, so it is looked for first or it might be missed as both.
    arguments = process.cmdline()
    if arguments[1:4] in _ANCHOR_ARGUMENTS:
        return True
    env = process.environ()
    if not (arguments and env):
        raise _BlankError
    return env.get(RAYLET_PID_VARIABLE) == str(process.pid)


def _identities() -> list[Identity]:
    if sys.platform == "linux":
        # Each process gets a new inode, which comes with the listing at no extra cost.
        with os.scandir("/proc") as entries:
            return [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]
    return [(p.pid, p.info["create_time"]) for p in psutil.process_iter(["create_time"])]
