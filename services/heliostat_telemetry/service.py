"""The telemetry service's RPCs and its one background job."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc
from heliostat.client.events import MAX_BATCH
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.observability.troubles import Troubles
from heliostat.rpc.paging import page_size
from heliostat.storage import open_database
from heliostat_telemetry.history import FILE_NAME, MIGRATIONS, History, Retention

ResultT = TypeVar("ResultT")

MAX_EVENT_BYTES = 16 * 2**10
MAX_ID_CHARS = 128
PRUNE_INTERVAL_S = 600.0
_YEAR_10000_S = 253_402_300_800


@contextlib.contextmanager
def open_service(state_dir: Path, retention: Retention) -> Iterator["TelemetryService"]:
    with (
        open_database(state_dir / FILE_NAME, MIGRATIONS) as database,
        # A thread of its own keeps a slow disk away from the services that share this process.
        ThreadPoolExecutor(max_workers=1, thread_name_prefix="history") as thread,
    ):
        yield TelemetryService(History(database, retention), thread)


class TelemetryService(telemetry_pb2_grpc.TelemetryServiceServicer):
    def __init__(self, history: History, thread: ThreadPoolExecutor) -> None:
        self._history = history
        self._thread = thread
        self._troubles = Troubles()

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        telemetry_pb2_grpc.add_TelemetryServiceServicer_to_server(self, server)
        return [telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"].full_name]

    async def run(self) -> None:
        while True:
            with contextlib.suppress(UnavailableError):
                await self._in_thread(lambda: self._history.prune(time.time()))
            await asyncio.sleep(PRUNE_INTERVAL_S)

    def is_healthy(self) -> bool:
        """Always: in `heliostat run`, a failed probe would restart the control loop too."""
        return True

    is_alive = is_healthy

    async def RecordEvents(
        self, request: telemetry_pb2.RecordEventsRequest, context: object
    ) -> telemetry_pb2.RecordEventsResponse:
        if len(request.events) > MAX_BATCH:
            raise InvalidInputError(f"one call can record at most {MAX_BATCH:,} events")
        for index, event in enumerate(request.events):
            _check_event(event, f"events[{index}]")
        stored = await self._in_thread(lambda: self._history.add(request.events, time.time()))
        return telemetry_pb2.RecordEventsResponse(stored=stored)

    async def ListEvents(
        self, request: telemetry_pb2.ListEventsRequest, context: object
    ) -> telemetry_pb2.ListEventsResponse:
        size = page_size(request.page_size)
        _check_time(request.start_time, "start_time")
        _check_time(request.end_time, "end_time")
        return await self._in_thread(lambda: self._history.page(request, size))

    async def _in_thread(self, work: Callable[[], ResultT]) -> ResultT:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            message = f"the history cannot be used: {error}"
            self._troubles.report("history", message)
            raise UnavailableError(message) from error
        self._troubles.report("history", None)
        return result


def _check_event(event: telemetry_pb2.Event, where: str) -> None:
    if not 0 < len(event.id) <= MAX_ID_CHARS:
        raise InvalidInputError(f"{where}.id must have from 1 to {MAX_ID_CHARS} characters")
    if not event.HasField("time"):
        raise InvalidInputError(f"{where}.time is required")
    _check_time(event.time, f"{where}.time")
    if event.ByteSize() > MAX_EVENT_BYTES:
        raise InvalidInputError(f"{where} is larger than {MAX_EVENT_BYTES // 2**10} KiB")


def _check_time(moment: Timestamp, where: str) -> None:
    if not (0 <= moment.seconds < _YEAR_10000_S and 0 <= moment.nanos < 10**9):
        raise InvalidInputError(f"{where} must be a time from 1970 to 9999")
