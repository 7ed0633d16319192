"""Placement groups that hold idle nodes while they wait for more, and their deadline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Demand, PlacementGroup
from heliostat.model.plan import DemandKind, Unmet
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import DEVICE_RESOURCES, UNIT
from heliostat.model.spec import Policy
from heliostat.planner.explain.sentences import describe_gang

MAX_DOUBLINGS = 3


class PartialGroup(NamedTuple):
    """A placement group for which idle nodes are held, while others have yet to come."""

    gang_id: str
    idle_ids: frozenset[str]
    ready: int
    needed: int


@dataclass(frozen=True, slots=True)
class GroupAttempt:
    """What is renodeed of one group, while it is pending."""

    failures: int = 0
    partial: PartialGroup | None = None
    """As of the last plan, or of the deadline while it is shelved."""
    due_s: float | None = None
    """Its deadline or, while it is shelved, the next attempt."""
    shelved: bool = False


Attempts = Mapping[str, GroupAttempt]


def find_partial(
    demand: Demand, nodes_of: Mapping[int, list[ClusterNode]], now_s: float
) -> Iterator[tuple[PartialGroup, Reason]]:
    """`nodes_of` has the nodes on which the plan puts each group, by the group's index."""
    for index, nodes in sorted(nodes_of.items()):
        idle = [node for node in nodes if node.idle_since_s is not None]
        if idle and (ready := sum(node.node is not None for node in nodes)) < len(nodes):
            gang = demand.gangs[index]
            partial = PartialGroup(gang.id, frozenset(n.id for n in idle), ready, len(nodes))
            yield partial, _waiting(gang, partial, idle, now_s)


def before_plan(attempts: Attempts, demand: Demand, policy: Policy, now_s: float) -> Attempts:
    """Shelve the groups whose deadline has passed, and take up those whose pause is over."""
    if not attempts or policy.gang_deadline_s is None:
        return {}
    current = {gang.id: attempts[gang.id] for gang in demand.gangs if gang.id in attempts}
    for gang_id, attempt in current.items():
        if attempt.due_s is None or now_s < attempt.due_s:
            continue
        if attempt.shelved:
            current[gang_id] = GroupAttempt(attempt.failures)
        else:
            pause_s = policy.capacity_retry_s * 2 ** min(attempt.failures, MAX_DOUBLINGS)
            current[gang_id] = GroupAttempt(
                attempt.failures + 1, attempt.partial, now_s + pause_s, True
            )
    return current


def after_plan(
    attempts: Attempts, partials: Iterable[PartialGroup], policy: Policy, now_s: float
) -> Attempts:
    if policy.gang_deadline_s is None:
        return {}
    current = {key: a if a.shelved else GroupAttempt(a.failures) for key, a in attempts.items()}
    given_up = released(attempts)
    for partial in partials:
        last = attempts.get(partial.gang_id, GroupAttempt())
        due_s = now_s + policy.gang_deadline_s if last.due_s is None else last.due_s
        # Otherwise two groups would hand the same idle nodes back and forth.
        if partial.idle_ids & given_up:
            due_s = now_s
        current[partial.gang_id] = GroupAttempt(last.failures, partial, due_s)
    return current


def without_shelved(demand: Demand, attempts: Attempts) -> Demand:
    """A shelved group keeps its index, and has no bundles."""
    shelved = {gang_id for gang_id, attempt in attempts.items() if attempt.shelved}
    gangs = (replace(g, bundles=(), locality=None) if g.id in shelved else g for g in demand.gangs)
    return replace(demand, gangs=tuple(gangs)) if shelved else demand


def released(attempts: Attempts) -> frozenset[str]:
    shelved = (each.partial for each in attempts.values() if each.shelved and each.partial)
    return frozenset(instance_id for partial in shelved for instance_id in partial.idle_ids)


def shelved_gangs(demand: Demand, attempts: Attempts, now_s: float) -> Iterator[Unmet]:
    for index, gang in enumerate(demand.gangs if attempts else ()):
        attempt = attempts.get(gang.id)
        if attempt and attempt.shelved and attempt.partial and attempt.due_s is not None:
            message = (
                f"only {attempt.partial.ready} of its {attempt.partial.needed} nodes came within "
                f"gang_deadline_s; it is tried again in {duration(attempt.due_s - now_s)}"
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
    return Reason(
        Code.WAITING_FOR_GANG,
        f"{partial.ready} of {partial.needed} nodes are here for a {describe_gang(gang)}, and "
        f"have been idle for {spent} so far",
    )
