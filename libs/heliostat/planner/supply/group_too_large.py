"""Says whether a placement group is more than the maximums allow, even on an empty cluster."""

import math
from collections import Counter
from collections.abc import Iterator, Set
from functools import cache

from heliostat.model.demand import Bundle, PlacementGroup, Strategy
from heliostat.model.resources import describe_amount, total
from heliostat.planner.demand.items import on_one_node
from heliostat.planner.supply.capacity import Capacity
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.node_fit import MANY, fit_on_node


def needs_of(gang: PlacementGroup) -> Counter[Bundle]:
    """What must go on one node, and how many times. A STRICT_PACK group is one such thing."""
    return Counter(
        [on_one_node(gang.bundles)] if gang.strategy is Strategy.STRICT_PACK else gang.bundles
    )


class MostThatFits:
    """It errs on the high side, so a group that it rules out can never run on `node_types`."""

    def __init__(self, capacity: Capacity, count: Headcount, node_types: Set[str]) -> None:
        self._capacity, self._count, self._types = capacity, count, node_types
        self._most = cache(self._work_out_most)

    def excesses(self, gang: PlacementGroup) -> Iterator[str]:
        """Each way in which the group is too large, as a sentence."""
        needs = needs_of(gang)
        if gang.strategy is Strategy.STRICT_SPREAD:
            spreads = [((bundle,), count) for bundle, count in needs.items()]
            for alike, count in [*spreads, (tuple(needs), len(gang.bundles))]:
                if (most := self._most(alike, 1)) < count:
                    yield f"the group needs {count} separate nodes, and the maximums allow {most}"
        if gang.strategy is not Strategy.STRICT_PACK:
            for bundle, count in needs.items():
                if (most := self._most((bundle,), MANY)) < count:
                    yield f"the group needs {count} x {bundle}, and the maximums allow {most}"
        for name, units in total(dict(each.shape) for each in gang.bundles).items():
            step = math.gcd(*(dict(each.shape).get(name, 0) for each in gang.bundles))
            if (most := step * self._most((Bundle(((name, step),)),), MANY)) < units:
                wanted, allowed = describe_amount(name, units), describe_amount(name, most)
                yield f"the group needs {wanted} in all, and the maximums allow {allowed}"

    def _work_out_most(self, bundles: tuple[Bundle, ...], top: int) -> int:
        """How many of `bundles` an empty cluster holds, with at most `top` on a node."""
        spec, count, fixed = self._capacity.spec, self._count, 0
        fits = [self._capacity.per_host(each) for each in bundles]
        per_host = {name: min(max(x.get(name, 0) for x in fits), top) for name in self._types}
        for node, copies in self._capacity.sizes_for(bundles):
            held = min(max(fit_on_node(b, node.total, node.labels) for b in bundles), top)
            if node.is_worker and node.node_type in per_host:
                per_host[node.node_type] = max(per_host[node.node_type], held)
            else:
                fixed += held * copies
        slots = spec.max_workers - min(count.slots, 0)
        for name, held in sorted(per_host.items(), key=lambda pair: -pair[1]):
            hosts = min(max(spec.node_types[name].max_workers, count.of(name)), slots)
            fixed, slots = fixed + hosts * held, slots - hosts
        return fixed
