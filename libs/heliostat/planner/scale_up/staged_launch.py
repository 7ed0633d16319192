"""Launches accelerator nodes in stages while plain work is waiting that could fill them.

Ray gives a new node to whichever work it looks at first. If that is plain work, it takes all the
CPUs of a GPU node, and the GPUs are *stranded*: they are paid for, and the GPU work needs another
node. Ray does not say in which order it looks, so a few nodes are launched first to find out.

- If the accelerator node that joined last runs accelerator work, the rest are launched.
- If it is stranded, no more are launched until the plain nodes on their way have joined.
- If it is stranded although they had joined, plain work stops counting on the CPUs of new
  accelerator nodes, and gets plain nodes for all of itself.
- If plain work is at its maximum and has filled nearly every new accelerator node, no more are
  launched for an hour. The accelerator work gets the CPUs on those nodes as plain work ends.
"""

import math
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, Demand
from heliostat.model.resources import DEVICE_RESOURCES
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.scale_up.rate_limit import ALWAYS_ALLOWED
from heliostat.planner.supply.node_fit import fit_by_size, fit_on_node

# An older node says nothing about today's queue, and an older launch is not waited for.
RECENT_S = 300.0
TRIES_COUNT_FOR_S = 3600.0
NEARLY_ALL = 0.75


class Stage(NamedTuple):
    hosts: float = math.inf
    """How many accelerator hosts may be launched now. Placement groups are not held back."""
    node_types: frozenset[str] = frozenset()
    """The accelerator types that `hosts` is for."""
    plain_first: frozenset[Bundle] = frozenset()
    """The plain work that must not count on new accelerator nodes."""


def next_stage(inputs: PlanInputs, demand: Demand) -> Stage:
    requests, per_host = [each for each in demand.requests if each.copies], inputs.capacity.per_host
    plain_types = inputs.capacity.plain_types
    if inputs.is_one_shot or len(requests) < 2 or not inputs.capacity.accelerator_types:
        return Stage()
    plain = {bundle: n for bundle, n in requests if inputs.capacity.is_plain_work(bundle)}
    special = [bundle for bundle, _ in requests if bundle not in plain]
    at_risk = {
        name
        for name in inputs.capacity.accelerator_types & {t for b in special for t in per_host(b)}
        if sum(n / per_host(b).get(name, math.inf) for b, n in plain.items()) > ALWAYS_ALLOWED
    }
    if not at_risk:
        return Stage()
    since_s = inputs.now_s - RECENT_S
    joined = [
        n
        for n in inputs.capacity
        if n.node and n.is_worker and _join_s(n) > inputs.now_s - TRIES_COUNT_FOR_S
    ]
    recent = [n for n in joined if _join_s(n) > since_s]
    tries = [
        (_join_s(n), _is_stranded(n, special))
        for n in joined
        if n.node_type in at_risk and n.idle_since_s is None
    ]
    latest_s, is_stranded = max(tries, default=(-math.inf, False))
    coming = [n for n in inputs.capacity.coming if n.id not in inputs.stalls.causes]
    few = Stage(
        ALWAYS_ALLOWED - sum(node.node_type in at_risk for node in coming), frozenset(at_risk)
    )
    if is_stranded and sum(x for _, x in tries) >= max(ALWAYS_ALLOWED, NEARLY_ALL * len(tries)):
        count, types = inputs.capacity.count(), inputs.spec.node_types
        names = plain_types & {name for bundle in plain for name in per_host(bundle)}
        if all(count.of(name) >= types[name].max_workers for name in names):
            return few._replace(hosts=0)
    if latest_s <= since_s:
        return few
    if not is_stranded:
        return Stage()
    plain_coming = (n.instance for n in coming if n.node_type in plain_types and n.instance)
    launched_s = max((each.create_time_s for each in plain_coming), default=-math.inf)
    if launched_s > since_s:
        # Plain nodes that were launched for lack of room on stranded ones must stay needed.
        first_s = min(time_s for time_s, _ in tries)
        return Stage(0, few.node_types, frozenset(plain if launched_s >= first_s else ()))
    if any(n.node_type in plain_types and _join_s(n) >= latest_s for n in recent):
        return few
    return few._replace(plain_first=frozenset(plain))


def _join_s(node: ClusterNode) -> float:
    return (node.instance.join_time_s or 0.0) if node.instance else 0.0


def _is_stranded(node: ClusterNode, bundles: list[Bundle]) -> bool:
    """It has the accelerators free that one of `bundles` needs, but not the rest."""
    assert node.node is not None
    free = node.node.available
    return any(
        fit_by_size(devices, free) and not fit_by_size(bundle.shape, free)
        for bundle in bundles
        if (devices := tuple(each for each in bundle.shape if each[0] in DEVICE_RESOURCES))
        if fit_on_node(bundle, node.total, node.labels)
    )
