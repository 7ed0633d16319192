"""The child process of `LocalHead`: start a Ray head, and clear it away when the parent goes.

It writes one line to standard output once the head is up, and another if the GCS or the raylet
ends. Its standard input is a pipe that the parent never writes to, so it closes when the parent
ends, however that happens.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from heliostat_instances.providers.process import children, launcher, process_tree

PARENT_CHECK_S = 1.0
RAY_CHECK_S = 0.5
_VITAL = {"gcs_server": "GCS", "raylet": "raylet"}


def start_head(settings: dict[str, Any]) -> Any:
    from ray._private import accelerators, services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # The head offers only what it declares, and finding a TPU would make Ray ask a metadata server.
    accelerators.get_all_accelerator_resource_names = set
    # Even with the dashboard off, Ray would start its process, to gather usage statistics.
    Node.start_api_server = lambda *_, **__: None
    resources = settings["resources"]
    sizes = launcher.real_sizes(resources)
    if not resources:
        sizes["num_cpus"] = settings["num_cpus"]
    else:
        # Ray's own parameters take no fractions.
        popen = services.ConsolePopen
        services.ConsolePopen = lambda command, **options: popen(
            launcher.with_resources(command, resources), **options
        )
    params = RayParams(
        node_ip_address=settings["host"],
        gcs_server_port=settings["port"],
        temp_dir=f"{settings['folder']}/ray",
        **sizes,
        labels=settings["labels"] or None,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        no_monitor=not settings["autoscaling_config"],
        autoscaling_config=settings["autoscaling_config"],
    )
    # The reaper option ends Ray's processes should this one be killed outright.
    return Node(params, head=True, shutdown_at_exit=False, spawn_reaper=True)


def wait_for_failure(node: Any) -> str:
    """Which of the processes that make a head has ended, and why."""
    while True:
        time.sleep(RAY_CHECK_S)
        for program, name in _VITAL.items():
            returncode = node.all_processes[program][0].process.poll()
            if returncode is None:
                continue
            outcome = f"its {name} {children.describe_exit(returncode)}"
            # What a log says just before an outside signal is not the cause.
            if returncode not in (0, -signal.SIGKILL, -signal.SIGTERM):
                # Ray's logs are about to be deleted, so the cause is copied to this process's.
                path = Path(node.get_logs_dir_path(), f"{program}.err")
                with contextlib.suppress(OSError), path.open("rb") as log:
                    print(f"{outcome}: {children.last_complaint(log.fileno())}", file=sys.stderr)
            return outcome


def clear_away(folder: str, code: int) -> NoReturn:
    process_tree.kill_own_tree()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(code)


def watch_parent(parent_pid: int, folder: str) -> None:
    # A fork of the parent may hold the pipe open, so the parent's id is checked as well.
    while os.getppid() == parent_pid and not select.select([0], [], [], PARENT_CHECK_S)[0]:
        pass
    clear_away(folder, 0)


def main() -> None:
    settings = json.loads(sys.argv[1])
    folder = settings["folder"]
    ready_fd = os.dup(1)
    os.dup2(2, 1)
    for name in [name for name in os.environ if name.startswith("HELIOSTAT_")]:
        del os.environ[name]
    process_tree.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: clear_away(folder, 0))
    watcher = threading.Thread(target=watch_parent, args=(os.getppid(), folder), daemon=True)
    watcher.start()
    try:
        node = start_head(settings)
        os.write(ready_fd, b"ready\n")
    except Exception:
        traceback.print_exc()
        clear_away(folder, 1)
    with contextlib.suppress(OSError):
        os.write(ready_fd, f"{wait_for_failure(node)}\n".encode())
    watcher.join()


if __name__ == "__main__":
    main()
