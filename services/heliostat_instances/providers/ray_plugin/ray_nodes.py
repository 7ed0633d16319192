"""What Ray's latest snapshot says of each machine. Threads read it too."""

import math
import time
from collections.abc import Mapping

from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat_instances.providers.ray_plugin.cloud import CloudMachine

# The loop observes at least every ten seconds.
TRUSTED_S = 15.0


class RayNodes:
    def __init__(self) -> None:
        self.cluster_id = ""
        self.head_ip = ""
        self.live: Mapping[str, Node] = {}
        """By machine."""
        self._taken_at = -math.inf
        self._unlisted_since: Mapping[str, float] = {}

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._taken_at + TRUSTED_S

    def is_live(self, machine: CloudMachine) -> bool:
        return machine.id in self.live

    def may_hold_work(self, machine: CloudMachine) -> bool:
        return not self.is_fresh or self.is_live(machine)

    def unlisted_since(self, machine: CloudMachine) -> float:
        """Since when Ray has listed no node for it, live or dead."""
        return self._unlisted_since.get(machine.id, math.inf)

    def update_from(self, snapshot: Snapshot | None, machines: Mapping[str, CloudMachine]) -> None:
        if snapshot is None or snapshot.stale:
            self._taken_at, self._unlisted_since = -math.inf, {}
            return
        now, named = time.monotonic(), snapshot.nodes.by_instance
        alive = [node for node in snapshot.nodes if node.status is not NodeStatus.DEAD]
        nameless = {node.ip: node for node in alive if node.instance_id not in machines and node.ip}
        live, unlisted = {}, {}
        for machine in machines.values():
            node = named.get(machine.id)
            if node is None or node.status is NodeStatus.DEAD:
                node = nameless.get(machine.ip, node)
            if node is None:
                unlisted[machine.id] = self._unlisted_since.get(machine.id, now)
            elif node.status is not NodeStatus.DEAD:
                live[machine.id] = node
        self.head_ip = next((node.ip for node in alive if node.is_head), "")
        self.cluster_id, self.live = snapshot.cluster_id, live
        self._unlisted_since, self._taken_at = unlisted, now
