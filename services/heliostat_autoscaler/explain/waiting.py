"""A chain for each thing that waits now: demand with no place, and launches on their way."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from heliostat.api.autoscaler.v1.chain_pb2 import (
    STAGE_HELIOSTAT,
    STAGE_NEXT,
    STAGE_PROVIDER,
    STAGE_RAY,
    Step,
)
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.feeds.fleet import FleetReading
from heliostat.model.demand import Bundle, Demand
from heliostat.model.fleet import Backoff, Instance
from heliostat.model.plan import DemandKind, Placement, Unmet
from heliostat.model.reason import Code, duration
from heliostat.model.spec import NodeType
from heliostat.planner.explain.sentences import describe_gang
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.wire.times import seconds
from heliostat_autoscaler.explain import next_step
from heliostat_autoscaler.explain.from_events import launch_step, some_of, step
from heliostat_autoscaler.latest_round import Decision
from heliostat_autoscaler.reporting.events import STILL_WAITING

MAX_SHAPES = 3

_WANTS = {
    DemandKind.REQUEST: (STAGE_RAY, "waits for"),
    DemandKind.GANG: (STAGE_RAY, "waits for"),
    DemandKind.FLOOR: (STAGE_RAY, "request_resources asks for"),
    DemandKind.SPARE: (STAGE_HELIOSTAT, "the policy's spare capacity lacks"),
    DemandKind.REPLACEMENT: (STAGE_HELIOSTAT, "the work on draining nodes needs"),
}


def could_hold(node_type: NodeType, unmet: Unmet, demand: Demand) -> bool:
    if unmet.kind in (DemandKind.SPARE, DemandKind.REPLACEMENT):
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
        self._kept = {each.instance_id: each.reason for each in decision.plan.kept}
        self._launches: defaultdict[tuple[str, str], list[Event]] = defaultdict(list)
        self._unmet_since: dict[tuple[str, str], float] = {}
        for event in events:
            if event.kind == telemetry_pb2.EVENT_KIND_LAUNCH:
                self._launches[event.decision_id, event.node_type].append(event)
            elif not event.reason.message.endswith(STILL_WAITING):
                shape = event.reason.message.partition("}: ")[0] + "}"
                self._unmet_since[shape, event.reason.code] = seconds(event.time)
        self._placed: defaultdict[str | None, list[Placement]] = defaultdict(list)
        for placement in decision.plan.placements:
            self._placed[placement.instance_id].append(placement)

    def chains(self, node_type: str, unmet: Iterable[Unmet]) -> list[Iterator[Step]]:
        """Each is worked out only when it is read. An empty `node_type` means all."""
        stuck: defaultdict[object, list[Unmet]] = defaultdict(list)
        for each in unmet:
            stuck[each.kind, each.description, each.reason.code].append(each)
        coming: defaultdict[object, list[Instance]] = defaultdict(list)
        for host in self._view.fleet.instances.unsettled.values():
            if host.state in next_step.COMING and node_type in ("", host.node_type):
                coming[host.node_type, host.decision_id, host.hindrance].append(host)
        hindered = [hosts for hosts in coming.values() if hosts[0].hindrance]
        sound = [hosts for hosts in coming.values() if not hosts[0].hindrance]
        planned = dict.fromkeys(each.node_type for each in self._decision.plan.launches)
        on_their_way = {host.id for hosts in coming.values() for host in hosts}
        fitting = [
            placement
            for key, placements in self._placed.items()
            if key is not None and key not in on_their_way
            for placement in placements
            if node_type in ("", placement.node_type)
        ]
        return [
            *map(self._coming, hindered),
            *map(self._stuck, sorted(stuck.values(), key=lambda u: -sum(x.copies for x in u))),
            *(self._planned(name) for name in planned if node_type in ("", name)),
            *map(self._coming, sound),
            *([self._fitting(fitting)] if self._work(fitting) else []),
        ]

    def _stuck(self, alike: Sequence[Unmet]) -> Iterator[Step]:
        first, count = alike[0], sum(each.copies for each in alike)
        code, (stage, verb) = first.reason.code, _WANTS[first.kind]
        since_s = self._unmet_since.get((first.description, code))
        yield step(stage, f"{verb} {count:,} x {first.description}", since_s)
        yield step(STAGE_HELIOSTAT, f"launches nothing: {first.reason.message}", code=code)
        yield from next_step.after(code)
        if code != Code.BACKING_OFF:
            return
        types = self._view.spec.node_types
        backing_off = [
            each
            for each in self._backing_off()
            if could_hold(types[each.node_type], first, self._decision.demand)
        ]
        yield from map(next_step.failure, backing_off[:MAX_SHAPES])
        if backing_off:
            yield step(
                STAGE_NEXT,
                f"{backing_off[0].node_type} is tried again",
                backing_off[0].retry_time_s,
            )
        else:
            yield step(STAGE_NEXT, "it waits until the provider has room for the stalled hosts")

    def _coming(self, hosts: Sequence[Instance]) -> Iterator[Step]:
        first = min(hosts, key=lambda each: each.hindrance_time_s or each.state_time_s)
        placements = [each for host in hosts for each in self._placed.get(host.id, ())]
        yield from self._asked(placements, first.node_type)
        if launches := self._launches.get((first.decision_id, first.node_type)):
            yield from (launch_step(each, f": {each.reason.message}") for each in launches)
        elif first.decision_id:
            message = f"launched {len(hosts):,} x {first.node_type}"
            launch = step(STAGE_HELIOSTAT, message, first.create_time_s)
            launch.decision_id = first.decision_id
            yield launch
        else:
            message = f"adopted {len(hosts):,} x {first.node_type}, which no plan on record bought"
            yield step(STAGE_HELIOSTAT, message, first.create_time_s, Code.ADOPTED)
        kept = self._kept.get(first.id)
        for each in next_step.of_launch(first, kept, self._view.spec, self._now_s):
            if each.stage == STAGE_PROVIDER and sum(x.count for x in launches or ()) > len(hosts):
                each.reason.message = f"for {len(hosts):,} of them: {each.reason.message}"
            yield each

    def _planned(self, name: str) -> Iterator[Step]:
        yield from self._asked([p for p in self._placed.get(None, ()) if p.node_type == name], name)
        hold = self._view.standing.hold
        for launch in self._decision.plan.launches:
            if launch.node_type == name:
                verb = "would launch" if hold else "launches"
                message = f"{verb} {launch.hosts:,} x {name}: {launch.reason.message}"
                yield step(STAGE_HELIOSTAT, message, code=launch.reason.code)
        if hold:
            yield step(STAGE_NEXT, f"nothing is launched: {hold.message}", code=hold.code)
        else:
            yield step(STAGE_NEXT, "the provider is asked")

    def _fitting(self, placements: Sequence[Placement]) -> Iterator[Step]:
        yield step(STAGE_RAY, f"waits for {self._work(placements)}")
        growing = {each.instance_id for each in self._decision.plan.resizes}
        growing.update(key for key, each in self._view.fleet.resizes.items() if each.target)
        if used := sorted(growing.intersection(each.instance_id for each in placements)):
            yield step(STAGE_HELIOSTAT, f"launches nothing: it grows {some_of(used)} in place")
            yield step(STAGE_NEXT, "Kubernetes resizes the pod; if it cannot, a node is launched")
            return
        yield step(STAGE_HELIOSTAT, "launches nothing: it fits on nodes that are running")
        patience = duration(self._view.spec.policy.fit_patience_s)
        message = f"Ray starts it; busy nodes stop counting as room if it has not in {patience}"
        yield step(STAGE_NEXT, message)

    def _asked(self, placements: Sequence[Placement], node_type: str) -> Iterator[Step]:
        """The work, and the failures of other types that it would have fitted."""
        if work := self._work(placements):
            yield step(STAGE_RAY, f"waits for {work}")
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
        shapes = Counter({str(b): count for b, count in self._bundles(placements).items()})
        shapes.update(describe_gang(self._decision.demand.gangs[n]) for n in sorted(gangs))
        named = shapes.most_common(MAX_SHAPES)
        rest = shapes.total() - sum(count for _, count in named)
        text = ", ".join(f"{count:,} x {shape}" for shape, count in named)
        return f"{text} and {rest:,} more" if rest else text
