"""What the idle nodes that stay on Vertex AI cost, and what the operator can do about them."""

from heliostat.api.autoscaler.v1.autoscaler_pb2 import IdlePool
from heliostat.model.plan import Plan
from heliostat.model.prices import prices_of
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.explain.idle_pools import find_idle_pools


def idle_pools(spec: ClusterSpec, snapshot: Snapshot, plan: Plan) -> list[IdlePool]:
    pools, prices = [], prices_of(spec).per_host
    for name, workers, idle, removable, is_in_use in find_idle_pools(spec, snapshot, plan):
        pool = IdlePool(
            node_type=name,
            idle_nodes=idle,
            removable_nodes=len(removable),
            cost_per_hour=round(prices[name] * idle, 6),
            saving_per_hour=round(prices[name] * len(removable), 6),
            estimated=spec.is_estimated(name),
            advice=_advice(spec, name, workers - len(removable), is_in_use),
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
