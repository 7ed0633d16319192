"""Stops counting on room that Ray does not use for pending work.

Ray reports a node's free GPU as one sum, and some scheduling rules not at all. So work can fit on
paper and still wait. When a plan has put it on live nodes for `fit_patience_s` and none of it has
started, the nodes that are partly used at that moment no longer count as room for it.

Empty nodes always count: work that does not land on one would not land on another. If the work
waits as long again beside the node that was bought for it, no node is avoided any more, so that the
new one can leave. Nodes are avoided again only after some of the work has started.

For example, Ray 2.60 can keep a 0.6-GPU actor queued on a node with 0.4 free on each device, and
not move it to an empty node.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from heliostat.model.demand import Demand, DemandKey
from heliostat.model.plan import DemandKind, Plan, Unmet
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.planner.explain.sentences import describe_gang

_NOT_SCHEDULED = Reason(
    Code.NOT_SCHEDULED,
    "Ray did not schedule this work even on a new node, so no more are launched; check whether it "
    "is pinned to a busy node, or needs a GPU fraction that no single GPU has free",
)


@dataclass(frozen=True, slots=True)
class PendingWatch:
    due_s: float
    pending: int


@dataclass(frozen=True, slots=True)
class AvoidedNodes:
    instance_ids: frozenset[str]
    """Empty once a new node has not helped either."""
    pending: int


@dataclass(frozen=True, slots=True)
class Unschedulable:
    watches: Mapping[DemandKey, PendingWatch] = field(default_factory=dict)
    avoided_nodes: Mapping[DemandKey, AvoidedNodes] = field(default_factory=dict)

    @property
    def due_s(self) -> float | None:
        return min((each.due_s for each in self.watches.values()), default=None)

    def avoided(self) -> dict[DemandKey, frozenset[str]]:
        return {key: avoided.instance_ids for key, avoided in self.avoided_nodes.items()}


def before_plan(memory: Unschedulable, snapshot: Snapshot, now_s: float) -> Unschedulable:
    """Forget what is no longer pending, and avoid busy nodes for what has waited too long."""
    if not memory.watches and not memory.avoided_nodes:
        return memory
    pending = snapshot.demand.pending()
    avoided_nodes = {key: avoided for key, avoided in memory.avoided_nodes.items() if pending[key]}
    watches = {k: s for k, s in memory.watches.items() if pending[k] >= s.pending}
    if due := [key for key, watch in watches.items() if now_s >= watch.due_s]:
        used = frozenset(node.instance_id for node in snapshot.nodes if _is_partly_used(node))
        for key in due:
            del watches[key]
            has_not_helped = key in avoided_nodes and pending[key] >= avoided_nodes[key].pending
            avoided_nodes[key] = AvoidedNodes(frozenset() if has_not_helped else used, pending[key])
    return Unschedulable(watches, avoided_nodes)


def after_plan(
    memory: Unschedulable, snapshot: Snapshot, plan: Plan, due_s: float, growing: Set[str]
) -> Unschedulable:
    """Begin to watch the demand that `plan` expects Ray to start at once.

    That leaves out what is to run on the nodes that are `growing` in place.
    """
    if not plan.placements:
        return Unschedulable({}, memory.avoided_nodes)
    demand = snapshot.demand
    on_live: set[DemandKey] = set()
    on_used: set[DemandKey] = set()
    waiting_for_nodes: set[DemandKey] = set()
    for placement in plan.placements:
        gangs: list[DemandKey] = [demand.gangs[index].id for index, _ in placement.gang_bundles]
        node = snapshot.nodes.by_instance.get(placement.instance_id or "")
        if node is None or node.status is NodeStatus.DEAD:
            waiting_for_nodes.update(gangs)
            continue
        keys = gangs + [demand.requests[index].bundle for index, _ in placement.requests]
        if node.instance_id in growing:
            waiting_for_nodes.update(keys)
        on_live.update(keys)
        on_used.update(keys if _is_partly_used(node) else ())
    pending = demand.pending()

    def needs_watching(key: DemandKey) -> bool:
        avoided = memory.avoided_nodes.get(key)
        if avoided is None or pending[key] < avoided.pending:
            return key in on_used
        return bool(avoided.instance_ids)

    watches = {
        key: PendingWatch(memory.watches.get(key, PendingWatch(due_s, 0)).due_s, pending[key])
        for key in filter(needs_watching, on_live - waiting_for_nodes)
    }
    return Unschedulable(watches, memory.avoided_nodes)


def given_up(memory: Unschedulable, demand: Demand) -> Iterator[Unmet]:
    """The demand that a new node did not help, and of which nothing has started since."""
    pending = demand.pending() if memory.avoided_nodes else Counter()
    stuck = {
        k for k, d in memory.avoided_nodes.items() if not d.instance_ids and pending[k] >= d.pending
    }
    for index, (bundle, copies) in enumerate(demand.requests if stuck else ()):
        if copies and bundle in stuck:
            yield Unmet(DemandKind.REQUEST, index, copies, str(bundle), _NOT_SCHEDULED, False)
    for index, gang in enumerate(demand.gangs if stuck else ()):
        if gang.id in stuck:
            yield Unmet(DemandKind.GANG, index, 1, describe_gang(gang), _NOT_SCHEDULED, False)


def _is_partly_used(node: Node) -> bool:
    return node.status is NodeStatus.RUNNING and node.has_room_in_use
