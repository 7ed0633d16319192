"""Let Ray prepare a worker node, then become its raylet.

`ray start` will not do: it refuses fractions, adds the accelerators that it detects, asks a
metadata server about TPUs, and stays resident. So this drives Ray's private `Node` class, and
where that would start the raylet as a child, replaces this process with it instead.
"""

import contextlib
import json
import math
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import tenacity

from heliostat_instances.providers.process import children
from heliostat_instances.providers.process.process_tag import (
    MARKER_VARIABLE,
    RAYLET_PID_VARIABLE,
    ProcessTag,
)

CONNECT_TIMEOUT_S = 10.0
DEFAULT_STORE_BYTES = 256 * 2**20
# Ray refuses a store under 75 MiB, and on macOS one over 2 GiB.
MIN_STORE_BYTES = 80 * 2**20
MAX_STORE_BYTES = 2 * 2**30
NODE_ID_DIGITS = 56


def wait_for_gcs(host: str, port: int) -> None:
    """Fail soon and plainly when nothing listens. Ray itself would retry for minutes."""
    retrying = tenacity.Retrying(
        wait=tenacity.wait_fixed(0.25),
        stop=tenacity.stop_after_delay(CONNECT_TIMEOUT_S),
        reraise=True,
    )
    try:
        retrying(socket.create_connection, (host, port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        print(f"cannot reach the GCS at {host}:{port}: {error}", file=sys.stderr)
        sys.exit(children.NO_GCS)


def check_access(gcs_address: str) -> None:
    """Fail at once on a refused token, which `Node` would retry."""
    # A worker must be in its head's mode, and Ray's default is `token` only from 2.61. So unless
    # the environment says which it is, try without a token and then with one.
    is_stated = "RAY_AUTH_MODE" in os.environ
    os.environ.setdefault("RAY_AUTH_MODE", "disabled")
    import ray

    try:
        ray._raylet.GcsClient(address=gcs_address)
    except getattr(ray.exceptions, "AuthenticationError", ()):
        if is_stated:
            traceback.print_exc()
            sys.exit(children.TOKEN_REFUSED)
        os.execve(sys.executable, sys.orig_argv, os.environ | {"RAY_AUTH_MODE": "token"})


def start_node(marker: ProcessTag, settings: dict[str, Any], report_fd: int) -> None:
    from ray._private import accelerators, services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    resources = settings["resources"]
    tag = marker.instance_id.removeprefix("node-")
    accelerators.get_all_accelerator_resource_names = set
    # Nodes share the head's session folder, so that its log monitor forwards their tasks' output.
    # Ray numbers the files there by looking for a free name, which nodes starting together race
    # for. No socket's name is longer than the head's, so that it fits if that does.
    Node._prepare_socket_file = lambda node, _, default_prefix: str(
        Path(node.get_sockets_dir_path(), default_prefix[0] + tag)
    )
    Node._get_log_file_name = lambda node, name, suffix, **_: str(
        Path(node.get_logs_dir_path(), f"{name}.{tag}.{suffix.strip('.')}")
    )
    # Other files there are named by the node id, and the keeper finds them by this prefix.
    node_id = tag + os.urandom(NODE_ID_DIGITS // 2).hex()[len(tag) :]
    services.ConsolePopen = _raylet_runner(services.ConsolePopen, resources, report_fd)
    params = RayParams(
        gcs_address=settings["gcs_address"],
        node_ip_address=marker.ip,
        **real_sizes(resources),
        labels=settings["labels"],
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
        env_vars={"RAY_OVERRIDE_NODE_ID_FOR_TESTING": node_id},
    )
    Node(params, head=False, shutdown_at_exit=False, spawn_reaper=False)


def real_sizes(resources: dict[str, float]) -> dict[str, float | None]:
    """What Ray is to set aside on this machine for a node that declares `resources`."""
    store_bytes = resources.get("object_store_memory", DEFAULT_STORE_BYTES)
    return {
        # Ray starts a worker process ahead of time for each CPU that it is told of here.
        "num_cpus": min(math.ceil(resources.get("CPU", 0)), os.cpu_count() or 1),
        "num_gpus": 0,
        "memory": resources.get("memory"),
        "object_store_memory": int(min(max(store_bytes, MIN_STORE_BYTES), MAX_STORE_BYTES)),
    }


def _raylet_runner(
    popen: Callable[..., object], resources: dict[str, float], report_fd: int
) -> Callable[..., object]:
    def run(command: list[str], **options: Any) -> object:
        if not any(word.startswith("--raylet_socket_name=") for word in command):
            return popen(command, **options)
        flags = dict(word.partition("=")[::2] for word in command)
        os.write(report_fd, flags["--session_dir"].encode())
        _replace_process(raylet_command(command, resources), options["env"])

    return run


def raylet_command(command: list[str], resources: dict[str, float]) -> list[str]:
    """Ray's command with the declared amounts, and with the raylet logging to this node's log."""
    declaring = with_resources(command, resources)
    return [word for word in declaring if word.partition("=")[0] != "--stdout_filepath"]


def with_resources(command: list[str], resources: dict[str, float]) -> list[str]:
    """A raylet's command with the declared amounts. Any other command stays as it is."""
    edited = []
    for word in command:
        flag, _, value = word.partition("=")
        if flag == "--static_resource_list":
            parts = value.split(",")
            amounts = dict(zip(parts[::2], parts[1::2], strict=True)) | resources
            word = f"{flag}=" + ",".join(f"{name},{amount}" for name, amount in amounts.items())
        edited.append(word)
    return edited


def _replace_process(command: list[str], env: dict[str, str]) -> NoReturn:
    for entry in Path("/dev/fd").iterdir():
        if int(entry.name) > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(int(entry.name), False)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # A task that starts a Ray of its own must not give it this node's id.
    del env["RAY_OVERRIDE_NODE_ID_FOR_TESTING"]
    os.execve(command[0], command, env | {RAYLET_PID_VARIABLE: str(os.getpid())})


def main() -> None:
    settings = json.loads(sys.argv[1])
    marker = ProcessTag.decode(os.environ[MARKER_VARIABLE])
    assert marker is not None
    wait_for_gcs(settings["gcs_host"], settings["gcs_port"])
    check_access(settings["gcs_address"])
    start_node(marker, settings, int(sys.argv[2]))


if __name__ == "__main__":
    main()
