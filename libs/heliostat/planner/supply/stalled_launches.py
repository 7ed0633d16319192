"""Hosts on their way that a plan no longer counts on, and types that it should not launch."""

import math
from collections import defaultdict
from dataclasses import dataclass

from heliostat.model.fleet import AWAITING_A_HOST, Backoff, Instance, InstanceState
from heliostat.model.provider import WaitReason
from heliostat.model.reason import counted, type_named
from heliostat.planner.supply.capacity import Capacity, Replica

# A provider may replace a machine that has failed a moment before we hear of the failure.
_REPLACED_WITHIN_S = 5.0
_QUEUED = AWAITING_A_HOST | {WaitReason.NOT_CREATED}


@dataclass(frozen=True, slots=True)
class StalledLaunches:
    causes: dict[str, str]
    """By node. One stalled host stalls all those of its replica that are on their way."""
    movable: frozenset[str]
    """Those that can be withdrawn, and so stand in the way of no other launch."""
    queued: frozenset[str]
    """Those that wait in someone's queue, and so have a place to keep. They cost nothing yet."""
    backing_off: dict[str, str]
    """By node type: why it is not launched for work that another type fits."""
    blocked: frozenset[str]
    """The types among those that are not launched for any work."""
    recently_failed: dict[str, str]
    """While hosts are stalled: the types whose back-off is over, and that have not worked since."""
    due_s: float
    has_gates: bool = False
    """Some launch is behind a scheduling gate, for however long."""
    gated: frozenset[str] = frozenset()
    """Those that have waited long behind a scheduling gate. That is no failure: other types are
    tried first for their work, but they are never withdrawn and count towards every limit."""
    only_gated: frozenset[str] = frozenset()
    """The types in `backing_off` that are there for no other cause."""

    @property
    def failing(self) -> dict[str, str]:
        return {k: cause for k, cause in self.backing_off.items() if k not in self.only_gated}


def find_stalls(capacity: Capacity, now_s: float) -> StalledLaunches:
    spec, fleet = capacity.spec, capacity.view.fleet
    backoffs = {name: each for name, each in fleet.backoffs.items() if now_s < each.retry_time_s}
    blocked = {name for name, each in backoffs.items() if not each.last_resort}
    due_s = min((each.retry_time_s for each in backoffs.values()), default=math.inf)
    by_replica: dict[tuple[str, str], str] = {}
    overdue: defaultdict[str, list[Instance]] = defaultdict(list)
    broken = set()
    long_gated: dict[tuple[str, str], Instance] = {}
    for instance in (m.instance for m in capacity.coming if m.is_worker and m.instance):
        name = instance.node_type
        if name in blocked and _replaces_a_failure(instance, backoffs[name].fail_time_s):
            broken.add(instance.replica)
            cause = backoffs[name].message
            by_replica[instance.replica] = f"the instance replaces one that failed: {cause}"
        elif now_s < (stall_s := instance.stall_time_s(spec.policy)):
            due_s = min(due_s, stall_s)
        elif instance.is_gated:
            long_gated[instance.replica] = instance
        else:
            overdue[name].append(instance)
            by_replica[instance.replica] = _cause(instance)
            if instance.hindrance not in _QUEUED:
                broken.add(instance.replica)
    backing_off = {
        name: f"{type_named(name)} is backed off after a failed launch: {each.message}"
        for name, each in backoffs.items()
    }
    for name, hosts in overdue.items():
        stuck = counted(len(hosts), "node")
        backing_off[name] = f"{type_named(name)} cannot bring up {stuck}: {_cause(hosts[0])}"
    stalled = (m for m in capacity.coming if m.instance and m.instance.replica in by_replica)
    replicas = {
        hosts[0].instance.replica: hosts
        for hosts in (capacity.replicas_of(stalled) if by_replica else ())
        if hosts[0].instance
    }
    causes = {
        m.id: by_replica[key] for key, hosts in replicas.items() for m in hosts if m.on_the_way
    }
    movable = _movable(capacity, list(replicas.values())) if replicas else frozenset[str]()
    queued = frozenset(
        m.id for key, hosts in replicas.items() if key not in broken for m in hosts if m.on_the_way
    )
    # Cancelling these launches will back off their node type.
    blocked.update(key[0] for key in broken & replicas.keys() if replicas[key][0].id in movable)
    recently_failed = {
        name: last_failure(each)
        for name, each in fleet.backoffs.items()
        if overdue and name not in backing_off
    }
    gated = {
        m.id: _cause(long_gated[m.instance.replica])
        for m in (capacity.coming if long_gated else ())
        if m.instance and m.instance.replica in long_gated and m.id not in causes
    }
    only_gated = {
        each.node_type: f"{type_named(each.node_type)} is waiting for admission: {_cause(each)}"
        for each in long_gated.values()
        if each.node_type not in backing_off
    }
    return StalledLaunches(
        causes | gated,
        movable,
        queued,
        backing_off | only_gated,
        frozenset(blocked),
        recently_failed,
        due_s,
        any(m.instance and m.instance.is_gated for m in capacity.coming),
        frozenset(gated),
        frozenset(only_gated),
    )


def last_failure(backoff: Backoff) -> str:
    return f"{type_named(backoff.node_type)} failed when it was last tried: {backoff.message}"


def _replaces_a_failure(instance: Instance, fail_time_s: float) -> bool:
    is_new = instance.state is InstanceState.STARTING and not instance.decision_id
    return is_new and instance.create_time_s >= fail_time_s - _REPLACED_WITHIN_S


def _cause(instance: Instance) -> str:
    return instance.provider_detail or instance.hindrance.name.lower().replace("_", " ")


def _movable(capacity: Capacity, replicas: list[Replica]) -> frozenset[str]:
    """Whole replicas that can be cancelled, newest first, down to each type's minimum."""
    above = capacity.count().serving
    above.subtract({name: each.min_workers for name, each in capacity.spec.node_types.items()})
    movable: set[str] = set()
    for hosts in reversed(replicas):
        name = hosts[0].node_type
        if above[name] >= len(hosts) and all(host.can_be_cancelled for host in hosts):
            above[name] -= len(hosts)
            movable.update(host.id for host in hosts)
    return frozenset(movable)
