"""Stop believing that demand fits when Ray keeps leaving it pending.

Ray reports a node's free GPU as one sum, and some scheduling rules not at all. So work can fit on
paper and still wait. When a plan has put it on live nodes for `fit_patience_s` and none of it has
started, the nodes that are partly used at that moment no longer count as room for it.

Empty nodes always count: work that does not land on one would not land on another. And a doubt is
widened only after some of the work has started. Both keep a doubt from buying without end.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.demand import Demand
from heliostat.model.plan import Plan
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.planner.workload import DemandKey


@dataclass(frozen=True, slots=True)
class Suspicion:
    due_s: float
    pending: int


@dataclass(frozen=True, slots=True)
class Doubt:
    instance_ids: frozenset[str]
    pending: int


@dataclass(frozen=True, slots=True)
class Beliefs:
    suspicions: Mapping[DemandKey, Suspicion] = field(default_factory=dict)
    doubts: Mapping[DemandKey, Doubt] = field(default_factory=dict)

    @property
    def due_s(self) -> float | None:
        return min((each.due_s for each in self.suspicions.values()), default=None)

    def avoided(self) -> dict[DemandKey, frozenset[str]]:
        return {key: doubt.instance_ids for key, doubt in self.doubts.items()}


def before_plan(beliefs: Beliefs, snapshot: Snapshot, now_s: float) -> Beliefs:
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
            doubts[key] = Doubt(used, pending[key])
    return Beliefs(suspicions, doubts)


def after_plan(beliefs: Beliefs, snapshot: Snapshot, plan: Plan, due_s: float) -> Beliefs:
    """Begin to suspect the demand that `plan` expects Ray to start at once, on a used node."""
    if not plan.placements:
        return Beliefs({}, beliefs.doubts)
    demand = snapshot.demand
    live = {node.instance_id: node for node in snapshot.nodes if node.status is not NodeStatus.DEAD}
    expected: set[DemandKey] = set()
    waiting_for_nodes: set[DemandKey] = set()
    for placement in plan.placements:
        gangs = (demand.gangs[index].id for index, _ in placement.gang_bundles)
        node = live.get(placement.instance_id or "")
        if node is None:
            waiting_for_nodes.update(gangs)
        elif _is_partly_used(node):
            expected.update(
                gangs, (demand.requests[index].bundle for index, _ in placement.requests)
            )
    pending = _pending(demand)
    suspicions = {
        key: Suspicion(beliefs.suspicions.get(key, Suspicion(due_s, 0)).due_s, pending[key])
        for key in expected - waiting_for_nodes
        if key not in beliefs.doubts or pending[key] < beliefs.doubts[key].pending
    }
    return Beliefs(suspicions, beliefs.doubts)


def _pending(demand: Demand) -> Counter[DemandKey]:
    pending: Counter[DemandKey] = Counter(gang.id for gang in demand.gangs)
    for bundle, copies in demand.requests:
        pending[bundle] += copies
    return pending


def _is_partly_used(node: Node) -> bool:
    """Objects in a node's store take no room from tasks."""
    return node.status is NodeStatus.RUNNING and any(
        node.available.get(name, 0) < units
        for name, units in node.total.items()
        if name != "object_store_memory"
    )
