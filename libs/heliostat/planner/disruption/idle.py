"""Removes idle nodes that nothing needs, once their type's stated or learnt timeout has passed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.disruption.budget import Candidate, Removals, is_unused, order_of_leaving
from heliostat.planner.disruption.warm_pool import WarmPool, warm_pool
from heliostat.planner.history.idle_timeout import Timeout
from heliostat.planner.scale_up.placement_group_deadline import GIVEN_UP, released
from heliostat.planner.supply.capacity import Replica

# Ray takes a moment to report that a node has work again, or holds the result of its last task.
SHORTEST_IDLE_S = 3.0


class IdleReplica(NamedTuple):
    hosts: Replica
    since_s: float
    until_s: float
    """It may go after this time."""
    learnt: Timeout | None = None


def idle_nodes(removals: Removals, *, warm_too: bool = False) -> Iterator[Candidate]:
    """With `warm_too`, those that a learnt timeout keeps as well, since other work needs room."""
    inputs, claims = removals.inputs, removals.claims
    now_s, capacity = inputs.now_s, inputs.capacity
    # These were held for a placement group that has missed its deadline, and need not wait.
    given_up = released(inputs.memory.group_attempts)
    expired = []
    for each in idle_replicas(removals, warm_too=warm_too, only_due=not given_up):
        if now_s > each.until_s or any(host.id in given_up for host in each.hosts):
            expired.append(each)
        else:
            removals.wake_at(each.until_s)
    # A minimum keeps a warm node, even if one that has never run anything fell idle later.
    unused = Counter(
        node.node_type
        for node in ([*capacity.idle, *capacity.coming] if expired else ())
        if node.is_serving and is_unused(node) and node.id not in claims
        if node.id not in removals.removed and node.id not in inputs.stalls.causes
    )
    for each in sorted(expired, key=lambda each: order_of_leaving(each.hosts)):
        hosts, name = each.hosts, each.hosts[0].node_type
        if all(map(removals.can_go, hosts)):
            cold = sum(map(is_unused, hosts))
            unused[name] -= cold
            leaving_first = 0 if cold else max(unused[name], 0)
            # Unchecked, a node does not go sooner than it would under Ray's autoscaler.
            rays_s = each.since_s + inputs.spec.idle_timeout_of(name)
            yield Candidate(
                hosts,
                _why_removed(each, now_s),
                leaving_first=leaving_first,
                unchecked_after_s=rays_s if now_s > each.until_s else -math.inf,
            )


def idle_replicas(
    removals: Removals, *, warm_too: bool = False, only_due: bool = False
) -> Iterator[IdleReplica]:
    """Those that the plan does not need. `only_due` may leave out any that have time left."""
    inputs = removals.inputs
    by_type: defaultdict[str, list[ClusterNode]] = defaultdict(list)
    for node in inputs.capacity.idle:
        if node.is_worker:
            by_type[node.node_type].append(node)
    for name, nodes in by_type.items():
        pool, timeout_s = warm_pool(inputs, name), inputs.spec.idle_timeout_of(name)
        if pool is None and only_due:
            ends_s = [(node.idle_since_s or 0) + timeout_s for node in nodes]
            removals.wake_at(min((x for x in ends_s if x >= inputs.now_s), default=removals.due_s))
            nodes = [node for node, x in zip(nodes, ends_s, strict=True) if x < inputs.now_s]
        elif pool is not None and only_due and not warm_too:
            until_s = pool.kept_until_s(removals.count.serving[name])
            if inputs.now_s <= until_s:
                removals.wake_at(until_s)
                continue
        found = ((hosts, idle_since_s(hosts)) for hosts in removals.unclaimed(nodes))
        replicas = [IdleReplica(hosts, x, x + timeout_s) for hosts, x in found if x is not None]
        if pool is not None:
            replicas = list(_learnt(pool, replicas, removals.count.serving[name], warm_too))
        yield from replicas


def idle_since_s(hosts: Replica) -> float | None:
    """A replica that only partly came up is idle when the hosts that did come up are."""
    times_s = [host.idle_since_s for host in hosts if host.idle_since_s is not None]
    waiting = sum(host.can_be_cancelled for host in hosts)
    return max(times_s) if times_s and len(times_s) + waiting == len(hosts) else None


def _learnt(
    pool: WarmPool, replicas: list[IdleReplica], serving: int, warm_too: bool
) -> Iterator[IdleReplica]:
    until_s = 0.0
    for each in sorted(replicas, key=lambda each: order_of_leaving(each.hosts)):
        hosts = sum(host.is_serving for host in each.hosts)
        level = serving - hosts + 1
        if hosts and not warm_too:
            until_s = max(until_s, pool.kept_until_s(level))
        own_s = max(until_s * bool(hosts), each.since_s + SHORTEST_IDLE_S)
        yield each._replace(until_s=own_s, learnt=pool.timeout(level))
        serving -= hosts


def _why_removed(idle: IdleReplica, now_s: float) -> Reason:
    if now_s <= idle.until_s:
        return GIVEN_UP
    idle_for = f"the node has been idle for {duration(now_s - idle.since_s)}"
    if idle.learnt:
        within = f"within the learnt idle timeout of {duration(idle.learnt.seconds)}"
        message = f"{idle_for}, and no work has needed so many nodes of its type {within}"
        return Reason(Code.IDLE_TIMEOUT, message)
    timeout = duration(idle.until_s - idle.since_s)
    return Reason(Code.IDLE_TIMEOUT, f"{idle_for}, past the idle timeout of {timeout}")
