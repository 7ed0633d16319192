"""Gathers the reasons that bear on one node, node type or decision, or on the whole cluster."""

from collections.abc import Iterator

from heliostat.api.autoscaler.v1 import chain_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.feeds.fleet import FleetReading
from heliostat.model.fleet import Instance, InstanceState
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.planner.explain.learnt import describe_learnt
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat.wire.fleet import write_instance
from heliostat.wire.times import seconds
from heliostat_autoscaler.explain import next_step
from heliostat_autoscaler.explain.from_events import some_of, step, told
from heliostat_autoscaler.explain.history import MAX_RECENT, EventReader
from heliostat_autoscaler.explain.waiting import Waiting, could_hold
from heliostat_autoscaler.latest_round import Decision, LatestRound

MAX_CHAINS = 100
MIN_NODE_ID_DIGITS = 8


async def explain(subject: str, rounds: LatestRound, telemetry: Peer) -> ExplainResponse:
    decision, view = rounds.latest(), rounds.view
    assert view is not None
    snapshot = rounds.reading.snapshot if rounds.reading else None
    history = EventReader(telemetry)
    inquiry = _Inquiry(decision, view, snapshot, history)
    if rounds.problem:
        inquiry.answer.warnings.append(f"the plan may be out of date: {rounds.problem}")
    present = {x.node_type for x in decision.plan.kept} | {
        x.node_type for x in decision.plan.removals
    }
    if subject in ("", *view.spec.node_types, *present):
        await inquiry.about_type(subject)
    elif not (await inquiry.about_instance(subject) or await inquiry.about_decision(subject)):
        types = ", ".join(view.spec.node_types) or "none"
        raise NotFoundError(
            f"{subject!r} is no node, instance, decision or node type; the types are: {types}"
            + "".join(f"; {each}" for each in history.warnings)
        )
    inquiry.answer.warnings.extend(history.warnings)
    return inquiry.answer


class _Inquiry:
    """Holds one round's values, since the loop goes on while the history is read."""

    def __init__(
        self,
        decision: Decision,
        view: FleetReading,
        snapshot: Snapshot | None,
        history: EventReader,
    ) -> None:
        self.answer = ExplainResponse(standing=view.message.standing)
        self._decision, self._view, self._snapshot = decision, view, snapshot
        self._history = history
        self._kept = {each.instance_id: each for each in decision.plan.kept}

    async def about_type(self, name: str) -> None:
        """An empty name means the whole cluster."""
        answer, decision, view, history = self.answer, self._decision, self._view, self._history
        plan, node_type = decision.plan, view.spec.node_types.get(name)
        unmet = [
            each
            for each in plan.unmet
            if not name or (node_type and could_hold(node_type, each, decision.demand))
        ]
        answer.node_type = name
        answer.plan.CopyFrom(
            decision.message(
                placements=(),
                launches=[each for each in plan.launches if name in ("", each.node_type)],
                resizes=[each for each in plan.resizes if name in ("", each.node_type)],
                removals=[each for each in plan.removals if name in ("", each.node_type)],
                kept=[each for each in plan.kept if name in ("", each.node_type)],
                unmet=unmet,
            )
        )
        for each in [name] if name else view.spec.node_types:
            answer.learnt.extend(describe_learnt(view.spec, decision.history, each))
        answer.backoffs.extend(b for b in view.message.backoffs if name in ("", b.node_type))
        answer.history.extend((await history.decisions(MAX_RECENT, node_type=name))[-MAX_RECENT:])
        events = await history.latest(MAX_PAGE_SIZE, kind=telemetry_pb2.EVENT_KIND_LAUNCH)
        if unmet:
            events += await history.latest(MAX_PAGE_SIZE, kind=telemetry_pb2.EVENT_KIND_UNMET)
        chains = Waiting(view, decision, events, decision.time_s).chains(name, unmet)
        answer.chains.extend(chain_pb2.Chain(steps=each) for each in chains[:MAX_CHAINS])
        answer.chains_omitted = len(chains[MAX_CHAINS:])

    async def about_instance(self, subject: str) -> bool:
        answer, fleet = self.answer, self._view.fleet
        found = _instance_id(subject, self._view, self._snapshot)
        if found not in fleet.instances:
            found = await self._history.machine_of(found)
        instance = fleet.instances.get(found)
        kept = [self._kept[found]] if found in self._kept else []
        removals = [each for each in self._decision.plan.removals if each.instance_id == found]
        is_coming = instance is not None and instance.state in next_step.COMING
        launch = (instance.decision_id, instance.node_type) if instance and is_coming else ("", "")
        events = await self._history.of_instance(found, *launch)
        if not (instance or kept or removals or events):
            return False
        answer.instance_id = found
        answer.node_type = (instance or (kept or removals or events)[0]).node_type
        if instance:
            answer.instance.CopyFrom(write_instance(instance))
        answer.plan.CopyFrom(
            self._decision.message(
                placements=(), launches=(), resizes=(), unmet=(), removals=removals, kept=kept
            )
        )
        answer.history.extend(events)
        chain = answer.chains.add(steps=told(events, name_instances=False))
        if not (instance and events and _is_outrun(instance, events[-1])):
            chain.steps.extend(self._outlook(found))
        return True

    async def about_decision(self, subject: str) -> bool:
        answer = self.answer
        answer.decision_id = await self._history.whole_decision_id(subject)
        if not answer.decision_id:
            return False
        events = await self._history.of_decision(answer.decision_id)
        answer.history.extend(events)
        chain = answer.chains.add(steps=told(events, name_instances=True))
        unsettled: dict[object, list[Instance]] = {}
        last = {event.instance_id: event for event in events}
        for each in self._view.fleet.instances.values():
            if each.id in last and _is_outrun(each, last[each.id]):
                continue
            if each.decision_id == answer.decision_id and each.state is not InstanceState.RUNNING:
                unsettled.setdefault((each.node_type, each.state, each.hindrance), []).append(each)
        for hosts in unsettled.values():
            links = list(self._outlook(hosts[0].id))
            for link in links[:1]:
                link.reason.message = f"{some_of([h.id for h in hosts])}: {link.reason.message}"
            chain.steps.extend(links)
        # Events reach the history a moment before the round that has seen them.
        seen = [each for each in last.values() if seconds(each.time) < self._decision.time_s]
        chain.steps.extend(self._since_joining(seen))
        return True

    def _since_joining(self, events: list[telemetry_pb2.Event]) -> Iterator[chain_pb2.Step]:
        """A machine's later events belong to the decision that removed it."""
        joined = [x.instance_id for x in events if x.to_state == InstanceState.RUNNING.value]
        if gone := [each for each in joined if each not in self._view.fleet.instances]:
            message = f"{some_of(gone)}: it has gone since; `heliostat why` with its id says how"
            yield step(chain_pb2.STAGE_PROVIDER, message)

    def _outlook(self, instance_id: str) -> Iterator[chain_pb2.Step]:
        view, instance = self._view, self._view.fleet.instances.get(instance_id)
        kept = self._kept.get(instance_id)
        hold = view.standing.hold
        for each in self._decision.plan.removals:
            if hold and each.instance_id == instance_id:
                message = f"would remove it: {each.reason.message}"
                yield step(chain_pb2.STAGE_HELIOSTAT, message, code=each.reason.code)
                yield step(chain_pb2.STAGE_NEXT, f"it stays: {hold.message}", code=hold.code)
                return
        if instance and instance.state in next_step.COMING:
            yield from next_step.of_launch(
                instance, kept.reason if kept else None, view.spec, self._decision.time_s
            )
        else:
            yield from next_step.of_host(instance, kept, view.spec)


def _is_outrun(instance: Instance, last: telemetry_pb2.Event) -> bool:
    """The history can be a moment ahead of the latest round, whose outlook is then past."""
    has_moved = last.to_state not in (0, instance.state.value)
    return has_moved and seconds(last.time) >= instance.state_time_s - 1e-6


def _instance_id(subject: str, view: FleetReading, snapshot: Snapshot | None) -> str:
    """A name that matches nothing is taken for the id of an instance that has gone."""
    if subject in view.fleet.instances:
        return subject
    nodes = snapshot.nodes if snapshot else ()
    found = {each.id for each in view.fleet.instances.values() if each.ip == subject}
    found |= {n.instance_id for n in nodes if n.ip == subject and n.status is not NodeStatus.DEAD}
    found = found or {node.instance_id for node in nodes if node.ip == subject}
    if len(subject) >= MIN_NODE_ID_DIGITS:
        found |= {node.instance_id for node in nodes if node.id.startswith(subject.lower())}
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise InvalidInputError(f"{subject!r} matches {len(found)} instances; name one, of: {some}")
    return found.pop() if found else subject
