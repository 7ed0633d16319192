"""The cluster as Ray saw it at one moment."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain

from heliostat.model.changes import changed_keys
from heliostat.model.demand import Bundle, Demand
from heliostat.model.resources import (
    HEAD_RESOURCE,
    OBJECT_STORE,
    UNIT,
    Resources,
    Shape,
    belongs_to_group,
    size_of,
    total,
)

# Each Serve replica keeps its answer to Serve's controller, about 115 KB, in its node's object
# store, and takes it along when it stops. Much more than that belongs to someone else.
OBJECT_BYTES_PER_REPLICA = 2**20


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

    @property
    def used(self) -> Shape:
        """What work and placement groups reserve, without the resources that Ray adds."""
        free = self.available
        return size_of({name: max(n - free.get(name, 0), 0) for name, n in self.total.items()})

    @property
    def holds_objects(self) -> bool:
        return self.available.get(OBJECT_STORE, 0) < self.total.get(OBJECT_STORE, 0)

    @property
    def holds_only_objects(self) -> bool:
        """It runs nothing, and is busy only because objects in its store are in use."""
        if self.activity:
            return all(OBJECT_STORE in each for each in self.activity)
        return self.holds_objects and not self.has_room_in_use


# A reader that is more updates behind than this compares all nodes.
_KEPT = 8


class NodeList:
    """Ray's nodes, indexed by node id and by instance. `updated` costs only what has changed."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.by_id: dict[str, Node] = {}
        self.by_instance: dict[str, Node] = {}
        """For each instance, the node that is furthest from gone."""
        self._shared: dict[str, tuple[Node, ...]] = {}
        """An instance has several nodes when Ray was restarted on it, or started on it twice."""
        self._updates: tuple[list[str], ...] = ([],)
        """The node ids of the latest updates, oldest first. Each list also stands for a version."""
        for index, node in enumerate(nodes):
            # In a state file, nodes need no id of their own.
            self._put(f"{node.id}/{index}" if node.id in self.by_id else node.id, node)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_id.values())

    def __len__(self) -> int:
        return len(self.by_id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeList) and self.by_id == other.by_id

    def of_instance(self, instance_id: str) -> tuple[Node, ...]:
        node = self.by_instance.get(instance_id)
        return () if node is None else self._shared.get(instance_id, (node,))

    def updated(self, changes: Mapping[str, Node | None]) -> "NodeList":
        """A copy with these nodes by id. None stands for a node that Ray no longer lists."""
        if not changes:
            return self
        copy = NodeList()
        copy.by_id, copy.by_instance = self.by_id.copy(), self.by_instance.copy()
        copy._shared, copy._updates = self._shared.copy(), (*self._updates[-_KEPT:], list(changes))
        for node_id, node in changes.items():
            copy._put(node_id, node)
        return copy

    def changed_since(self, earlier: "NodeList") -> list[str]:
        """The ids of the nodes that are new, changed or gone."""
        for position, update in enumerate(self._updates):
            if update is earlier._updates[-1]:
                return list(dict.fromkeys(chain.from_iterable(self._updates[position + 1 :])))
        return changed_keys(earlier.by_id, self.by_id)

    def instances_changed_since(self, earlier: "NodeList") -> list[str]:
        keys = self.changed_since(earlier)
        nodes = chain(map(earlier.by_id.get, keys), map(self.by_id.get, keys))
        return list({node.instance_id: None for node in nodes if node is not None})

    def _put(self, key: str, node: Node | None) -> None:
        old = self.by_id.get(key)
        others = (
            [] if old is None else [n for n in self.of_instance(old.instance_id) if n is not old]
        )
        if old is not None and (node is None or node.instance_id != old.instance_id):
            self._index(old.instance_id, others)
            old = None
        if node is None:
            self.by_id.pop(key, None)
        else:
            self.by_id[key] = node
            self._index(
                node.instance_id, [*(others if old else self.of_instance(node.instance_id)), node]
            )

    def _index(self, instance_id: str, nodes: list[Node]) -> None:
        self._shared.pop(instance_id, None)
        if len(nodes) > 1:
            nodes.sort(key=_liveliness, reverse=True)
            self._shared[instance_id] = tuple(nodes)
        if nodes:
            self.by_instance[instance_id] = nodes[0]
        else:
            del self.by_instance[instance_id]


@dataclass(frozen=True, slots=True)
class Snapshot:
    cluster_id: str
    time_s: float
    """When the content was last confirmed to be true."""
    nodes: NodeList = field(default_factory=NodeList)
    demand: Demand = field(default_factory=Demand)
    stale: bool = False
    nodes_with_actors: frozenset[str] | None = None
    """By node id: those that hold an actor, an actor's owner or a driver. None if the GCS has not
    been asked, which it is only before a node is drained."""
    nodes_with_owners: frozenset[str] = frozenset()
    """Those of them that hold a driver, or the owner of an actor that is not on the same node.
    While the list is late or fails, these are from the last whole one and from any part since."""
    actor_list_time_s: float = math.inf
    """That list was read after the snapshot with this `time_s`. Minus infinity once it is too
    old to drain any node by."""
    serve_replicas: Mapping[str, tuple[Bundle, ...]] = field(default_factory=dict)
    """By node id, for those of `nodes_with_actors` whose actors Ray Serve would all move to other
    nodes after a drain: what each replica reserves. It is read together with that list."""
    use_besides_serve: Mapping[str, Resources] = field(default_factory=dict)
    """By node id, for draining nodes: the most that is in use by work other than Serve's replicas.
    A node is missing if Serve is not known to move replicas off it."""
    actor_list_is_late: bool = False
    """`nodes_with_actors` has been asked for, and the round did not wait for it, or it failed."""
    actor_list_problem: str = ""
    """Why that list fails, if it does."""
    actor_list_wait_s: float = 0.0
    """How much longer drains wait for a list that fails."""

    def can_be_emptied(self, node: Node) -> bool:
        """Whether all its work is Serve replicas, which a drain moves without a failed request."""
        if node.id not in self.serve_replicas:
            return False
        replicas = self.serve_replicas[node.id]
        reserved = total(dict(each.shape) for each in replicas)
        reserved[OBJECT_STORE] = len(replicas) * OBJECT_BYTES_PER_REPLICA * UNIT
        return not any(map(belongs_to_group, node.total)) and all(
            node.available.get(name, 0) + reserved.get(name, 0) >= units
            for name, units in node.total.items()
        )

    def can_be_closed(self, node: Node) -> bool:
        """Whether it runs only plain tasks, and has nothing in its object store.

        Ray Train and Ray Data take a drain for a pre-emption of their placement groups and actors,
        and a driver dies with its node. `planner/disruption/safe_to_drain_busy.py` asks for more.
        """
        if self.nodes_with_actors is None or node.id in self.nodes_with_actors:
            return False
        return not node.holds_objects and not any(map(belongs_to_group, node.total))


_RANKS = (NodeStatus.DEAD, NodeStatus.DRAINING, NodeStatus.IDLE, NodeStatus.RUNNING)


def _liveliness(node: Node) -> tuple[bool, int, str]:
    return node.is_head, _RANKS.index(node.status), node.id
