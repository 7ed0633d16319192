"""Finds the work on draining nodes for which Serve does not ask for new room by itself."""

from collections.abc import Iterable, Mapping

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.model.resources import Resources, to_fixed, total
from heliostat.model.snapshot import Node
from heliostat_state.gcs.serve.names import is_replica


def use_besides_serve(
    draining: Mapping[bytes, Node], actors: Iterable[ActorTableData]
) -> dict[bytes, Resources]:
    """Read the nodes before the actors. Then a replica that ends in between never hides work."""
    reserved: dict[bytes, list[Resources]] = {node_id: [] for node_id in draining}
    groups = set()
    for actor in filter(is_replica, actors):
        # A successor that waits in the queue of a draining node also has that node's address.
        if actor.address.node_id not in draining or actor.state != actor.ALIVE:
            continue
        if actor.placement_group_id:
            groups.add(actor.placement_group_id.hex())
        else:
            reserved[actor.address.node_id].append(to_fixed(actor.required_resources, actor.name))
    found: dict[bytes, Resources] = {}
    for node_id, node in draining.items():
        # A successor gets a whole new group, so the old one's bundles count on every node.
        serves = total([*reserved[node_id], *_reservations(node, groups)])
        left = {name: units - serves.get(name, 0) for name, units in node.used}
        found[node_id] = {name: units for name, units in left.items() if units > 0}
    return found


def _reservations(node: Node, group_ids: set[str]) -> Iterable[Resources]:
    """A group that reserves CPU on a node gives it as much of the resource `CPU_group_<id>`."""
    for name, units in node.total.items():
        resource, _, group_id = name.rpartition("_group_")
        if group_id in group_ids:
            yield {resource: units}
