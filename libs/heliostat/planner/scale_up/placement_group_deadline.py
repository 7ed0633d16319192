"""Placement groups that hold idle nodes while they wait for more, and their deadline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from heliostat.model.demand import Demand, PlacementGroup
from heliostat.model.plan import DemandKind, PartialGroup, Unmet
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import DEVICE_RESOURCES, UNIT
from heliostat.model.spec import Policy
from heliostat.planner.explain.sentences import describe_gang
from heliostat.planner.scale_up.assignment import Assigned
from heliostat.planner.scale_up.purchase import Allocation
from heliostat.planner.supply.capacity import ClusterNode

MAX_DOUBLINGS = 3


@dataclass(frozen=True, slots=True)
class GroupAttempt:
    """What is remembered of one group, while it is pending."""

    failures: int = 0
    partial: PartialGroup | None = None
    """As of the last plan, or of the deadline while it is shelved."""
    due_s: float | None = None
    """Its deadline or, while it is shelved, the next attempt."""
    shelved: bool = False


Attempts = Mapping[str, GroupAttempt]


def find_partial(packings: Iterable[Allocation], now_s: float) -> list[tuple[PartialGroup, Reason]]:
    found = []
    for served in packings:
        if not any(node.gang_bundles and _is_idle(node) for node in served.assigned):
            continue
        nodes_of: defaultdict[int, list[Assigned]] = defaultdict(list)
        for node in served.assigned:
            for index in {index for index, _ in node.gang_bundles}:
                nodes_of[index].append(node)
        for index, nodes in sorted(nodes_of.items()):
            idle = [node.member for node in nodes if node.member and _is_idle(node)]
            ready = sum(bool(node.member and node.member.node) for node in nodes)
            if idle and ready < len(nodes):
                gang = served.workload.gangs[index]
                partial = PartialGroup(gang.id, frozenset(m.id for m in idle), ready, len(nodes))
                found.append((partial, _waiting(gang, partial, idle, now_s)))
    return found


def before_plan(attempts: Attempts, demand: Demand, policy: Policy, now_s: float) -> Attempts:
    """Shelve the groups whose deadline has passed, and take up those whose rest is over."""
    if not attempts or policy.gang_deadline_s is None:
        return {}
    current = {gang.id: attempts[gang.id] for gang in demand.gangs if gang.id in attempts}
    for gang_id, attempt in current.items():
        if attempt.due_s is None or now_s < attempt.due_s:
            continue
        if attempt.shelved:
            current[gang_id] = GroupAttempt(attempt.failures)
        else:
            rest_s = policy.capacity_retry_s * 2 ** min(attempt.failures, MAX_DOUBLINGS)
            current[gang_id] = GroupAttempt(
                attempt.failures + 1, attempt.partial, now_s + rest_s, True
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


def _is_idle(node: Assigned) -> bool:
    return node.member is not None and node.member.idle_since_s is not None


def _waiting(
    gang: PlacementGroup, partial: PartialGroup, idle: list[ClusterNode], now_s: float
) -> Reason:
    hours: defaultdict[str, float] = defaultdict(float)
    for member in idle:
        devices = {name: n / UNIT for name, n in member.total.items() if name in DEVICE_RESOURCES}
        for name, count in (devices or {"node": 1.0}).items():
            hours[name] += count * max(now_s - (member.idle_since_s or 0), 0) / 3600
    spent = " and ".join(f"{amount:,.1f} {name}-hours" for name, amount in sorted(hours.items()))
    return Reason(
        Code.WAITING_FOR_GANG,
        f"{partial.ready} of {partial.needed} nodes are here for a {describe_gang(gang)}, and "
        f"have been idle for {spent} so far",
    )
