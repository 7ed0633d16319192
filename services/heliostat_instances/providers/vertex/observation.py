"""Ray's live nodes as the instances of a cluster's pools."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from heliostat.model.provider import ObservedInstance, Phase
from heliostat.model.resources import Resources, describe, to_shape
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat_instances.providers.vertex.machines import pool_of


@dataclass(frozen=True, slots=True)
class PoolNodes:
    head_pool: str
    head: Node | None
    workers: Mapping[str, list[Node]]
    strangers: list[Node]

    def is_all_idle(self, pool: str, count: int) -> bool:
        """A machine whose node we do not see may hold work, so each of `count` must be seen."""
        nodes = self.workers.get(pool, [])
        return len(nodes) == count and all(node.status is NodeStatus.IDLE for node in nodes)

    def instances(
        self,
        targets: Mapping[str, int],
        released: Collection[str],
        first_seen_s: Mapping[str, float],
    ) -> list[ObservedInstance]:
        """Nodes beyond a target are on their way out, though which of them is not yet known."""

        def instance(node: Node, pool: str, phase: Phase) -> ObservedInstance:
            seen_s = first_seen_s[node.instance_id]
            return ObservedInstance(
                node.instance_id, pool, phase, seen_s, ip=node.ip, is_head=node.is_head
            )

        found = [instance(self.head, self.head_pool, Phase.UP)] if self.head else []
        for pool, nodes in self.workers.items():
            surplus = len(nodes) - targets.get(pool, 0)
            in_order = sorted(nodes, key=lambda node: (node.instance_id not in released, node.id))
            for position, node in enumerate(in_order):
                found.append(
                    instance(node, pool, Phase.DELETING if position < surplus else Phase.UP)
                )
        return found

    def warning(self) -> str | None:
        if not self.strangers:
            return None
        node = self.strangers[0]
        counted = {k: v for k, v in node.total.items() if k in ("CPU", "GPU", "TPU")}
        return (
            f"the node at {node.ip} with {describe(to_shape(counted))} does not match exactly "
            "one pool, so it is left alone; if a pool's nodes are like it, state its `resources`"
        )


def nodes_by_pool(snapshot: Snapshot, head_pool: str, shapes: Mapping[str, Resources]) -> PoolNodes:
    head, workers, strangers = None, defaultdict(list), []
    for node in snapshot.nodes.by_instance.values():
        # A node can be listed a moment before its resources are.
        if node.status is NodeStatus.DEAD or not node.total:
            continue
        if node.is_head:
            head = node
        elif (pool := pool_of(node, shapes)) is None:
            strangers.append(node)
        else:
            workers[pool].append(node)
    return PoolNodes(head_pool, head, dict(workers), strangers)
