"""Sending events to the telemetry service through a bounded queue."""

import asyncio
import contextlib
import uuid
from collections import deque
from typing import Any

import structlog

from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.model.reason import Code, Reason, counted
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.wire.reason import write_reason
from heliostat.wire.times import seconds, timestamp

log = structlog.get_logger()

QUEUE_SIZE = 20_000
MAX_BATCH = 1000
MAX_MESSAGE_CHARS = 2000
RETRY_S = 1.0
LAST_CALL_S = 1.0


class EventSink:
    """`emit` never waits and never fails. When the queue is full the oldest event gives way."""

    def __init__(self, peer: Peer, queue_size: int = QUEUE_SIZE) -> None:
        self.conditions = Conditions()
        self._peer = peer
        self._stub = telemetry_pb2_grpc.TelemetryServiceStub(peer.channel)
        self._queue: deque[telemetry_pb2.Event] = deque(maxlen=queue_size)
        self._batch: list[telemetry_pb2.Event] = []
        self._dropped = 0
        self._has_events = asyncio.Event()

    def emit(
        self, kind: telemetry_pb2.EventKind.ValueType, reason: Reason, time_s: float, **fields: Any
    ) -> None:
        self._dropped += len(self._queue) == self._queue.maxlen
        self._queue.append(_event(kind, reason, time_s, **fields))
        self._has_events.set()

    async def run(self) -> None:
        try:
            while True:
                await self._has_events.wait()
                try:
                    await self._send_all()
                    self._has_events.clear()
                    self.conditions.report("telemetry", None)
                except HeliostatError as error:
                    self.conditions.report("telemetry", f"events are not being stored: {error}")
                    await asyncio.sleep(RETRY_S)
        except asyncio.CancelledError:
            with contextlib.suppress(HeliostatError, TimeoutError):
                await asyncio.wait_for(self._send_all(), LAST_CALL_S)
            raise

    async def _send_all(self) -> None:
        while self._batch or self._queue:
            # A batch that failed is sent again as it was, and its ids keep that safe.
            self._batch = self._batch or self._next_batch()
            request = telemetry_pb2.RecordEventsRequest(events=self._batch)
            try:
                await self._peer.call(self._stub.RecordEvents, request)
            except InvalidInputError as error:
                log.error("events_refused", count=len(self._batch), error=str(error))
            self._batch = []

    def _next_batch(self) -> list[telemetry_pb2.Event]:
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_BATCH - 1))]
        if self._dropped:
            message = f"{counted(self._dropped, 'event')} did not fit in the sender's queue"
            reason = Reason(Code.EVENTS_DROPPED, message)
            time_s = seconds(batch[0].time)
            gap = _event(telemetry_pb2.EVENT_KIND_GAP, reason, time_s, count=self._dropped)
            batch.insert(0, gap)
            self._dropped = 0
        return batch


def _event(
    kind: telemetry_pb2.EventKind.ValueType, reason: Reason, time_s: float, **fields: Any
) -> telemetry_pb2.Event:
    return telemetry_pb2.Event(
        id=uuid.uuid4().hex,
        time=timestamp(time_s),
        kind=kind,
        reason=write_reason(Reason(reason.code, reason.message[:MAX_MESSAGE_CHARS])),
        **fields,
    )
