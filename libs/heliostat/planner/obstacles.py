"""What stands in the way of demand that the plan could not place."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from heliostat.model.demand import Bundle, Gang, Strategy
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Code, Reason, counted, duration
from heliostat.model.resources import (
    BYTE_RESOURCES,
    Resources,
    Shape,
    amount_of,
    describe,
    describe_amount,
)
from heliostat.model.spec import NodeType
from heliostat.planner.census import Member, hosts_of, labels_of
from heliostat.planner.fitting import MANY, fit_by_size, fit_on_node, fit_on_type
from heliostat.planner.market import Terms
from heliostat.planner.workload import Workload

MAX_NAMED = 4
_HOPELESS = (Code.READ_ONLY, Code.NO_TYPE_FITS, Code.NO_LABEL_MATCH)


class Obstacle(NamedTuple):
    reason: Reason
    infeasible: bool = False


class Obstacles:
    def __init__(
        self, terms: Terms, members: list[Member], workers: Counter[str], added_price: float
    ) -> None:
        """`workers` is the count of each type, and `members` who stays, under the plan."""
        self._terms = terms
        self._spec = spec = terms.spec
        self._members = members
        self._live = [member for member in members if member.takes_work]
        # Until such a node has joined, nothing can be called impossible.
        self._is_sure = all(member.total for member in self._live if member.on_the_way)
        self._idle = [member for member in members if member.idle_since_s is not None]
        self._workers = workers
        self._added_price = added_price
        self._types = [
            each
            for each in spec.node_types.values()
            if each.max_workers or each.name != spec.head_node_type
        ]

    def for_bundle(self, bundle: Bundle) -> Obstacle:
        if self._spec.read_only:
            return Obstacle(Reason(Code.READ_ONLY, "without a config, Heliostat only observes"))
        if fitting := self._types_for(bundle):
            code, message = self._limits(fitting)
            return Obstacle(Reason(code, message + self._outdated(bundle, fitting)))
        large_enough = self._large_enough(bundle.shape)
        if any(fit_on_node(bundle, member.total, member.labels) for member in large_enough):
            message = "only nodes that the cluster already has can take it, and they are full"
            return Obstacle(Reason(Code.NODES_FULL, message))
        if large_enough or self._types_for(Bundle(bundle.shape)):
            return self._labels(bundle)
        return self._resources(bundle.shape)

    def for_locality(self, gang: Gang) -> Obstacle:
        obstacle = self.for_gang(gang)
        if gang.locality is None or obstacle.infeasible or obstacle.reason.code in _HOPELESS:
            return obstacle
        label = gang.locality.label
        message = f"the limits leave no one value of {label} with room for all of its bundles"
        if gang.locality.strategy is Strategy.STRICT_SPREAD:
            message = f"it needs room in {len(gang.bundles)} different values of {label}"
        return Obstacle(Reason(Code.NO_LOCALITY, message))

    def for_gang(self, gang: Gang) -> Obstacle:
        alone = Workload((), [gang], (), {})
        (kind,), items = alone.kinds, alone.items
        bundles = [items[item].bundle for item in kind.needs]
        obstacles = [self.for_bundle(bundle) for bundle in bundles]
        if found := [each for each in obstacles if each.reason.code in _HOPELESS]:
            return max(found, key=lambda each: each.infeasible)
        if kind.spread >= 0:
            needs = [([items[item].bundle], count) for item, count in kind.needs.items()]
            for alike, count in [*needs, (bundles, len(kind.parts))]:
                if (most := self._most_ever(alike, one_a_node=True)) < count:
                    message = f"it needs {count} separate nodes, and the maximums allow {most}"
                    return Obstacle(Reason(Code.GANG_TOO_LARGE, message), self._is_sure)
        for bundle, count in zip(bundles, kind.needs.values(), strict=True):
            if (most := self._most_ever([bundle], one_a_node=False)) < count:
                message = f"it needs {count} x {bundle}, and the maximums allow room for {most}"
                return Obstacle(Reason(Code.GANG_TOO_LARGE, message), self._is_sure)
        fitting = {each.name: each for bundle in bundles for each in self._types_for(bundle)}
        if not fitting:
            return obstacles[0]
        code, message = self._limits(list(fitting.values()))
        return Obstacle(Reason(code, f"not all of its bundles fit: {message}"))

    @cached_property
    def _spending(self) -> float:
        return self._terms.spending(self._members) + self._added_price

    @cached_property
    def _largest(self) -> Resources:
        """The most that any one member has of each resource."""
        largest: dict[str, int] = {}
        for member in self._live:
            largest.update(
                pair for pair in member.total.items() if pair[1] > largest.get(pair[0], 0)
            )
        return largest

    def _large_enough(self, shape: Shape) -> list[Member]:
        if not fit_by_size(shape, self._largest):
            return []
        return [member for member in self._live if fit_by_size(shape, member.total)]

    def _types_for(self, bundle: Bundle) -> list[NodeType]:
        return [each for each in self._types if fit_on_type(bundle, each)]

    def _outdated(self, bundle: Bundle, fitting: Sequence[NodeType]) -> str:
        names = {each.name for each in fitting}
        for member in self._idle:
            if member.node_type in names and not fit_on_node(bundle, member.total, member.labels):
                return f"; {member.id} is idle, but lacks what {member.node_type} now declares"
        return ""

    def _limits(self, fitting: Sequence[NodeType]) -> Reason:
        """The limit that holds back these types. Of several, the one that ends by itself leads."""
        causes: dict[Code, list[str]] = {}
        for node_type in fitting:
            code, cause = self._limit(node_type)
            if cause not in causes.setdefault(code, []):
                causes[code].append(cause)
        order = [Code.BACKING_OFF, Code.SPENDING_CAP, Code.CLUSTER_MAXIMUM, Code.TYPE_MAXIMUM]
        sentences = [cause for code in order for cause in causes.get(code, ())]
        more = len(sentences) - MAX_NAMED
        rest = f"; and so on for {counted(more, 'more type')}" if more > 0 else ""
        return Reason(min(causes, key=order.index), "; ".join(sentences[:MAX_NAMED]) + rest)

    def _limit(self, node_type: NodeType) -> tuple[Code, str]:
        name, size = node_type.name, node_type.hosts_per_replica
        type_room = node_type.max_workers - self._workers[name]
        cluster_room = self._spec.max_workers - self._workers.total()
        cap, backoff = self._spec.policy.max_price_per_hour, self._terms.resting.get(name)
        if min(type_room, cluster_room) >= size:
            if backoff:
                wait = duration(backoff.retry_time_s - backoff.fail_time_s)
                return (
                    Code.BACKING_OFF,
                    f"{name} failed to launch and rests {wait}: {backoff.message}",
                )
            price = self._terms.prices.per_host[name] * size
            # A gang may need more than one, so the cap binds if it allows fewer than the others.
            most_hosts = min(type_room, cluster_room)
            if (
                cap is not None
                and self._spending + price * (most_hosts // size) > cap + PRICE_SLACK
            ):
                spent = (
                    f"the workers cost {self._spending:,.2f} an hour, against a cap of {cap:,.2f}"
                )
                return Code.SPENDING_CAP, f"{spent}, and {name} costs {price:,.2f}"
        if type_room < size or type_room <= cluster_room:
            return Code.TYPE_MAXIMUM, f"{name} {_near(type_room)} {node_type.max_workers}"
        most = counted(self._spec.max_workers, "worker")
        return Code.CLUSTER_MAXIMUM, f"the cluster {_near(cluster_room)} {most}"

    def _labels(self, bundle: Bundle) -> Obstacle:
        wanted = ", or ".join(" and ".join(map(str, selector)) for selector in bundle.selectors)
        message = f"no node type with room for it has labels that match {wanted}"
        keys = {rule.key for selector in bundle.selectors for rule in selector}
        # Ray sets some labels when a node starts, so a type that lacks them might still do.
        unknown = sorted(
            key
            for key in keys
            if key.startswith("ray.io/")
            and any(key not in labels_of(each) for each in self._types_for(Bundle(bundle.shape)))
        )
        if unknown:
            message += f"; if a type's nodes get {unknown[0]} when they start, add it to its labels"
        return Obstacle(Reason(Code.NO_LABEL_MATCH, message), self._is_sure and not unknown)

    def _resources(self, shape: Shape) -> Obstacle:
        hosts = [(each.name, kind) for each in self._types for kind, _ in hosts_of(each)]
        # Ray detects memory, so a type that does not declare it might still do.
        declared = tuple(pair for pair in shape if pair[0] not in BYTE_RESOURCES)
        for name, resources in hosts:
            unknown = [r for r, _ in shape if r in BYTE_RESOURCES and r not in resources]
            known = declared + tuple(p for p in shape if p[0] in BYTE_RESOURCES & resources.keys())
            if unknown and fit_by_size(known, resources):
                message = (
                    f"{name} might take it, but does not declare {unknown[0]} in its resources"
                )
                return Obstacle(Reason(Code.NO_TYPE_FITS, message))
        message = f"no one node type has all of {describe(shape)}"
        for resource, units in reversed(declared + shape):
            most, name = max(((amount_of(r, resource), n) for n, r in hosts), default=(0, ""))
            if most < units and (most or resource not in BYTE_RESOURCES):
                message = f"no node type has {describe_amount(resource, units)}"
                if most:
                    message += f"; the most is {describe_amount(resource, most)}, on {name}"
        return Obstacle(Reason(Code.NO_TYPE_FITS, message), self._is_sure)

    def _most_ever(self, bundles: Sequence[Bundle], one_a_node: bool) -> int:
        """A ceiling on how many of any of `bundles` the cluster could hold with no other work."""
        top = 1 if one_a_node else MANY
        per_host = {t.name: min(max(fit_on_type(b, t) for b in bundles), top) for t in self._types}
        fixed = 0
        for member in self._live:
            held = min(max(fit_on_node(b, member.total, member.labels) for b in bundles), top)
            if member.is_worker and member.node_type in per_host:
                per_host[member.node_type] = max(per_host[member.node_type], held)
            else:
                fixed += held
        slots = max(self._spec.max_workers, self._workers.total())
        for name, held in sorted(per_host.items(), key=lambda pair: -pair[1]):
            hosts = min(max(self._spec.node_types[name].max_workers, self._workers[name]), slots)
            fixed, slots = fixed + hosts * held, slots - hosts
        return fixed


def _near(room: int) -> str:
    if room > 0:
        return f"has room for only {counted(room, 'more host')} under its maximum of"
    return "is at its maximum of"
