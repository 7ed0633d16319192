"""Gathers the reasons that bear on one node, one node type or the whole cluster."""

import asyncio
from typing import Any

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.client.fleets import FleetView
from heliostat.errors import HeliostatError, InvalidInputError, NotFoundError
from heliostat.model.demand import Demand
from heliostat.model.plan import DemandKind, Unmet
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import NodeType
from heliostat.planner.fitting import fit_on_type
from heliostat.rpc.peer import Peer
from heliostat.wire.fleet import write_instance
from heliostat_autoscaler.rounds import Rounds

MAX_EVENTS = 20
MIN_NODE_ID_DIGITS = 8
HISTORY_TIMEOUT_S = 2.0

_DECISIONS = (telemetry_pb2.EVENT_KIND_LAUNCH, telemetry_pb2.EVENT_KIND_REMOVAL)


async def explain(subject: str, rounds: Rounds, telemetry: Peer) -> autoscaler_pb2.ExplainResponse:
    decision, view = rounds.latest(), rounds.view
    assert view is not None
    plan, snapshot = decision.plan, rounds.reading.snapshot if rounds.reading else None
    verdicts = (*plan.removals, *plan.kept)
    answer = autoscaler_pb2.ExplainResponse(standing=view.message.standing)
    changes: dict[str, Any] = {}
    if subject and (
        subject in view.spec.node_types or any(v.node_type == subject for v in verdicts)
    ):
        answer.node_type, node_type = subject, view.spec.node_types.get(subject)
        changes = {
            "launches": [each for each in plan.launches if each.node_type == subject],
            "removals": [each for each in plan.removals if each.node_type == subject],
            "kept": [each for each in plan.kept if each.node_type == subject],
            "unmet": [
                u for u in plan.unmet if node_type and _could_hold(node_type, u, decision.demand)
            ],
        }
    elif subject:
        answer.instance_id = found = _instance_id(subject, view, snapshot)
        changes = {
            "launches": (),
            "removals": [each for each in plan.removals if each.instance_id == found],
            "kept": [each for each in plan.kept if each.instance_id == found],
            "unmet": (),
        }
        answer.node_type = next((v.node_type for v in verdicts if v.instance_id == found), "")
        if instance := view.fleet.instances.get(found):
            answer.instance.CopyFrom(write_instance(instance))
            answer.node_type = instance.node_type
    answer.plan.CopyFrom(decision.message(placements=(), **changes))
    if not answer.instance_id:
        answer.backoffs.extend(b for b in view.message.backoffs if subject in ("", b.node_type))
    if rounds.problem:
        answer.warnings.append(f"the plan may be out of date: {rounds.problem}")
    try:
        answer.history.extend(await _history(telemetry, answer))
    except HeliostatError as error:
        answer.warnings.append(f"the history cannot be read: {error}")
    is_known = answer.HasField("instance") or answer.plan.kept or answer.history
    if answer.instance_id and not is_known:
        types = ", ".join(view.spec.node_types) or "none"
        raise NotFoundError(
            f"{subject!r} is no node, instance or node type; the types are: {types}"
        )
    return answer


def _instance_id(subject: str, view: FleetView, snapshot: Snapshot | None) -> str:
    """A name that matches nothing is taken for the id of an instance that has gone."""
    if subject in view.fleet.instances:
        return subject
    nodes = snapshot.nodes if snapshot else ()
    found = {each.id for each in view.fleet.instances.values() if each.ip == subject}
    found |= {n.instance_id for n in nodes if n.ip == subject and n.status is not NodeStatus.DEAD}
    if len(subject) >= MIN_NODE_ID_DIGITS:
        found |= {node.instance_id for node in nodes if node.id.startswith(subject.lower())}
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise InvalidInputError(f"{subject!r} matches {len(found)} instances; name one, of: {some}")
    return found.pop() if found else subject


def _could_hold(node_type: NodeType, unmet: Unmet, demand: Demand) -> bool:
    if unmet.kind in (DemandKind.SPARE, DemandKind.REPLACEMENT):
        return node_type.name in unmet.reason.message
    if unmet.kind is DemandKind.GANG:
        bundles = set(demand.gangs[unmet.position].bundles)
    else:
        requests = demand.floor if unmet.kind is DemandKind.FLOOR else demand.requests
        bundles = {requests[unmet.position].bundle}
    return any(fit_on_type(bundle, node_type) for bundle in bundles)


async def _history(peer: Peer, about: autoscaler_pb2.ExplainResponse) -> list[telemetry_pb2.Event]:
    method = telemetry_pb2_grpc.TelemetryServiceStub(peer.channel).ListEvents

    async def listed(**filters: Any) -> list[telemetry_pb2.Event]:
        request = telemetry_pb2.ListEventsRequest(page_size=MAX_EVENTS, **filters)
        return list((await peer.call(method, request, timeout_s=HISTORY_TIMEOUT_S)).events)

    if not about.instance_id:
        pages = await asyncio.gather(
            *(listed(kind=k, node_type=about.node_type) for k in _DECISIONS)
        )
        events = [event for page in pages for event in reversed(page)]
        return sorted(events, key=lambda event: event.time.ToMicroseconds())[-MAX_EVENTS:]
    events = (await listed(instance_id=about.instance_id))[::-1]
    # The decision to launch it names its type, since it had no id of its own then.
    if events and (first := events[0]).decision_id:
        kind = telemetry_pb2.EVENT_KIND_LAUNCH
        events[:0] = await listed(
            kind=kind, decision_id=first.decision_id, node_type=first.node_type
        )
    return events
