"""Says why each node stays. It goes through every node, so it runs only when someone asks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.plan import Kept, KeptTotal
from heliostat.model.provider import WaitReason
from heliostat.model.reason import ONLY_OBSERVES, Code, Reason, duration
from heliostat.model.resources import belongs_to_group
from heliostat.model.snapshot import Node
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.disruption.idle import SHORTEST_IDLE_S, idle_replicas
from heliostat.planner.disruption.over_maximum import excess

_HEAD = Reason(Code.HEAD, "the node is the head, which Heliostat never removes")
_UNMANAGED = Reason(
    Code.UNMANAGED, "the provider does not list this machine, so Heliostat never removes it"
)
_LEFT_ALONE = Reason(
    Code.UNMANAGED,
    "the node's worker group is invalid or no longer in the config, so Heliostat never removes it",
)
_OBJECTS = Reason(
    Code.HOLDING_OBJECTS,
    "the node runs nothing, but holds objects that are still in use",
)
_REPLICA_IN_USE = Reason(Code.REPLICA_IN_USE, "another host of the node's replica has to stay")
_RESERVED = Reason(Code.BUSY, "a placement group reserves resources on the node")
_WORKING = Reason(Code.BUSY, "tasks or actors are running on the node")
_UNREADY_BUT_NEEDED = Reason(
    Code.BUSY,
    "the node is unready, but is not drained while a driver or an actor's owner runs on it",
)
_UNSEEN_WORK = Reason(
    Code.BUSY, "Ray reports work on the node that reserves nothing, such as an actor with no CPU"
)


def kept_nodes(removals: Removals, ids: Iterable[str] | None = None) -> Iterator[Kept]:
    """For these instance ids, or else for all."""
    inputs, workers = removals.inputs, removals.count.workers
    spec, reasons = inputs.spec, dict(removals.stays)
    over = {name: excess(spec, workers, name) for name in workers}
    ends_s: dict[str, float] = {}
    for hosts, since_s, until_s, learnt in idle_replicas(removals):
        if inputs.now_s <= until_s and not removals.is_kept_for_job(hosts[0].id):
            if learnt is None:
                timeout = duration(until_s - since_s)
                message = f"the node has been idle for less than its idle timeout of {timeout}"
            elif since_s + SHORTEST_IDLE_S < until_s < math.inf:
                left = duration(math.ceil(until_s - inputs.now_s))
                message = f"the idle node is kept for {left} more: {learnt.evidence}"
            else:
                message = "the node has only just become idle"
            reasons |= {host.id: Reason(Code.IDLE_WITHIN_TIMEOUT, message) for host in hosts}
            ends_s |= {host.id: until_s for host in hosts if until_s < math.inf}
    reasons |= removals.claims

    def why(node: ClusterNode) -> Reason:
        if node.is_head:
            return _HEAD
        if spec.read_only:
            return ONLY_OBSERVES
        if node.instance is None:
            return _UNMANAGED if spec.manages(node.node_type) else _LEFT_ALONE
        if node.node is not None and node.idle_since_s is None:
            if message := over[node.node_type]:
                return Reason(Code.BUSY_OVER_MAXIMUM, f"{message}, but this node still has work")
            if (stays := removals.stays.get(node.id)) and stays.code == Code.NEEDED_BY_JOB:
                return _UNREADY_BUT_NEEDED
            return _why_busy(node.node)
        if node.instance.hindrance is WaitReason.UNDELETABLE:
            return Reason(Code.UNMANAGED, node.instance.provider_detail)
        if node.id in reasons:
            return reasons[node.id]
        is_usable = node.node is not None and not node.instance.is_held(inputs.now_s)
        return _REPLICA_IN_USE if is_usable and node.instance.replica_id else node.instance.reason

    def order(node: ClusterNode) -> tuple[bool, bool, str]:
        return node.node is None, node.idle_since_s is not None, node.id

    nodes: Iterable[ClusterNode] = inputs.capacity
    if ids is not None:
        nodes = filter(None, map(inputs.capacity.get, ids))
    for node in sorted(nodes, key=order):
        if node.id not in removals.removed:
            yield Kept(node.id, node.node_type, why(node), ends_s.get(node.id))


def _why_busy(node: Node) -> Reason:
    """Ray's own account, `Node.activity`, is never shown: it is full of generated names."""
    if node.holds_only_objects:
        return _OBJECTS
    if any(map(belongs_to_group, node.total)):
        return _RESERVED
    return _WORKING if node.has_room_in_use else _UNSEEN_WORK


def kept_totals(removals: Removals) -> Iterator[KeptTotal]:
    """Equal busy nodes stay under the same code, so one of them stands for the rest."""
    inputs, steady, copies = removals.inputs, removals.inputs.view.steady, {}
    for key, _, _, count in inputs.view.machines():
        alike = steady.groups[steady.keys[key]].keys() if count > 1 else {key}
        if staying := next((x for x in alike if x not in removals.removed), None):
            copies[staying] = count - len(alike & removals.removed.keys())
    hosts: Counter[str] = Counter()
    prices: defaultdict[str, list[float]] = defaultdict(list)
    for each in kept_nodes(removals, copies):
        node = inputs.capacity.get(each.instance_id)
        assert node is not None
        is_paid_for = node.is_worker and node.instance is not None and node.instance.has_host
        hosts[each.reason.code] += copies[node.id]
        prices[each.reason.code].append(
            inputs.view.prices.of(node.node_type, node.total) * is_paid_for * copies[node.id]
        )
    for code, found in sorted(prices.items()):
        yield KeptTotal(code, hosts[code], round(math.fsum(found), 6))
