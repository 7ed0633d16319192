"""Gathers the reasons that bear on a node, a node type, a decision, a job or the cluster."""

import asyncio
import itertools
from collections.abc import Iterator

from heliostat.api.autoscaler.v1 import chain_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainRequest, ExplainResponse
from heliostat.api.autoscaler.v1.listings_pb2 import JobSummary, NodeSummary
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.explain.from_events import of_decision, some_of, step, told
from heliostat.explain.history import MAX_RECENT, EventReader, events_of
from heliostat.feeds.fleet import FleetReading
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Instance, InstanceState
from heliostat.model.snapshot import Node, NodeList, NodeStatus, Snapshot
from heliostat.planner.explain.learnt import describe_learnt
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat.savings.lasting_use import LastingUse, note_use
from heliostat.wire.fleet import write_instance
from heliostat.wire.times import seconds
from heliostat_autoscaler.explain import named_work, next_step, summary
from heliostat_autoscaler.explain.drains import draining, explain_drains
from heliostat_autoscaler.explain.holder_costs import (
    MAX_HOLDERS,
    by_node,
    charges,
    listed,
    priced_node,
)
from heliostat_autoscaler.explain.left_over import if_left_over, left_over_nodes
from heliostat_autoscaler.explain.objects import held_objects
from heliostat_autoscaler.explain.state_reader import NO_GCS, StateReader
from heliostat_autoscaler.explain.unknown_subject import not_found
from heliostat_autoscaler.explain.waiting import Waiting, could_hold
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.node_list import summaries, types_present

MAX_CHAINS = 100
MAX_NODES = 100
MIN_NODE_ID_DIGITS = 8


async def explain(
    request: ExplainRequest,
    rounds: LatestRound,
    use: LastingUse,
    state: Peer,
    telemetry: Peer,
    now_s: float,
) -> ExplainResponse:
    history, ray = EventReader(events_of(telemetry)), StateReader(state)
    inquiry = _Inquiry(rounds, use, ray, history, now_s)
    subject, answer = request.subject, inquiry.answer
    # Users choose these names freely, so a job may well be called as a node type is.
    is_work = bool(subject) and await inquiry.about_work(subject)
    if inquiry.is_type(subject):
        await inquiry.about_type(subject)
        if subject or not request.plan_only:
            await inquiry.about_nodes_of(subject)
    elif not (
        await inquiry.about_instance(subject) or is_work or await inquiry.about_decision(subject)
    ):
        raise await not_found(subject, inquiry.node_types, ray, history.warnings)
    answer.warnings.extend([*history.warnings, *ray.warnings])
    return answer


async def explain_listed(
    row: JobSummary | NodeSummary,
    rounds: LatestRound,
    use: LastingUse,
    ray: StateReader,
    history: EventReader,
    now_s: float,
) -> ExplainResponse:
    """As `explain`, but only for that job or node, whatever else has its name."""
    inquiry = _Inquiry(rounds, use, ray, history, now_s)
    is_job = isinstance(row, JobSummary)
    name = row.name if isinstance(row, JobSummary) else row.id
    if not await (inquiry.about_work if is_job else inquiry.about_instance)(name):
        raise NotFoundError(f"{name!r} has gone")
    inquiry.answer.warnings.extend([*history.warnings, *ray.warnings])
    return inquiry.answer


class _Inquiry:
    """Holds one round's values, since the loop goes on while the other services are asked."""

    def __init__(
        self,
        rounds: LatestRound,
        use: LastingUse,
        ray: StateReader,
        history: EventReader,
        now_s: float,
    ) -> None:
        self._decision = rounds.latest()
        assert rounds.view is not None
        assert rounds.cluster is not None
        self._view: FleetReading = rounds.view
        self._cluster: ClusterView = rounds.cluster
        self._use = use
        self._ray, self._history, self._now_s = ray, history, now_s
        self.node_types = self._view.spec.node_types
        self.answer = ExplainResponse(standing=self._view.message.standing)
        if rounds.problem:
            self.answer.warnings.append(f"the plan may be out of date: {rounds.problem}")

    def is_type(self, name: str) -> bool:
        return not name or name in self.node_types or name in types_present(self._cluster)

    async def about_work(self, name: str) -> bool:
        named, now_s = await self._ray.holders(name=name), self._now_s
        if named is None or not (found := named_work.matches(name, named, now_s)):
            return False
        if named.omitted:
            self.answer.warnings.append(
                f"the totals leave out {named.omitted:,} more actors, tasks or placement groups"
            )
        if more := len(found[named_work.MAX_MATCHES :]):
            self.answer.warnings.append(f"{more:,} more things with this name are left out")
        node_ids = list(by_node(named.holders))
        beside = await self._ray.holders(node_ids=node_ids) if node_ids else None
        if beside is not None and beside.omitted:
            beside = None
        is_waiting = any(not each.node_id for each in named.holders)
        events = await self._launches_and_unmet() if is_waiting else []
        waiting = Waiting(self._view, self._decision, events, self._decision.time_s)
        is_stuck = is_waiting and self._decision.plan.unmet
        left = await self._ray.holders(left_over=True) if is_stuck else None
        for match in found[: named_work.MAX_MATCHES]:
            self.answer.work.append(
                await asyncio.to_thread(
                    named_work.explain_work,
                    match,
                    named,
                    beside,
                    left,
                    self._cluster,
                    waiting,
                    now_s,
                )
            )
        return True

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
        events = await self._launches_and_unmet()
        chains = Waiting(view, decision, events, decision.time_s).chains(name, unmet)
        answer.chains.extend(chain_pb2.Chain(steps=each) for each in chains[:MAX_CHAINS])
        answer.chains_omitted = len(chains[MAX_CHAINS:])
        answer.summary = summary.of_type(answer, self._now_s) if name else plan.summary.message

    async def about_nodes_of(self, name: str) -> None:
        """Of a node type, or of the whole cluster if the name is empty."""
        answer, node = self.answer, self._cluster.snapshot.nodes.by_instance.get(name)
        if name == (self._view.spec.head_node_type or "head"):
            nodes = self._cluster.snapshot.nodes
            node = next((x for x in nodes if x.is_head and x.status is not NodeStatus.DEAD), None)
        # The head's instance id can be the name of its type.
        if node and node.is_head:
            await self._add_holders(node)
        if name in self._view.fleet.instances:
            self._add_summary(name)
        left = await left_over_nodes(self._cluster, name, self._ray, self._now_s)
        answer.left_over_nodes.extend(left[:MAX_NODES])
        answer.left_over_nodes_omitted = len(left[MAX_NODES:])
        leaving = draining(self._cluster, name)
        await self._add_drains(leaving[:MAX_NODES])
        answer.drains_omitted = len(leaving[MAX_NODES:])

    async def about_instance(self, subject: str) -> bool:
        answer, fleet = self.answer, self._view.fleet
        found = _instance_id(subject, self._view, self._cluster.snapshot)
        if found not in fleet.instances:
            found = await self._history.machine_of(found)
        instance = fleet.instances.get(found)
        kept = list(self._decision.plan.kept_among([found]))
        removals = [each for each in self._decision.plan.removals if each.instance_id == found]
        is_coming = instance is not None and instance.state in next_step.COMING
        launch = (instance.decision_id, instance.node_type) if instance and is_coming else ("", "")
        events = await self._history.of_instance(found, *launch)
        node = self._cluster.snapshot.nodes.by_instance.get(found)
        if not (instance or kept or removals or events or node):
            return False
        answer.instance_id = found
        if instance or kept or removals or events:
            answer.node_type = (instance or (kept or removals or events)[0]).node_type
        elif node:
            answer.node_type = node.node_type
        self._add_summary(found)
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
        if node and node.status is not NodeStatus.DEAD:
            await self._add_holders(node)
        await self._add_drains([found])
        answer.summary = summary.of_instance(answer, node)
        return True

    def _add_summary(self, instance_id: str) -> None:
        for each in summaries(self._cluster, self._decision.plan, [instance_id], self._now_s):
            self.answer.node.CopyFrom(each)

    async def _launches_and_unmet(self) -> list[telemetry_pb2.Event]:
        events = await self._history.latest(MAX_PAGE_SIZE, kind=telemetry_pb2.EVENT_KIND_LAUNCH)
        if self._decision.plan.unmet:
            events += await self._history.latest(MAX_PAGE_SIZE, kind=telemetry_pb2.EVENT_KIND_UNMET)
        return events

    async def _add_holders(self, node: Node) -> None:
        answer, now_s, on = self.answer, self._now_s, priced_node(self._cluster, node)
        found = await self._ray.holders(node_ids=[node.id])
        holders = found.holders if found else ()
        is_whole = found is not None and not found.omitted
        priced = listed(charges(on, holders, now_s if is_whole else None), now_s)
        answer.holders.extend(itertools.islice(priced, MAX_HOLDERS))
        answer.holders_omitted = len(holders[MAX_HOLDERS:]) + (found.omitted if found else 0)
        if is_whole and (left := if_left_over(on, holders, now_s)):
            answer.left_over_nodes.append(left)
        if node.status is NodeStatus.IDLE or node.is_head:
            return
        if self._ray.has_no_gcs:
            answer.warnings.append(NO_GCS)
        if node.holds_only_objects:
            use = note_use(self._use, NodeList([node]), now_s).get(node.id)
            since_s = use.since_s if use and use.since_s < now_s else None
            answer.objects.CopyFrom(held_objects(on, since_s, await self._ray.holders(), now_s))
        elif found and not holders and node.status is NodeStatus.RUNNING:
            answer.warnings.append(
                "Ray lists no actor, placement group or task on the node; its record of tasks is "
                "about a second late, so it misses short ones"
            )

    async def _add_drains(self, instance_ids: list[str]) -> None:
        found = await explain_drains(self._cluster, instance_ids, self._ray, self._now_s)
        self.answer.drains.extend(found)

    async def about_decision(self, subject: str) -> bool:
        answer = self.answer
        answer.decision_id = await self._history.whole_decision_id(subject)
        if not answer.decision_id:
            return False
        events = await self._history.of_decision(answer.decision_id)
        answer.MergeFrom(of_decision(answer.decision_id, events))
        chain = answer.chains[0]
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
            message = f"{some_of(gone)}: the instance has gone since; `heliostat why ID` says how"
            yield step(chain_pb2.STAGE_PROVIDER, message)

    def _outlook(self, instance_id: str) -> Iterator[chain_pb2.Step]:
        view, instance = self._view, self._view.fleet.instances.get(instance_id)
        kept = next(iter(self._decision.plan.kept_among([instance_id])), None)
        hold = view.standing.hold
        for each in self._decision.plan.removals:
            if hold and each.instance_id == instance_id:
                message = f"would remove the node: {each.reason.message}"
                yield step(chain_pb2.STAGE_HELIOSTAT, message, code=each.reason.code)
                yield step(chain_pb2.STAGE_NEXT, f"the node stays: {hold.message}", code=hold.code)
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


def _instance_id(subject: str, view: FleetReading, snapshot: Snapshot) -> str:
    """A name that matches nothing is taken for the id of an instance that has gone."""
    if subject in view.fleet.instances:
        return subject
    nodes = snapshot.nodes
    if (node := nodes.by_instance.get(subject)) and node.status is not NodeStatus.DEAD:
        return subject
    if node := nodes.by_id.get(subject):
        return node.instance_id
    found = {each.id for each in view.fleet.instances.values() if each.ip == subject}
    found |= {n.instance_id for n in nodes if n.ip == subject and n.status is not NodeStatus.DEAD}
    found = found or {node.instance_id for node in nodes if node.ip == subject}
    if len(subject) >= MIN_NODE_ID_DIGITS:
        found |= {node.instance_id for node in nodes if node.id.startswith(subject.lower())}
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise InvalidInputError(
            f"{subject!r} matches {len(found)} instances, such as {some}; name one of them"
        )
    return found.pop() if found else subject
