"""A chain for each thing that waits now: demand with no place, and launches on their way."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from heliostat.api.autoscaler.v1.chain_pb2 import (
    STAGE_HELIOSTAT,
    STAGE_NEXT,
    STAGE_PROVIDER,
    STAGE_RAY,
    Step,
)
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.explain.from_events import launch_step, purpose, some_of, step
from heliostat.feeds.fleet import FleetReading
from heliostat.model.demand import Bundle, Demand
from heliostat.model.demand_words import demand_in_words
from heliostat.model.fleet import Backoff, Instance
from heliostat.model.plan import DemandKind, Placement, Unmet
from heliostat.model.reason import Code, Reason, duration, nodes_of, type_named
from heliostat.model.spec import NodeType
from heliostat.planner.explain.sentences import describe_gang
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.wire.times import seconds
from heliostat.words.holds import why_unmet
from heliostat_autoscaler.explain import next_step
from heliostat_autoscaler.latest_round import Decision
from heliostat_autoscaler.reporting.events import STILL_WAITING

MAX_SHAPES = 3

# Ray knows nothing of these.
_OUR_OWN = (DemandKind.SPARE, DemandKind.REPLACEMENT)

_Placed = Mapping[str | None, Sequence[Placement]]
"""By instance id. None stands for the nodes that the plan launches."""


def could_hold(node_type: NodeType, unmet: Unmet, demand: Demand) -> bool:
    if unmet.kind in _OUR_OWN:
        return bool(
            re.search(
                rf"(?<![\w.-]){re.escape(node_type.name)}(?![\w-]|\.\w)", unmet.reason.message
            )
        )
    if unmet.kind is DemandKind.GANG:
        bundles = set(demand.gangs[unmet.position].bundles)
    else:
        requests = demand.floor if unmet.kind is DemandKind.FLOOR else demand.requests
        bundles = {requests[unmet.position].bundle}
    return any(fit_on_type(bundle, node_type) for bundle in bundles)


class Waiting:
    """`events` are the latest launches and unmet demand, oldest first."""

    def __init__(
        self, view: FleetReading, decision: Decision, events: Iterable[Event], now_s: float
    ) -> None:
        self._view, self._decision, self._now_s = view, decision, now_s
        self._kept = {each.instance_id: each.reason for each in decision.plan.kept_in_brief}
        self._launches: defaultdict[tuple[str, str], list[Event]] = defaultdict(list)
        self._began_to_wait: list[Event] = []
        for event in events:
            if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
                self._launches[event.decision_id, event.node_type].append(event)
            elif not event.reason.message.endswith(STILL_WAITING):
                self._began_to_wait.append(event)
        self.demand = decision.demand
        self.hold = view.standing.hold

    def chains(self, node_type: str, unmet: Iterable[Unmet]) -> list[Iterator[Step]]:
        """Each is worked out only when it is read. An empty `node_type` means all."""
        plan = self._decision.plan
        placed = _by_instance(x for x in plan.placements if node_type in ("", x.node_type))
        hosts = [each for each in self._on_their_way() if node_type in ("", each.node_type)]
        planned = [each.node_type for each in plan.launches if node_type in ("", each.node_type)]
        return self._chains(unmet, placed, hosts, planned)

    def chains_for(self, requests: Set[int], gangs: Set[int]) -> list[Iterator[Step]]:
        """Only for the requests and placement groups with these indexes in the demand."""
        plan = self._decision.plan
        unmet = self.unmet_of(requests, gangs)
        parts = (
            each._replace(
                requests=tuple(x for x in each.requests if x[0] in requests),
                gang_bundles=tuple(x for x in each.gang_bundles if x[0] in gangs),
            )
            for each in plan.placements
        )
        placed = _by_instance(each for each in parts if each.requests or each.gang_bundles)
        hosts = [each for each in self._on_their_way() if each.id in placed]
        return self._chains(unmet, placed, hosts, [x.node_type for x in placed.get(None, ())])

    def unmet_of(self, requests: Set[int], gangs: Set[int]) -> list[Unmet]:
        wanted = {DemandKind.REQUEST: requests, DemandKind.GANG: gangs}
        return [x for x in self._decision.plan.unmet if x.position in wanted.get(x.kind, ())]

    def why(self, unmet: Unmet) -> Reason:
        return why_unmet(unmet, self._decision.plan, self.hold)

    def _on_their_way(self) -> Iterator[Instance]:
        unsettled = self._view.fleet.instances.unsettled.values()
        return (each for each in unsettled if each.state in next_step.COMING)

    def _chains(
        self,
        unmet: Iterable[Unmet],
        placed: _Placed,
        on_their_way: Sequence[Instance],
        planned: Iterable[str],
    ) -> list[Iterator[Step]]:
        stuck: defaultdict[object, list[Unmet]] = defaultdict(list)
        for each in unmet:
            stuck[each.kind, each.description, each.reason.code].append(each)
        coming: defaultdict[object, list[Instance]] = defaultdict(list)
        for host in on_their_way:
            coming[host.node_type, host.decision_id, host.hindrance].append(host)
        not_running = {None, *(host.id for host in on_their_way)}
        fitting = [x for key, some in placed.items() if key not in not_running for x in some]
        return [
            *(self._coming(hosts, placed) for hosts in coming.values() if hosts[0].hindrance),
            *map(self._stuck, sorted(stuck.values(), key=lambda u: -sum(x.copies for x in u))),
            *(self._planned(name, placed) for name in dict.fromkeys(planned)),
            *(self._coming(hosts, placed) for hosts in coming.values() if not hosts[0].hindrance),
            *([self._fitting(fitting)] if self._work(fitting) else []),
        ]

    def _stuck(self, alike: Sequence[Unmet]) -> Iterator[Step]:
        first, count = alike[0], sum(each.copies for each in alike)
        code, stage = first.reason.code, STAGE_HELIOSTAT if first.kind in _OUR_OWN else STAGE_RAY
        began = (
            seconds(each.time)
            for each in reversed(self._began_to_wait)
            if each.reason.code == code and each.reason.message.startswith(f"{first.description}: ")
        )
        work = demand_in_words(first.kind, count, first.description)
        yield step(stage, f"needs room for {work}", next(began, None))
        why = self.why(first)
        yield step(STAGE_HELIOSTAT, f"launches nothing: {why.message}", code=why.code)
        if code != Code.BACKING_OFF:
            yield from next_step.after(code) if why.code == code else self._held()
            return
        types = self._view.spec.node_types
        backing_off = [
            each
            for each in self._backing_off()
            if could_hold(types[each.node_type], first, self._decision.demand)
        ]
        yield from map(next_step.failure, backing_off[:MAX_SHAPES])
        if self.hold:
            yield from self._held()
        elif backing_off:
            message = f"Heliostat tries {type_named(backing_off[0].node_type)} again"
            yield step(STAGE_NEXT, message, backing_off[0].retry_time_s)
        else:
            message = "the work waits until the provider has room for the nodes that are held up"
            yield step(STAGE_NEXT, message)

    def _coming(self, hosts: Sequence[Instance], placed: _Placed) -> Iterator[Step]:
        first = min(hosts, key=lambda each: each.hindrance_time_s or each.state_time_s)
        placements = [each for host in hosts for each in placed.get(host.id, ())]
        yield from self._asked(placements, first.node_type)
        nodes = nodes_of(len(hosts), first.node_type)
        if launches := self._launches.get((first.decision_id, first.node_type)):
            yield from (launch_step(each, purpose(each.reason.message)) for each in launches)
        elif first.decision_id:
            launch = step(STAGE_HELIOSTAT, f"launched {nodes}", first.create_time_s)
            launch.decision_id = first.decision_id
            yield launch
        else:
            message = f"adopted {nodes}, which it has no record of launching"
            yield step(STAGE_HELIOSTAT, message, first.create_time_s, Code.ADOPTED)
        kept = self._kept.get(first.id)
        for each in next_step.of_launch(first, kept, self._view.spec, self._now_s):
            if each.stage == STAGE_PROVIDER and sum(x.count for x in launches or ()) > len(hosts):
                each.reason.message = f"for {len(hosts):,} of them: {each.reason.message}"
            yield each

    def _planned(self, name: str, placed: _Placed) -> Iterator[Step]:
        yield from self._asked([p for p in placed.get(None, ()) if p.node_type == name], name)
        hold = self._view.standing.hold
        for launch in self._decision.plan.launches:
            if launch.node_type == name:
                verb = "would launch" if hold else "launches"
                message = f"{verb} {nodes_of(launch.hosts, name)}{purpose(launch.reason.message)}"
                yield step(STAGE_HELIOSTAT, message, code=launch.reason.code)
        if hold:
            yield from self._held()
        else:
            yield step(STAGE_NEXT, "Heliostat asks the provider for the nodes")

    def _held(self) -> Iterator[Step]:
        if hold := self.hold:
            is_rays = hold.code == Code.SHADOW_MODE
            outcome = (
                "Ray's autoscaler decides what to launch" if is_rays else "nothing is launched"
            )
            yield step(STAGE_NEXT, f"{outcome}: {hold.message}", code=hold.code)

    def _fitting(self, placements: Sequence[Placement]) -> Iterator[Step]:
        yield step(STAGE_RAY, f"needs room for {self._work(placements)}")
        growing = {each.instance_id for each in self._decision.plan.resizes}
        growing.update(key for key, each in self._view.fleet.resizes.items() if each.target)
        if used := sorted(growing.intersection(each.instance_id for each in placements)):
            yield step(STAGE_HELIOSTAT, f"launches nothing, and grows {some_of(used)} in place")
            message = "Kubernetes resizes the pod; if it cannot, Heliostat launches a node"
            yield step(STAGE_NEXT, message)
            return
        yield step(STAGE_HELIOSTAT, "launches nothing: the work fits on nodes that are running")
        patience = duration(self._view.spec.policy.fit_patience_s)
        yield step(
            STAGE_NEXT,
            f"Ray should start the work; if it has not after {patience}, Heliostat stops counting "
            "on the room on busy nodes",
        )

    def _asked(self, placements: Sequence[Placement], node_type: str) -> Iterator[Step]:
        """The work, and the failures of other types that it would have fitted."""
        if work := self._work(placements):
            yield step(STAGE_RAY, f"needs room for {work}")
        bundles, types = self._bundles(placements), self._view.spec.node_types
        for each in self._backing_off():
            other = types[each.node_type]
            if other.name != node_type and any(fit_on_type(b, other) for b in bundles):
                yield next_step.failure(each)

    def _backing_off(self) -> list[Backoff]:
        backing_off = (
            each
            for each in self._view.fleet.backoffs.values()
            if each.retry_time_s > self._now_s and each.node_type in self._view.spec.node_types
        )
        return sorted(backing_off, key=lambda each: each.retry_time_s)

    def _bundles(self, placements: Iterable[Placement]) -> Counter[Bundle]:
        bundles: Counter[Bundle] = Counter()
        for placement in placements:
            for index, count in placement.requests:
                bundles[self._decision.demand.requests[index].bundle] += count * placement.copies
        return bundles

    def _work(self, placements: Sequence[Placement]) -> str:
        gangs = {index for each in placements for index, _ in each.gang_bundles}
        bundles = self._bundles(placements)
        shapes = Counter({(DemandKind.REQUEST, str(each)): n for each, n in bundles.items()})
        shapes.update((DemandKind.GANG, describe_gang(self.demand.gangs[n])) for n in sorted(gangs))
        named = shapes.most_common(MAX_SHAPES)
        rest = shapes.total() - sum(count for _, count in named)
        text = ", ".join(demand_in_words(kind, count, shape) for (kind, shape), count in named)
        return f"{text} and {rest:,} more" if rest else text


def _by_instance(placements: Iterable[Placement]) -> _Placed:
    placed = defaultdict(list)
    for each in placements:
        placed[each.instance_id].append(each)
    return dict(placed)
