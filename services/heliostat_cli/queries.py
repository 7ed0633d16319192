"""The calls that the command line makes to a running Heliostat."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from heliostat.api.autoscaler.v1 import autoscaler_pb2, savings_pb2, shadow_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.errors import NotFoundError, UnauthenticatedError
from heliostat.rpc.auth import Security
from heliostat.rpc.caller import own_name
from heliostat.rpc.channel import Peer
from heliostat.wire.times import duration, timestamp
from heliostat.words.text import sendable
from heliostat_cli.discovery import service_address
from heliostat_cli.hub_choice import refusing_a_hub
from heliostat_cli.options import ClientOptions

AnswerT = TypeVar("AnswerT")

EVENTS_BEFORE_A_TIME = 1000
EVENTS_IN_A_RANGE = 20_000
PLAN_TIMEOUT_S = 60.0


def ask(
    client: ClientOptions, service: str, query: Callable[[Peer], Awaitable[AnswerT]]
) -> AnswerT:
    async def connected() -> AnswerT:
        async with peer_of(client, service) as peer:
            return await query(peer)

    with refusing_a_hub(client):
        return asyncio.run(connected())


def peer_of(client: ClientOptions, service: str) -> Peer:
    return Peer(service, str(service_address(client.address, service)), client.security())


async def status(peer: Peer) -> autoscaler_pb2.Status:
    method = AutoscalerServiceStub(peer.channel).GetStatus
    return (await peer.call_idempotent(method, autoscaler_pb2.GetStatusRequest())).status


async def explain(
    peer: Peer, subject: str, *, plan_only: bool = False
) -> autoscaler_pb2.ExplainResponse:
    request = autoscaler_pb2.ExplainRequest(subject=sendable(subject), plan_only=plan_only)
    return await peer.call_idempotent(AutoscalerServiceStub(peer.channel).Explain, request)


async def what_if(
    peer: Peer, request: autoscaler_pb2.WhatIfRequest
) -> autoscaler_pb2.WhatIfResponse:
    method = AutoscalerServiceStub(peer.channel).WhatIf
    return await peer.call(method, request, timeout_s=PLAN_TIMEOUT_S)


async def savings(peer: Peer) -> savings_pb2.ListSavingsResponse:
    method = AutoscalerServiceStub(peer.channel).ListSavings
    return await peer.call(method, savings_pb2.ListSavingsRequest(), timeout_s=PLAN_TIMEOUT_S)


async def events(peer: Peer, most: int, **filters: Any) -> telemetry_pb2.ListEventsResponse:
    """Newest first, from as many pages as it takes."""
    method = TelemetryServiceStub(peer.channel).ListEvents
    found = telemetry_pb2.ListEventsResponse()
    while True:
        request = telemetry_pb2.ListEventsRequest(
            page_size=most - len(found.events), page_token=found.next_page_token, **filters
        )
        page = await peer.call_idempotent(method, request)
        found.events.extend(page.events)
        found.next_page_token = page.next_page_token
        if len(found.events) >= most or not page.next_page_token:
            return found


async def past(
    peer: Peer,
    subject: str,
    start_s: float | None,
    end_s: float | None,
    most: int | None = None,
    **scope: str,
) -> telemetry_pb2.ListEventsResponse:
    """The last events of a range, about a node type, instance or decision if one is given."""
    most = most or (EVENTS_BEFORE_A_TIME if start_s is None else EVENTS_IN_A_RANGE)
    times = {"start_time": timestamp(start_s), "end_time": timestamp(end_s), **scope}
    if not subject:
        return await events(peer, most, **times)
    for field in ("node_type", "instance_id", "decision_id"):
        about = {field: sendable(subject)}
        if (await events(peer, 1, **about, **scope)).events:
            return await events(peer, most, **about, **times)
    recent = (await events(peer, EVENTS_IN_A_RANGE, **times)).events
    begun = {each.decision_id for each in recent if each.decision_id.startswith(subject.lower())}
    if len(begun) == 1:
        return await events(peer, most, decision_id=begun.pop(), **times)
    raise NotFoundError(f"{subject!r} is no node type or instance, nor one decision of that time")


async def pause(peer: Peer, length_s: float | None, reason: str) -> autoscaler_pb2.PauseResponse:
    request = autoscaler_pb2.PauseRequest(
        duration=duration(length_s), reason=sendable(reason), requested_by=own_name()
    )
    return await peer.call_idempotent(AutoscalerServiceStub(peer.channel).Pause, request)


async def resume(peer: Peer) -> autoscaler_pb2.ResumeResponse:
    method = AutoscalerServiceStub(peer.channel).Resume
    return await peer.call_idempotent(method, autoscaler_pb2.ResumeRequest())


async def shadow(peer: Peer) -> shadow_pb2.ShadowReport:
    method = AutoscalerServiceStub(peer.channel).GetShadowReport
    return (await peer.call_idempotent(method, autoscaler_pb2.GetShadowReportRequest())).report


async def state(peer: Peer) -> ray_pb.ClusterResourceState:
    """By Ray's own call, which a GCS answers too, and which is refused if the state is stale."""
    method = AutoscalerStateServiceStub(peer.channel).GetClusterStatus
    request, security = ray_pb.GetClusterStatusRequest(), peer.security
    if security.is_default:
        # A GCS with authentication off refuses any token, so first try without ours.
        peer.security = Security()
        with contextlib.suppress(UnauthenticatedError):
            return (await peer.call_idempotent(method, request)).cluster_resource_state
        peer.security = security
    return (await peer.call_idempotent(method, request)).cluster_resource_state
