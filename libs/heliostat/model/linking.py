"""Finds the instances of nodes that do not name theirs, such as those from Ray's v1 autoscaler."""

from collections import Counter
from dataclasses import replace

from heliostat.model.fleet import Fleet
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import PLUGIN_PROVIDERS, ClusterSpec


def linked(snapshot: Snapshot, spec: ClusterSpec, fleet: Fleet) -> Snapshot:
    """Only on VM clusters, where a machine has an address to itself."""
    if spec.provider_type not in PLUGIN_PROVIDERS or not any(map(_is_nameless, snapshot.nodes)):
        return snapshot
    instances = fleet.instances.values()
    holders = Counter(each.ip for each in instances)
    by_ip = {each.ip: each.id for each in instances if each.ip and holders[each.ip] == 1}
    by_node = {each.node_id: each.id for each in instances}

    def link(node: Node) -> Node:
        if not _is_nameless(node) or node.id in fleet.instances:
            return node
        # Addresses are used again, so a dead node's says nothing about today's machine.
        found = by_node.get(node.id) if node.status is NodeStatus.DEAD else by_ip.get(node.ip)
        return node if found is None else replace(node, instance_id=found)

    return replace(snapshot, nodes=tuple(map(link, snapshot.nodes)))


def _is_nameless(node: Node) -> bool:
    return node.instance_id == node.id
