"""The hub's one database thread, of which reports, queries and upkeep each get a fair share."""

import asyncio
import contextlib
import sqlite3
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from heliostat.errors import UnavailableError
from heliostat.observability.conditions import Conditions
from heliostat.storage import is_damage
from heliostat_telemetry.hub.fair_queue import FairQueue
from heliostat_telemetry.hub.grant import current_grant
from heliostat_telemetry.hub.slices import Steps

ResultT = TypeVar("ResultT")

MAX_WAITING_JOBS = 1024
# After this long, work that comes in steps lets the others have their turn.
TURN_S = 0.02
_BEGUN_QUERIES = 32
# On a disk that is all but full, some writes fail and others fit.
WRITE_TROUBLE_S = 60.0


class SharedThread:
    def __init__(self, thread: ThreadPoolExecutor, path: Path) -> None:
        self._thread = thread
        self.path = path
        self._turns = FairQueue(1, MAX_WAITING_JOBS)
        self._begun = FairQueue(_BEGUN_QUERIES, MAX_WAITING_JOBS)
        self._conditions = Conditions()
        self.failed_s = -WRITE_TROUBLE_S
        """When the database last failed, by the monotonic clock."""
        self.busy_s = 0.0
        """All the time for which the thread has been at work."""

    def warnings(self) -> list[str]:
        return self._conditions.messages()

    async def query(self, work: Callable[[], ResultT]) -> ResultT:
        """For the caller of the current RPC."""
        return await self._run(work, "queries", current_grant.get().caller)

    async def query_in_steps(self, steps: Steps[ResultT]) -> ResultT:
        """Each holds what it has read so far, so only a few of a caller's are begun at once."""
        async with self._begun.turn("queries", current_grant.get().caller):
            return await _in_turns(self.query, steps)

    async def upkeep_in_steps(self, steps: Steps[ResultT]) -> ResultT:
        return await _in_turns(self.upkeep, steps)

    async def upkeep(self, work: Callable[[], ResultT]) -> ResultT:
        """For the hub's own work, such as pruning and metrics."""
        return await self._run(work, "upkeep")

    async def report(self, work: Callable[[], ResultT], namespace: str, uid: str) -> ResultT:
        result = await self._run(work, "reports", f"the namespace {namespace!r}", f"cluster {uid}")
        if time.monotonic() - self.failed_s > WRITE_TROUBLE_S:
            self._conditions.report("database", None)
        return result

    async def _run(self, work: Callable[[], ResultT], *path: str) -> ResultT:
        async with self._turns.turn(*path):
            job = asyncio.get_running_loop().run_in_executor(self._thread, self._timed, work)
            try:
                return await asyncio.shield(job)
            except asyncio.CancelledError:
                # The thread cannot be stopped, so a caller who hangs up is still charged for it.
                await asyncio.gather(job, return_exceptions=True)
                raise
            except sqlite3.Error as error:
                raise self.failure(error) from error

    def _timed(self, work: Callable[[], ResultT]) -> ResultT:
        began_s = time.perf_counter()
        try:
            with freeing_on_error():
                return work()
        finally:
            self.busy_s += time.perf_counter() - began_s

    def failure(self, error: sqlite3.Error) -> UnavailableError:
        self.failed_s = time.monotonic()
        if is_damage(error):
            message = (
                f"the hub's file {self.path} is damaged ({error}); restore a backup with "
                "`heliostat hub restore`, or stop the hub and move the file away"
            )
            self._conditions.report("damage", message)
        else:
            cause = str(error)
            if "full" in cause:
                cause = f"the disk that holds {self.path.parent} is full"
            message = f"the hub cannot store reports: {cause}; clusters keep them, and try again"
            self._conditions.report("database", message)
        return UnavailableError(message)


async def _in_turns(
    take_turn: Callable[[Callable[[], list[ResultT]]], Awaitable[list[ResultT]]],
    steps: Steps[ResultT],
) -> ResultT:
    def advance() -> list[ResultT]:
        until_s = time.perf_counter() + TURN_S
        try:
            next(steps)
            while time.perf_counter() < until_s:
                next(steps)
        except StopIteration as done:
            return [done.value]
        return []

    while not (result := await take_turn(advance)):
        pass
    return result[0]


@contextlib.contextmanager
def freeing_on_error() -> Iterator[None]:
    """An error's traceback would keep a refused report in memory until the next collection."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
