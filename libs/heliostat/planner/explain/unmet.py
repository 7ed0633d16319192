"""What stands in the way of demand that the plan could not place.

Demand is called infeasible only if it could not be placed even with every doubt in its favour.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, Demand, PlacementGroup, Request, Strategy
from heliostat.model.plan import DemandKind, Unmet
from heliostat.model.reason import (
    ONLY_OBSERVES,
    Code,
    Reason,
    counted,
    duration,
    type_named,
    types_named,
)
from heliostat.model.resources import (
    BYTE_RESOURCES,
    Shape,
    amount_of,
    describe,
    describe_amount,
    to_shape,
    total,
)
from heliostat.model.spec import NodeType
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.explain.limits import Limits
from heliostat.planner.explain.sentences import describe_gang
from heliostat.planner.scale_up.allocate import Served
from heliostat.planner.supply.group_too_large import MostThatFits, needs_of
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.node_fit import (
    MANY,
    could_hold_any,
    fit_by_size,
    fit_on_node,
    fit_on_type,
    undeclared,
)
from heliostat.planner.supply.node_types import hosts_of
from heliostat.planner.supply.offers import PurchaseLimits
from heliostat.planner.supply.resizable import at_its_largest
from heliostat.planner.supply.stalled_launches import last_failure
from heliostat.planner.supply.undersized import describe_undersized

_HOPELESS = (Code.READ_ONLY, Code.NO_TYPE_FITS, Code.NO_LABEL_MATCH)


class Obstacle(NamedTuple):
    reason: Reason
    infeasible: bool = False


def unmet(removals: Removals, tiers: Iterable[Served]) -> Iterator[Unmet]:
    obstacles = {spared: Obstacles(removals, spared) for spared in (False, True)}
    for served in tiers:
        kind, demand = served.tier.kind, served.tier.demand
        # Ray knows nothing of other demand, so it must not be told that that is infeasible.
        is_rays = kind in (DemandKind.REQUEST, DemandKind.FLOOR)
        for index, (bundle, copies) in enumerate(demand.requests):
            if copies:
                some = obstacles[bundle not in served.with_accelerators]
                reason, infeasible = some.for_bundle(bundle)
                if reason.code is Code.UPSCALING_SPEED:
                    # The room that is left under the limits is meant for the launches that wait.
                    reason = next((cause for _, cause in served.held_back), reason)
                yield Unmet(kind, index, copies, str(bundle), reason, infeasible and is_rays)
        for (index, reason), copies in served.held_back.items():
            yield Unmet(kind, index, copies, str(demand.requests[index].bundle), reason, False)
        known: dict[object, tuple[str, Obstacle]] = {}
        for index, gang in enumerate(demand.gangs):
            if gang.bundles:
                some, is_homeless = (
                    obstacles[gang.id not in served.with_accelerators],
                    index in served.homeless,
                )
                if (
                    key := (gang.strategy, gang.bundles, gang.locality, is_homeless, some)
                ) not in known:
                    explain = some.for_locality if is_homeless else some.for_gang
                    known[key] = describe_gang(gang), explain(gang)
                description, obstacle = known[key]
                yield Unmet(DemandKind.GANG, index, 1, description, *obstacle)


class Obstacles:
    def __init__(self, removals: Removals, spares_accelerators: bool) -> None:
        inputs = self._inputs = removals.inputs
        self._removals, self._capacity = removals, inputs.capacity
        self._spec, self._spares_accelerators = inputs.spec, spares_accelerators
        # Many placement groups share a bundle.
        self.for_bundle, self._most_now = cache(self._for_bundle), cache(self._room_now)

    @cached_property
    def _limits(self) -> Limits:
        # Stalled hosts that keep their place only use what the other types have left.
        waiting = self._inputs.stalls.movable - self._removals.uncounted
        hosts = (self._capacity.others[each] for each in waiting)
        return self._limits_for(self._removals.count.without(hosts))

    def _limits_for(self, count: Headcount) -> Limits:
        inputs = self._inputs
        terms = PurchaseLimits(self._spec, inputs.launch_prices, inputs.stalls.failing)
        unbilled = len(inputs.stalls.queued - inputs.stalls.movable)
        return Limits(terms, count, unbilled, inputs.view.fleet.backoffs)

    @cached_property
    def _types(self) -> list[NodeType]:
        types = self._spec.node_types.values()
        return [
            each for each in types if each.max_workers or each.name != self._spec.head_node_type
        ]

    @cached_property
    def _most(self) -> MostThatFits:
        return MostThatFits(
            self._capacity, self._removals.count, {each.name for each in self._types}
        )

    @cached_property
    def _knows_all(self) -> bool:
        """Until a machine of unknown shape has joined, nothing can be called impossible."""
        return all(node.total for node in self._capacity.coming)

    def _for_bundle(self, bundle: Bundle) -> Obstacle:
        if self._spec.read_only:
            return Obstacle(ONLY_OBSERVES)
        if fitting := self._types_for(bundle):
            code, message = self._limits.on_one_more(fitting)
            if code == Code.UPSCALING_SPEED:
                # A stalled launch for older work has the room that seems to be left.
                code, message = self._limits_for(self._removals.count).on_one_more(fitting)
            return Obstacle(Reason(code, message + self._notes(code, [bundle], fitting)))
        hint, sizes = self._hint(bundle), self._capacity.sizes_for([Bundle(bundle.shape)])
        large_enough = any(fit_by_size(bundle.shape, node.total) for node, _ in sizes)
        nodes = self._capacity.sizes_for([bundle]) if large_enough else []
        if any(fit_on_node(bundle, node.total, node.labels) for node, _ in nodes):
            message = "only existing nodes can run this work, and they are full"
            return Obstacle(Reason(Code.NODES_FULL, message + hint))
        if large_enough or self._types_for(Bundle(bundle.shape)):
            wanted = ", or ".join(" and ".join(map(str, rules)) for rules in bundle.selectors)
            message = f"no node type with enough resources matches the label selector {wanted}"
            reason = Reason(Code.NO_LABEL_MATCH, message + hint)
        else:
            reason = Reason(Code.NO_TYPE_FITS, self._lacking(bundle.shape) + hint)
        return Obstacle(reason, self._knows_all and not hint)

    def for_locality(self, gang: PlacementGroup) -> Obstacle:
        obstacle = self.for_gang(gang)
        if gang.locality is None or obstacle.infeasible or obstacle.reason.code in _HOPELESS:
            return obstacle
        label = gang.locality.label
        message = f"all bundles need nodes with the same {label}, and the limits allow too few"
        if gang.locality.strategy is Strategy.STRICT_SPREAD:
            message = (
                f"{len(gang.bundles)} bundles each need a node with a different {label}, and too "
                "few such nodes can be launched"
            )
        return Obstacle(Reason(Code.NO_LOCALITY, message))

    def for_gang(self, gang: PlacementGroup) -> Obstacle:
        needs = needs_of(gang)
        obstacles = [self.for_bundle(bundle) for bundle in needs]
        if found := [each for each in obstacles if each.reason.code in _HOPELESS]:
            reason, infeasible = max(found, key=lambda each: each.infeasible)
            if gang.strategy is Strategy.STRICT_PACK:
                # Its fractions of devices might be laid out better than we have done it.
                summed = to_shape(total(dict(each.shape) for each in gang.bundles))
                infeasible &= self.for_bundle(next(iter(needs))._replace(shape=summed)).infeasible
            return Obstacle(reason, infeasible)
        apart = gang.strategy is Strategy.STRICT_SPREAD
        if excess := next(self._most.excesses(gang), None):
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
        notes = self._notes(code, short or list(needs), fitting)
        return Obstacle(Reason(code, f"not all of the bundles fit: {message}{notes}"))

    def _types_for(self, bundle: Bundle) -> list[NodeType]:
        """The types that would be launched for it if the limits allowed."""
        per_host = self._capacity.per_host(bundle)
        fitting = [each for each in self._types if each.name in per_host]
        plain = [each for each in fitting if each.name in self._capacity.plain_types]
        return plain if plain and self._spares_accelerators else fitting

    def _hint(self, bundle: Bundle) -> str:
        for undersized in self._capacity.undersized.values():
            return f"; {describe_undersized(undersized)}"
        if self._spec.set_aside:
            return f"; {types_named([*self._spec.set_aside])} might fit, once the config is fixed"
        for node_type in self._types:
            if what := undeclared(bundle, node_type):
                return f"; {type_named(node_type.name)} might fit, but does not declare {what}"
        for node_type in self._spec.node_types.values() if self._inputs.view.can_resize else ():
            if node_type.resize and fit_on_type(bundle, at_its_largest(node_type)):
                return f"; {type_named(node_type.name)} might fit if a pod can be resized in place"
        return ""

    def _notes(self, code: str, bundles: Sequence[Bundle], fitting: Sequence[NodeType]) -> str:
        names = {each.name for each in fitting}
        others = self._capacity.accelerator_types - names
        notes = ""
        if any(not others.isdisjoint(self._capacity.per_host(each)) for each in bundles):
            wait_s = self._spec.policy.accelerator_wait_s
            notes = "; accelerator nodes are not launched for this work"
            if wait_s < math.inf:
                notes += f" unless its backlog stops shrinking for {duration(wait_s)}"
        if code in (Code.CLUSTER_MAXIMUM, Code.SPENDING_CAP):
            fleet = self._inputs.view.fleet
            for name in sorted(names & fleet.backoffs.keys())[:1]:
                notes += f"; {last_failure(fleet.backoffs[name])}"
            if closed := sum(each.is_closed for each in fleet.instances.unsettled.values()):
                notes += f"; work is still running on {counted(closed, 'draining node')}"
        for node in self._idle:
            if node.node_type in names and not could_hold_any(node, bundles):
                declared = f"what {type_named(node.node_type)} now declares"
                return f"{notes}; {node.id} is idle, but lacks {declared}"
        return notes

    @cached_property
    def _idle(self) -> list[ClusterNode]:
        """One idle node of each size, of those that stay."""
        keys, removed = self._inputs.view.steady.keys, self._removals.removed
        idle = sorted(
            (n for n in self._capacity.idle if n.id not in removed),
            key=lambda n: n.id,
            reverse=True,
        )
        return list({keys.get(node.id, node.id): node for node in idle}.values())

    def _lacking(self, shape: Shape) -> str:
        hosts = [(each.name, kind) for each in self._types for kind, _ in hosts_of(each)]
        for resource, units in sorted(shape, key=lambda pair: pair[0] in BYTE_RESOURCES):
            most, name = max(((amount_of(r, resource), n) for n, r in hosts), default=(0, ""))
            if most < units:
                nearest = f"; the most is {describe_amount(resource, most)}, on {type_named(name)}"
                return f"no node type has {describe_amount(resource, units)}{nearest * bool(most)}"
        return f"no single node type has all of {describe(shape)}"

    def _room_now(self, bundle: Bundle, apart: bool) -> int:
        """A ceiling on how many fit on free room and within the types' own limits."""
        top = 1 if apart else MANY
        nodes = self._capacity.with_room_for(Demand((Request(bundle, 1),)))
        gone = self._removals.removed.keys() | self._inputs.stalls.movable
        fits = [min(fit_on_node(bundle, x.free, x.labels), top) for x in nodes if x.id not in gone]
        new = (
            self._limits.own_room(t) * min(self._capacity.per_host(bundle)[t.name], top)
            for t in self._types_for(bundle)
        )
        return sum(fits) + sum(new)
