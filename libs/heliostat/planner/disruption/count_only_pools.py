"""Where the provider picks which node of a pool goes, no node can go until all of them are idle."""

from heliostat.model.reason import Code, Reason
from heliostat.planner.disruption.needed_by_job import is_needed_by_job
from heliostat.planner.inputs import PlanInputs

HEADS_POOL = Reason(Code.MINIMUM, "the node is in the head's pool, which Heliostat never shrinks")


def why_pool_stays(inputs: PlanInputs, pool: str, expects_work: bool) -> Reason | None:
    spec = inputs.spec
    if not spec.traits.removes_by_count:
        return None
    if pool == spec.head_node_type:
        return HEADS_POOL
    chooses = f"{spec.traits.title} chooses which node to remove when a pool shrinks"
    since_s = inputs.now_s - spec.idle_timeout_of(pool)
    nodes = [node for node in inputs.capacity if node.node_type == pool]
    is_used = any(each.idle_since_s is None or each.idle_since_s >= since_s for each in nodes)
    if expects_work or is_used or is_needed_by_job(inputs.view.snapshot, nodes):
        return Reason(
            Code.REPLICA_IN_USE,
            f"{chooses}, and another node of the pool has to stay; a pool is shrunk only when all "
            "of it is idle and the policy sets shrink_without_drain",
        )
    if spec.may_remove_nodes:
        return None
    return Reason(
        Code.SHRINK_NOT_ALLOWED,
        f"{chooses}, so work that starts meanwhile could be lost; to accept that risk, set "
        "shrink_without_drain in the policy",
    )
