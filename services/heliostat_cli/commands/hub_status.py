"""Runs `heliostat status`, `why` and `savings` against a hub."""

import contextlib
import time
from typing import Any

from google.protobuf.message import Message
from rich.console import Group, RenderableType

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import NotFoundError, UnsupportedError
from heliostat.rpc.channel import Peer
from heliostat.wire import hub_words as words
from heliostat.wire.times import seconds
from heliostat_cli import hub_queries, queries
from heliostat_cli.hub_choice import Hub
from heliostat_cli.options import Output
from heliostat_cli.query_options import Scope
from heliostat_cli.render import reports
from heliostat_cli.render.events import clock
from heliostat_cli.render.hub_clusters import (
    OTHER_MATCHES_SHOWN,
    ROWS_SHOWN,
    ClustersView,
    cluster_view,
    cluster_why_view,
)
from heliostat_cli.render.hub_source import source_line
from heliostat_cli.render.savings import hub_savings_view
from heliostat_cli.render.why import LINES_BEFORE_A_TIME, past_view, why_view

# A table of the 20,000 that JSON may have would take Rich many seconds.
EVENTS_OF_MANY_CLUSTERS = 1000


def print_clusters(hub: Hub, output: Output, *, with_ended: bool, everything: bool) -> bool:
    """False if a cluster is unhealthy, or has gone silent in the last hours."""
    most = _rows(output, everything)
    listing = hub.ask(
        lambda peer: hub_queries.clusters(peer, hub.scope, with_ended=with_ended, most_ended=most)
    )
    view = ClustersView(listing, most, with_ended or bool(hub.scope.cluster))
    _print(hub, output, listing, view)
    return not any(words.needs_attention(each, time.time()) for each in listing.clusters)


def print_cluster(hub: Hub, output: Output, height: int | None) -> bool:
    """False if the cluster is unhealthy or silent."""
    answer, others = hub.ask(lambda p: hub_queries.cluster(p, hub.scope, OTHER_MATCHES_SHOWN))
    view = cluster_view(answer, others, height and height - 1)
    _print(hub, output, answer, view, other_clusters=list(map(reports.as_data, others)))
    return not words.fails(answer.cluster)


def print_why(hub: Hub, output: Output) -> None:
    """What the last reports say."""
    if hub.scope.cluster:
        answer, others = hub.ask(lambda p: hub_queries.cluster(p, hub.scope, OTHER_MATCHES_SHOWN))
        view = cluster_why_view(answer, others)
        _print(hub, output, answer, view, other_clusters=list(map(reports.as_data, others)))
        return
    listing = hub.ask(lambda peer: hub_queries.clusters(peer, hub.scope))
    troubled = [each for each in listing.clusters if each.condition in words.IN_TROUBLE]
    hint = reports.line(("--cluster says more of one, and --since lists events.", "dim"))
    whole = Group(ClustersView(listing, None, only_troubles=True), "", hint)
    _print(hub, output, listing, whole, clusters=list(map(reports.as_data, troubled)))


def print_explanation(hub: Hub, output: Output, subject: str) -> None:
    """A node type has only events, and so has a node of an earlier cluster with the same name."""
    try:
        answer = hub.ask(lambda peer: hub_queries.explain(peer, hub.scope, subject))
    except UnsupportedError:
        # An earlier hub has only the events.
        print_events(hub, output, subject, None, None)
        return
    except NotFoundError as unknown:
        try:
            print_events(hub, output, subject, None, None)
        except NotFoundError:
            raise unknown from None
        return
    view = why_view(answer.explanation)
    if answer.HasField("report_time"):
        as_of = reports.line((f"As of {clock(seconds(answer.report_time))} UTC", "dim"))
        view = Group(as_of, view)
    # A program finds `events` whatever the subject is.
    page = telemetry_pb2.ListEventsResponse()
    if output is Output.JSON:
        with contextlib.suppress(NotFoundError):
            page = _events(hub, output, subject, None, None)
    _print(hub, output, answer, view, **reports.as_data(page))


def print_events(
    hub: Hub, output: Output, subject: str, start_s: float | None, end_s: float | None
) -> None:
    page = _events(hub, output, subject, start_s, end_s)
    _print(hub, output, page, past_view(page, LINES_BEFORE_A_TIME if start_s is None else None))


def _events(
    hub: Hub, output: Output, subject: str, start_s: float | None, end_s: float | None
) -> telemetry_pb2.ListEventsResponse:
    is_overview = output is Output.TEXT and not hub.scope.cluster
    most = EVENTS_OF_MANY_CLUSTERS if is_overview else None

    async def ask(peer: Peer) -> telemetry_pb2.ListEventsResponse:
        if any(hub.scope):
            await hub_queries.overview(peer, hub.scope)
        try:
            return await queries.past(peer, subject, start_s, end_s, most, **hub.scope._asdict())
        except NotFoundError as error:
            hint = "" if hub.scope.cluster else "; for a cluster or a RayJob, give --cluster"
            raise NotFoundError(f"{error}{hint}") from None

    return hub.ask(ask)


def print_savings(hub: Hub, output: Output, *, with_ended: bool) -> None:
    async def ask(peer: Peer) -> tuple[hub_pb2.ListHubSavingsResponse, list[str]]:
        warnings = await _savings_warnings(peer, hub.scope)
        return await hub_queries.savings(peer, hub.scope, with_ended=with_ended), warnings

    answer, warnings = hub.ask(ask)
    view = hub_savings_view(answer, warnings)
    _print(hub, output, answer, view, warnings=warnings)


async def _savings_warnings(peer: Peer, scope: Scope) -> list[str]:
    """What the cluster that is asked about could not check."""
    if not scope.cluster:
        if scope.namespace:
            await hub_queries.overview(peer, scope)
        return []
    answer, _ = await hub_queries.cluster(peer, scope)
    name = words.full_name(answer.cluster.info)
    if not answer.HasField("savings"):
        return [f"the hub has no report of savings from {name}"]
    return [f"{name}: {each}" for each in answer.savings.warnings]


def _rows(output: Output, everything: bool) -> int | None:
    """A pipe gets every cluster, so that `grep` misses none."""
    is_cut = output is Output.TEXT and not everything and reports.console().is_terminal
    return ROWS_SHOWN if is_cut else None


def _print(hub: Hub, output: Output, answer: Message, view: RenderableType, **more: Any) -> None:
    if output is Output.JSON:
        reports.print_json({"hub": hub.address} | reports.as_data(answer) | more)
    else:
        reports.console().print(Group(source_line(hub.address, *hub.scope), view), crop=False)
