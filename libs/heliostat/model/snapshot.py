"""The cluster as Ray saw it at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from heliostat.model.demand import Demand
from heliostat.model.resources import HEAD_RESOURCE, OBJECT_STORE, Resources


class NodeStatus(Enum):
    RUNNING = 1
    DEAD = 2
    IDLE = 3
    DRAINING = 4


WORKING = (NodeStatus.RUNNING, NodeStatus.IDLE)
"""The node takes work."""


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    """Ray's node id in hex."""
    instance_id: str
    """The instance that the node says it runs on, or else its own id."""
    node_type: str
    status: NodeStatus
    total: Resources = field(default_factory=dict)
    available: Resources = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    ip: str = ""
    idle_since_s: float | None = None
    """Set exactly when the status is IDLE."""
    activity: tuple[str, ...] = ()

    @property
    def is_head(self) -> bool:
        return HEAD_RESOURCE in self.total

    @property
    def has_room_in_use(self) -> bool:
        """Objects in its store take no room from tasks."""
        return any(
            self.available.get(name, 0) < units
            for name, units in self.total.items()
            if name != OBJECT_STORE
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    cluster_id: str
    time_s: float
    """When the content was last confirmed to be true."""
    nodes: tuple[Node, ...] = ()
    demand: Demand = field(default_factory=Demand)
    stale: bool = False
    _indexed: list[tuple[tuple[Node, ...], Mapping[str, Node]]] = field(
        default_factory=list, compare=False, repr=False
    )
    """The last answer of `nodes_by_instance` with its nodes, since `replace` passes it on."""

    def nodes_by_instance(self) -> Mapping[str, Node]:
        """The node that speaks for each instance: the one that is furthest from gone.

        An instance has several when Ray was restarted on it, or started on it twice.
        """
        for nodes, index in self._indexed:
            if nodes is self.nodes:
                return index
        found: dict[str, Node] = {}
        for node in self.nodes:
            other = found.get(node.instance_id)
            if other is None or _liveliness(node) > _liveliness(other):
                found[node.instance_id] = node
        self._indexed[:] = [(self.nodes, found)]
        return found


_RANKS = (NodeStatus.DEAD, NodeStatus.DRAINING, NodeStatus.IDLE, NodeStatus.RUNNING)


def _liveliness(node: Node) -> tuple[bool, int]:
    return node.is_head, _RANKS.index(node.status)
