"""What stands in the way of demand that the plan could not place.

Demand is called infeasible only if it could not be placed even with every doubt in its favour.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from heliostat.model.demand import Bundle, PlacementGroup, Strategy
from heliostat.model.prices import is_plain
from heliostat.model.reason import ONLY_OBSERVES, Code, Reason
from heliostat.model.resources import (
    BYTE_RESOURCES,
    Resources,
    Shape,
    amount_of,
    describe,
    describe_amount,
    to_shape,
    total,
)
from heliostat.model.spec import NodeType
from heliostat.planner.demand.items import DemandItems
from heliostat.planner.explain.limits import Limits
from heliostat.planner.explain.node_fit import (
    MANY,
    fit_by_size,
    fit_on_node,
    fit_on_type,
    undeclared,
)
from heliostat.planner.supply.capacity import ClusterNode, hosts_of

_HOPELESS = (Code.READ_ONLY, Code.NO_TYPE_FITS, Code.NO_LABEL_MATCH)
_SPARED = "; accelerators are not bought for it unless every node type has a price"


class Obstacle(NamedTuple):
    reason: Reason
    infeasible: bool = False


class Obstacles:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._spec = spec = limits.terms.spec
        self._live = [member for member in limits.members if member.takes_work]
        self._idle = [member for member in self._live if member.idle_since_s is not None]
        # Until a machine of unknown shape has joined, nothing can be called impossible.
        self._knows_all = all(member.total for member in self._live if member.on_the_way)
        self._types = [
            each
            for each in spec.node_types.values()
            if each.max_workers or each.name != spec.head_node_type
        ]

    def for_bundle(self, bundle: Bundle) -> Obstacle:
        if self._spec.read_only:
            return Obstacle(ONLY_OBSERVES)
        if fitting := self._types_for(bundle):
            code, message = self._limits.on_one_more(fitting)
            return Obstacle(Reason(code, message + self._notes([bundle], fitting)))
        hint, large_enough = self._hint(bundle), self._large_enough(bundle.shape)
        if any(fit_on_node(bundle, member.total, member.labels) for member in large_enough):
            message = "only nodes that the cluster already has can take it, and they are full"
            return Obstacle(Reason(Code.NODES_FULL, message + hint))
        if large_enough or self._types_for(Bundle(bundle.shape)):
            wanted = ", or ".join(" and ".join(map(str, rules)) for rules in bundle.selectors)
            message = f"no node type with room for it has labels that match {wanted}"
            reason = Reason(Code.NO_LABEL_MATCH, message + hint)
        else:
            reason = Reason(Code.NO_TYPE_FITS, self._lacking(bundle.shape) + hint)
        return Obstacle(reason, self._knows_all and not hint)

    def for_locality(self, gang: PlacementGroup) -> Obstacle:
        obstacle = self.for_gang(gang)
        if gang.locality is None or obstacle.infeasible or obstacle.reason.code in _HOPELESS:
            return obstacle
        label = gang.locality.label
        message = f"the limits leave no one value of {label} with room for all of its bundles"
        if gang.locality.strategy is Strategy.STRICT_SPREAD:
            message = f"it needs room in {len(gang.bundles)} more values of {label}"
        return Obstacle(Reason(Code.NO_LOCALITY, message))

    def for_gang(self, gang: PlacementGroup) -> Obstacle:
        alone = DemandItems((), [gang], (), {})
        (kind,) = alone.kinds
        needs = {alone.items[item].bundle: count for item, count in kind.needs.items()}
        obstacles = [self.for_bundle(bundle) for bundle in needs]
        if found := [each for each in obstacles if each.reason.code in _HOPELESS]:
            reason, infeasible = max(found, key=lambda each: each.infeasible)
            if gang.strategy is Strategy.STRICT_PACK:
                # Its fractions of devices might be laid out better than we have done it.
                summed = to_shape(total(dict(each.shape) for each in gang.bundles))
                infeasible &= self.for_bundle(next(iter(needs))._replace(shape=summed)).infeasible
            return Obstacle(reason, infeasible)
        apart = kind.spread >= 0
        if excess := next(self._excesses(gang, needs, apart), None):
            hint = next(filter(None, map(self._hint, needs)), "")
            return Obstacle(
                Reason(Code.GANG_TOO_LARGE, excess + hint), self._knows_all and not hint
            )
        short = [each for each, count in needs.items() if self._most_now(each, apart) < count]
        fitting = list(
            {t.name: t for each in short or needs for t in self._types_for(each)}.values()
        )
        if not fitting:
            return self.for_bundle(next(iter(short or needs)))
        code, message = (self._limits.of_their_own if short else self._limits.on_several)(fitting)
        notes = self._notes(short or list(needs), fitting)
        return Obstacle(Reason(code, f"not all of its bundles fit: {message}{notes}"))

    def _types_for(self, bundle: Bundle) -> list[NodeType]:
        """The types that would be launched for it if the limits allowed."""
        fitting = [each for each in self._types if fit_on_type(bundle, each)]
        plain = list(filter(is_plain, fitting)) if self._limits.terms.spares_accelerators else []
        return plain or fitting

    @cached_property
    def _largest(self) -> Resources:
        """The most that any one member has of each resource."""
        largest: dict[str, int] = {}
        for member in self._live:
            largest |= {name: n for name, n in member.total.items() if n > largest.get(name, 0)}
        return largest

    def _large_enough(self, shape: Shape) -> list[ClusterNode]:
        if not fit_by_size(shape, self._largest):
            return []
        return [member for member in self._live if fit_by_size(shape, member.total)]

    def _hint(self, bundle: Bundle) -> str:
        for cause in self._limits.terms.undersized.values():
            return f"; {cause}"
        if self._spec.set_aside:
            return f"; {', '.join(self._spec.set_aside)} might take it, but is set aside as faulty"
        for node_type in self._types:
            if what := undeclared(bundle, node_type):
                return f"; {node_type.name} might take it, but does not declare {what}"
        return ""

    def _notes(self, bundles: Sequence[Bundle], fitting: Sequence[NodeType]) -> str:
        names = {each.name for each in fitting}
        others = [each for each in self._types if each.name not in names and each.max_workers]
        notes = _SPARED * any(fit_on_type(bundle, each) for bundle in bundles for each in others)
        for member in self._idle:
            if member.node_type in names and not any(
                fit_on_node(b, member.total, member.labels) for b in bundles
            ):
                return (
                    f"{notes}; {member.id} is idle, but lacks what {member.node_type} now declares"
                )
        return notes

    def _lacking(self, shape: Shape) -> str:
        hosts = [(each.name, kind) for each in self._types for kind, _ in hosts_of(each)]
        for resource, units in sorted(shape, key=lambda pair: pair[0] in BYTE_RESOURCES):
            most, name = max(((amount_of(r, resource), n) for n, r in hosts), default=(0, ""))
            if most < units:
                nearest = f"; the most is {describe_amount(resource, most)}, on {name}"
                return f"no node type has {describe_amount(resource, units)}{nearest * bool(most)}"
        return f"no one node type has all of {describe(shape)}"

    def _excesses(
        self, gang: PlacementGroup, needs: dict[Bundle, int], apart: bool
    ) -> Iterator[str]:
        """Each way in which the gang is more than the maximums allow, even with no other work."""
        spreads = [([bundle], count) for bundle, count in needs.items()]
        for alike, count in [*spreads, (list(needs), len(gang.bundles))] if apart else ():
            if (most := self._most_ever(alike, 1)) < count:
                yield f"it needs {count} separate nodes, and the maximums allow {most}"
        if gang.strategy is not Strategy.STRICT_PACK:
            for bundle, count in needs.items():
                if (most := self._most_ever([bundle], MANY)) < count:
                    yield f"it needs {count} x {bundle}, and the maximums allow room for {most}"
        for name, units in total(dict(each.shape) for each in gang.bundles).items():
            step = math.gcd(*(dict(each.shape).get(name, 0) for each in gang.bundles))
            if (most := step * self._most_ever([Bundle(((name, step),))], MANY)) < units:
                wanted, allowed = describe_amount(name, units), describe_amount(name, most)
                yield f"it needs {wanted} in all, and the maximums allow {allowed}"

    def _most_now(self, bundle: Bundle, apart: bool) -> int:
        """A ceiling on how many fit on free room and within the types' own limits."""
        top = 1 if apart else MANY
        fits = [min(fit_on_node(bundle, each.free, each.labels), top) for each in self._live]
        new = (
            self._limits.own_room(t) * min(fit_on_type(bundle, t), top)
            for t in self._types_for(bundle)
        )
        return sum(fits) + sum(new)

    def _most_ever(self, bundles: Sequence[Bundle], top: int) -> int:
        """A ceiling on how many of `bundles` an empty cluster holds, at most `top` on a node."""
        per_host = {t.name: min(max(fit_on_type(b, t) for b in bundles), top) for t in self._types}
        workers, fixed = self._limits.workers, 0
        for member in self._live:
            held = min(max(fit_on_node(b, member.total, member.labels) for b in bundles), top)
            if member.is_worker and member.node_type in per_host:
                per_host[member.node_type] = max(per_host[member.node_type], held)
            else:
                fixed += held
        slots = max(self._spec.max_workers, workers.total())
        for name, held in sorted(per_host.items(), key=lambda pair: -pair[1]):
            hosts = min(max(self._spec.node_types[name].max_workers, workers[name]), slots)
            fixed, slots = fixed + hosts * held, slots - hosts
        return fixed
