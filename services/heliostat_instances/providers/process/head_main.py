"""The child process of `LocalHead`: start a Ray head, and clear it away when the parent goes.

It writes one line to standard output once the head is up. Its standard input is a pipe that the
parent never writes to, so it closes when the parent ends, however that happens.
"""

import json
import os
import select
import shutil
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from heliostat_instances.providers.process import tree

OBJECT_STORE_BYTES = 256 * 2**20
PARENT_CHECK_S = 1.0


def start_head(settings: dict[str, Any]) -> object:
    from ray._private import accelerators
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # The head offers no accelerators, and finding a TPU would make Ray ask a metadata server.
    accelerators.get_all_accelerator_resource_names = set
    # Even with the dashboard off, Ray would start its process, to gather usage statistics.
    Node.start_api_server = lambda *_, **__: None
    params = RayParams(
        node_ip_address=settings["host"],
        gcs_server_port=settings["port"],
        temp_dir=f"{settings['folder']}/ray",
        num_cpus=settings["num_cpus"],
        num_gpus=0,
        object_store_memory=OBJECT_STORE_BYTES,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        no_monitor=not settings["autoscaling_config"],
        autoscaling_config=settings["autoscaling_config"],
    )
    # The reaper option ends Ray's processes should this one be killed outright.
    return Node(params, head=True, shutdown_at_exit=False, spawn_reaper=True)


def clear_away(folder: str, code: int) -> NoReturn:
    tree.kill_own_tree()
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
    tree.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: clear_away(folder, 0))
    watcher = threading.Thread(target=watch_parent, args=(os.getppid(), folder), daemon=True)
    watcher.start()
    try:
        _node = start_head(settings)
        os.write(ready_fd, b"ready\n")
    except Exception:
        traceback.print_exc()
        clear_away(folder, 1)
    watcher.join()


if __name__ == "__main__":
    main()
