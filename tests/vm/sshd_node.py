"""In place of `ray start`, which refuses to run offline: `sshd_node.py GCS_ADDRESS IP CPUS`.

Like it, this returns once the node has joined, and leaves the raylet running.
"""

import sys

from ray._private import accelerators
from ray._private.node import Node
from ray._private.parameter import RayParams


def main(gcs_address, ip, cpus):
    # Looking for TPUs would ask a metadata server.
    accelerators.get_all_accelerator_resource_names = set
    params = RayParams(
        gcs_address=gcs_address,
        node_ip_address=ip,
        num_cpus=int(cpus),
        num_gpus=0,
        object_store_memory=80 * 2**20,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    Node(params, head=False, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
