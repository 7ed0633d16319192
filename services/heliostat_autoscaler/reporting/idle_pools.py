"""What the idle nodes that stay on Vertex AI cost, and what the operator can do about them."""

from collections import Counter, defaultdict

from heliostat.api.autoscaler.v1.autoscaler_pb2 import IdlePool
from heliostat.model.plan import Plan
from heliostat.model.prices import prices_of
from heliostat.model.reason import Code
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption.count_only_pools import HEADS_POOL


def idle_pools(spec: ClusterSpec, snapshot: Snapshot, plan: Plan) -> list[IdlePool]:
    if not spec.traits.removes_by_count:
        return []
    is_idle = {node.instance_id for node in snapshot.nodes if node.status is NodeStatus.IDLE}
    workers, idle = Counter[str](), Counter[str]()
    removable: defaultdict[str, list[str]] = defaultdict(list)
    for instance_id, name, reason, _ in plan.kept:
        if reason.code != Code.HEAD:
            workers[name] += 1
            idle[name] += instance_id in is_idle
        if reason.code in (Code.SHRINK_NOT_ALLOWED, Code.REPLICA_IN_USE) or reason == HEADS_POOL:
            removable[name].append(reason.code)
    pools, prices = [], prices_of(spec).per_host
    for name, codes in sorted(removable.items()):
        is_in_use = Code.REPLICA_IN_USE in codes or idle[name] < workers[name]
        pool = IdlePool(
            node_type=name,
            idle_nodes=idle[name],
            removable_nodes=len(codes),
            cost_per_hour=round(prices[name] * idle[name], 6),
            saving_per_hour=round(prices[name] * len(codes), 6),
            estimated=spec.is_estimated(name),
            advice=_advice(spec, name, workers[name] - len(codes), is_in_use),
        )
        pools.append(pool)
    return sorted(pools, key=lambda each: (-each.saving_per_hour, -each.removable_nodes))


def _advice(spec: ClusterSpec, pool: str, count: int, is_in_use: bool) -> str:
    command = f"`heliostat cluster update {spec.name} --count {pool}={count}`"
    by_hand = f"When no job is about to start, run {command} with your --project and --location"
    opt_in = "set `shrink_without_drain: true` in the policy, which can end running work"
    if is_in_use and pool == spec.head_node_type:
        return "The head's pool is only shrunk by hand. Wait until all of its workers are idle."
    if is_in_use and spec.may_remove_nodes:
        return "Heliostat shrinks the pool once all of its nodes are idle."
    if is_in_use:
        return f"Wait until the whole pool is idle. Then shrink it by hand, or {opt_in}."
    if pool == spec.head_node_type:
        return f"The head's pool is only shrunk by hand. {by_hand}."
    return f"{by_hand}. Or {opt_in}."
