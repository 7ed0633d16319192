"""Turn a node type into a running keeper."""

import json
import os
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import psutil

from heliostat.disk import disk_is_full
from heliostat.errors import InvalidInputError
from heliostat.files import open_private_log
from heliostat.model.resources import HEAD_RESOURCE, UNIT, to_floats, total
from heliostat.model.spec import NodeType
from heliostat.rpc.address import Address
from heliostat_instances.providers.process import children, node_files, process_scan
from heliostat_instances.providers.process.process_tag import (
    MARKER_VARIABLE,
    RAYLET_PID_VARIABLE,
    ProcessTag,
)

VISIBLE_TIMEOUT_S = 5.0
# The raylet hands these out device by device, and Ray narrows the variable to a task's share.
_DEVICE_LISTS = {"GPU": "CUDA_VISIBLE_DEVICES", "TPU": "TPU_VISIBLE_CHIPS"}
_FIRST_ABSENT_DEVICE = 1000
# Heliostat's secrets, and whatever describes the node or cluster that Heliostat was started on.
_WITHHELD_PREFIXES = ("HELIOSTAT_", "OTEL_EXPORTER_", "RAY_OVERRIDE_", "RAY_CLOUD_INSTANCE_")
_WITHHELD = {"RAY_NODE_MARKET_TYPE", "RAY_NODE_REGION", "RAY_NODE_ZONE", RAYLET_PID_VARIABLE}


def check_launchable(node_type: NodeType) -> None:
    """Refuse what a raylet would silently get wrong."""
    if node_type.hosts_per_replica != 1:
        raise InvalidInputError("the process provider cannot start multi-host replicas")
    for name, units in _resources(node_type).items():
        if name == HEAD_RESOURCE:
            raise InvalidInputError(f"only the head may have the resource {name}")
        if not name or "," in name:
            raise InvalidInputError(f"Ray cannot take the resource name {name!r}")
        if name in _DEVICE_LISTS and units % UNIT:
            raise InvalidInputError(f"Ray gives a node only whole {name}s, not {units / UNIT:g}")


def _resources(node_type: NodeType) -> dict[str, int]:
    return total([node_type.resources, node_type.first_host_resources])


def device_lists(env: Mapping[str, str], resources: Mapping[str, float]) -> dict[str, str]:
    """The variables of `env` that list devices, made long enough for a node with `resources`."""
    lists = {}
    for name, variable in _DEVICE_LISTS.items():
        if variable in env:
            # Ray looks up each logical device in this list. Ids of devices that do not exist
            # make up its length, without opening up any that the operator has hidden.
            devices = [device for device in env[variable].split(",") if device]
            absent = range(len(devices), int(resources.get(name, 0)))
            lists[variable] = ",".join(devices + [str(_FIRST_ABSENT_DEVICE + n) for n in absent])
    return lists


class Spawner:
    def __init__(
        self, cluster_key: str, gcs: Address, log_dir: Path, env: Mapping[str, str]
    ) -> None:
        self._cluster_key = cluster_key
        self._gcs = gcs
        self._log_dir = log_dir
        self._env = {
            name: value
            for name, value in env.items()
            if not name.startswith(_WITHHELD_PREFIXES) and name not in _WITHHELD
        }

    def start(self, node_type: NodeType, lock_fd: int) -> ProcessTag:
        """Return once the new instance shows in the process table.

        The keeper inherits `lock_fd`. Should this process be killed before then, the lock stays
        held, and so no other provider can count the instances without this one.
        """
        marker = ProcessTag(
            cluster_key=self._cluster_key,
            instance_id=f"node-{secrets.token_hex(5)}",
            node_type=node_type.name,
            create_time_s=time.time(),
            ip=self._node_ip(),
            log_dir=str(self._log_dir),
        )
        resources = to_floats(_resources(node_type))
        settings = {
            "gcs_address": str(self._gcs),
            "gcs_host": self._gcs.host,
            "gcs_port": self._gcs.port,
            "resources": resources,
            "labels": dict(node_type.labels),
        }
        with self._open_log(marker) as log:
            keeper = subprocess.Popen(
                children.command("keeper", json.dumps(settings), str(lock_fd)),
                env=self._environment(marker, resources),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock_fd],
                # Out of reach of Ctrl-C and of a closing terminal.
                start_new_session=True,
            )
        process = psutil.Process(keeper.pid)
        deadline = time.monotonic() + VISIBLE_TIMEOUT_S
        # For a moment after exec, the kernel shows an empty environment.
        while not process_scan.shows_marker(process) and keeper.poll() is None:
            if time.monotonic() > deadline:
                keeper.kill()
            time.sleep(0.001)
        # A thread reaps it even after the provider has closed, and never holds up an exit.
        threading.Thread(target=keeper.wait, name=marker.instance_id, daemon=True).start()
        return marker

    def _open_log(self, marker: ProcessTag) -> IO[bytes]:
        """On a full disk the output is dropped, since a write that fails could end the node."""
        if disk_is_full(self._log_dir):
            return Path(os.devnull).open("a+b")
        self._log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        return open_private_log(node_files.log_path(marker))

    def _node_ip(self) -> str:
        """The address from which this machine reaches the GCS. No packet is sent."""
        family, kind, _, _, target = socket.getaddrinfo(*self._gcs, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)
            return str(route.getsockname()[0])

    def _environment(self, marker: ProcessTag, resources: Mapping[str, float]) -> dict[str, str]:
        env = self._env | children.OFFLINE_SWITCHES
        env[MARKER_VARIABLE] = marker.encode()
        env["RAY_ADDRESS"] = str(self._gcs)
        env["RAY_CLOUD_INSTANCE_ID"] = marker.instance_id
        env["RAY_NODE_TYPE_NAME"] = marker.node_type
        return env | device_lists(env, resources)
