"""Placement groups that hold idle nodes while they wait for more, and their deadline.

A deadline that the policy states holds exactly. Otherwise a group gives up its nodes only while
all that it lacks cannot be had, and has the whole deadline again whenever it has more nodes than
ever before. A later try that gets no further ends at once, so tries are cheap and can be frequent.

The deadlines are kept in memory, so a restart of the autoscaler begins them again.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode, ClusterView
from heliostat.model.demand import Demand, PlacementGroup
from heliostat.model.demand_words import demand_in_words
from heliostat.model.fleet import CAPACITY_RETRY_S
from heliostat.model.plan import DemandKind, Unmet
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import DEVICE_RESOURCES, UNIT
from heliostat.model.spec import ClusterSpec, Policy
from heliostat.planner.explain.sentences import describe_gang
from heliostat.planner.supply.stalled_launches import StalledLaunches

MAX_DOUBLINGS = 3
# Its admission ends this pause. The tries in between only look for other node types.
QUEUED_PAUSE_S = 3600.0
GIVEN_UP = Reason(
    Code.GANG_DEADLINE, "the node's placement group did not get all its nodes in time"
)


class PartialGroup(NamedTuple):
    """A placement group for which nodes are held, while others have yet to come."""

    gang_id: str
    idle_ids: frozenset[str]
    booting_ids: frozenset[str]
    ready: int
    needed: int
    is_blocked: bool
    """Each node for which it has no host has stalled, or is of a type that is backed off."""
    queued_ids: frozenset[str] = frozenset()
    """Its gated launches of types of which it has no node. They cost nothing, so they keep their
    place in the queue while the group is shelved, and their admission ends the pause."""

    @property
    def hosts(self) -> int:
        return self.ready + len(self.booting_ids)


@dataclass(frozen=True, slots=True)
class GroupAttempt:
    """What is remembered of one group, while it is pending."""

    failures: int = 0
    partial: PartialGroup | None = None
    """As of the last plan, or of the deadline while it is shelved."""
    due_s: float | None = None
    """Its deadline or, while it is shelved, the next attempt."""
    shelved: bool = False
    most_hosts: int = 0
    retried_s: float | None = None
    """When this attempt began, unless it is the first or has got further than those before."""


Attempts = Mapping[str, GroupAttempt]


def find_partial(
    demand: Demand, nodes_of: Mapping[int, list[ClusterNode]], stalls: StalledLaunches, now_s: float
) -> Iterator[tuple[PartialGroup, Reason | None]]:
    """`nodes_of` has the nodes on which the plan puts each group, by the group's index.

    The reason is why its idle nodes stay, if it has any.
    """
    for index, nodes in sorted(nodes_of.items()):
        idle = [node for node in nodes if node.idle_since_s is not None]
        absent = [node for node in nodes if node.node is None]
        blocked = [
            n.id in stalls.causes if n.instance else n.node_type in stalls.backing_off
            for n in absent
        ]
        booting = [
            node.id
            for node, is_blocked in zip(absent, blocked, strict=True)
            if node.instance and node.instance.has_host and not is_blocked
        ]
        is_blocked = 0 < sum(blocked) == len(absent) - len(booting)
        if absent and (idle or (booting and is_blocked)):
            gang, ready = demand.gangs[index], len(nodes) - len(absent)
            ids = frozenset(node.id for node in idle), frozenset(booting)
            # Where part of a type was admitted, the rest would only be given the released quota.
            admitted = {node.node_type for node in nodes if node.node or node.id in booting}
            queued = (n.id for n in absent if n.id in stalls.gated and n.node_type not in admitted)
            partial = PartialGroup(gang.id, *ids, ready, len(nodes), is_blocked, frozenset(queued))
            yield partial, _waiting(gang, partial, idle, now_s) if idle else None


def before_plan(attempts: Attempts, view: ClusterView, now_s: float) -> Attempts:
    """Shelve the groups whose deadline has passed, and take up those whose pause is over."""
    gangs, policy = view.snapshot.demand.gangs if attempts else (), view.spec.policy
    current = {gang.id: attempts[gang.id] for gang in gangs if gang.id in attempts}
    for gang_id, attempt in current.items():
        launches = map(view.fleet.instances.get, queued({gang_id: attempt}))
        if any(each is None or not each.is_gated for each in launches):
            current[gang_id] = GroupAttempt(attempt.failures)
        elif attempt.due_s is None or now_s < attempt.due_s:
            continue
        elif attempt.shelved:
            current[gang_id] = replace(
                attempt, partial=None, due_s=None, shelved=False, retried_s=now_s
            )
        elif attempt.partial and (attempt.partial.is_blocked or policy.gang_deadline_s):
            due_s = now_s + _pause_s(attempt, policy, now_s)
            current[gang_id] = replace(
                attempt, failures=attempt.failures + 1, due_s=due_s, shelved=True
            )
    return current


def after_plan(
    attempts: Attempts, partials: Iterable[PartialGroup], spec: ClusterSpec, now_s: float
) -> Attempts:
    policy = spec.policy
    current = {
        key: each if each.shelved else replace(each, partial=None, due_s=None)
        for key, each in attempts.items()
    }
    given_up = released(attempts)
    for partial in (each for each in partials if each.idle_ids or not policy.gang_deadline_s):
        last = replace(attempts.get(partial.gang_id, GroupAttempt()), partial=partial)
        if policy.gang_deadline_s is None and partial.hosts > last.most_hosts:
            last = replace(last, due_s=None, most_hosts=partial.hosts, retried_s=None)
        default_s = spec.trade_off.gang_deadline_s if last.retried_s is None else 0.0
        due_s = now_s + (policy.gang_deadline_s or default_s) if last.due_s is None else last.due_s
        # Otherwise two groups would hand the same idle nodes back and forth.
        if partial.idle_ids & given_up:
            due_s = now_s
        current[partial.gang_id] = replace(last, due_s=due_s)
    return current


def deadlines_s(attempts: Attempts, policy: Policy) -> Iterator[float | None]:
    for each in attempts.values():
        if each.shelved or policy.gang_deadline_s or (each.partial and each.partial.is_blocked):
            yield each.due_s


def _pause_s(attempt: GroupAttempt, policy: Policy, now_s: float) -> float:
    if attempt.partial and attempt.partial.queued_ids:
        return QUEUED_PAUSE_S
    if policy.gang_deadline_s is None and policy.capacity_retry_s is None:
        # The tries hold nodes for at most a third of the time.
        return max(CAPACITY_RETRY_S, 2 * (now_s - (attempt.retried_s or now_s)))
    doublings = min(attempt.failures, MAX_DOUBLINGS)
    return (policy.capacity_retry_s or CAPACITY_RETRY_S) * 2.0**doublings


def without_shelved(demand: Demand, attempts: Attempts) -> Demand:
    """A shelved group keeps its index, and has no bundles."""
    shelved = {gang_id for gang_id, attempt in attempts.items() if attempt.shelved}
    gangs = (replace(g, bundles=(), locality=None) if g.id in shelved else g for g in demand.gangs)
    return replace(demand, gangs=tuple(gangs)) if shelved else demand


def released(attempts: Attempts) -> frozenset[str]:
    shelved = (each.partial for each in attempts.values() if each.shelved and each.partial)
    return frozenset().union(*(each.idle_ids | each.booting_ids for each in shelved))


def queued(attempts: Attempts) -> frozenset[str]:
    """The launches that keep their place in a queue for a shelved group."""
    shelved = (each.partial for each in attempts.values() if each.shelved and each.partial)
    return frozenset().union(*(each.queued_ids for each in shelved))


def shelved_gangs(demand: Demand, attempts: Attempts, now_s: float) -> Iterator[Unmet]:
    for index, gang in enumerate(demand.gangs if attempts else ()):
        attempt = attempts.get(gang.id)
        if attempt and attempt.shelved and attempt.partial and attempt.due_s is not None:
            message = (
                f"only {attempt.partial.hosts} of the group's {attempt.partial.needed} nodes came "
                "in time, so they were released; Heliostat tries again in "
                f"{duration(attempt.due_s - now_s)}"
            )
            reason = Reason(Code.GANG_DEADLINE, message)
            yield Unmet(DemandKind.GANG, index, 1, describe_gang(gang), reason, False)


def _waiting(
    gang: PlacementGroup, partial: PartialGroup, idle: list[ClusterNode], now_s: float
) -> Reason:
    hours: defaultdict[str, float] = defaultdict(float)
    for node in idle:
        devices = {name: n / UNIT for name, n in node.total.items() if name in DEVICE_RESOURCES}
        for name, count in (devices or {"node": 1.0}).items():
            hours[name] += count * max(now_s - (node.idle_since_s or 0), 0) / 3600
    spent = " and ".join(f"{amount:,.1f} {name}-hours" for name, amount in sorted(hours.items()))
    group = demand_in_words(DemandKind.GANG, 1, describe_gang(gang))
    return Reason(
        Code.WAITING_FOR_GANG,
        f"{group} has {partial.ready} of its {partial.needed} nodes, which wait for the rest "
        f"and have been idle for {spent} so far",
    )
