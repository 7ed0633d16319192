"""Reads the events that an explanation needs. A failure leaves a warning, and no events."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from typing import Any

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.model.fleet import STAND_IN_PREFIX
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE

MAX_RECENT = 20
MAX_STORY_EVENTS = 5000
# The history finds only a whole id, so a prefix is looked for among this many of each kind.
MAX_SEARCHED = 20_000
TIMEOUT_S = 2.0

_DECISIONS = (
    telemetry_pb2.EVENT_KIND_LAUNCH,
    telemetry_pb2.EVENT_KIND_REMOVAL,
    telemetry_pb2.EVENT_KIND_RESIZE,
    telemetry_pb2.EVENT_KIND_IDLE_TERMINATION,
)
_PREFIX = re.compile(r"[0-9a-f]{4,31}")

ListEvents = Callable[
    [telemetry_pb2.ListEventsRequest], Awaitable[telemetry_pb2.ListEventsResponse]
]


def events_of(telemetry: Peer) -> ListEvents:
    method = telemetry_pb2_grpc.TelemetryServiceStub(telemetry.channel).ListEvents
    return functools.partial(telemetry.call, method, timeout_s=TIMEOUT_S)


class EventReader:
    """For one explanation. Every list is oldest first."""

    def __init__(self, list_events: ListEvents) -> None:
        self.warnings: list[str] = []
        self._list_events = list_events
        self._has_failed = False

    async def latest(self, most: int, **filters: Any) -> list[Event]:
        request = telemetry_pb2.ListEventsRequest(page_size=min(most, MAX_PAGE_SIZE), **filters)
        events: list[Event] = []
        while len(events) < most and not self._has_failed:
            try:
                page = await self._list_events(request)
            except HeliostatError as error:
                self._has_failed = True
                self.warnings = [f"the history cannot be read: {error}"]
                break
            events += page.events
            request.page_token = page.next_page_token
            if not page.next_page_token:
                break
        return events[::-1]

    async def decisions(self, most: int, **filters: Any) -> list[Event]:
        """Up to `most` of each kind of decision."""
        pages = await asyncio.gather(*(self.latest(most, kind=k, **filters) for k in _DECISIONS))
        events = (event for page in pages for event in page)
        return sorted(events, key=lambda event: event.time.ToMicroseconds())

    async def of_instance(self, instance_id: str, launched_by: str, node_type: str) -> list[Event]:
        """`launched_by` and `node_type` are for a launch that has no event of its own yet."""
        events = await self.latest(MAX_PAGE_SIZE, instance_id=instance_id)
        if events:
            first, node_type = events[0], events[0].node_type
            is_birth = 0 < first.to_state <= instances_pb2.INSTANCE_STATE_STARTING
            launched_by = first.decision_id if is_birth else ""
        # The decision to launch it names its type, since it had no id of its own then.
        if launched_by:
            kind = telemetry_pb2.EVENT_KIND_LAUNCH
            events[:0] = await self.latest(
                MAX_RECENT, kind=kind, decision_id=launched_by, node_type=node_type
            )
        return events

    async def machine_of(self, name: str) -> str:
        """The machine that the provider made for a launch's stand-in id, or else `name`."""
        if not name.startswith(STAND_IN_PREFIX):
            return name
        for last in await self.latest(1, instance_id=name):
            later = {"decision_id": last.decision_id, "start_time": last.time}
            for event in await self.latest(MAX_STORY_EVENTS, node_type=last.node_type, **later):
                if event.reason.message.endswith(f" for {name}"):
                    return event.instance_id
        return name

    async def whole_decision_id(self, text: str) -> str:
        """Empty if no decision has this id, or one that begins so."""
        if await self.latest(1, decision_id=text):
            return text
        if not _PREFIX.fullmatch(prefix := text.lower()):
            return ""
        found = await self.decision_ids(prefix)
        if len(found) > 1:
            some = ", ".join(found[:5])
            raise InvalidInputError(
                f"{len(found)} decision ids begin with {text!r}, such as {some}; give more digits"
            )
        return found[0] if found else ""

    async def decision_ids(self, prefix: str) -> list[str]:
        events = await self.decisions(MAX_SEARCHED)
        return sorted({each.decision_id for each in events if each.decision_id.startswith(prefix)})

    async def of_decision(self, decision_id: str) -> list[Event]:
        kind = telemetry_pb2.EVENT_KIND_INSTANCE
        decided = await self.decisions(MAX_STORY_EVENTS, decision_id=decision_id)
        changes = await self.latest(MAX_STORY_EVENTS, decision_id=decision_id, kind=kind)
        if len(changes) >= MAX_STORY_EVENTS:
            self.warnings.append(
                f"only the decision's last {MAX_STORY_EVENTS:,} events are counted"
            )
        return decided + changes
