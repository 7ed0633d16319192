"""The answer to `ListNodes`. States are those of the status, and prices those of the ledger."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heliostat.api.autoscaler.v1.listings_pb2 import (
    ListNodesRequest,
    ListNodesResponse,
    NodeSummary,
)
from heliostat.cost.accounts import Machines, paid_machine
from heliostat.explain.list_queries import page_of_nodes
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Instance
from heliostat.model.plan import Plan
from heliostat.model.resources import UNIT
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.wire.reason import write_reason
from heliostat.wire.times import timestamp
from heliostat_autoscaler.reporting.counts import is_pending, shown_type, state_of, usage


class _Machine(NamedTuple):
    id: str
    instance: Instance | None
    node: Node | None


def list_nodes(
    request: ListNodesRequest, view: ClusterView, plan: Plan, now_s: float
) -> ListNodesResponse:
    first, end = page_of_nodes(request)
    ranks = sorted(_ranks(request, view))
    return ListNodesResponse(
        nodes=summaries(view, plan, [key for _, _, key in ranks[first:end]], now_s),
        next_page_token=str(end) if end < len(ranks) else "",
        total=len(ranks),
    )


def summaries(
    view: ClusterView, plan: Plan, instance_ids: Sequence[str], now_s: float
) -> Iterator[NodeSummary]:
    """For those that have not gone."""
    reasons = {each.instance_id: each.reason for each in plan.kept_among(instance_ids)}
    reasons |= {each.instance_id: each.reason for each in plan.removals}
    type_names = types_present(view).union(view.spec.node_types)
    for key in instance_ids:
        _, instance, listed = machine = _machine(view, key)
        if (state := _state(machine)) is None:
            continue
        node = listed if listed and listed.status is not NodeStatus.DEAD else None
        paid = paid_machine(view, instance, node, "")
        reason = reasons.get(key) or (instance.reason if instance else None)
        since_s = instance.paid_since_s if instance else None
        summary = NodeSummary(
            # `Explain` takes the name of a node type for that type.
            id=node.id if node and key in type_names else key,
            node_type=shown_type(view, instance, node),
            state=state,
            head=bool((node and node.is_head) or (instance and instance.is_head)),
            ip=_ip(machine),
            reason=write_reason(reason) if reason else None,
            start_time=timestamp(since_s),
        )
        for name, used, units in usage([node] if node else []):
            summary.usage[name].used, summary.usage[name].total = used / UNIT, units / UNIT
        if paid:
            summary.share_used = _share(paid, node, {})
            summary.cost_per_hour, summary.estimated = paid.price, paid.account.estimated
        if paid and since_s is not None:
            summary.cost_so_far = paid.price * max(now_s - since_s, 0) / 3600
        yield summary


def types_present(view: ClusterView) -> set[str]:
    """The node types that have a machine, whether or not the config has them."""
    others = (_machine(view, key) for key in view.others)
    names = {shown_type(view, instance, node) for _, instance, node in others}
    return names.union(group.node_type for group in view.steady.groups)


def _ranks(request: ListNodesRequest, view: ClusterView) -> Iterator[tuple[float, float, str]]:
    """For each machine that matches: a key to sort it by, which ends with its id."""
    query = request.query.strip().lower()
    for sample, alike in _groups(view):
        _, instance, node = sample
        if request.node_type not in ("", shown_type(view, instance, node)):
            continue
        if (state := _state(sample)) is None or request.state not in ("", state):
            continue
        paid = paid_machine(view, instance, node, "")
        price = paid.price if paid else 0.0
        shares: dict[tuple[int, ...], float] = {}
        for each in alike:
            if not query or _matches(each, query):
                share = _share(paid, each.node, shares) if paid else 0.0
                yield price * (share - 1), -price, each.id


def _groups(view: ClusterView) -> Iterator[tuple[_Machine, Iterator[_Machine]]]:
    """Machines that have the same type, state and price, and one that stands for them."""
    for sample, nodes in view.steady.samples():
        yield _machine(view, sample.id), (_Machine(x.id, x.instance, x.node) for x in nodes)
    for key in view.others:
        yield (machine := _machine(view, key)), iter([machine])


def _machine(view: ClusterView, key: str) -> _Machine:
    return _Machine(key, view.fleet.instances.get(key), view.snapshot.nodes.by_instance.get(key))


def _state(machine: _Machine) -> str | None:
    state = state_of(instance := machine.instance, machine.node)
    return "pending" if state == "starting" and instance and is_pending(instance) else state


def _ip(machine: _Machine) -> str:
    _, instance, node = machine
    return (node.ip if node else "") or (instance.ip if instance else "")


def _matches(machine: _Machine, query: str) -> bool:
    key, _, node = machine
    return query in key.lower() or query in _ip(machine) or bool(node and query in node.id)


def _share(paid: Machines, node: Node | None, known: dict[tuple[int, ...], float]) -> float:
    """`known` has the shares of other nodes with the same price, by what they have free."""
    if (split := paid.split) is None or node is None:
        return 0.0
    if (free := split.free_on(node)) not in known:
        known[free] = round(split.share_of(split.held(free)), 12)
    return known[free]
