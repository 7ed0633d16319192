"""Tells work that waits for its turn on the live nodes from work that none of them could run."""

from collections.abc import Iterable, Iterator
from functools import cache

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Bundle, Demand, PlacementGroup, Strategy
from heliostat.model.resources import is_rays_own, total
from heliostat.model.snapshot import WORKING, Node
from heliostat.planner.supply.group_too_large import needs_of
from heliostat.planner.supply.node_fit import MANY, fit_on_node


def mark_queued(unmet: Iterable[plan_pb2.Unmet], demand: Demand, view: ClusterView) -> None:
    """Sets `fits_live_nodes`. `demand` is what the indexes refer to."""

    def nodes_for(bundles: tuple[Bundle, ...]) -> Iterator[tuple[Node, int]]:
        """One stands for all of its size, unless a label or a node's own resource is asked for."""
        if any(any(b.selectors) or any(is_rays_own(name) for name, _ in b.shape) for b in bundles):
            return ((node, 1) for node in view.snapshot.nodes if node.status in WORKING)
        return ((x, n) for _, _, x, n in view.machines() if x and x.status in WORKING)

    @cache
    def hold(bundles: tuple[Bundle, ...], wanted: int, top: int) -> bool:
        """With at most `top` on a node."""
        for node, copies in nodes_for(bundles):
            fit = max(fit_on_node(each, node.total, node.labels) for each in bundles)
            if (wanted := wanted - min(fit, top) * copies) <= 0:
                return True
        return False

    def hold_gang(gang: PlacementGroup) -> bool:
        needs = needs_of(gang)
        top = 1 if gang.strategy is Strategy.STRICT_SPREAD else MANY
        amounts = total(dict(each.shape) for each in gang.bundles)
        return (
            all(hold((bundle,), count, top) for bundle, count in needs.items())
            and hold(tuple(needs), needs.total(), top)
            and all(hold((Bundle(((name, 1),)),), units, MANY) for name, units in amounts.items())
        )

    for each in unmet:
        if each.kind == plan_pb2.DEMAND_KIND_REQUEST:
            each.fits_live_nodes = hold((demand.requests[each.index].bundle,), 1, 1)
        elif each.kind == plan_pb2.DEMAND_KIND_GANG:
            each.fits_live_nodes = hold_gang(demand.gangs[each.index])
