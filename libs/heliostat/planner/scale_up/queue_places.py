"""Keeps a gated launch in its queue while its work has no host anywhere else.

Suppose that an A100 pod has waited in Kueue for five minutes, and an H100 pod is then launched for
the same work and waits too. Either may be admitted first, so both stay until one has a host.
"""

from collections import defaultdict
from collections.abc import Sequence

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.scale_up.purchase import Load, held_by
from heliostat.planner.supply.offers import PurchaseLimits

KEEPS_ITS_PLACE = Reason(
    Code.KEEPS_ITS_PLACE, "it keeps its place in the queue until its work has a host elsewhere"
)


def keep_places(
    allocation: Allocation,
    tier: Tier,
    no_launches: PurchaseLimits,
    without_a_host: Sequence[tuple[str, Load]],
) -> None:
    """`without_a_host` is the work of `tier` on launches that have no host yet, by node type."""
    claims, removed = allocation.removals.claims, allocation.removals.removed
    unused: defaultdict[str, list[ClusterNode]] = defaultdict(list)
    for node in allocation.inputs.capacity.coming if without_a_host else ():
        is_gated = node.instance is not None and node.instance.hindrance is WaitReason.GATED
        if is_gated and node.id not in claims and node.id not in removed:
            unused[node.node_type].append(node)
    for name, nodes in unused.items():
        if elsewhere := [load for node_type, load in without_a_host if node_type != name]:
            waiting = tier._replace(demand=held_by(tier.demand, elsewhere))
            claims |= dict.fromkeys(
                allocation.pack(waiting, no_launches, nodes).loads, KEEPS_ITS_PLACE
            )
