"""Stop believing that demand fits when Ray keeps leaving it pending.

Ray reports a node's free GPU as one sum, and some scheduling rules not at all. So work can fit on
paper and still wait. When a plan has put it on live nodes for `fit_patience_s` and none of it has
started, the nodes that are partly used at that moment no longer count as room for it.

Empty nodes always count: work that does not land on one would not land on another. If the work
waits as long again beside the node that was bought for it, the doubt is given up, so that the node
can leave. A doubt is raised again only after some of the work has started.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from heliostat.model.demand import Demand
from heliostat.model.plan import DemandKind, Plan, Unmet
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.planner.demand.items import DemandKey
from heliostat.planner.explain.sentences import describe_gang

_NOT_SCHEDULED = Reason(
    Code.NOT_SCHEDULED,
    "Ray left it pending even beside a new node, so no more are bought; it may be tied to a busy "
    "node, or be queued on one whose free GPU is split over devices",
)


@dataclass(frozen=True, slots=True)
class PendingWatch:
    due_s: float
    pending: int


@dataclass(frozen=True, slots=True)
class AvoidedNodes:
    instance_ids: frozenset[str]
    """Empty once the doubt has been given up."""
    pending: int


@dataclass(frozen=True, slots=True)
class Unschedulable:
    suspicions: Mapping[DemandKey, PendingWatch] = field(default_factory=dict)
    doubts: Mapping[DemandKey, AvoidedNodes] = field(default_factory=dict)

    @property
    def due_s(self) -> float | None:
        return min((each.due_s for each in self.suspicions.values()), default=None)

    def avoided(self) -> dict[DemandKey, frozenset[str]]:
        return {key: doubt.instance_ids for key, doubt in self.doubts.items()}


def before_plan(beliefs: Unschedulable, snapshot: Snapshot, now_s: float) -> Unschedulable:
    """Forget what is no longer pending, and turn suspicions that have run their time to doubts."""
    if not beliefs.suspicions and not beliefs.doubts:
        return beliefs
    pending = _pending(snapshot.demand)
    doubts = {key: doubt for key, doubt in beliefs.doubts.items() if pending[key]}
    suspicions = {k: s for k, s in beliefs.suspicions.items() if pending[k] >= s.pending}
    if due := [key for key, suspicion in suspicions.items() if now_s >= suspicion.due_s]:
        used = frozenset(node.instance_id for node in snapshot.nodes if _is_partly_used(node))
        for key in due:
            del suspicions[key]
            has_not_helped = key in doubts and pending[key] >= doubts[key].pending
            doubts[key] = AvoidedNodes(frozenset() if has_not_helped else used, pending[key])
    return Unschedulable(suspicions, doubts)


def after_plan(
    beliefs: Unschedulable, snapshot: Snapshot, plan: Plan, due_s: float
) -> Unschedulable:
    """Begin to suspect the demand that `plan` expects Ray to start at once."""
    if not plan.placements:
        return Unschedulable({}, beliefs.doubts)
    demand = snapshot.demand
    live = {node.instance_id: node for node in snapshot.nodes if node.status is not NodeStatus.DEAD}
    on_live: set[DemandKey] = set()
    on_used: set[DemandKey] = set()
    waiting_for_nodes: set[DemandKey] = set()
    for placement in plan.placements:
        gangs: list[DemandKey] = [demand.gangs[index].id for index, _ in placement.gang_bundles]
        node = live.get(placement.instance_id or "")
        if node is None:
            waiting_for_nodes.update(gangs)
            continue
        keys = gangs + [demand.requests[index].bundle for index, _ in placement.requests]
        on_live.update(keys)
        on_used.update(keys if _is_partly_used(node) else ())
    pending = _pending(demand)

    def is_suspect(key: DemandKey) -> bool:
        doubt = beliefs.doubts.get(key)
        if doubt is None or pending[key] < doubt.pending:
            return key in on_used
        return bool(doubt.instance_ids)

    suspicions = {
        key: PendingWatch(beliefs.suspicions.get(key, PendingWatch(due_s, 0)).due_s, pending[key])
        for key in filter(is_suspect, on_live - waiting_for_nodes)
    }
    return Unschedulable(suspicions, beliefs.doubts)


def given_up(beliefs: Unschedulable, demand: Demand) -> Iterator[Unmet]:
    """The demand that a new node did not help, and of which nothing has started since."""
    pending = _pending(demand) if beliefs.doubts else Counter()
    stuck = {k for k, d in beliefs.doubts.items() if not d.instance_ids and pending[k] >= d.pending}
    for index, (bundle, copies) in enumerate(demand.requests if stuck else ()):
        if copies and bundle in stuck:
            yield Unmet(DemandKind.REQUEST, index, copies, str(bundle), _NOT_SCHEDULED, False)
    for index, gang in enumerate(demand.gangs if stuck else ()):
        if gang.id in stuck:
            yield Unmet(DemandKind.GANG, index, 1, describe_gang(gang), _NOT_SCHEDULED, False)


def _pending(demand: Demand) -> Counter[DemandKey]:
    pending: Counter[DemandKey] = Counter(gang.id for gang in demand.gangs)
    for bundle, copies in demand.requests:
        pending[bundle] += copies
    return pending


def _is_partly_used(node: Node) -> bool:
    return node.status is NodeStatus.RUNNING and node.has_room_in_use
