"""Decides when the control loop reads the list of actors, which can be long.

The list is read when the last plan might have drained a node, and when a busy node begins to drain.

For a draining node, the list says how much is in use by work other than Serve's replicas. That can
be too much: a replica that has just ended is gone from the list a second before its node reports
the room as free, and Serve ends the replicas that are still starting as soon as it sees the drain.
A draining node takes no new work, so the least of all readings is right, and none is believed until
a second one has been taken.

With many actors a reading takes seconds. Rounds then go on without it, so that no launch waits.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from heliostat.model.actor_list import ActorList
from heliostat.model.fleet import BEING_DRAINED, Fleet
from heliostat.model.resources import Resources, smallest
from heliostat.model.snapshot import NodeStatus, Snapshot

# `ApplyPlan` reads the list again before it closes a node.
MAX_AGE_S = 30.0
# A driver can start on a node without making it busy, so only a new list is good for a drain.
NEW_FOR_S = 2.0
READ_TIMEOUT_S = 60.0
# If the list fails for this long, nodes go without it, but for those known to hold an owner.
GIVE_UP_AFTER_S = 600.0
SECOND_READING_AFTER_S = 2.0
# A round waits for the list at most this long, and not at all if the last one was slow.
LONGEST_WAIT_S, SLOW_S = 0.5, 0.1
# After a slow reading, the next that is not for a drain waits this many times as long as it took.
PAUSE_PER_READ, LONGEST_PAUSE_S = 4, 120.0


class _Read(NamedTuple):
    task: "asyncio.Task[tuple[ActorList, float]]"
    """It gives the list, and when that arrived."""
    began_s: float
    draining: set[str]


class ActorCache:
    def __init__(
        self, read: Callable[[bool, float], Awaitable[ActorList]], wake: Callable[[], None]
    ) -> None:
        """`read` is told whether it may take its time, and its timeout.

        `wake` is called when a second reading is due, and when a late one has arrived.
        """
        self._read = read
        self._wake = wake
        self._list = ActorList()
        self._under_way: _Read | None = None
        self._is_slow = False
        self._read_s = self._taken_s = self._expires_s = self._paused_until_s = -math.inf
        self._problem = ""
        """Why the last reading failed, if it did."""
        self._failed_for_s = self._counted_s = 0.0
        self._last_owners: frozenset[str] = frozenset()
        """From the last whole list."""
        self._owners_since: frozenset[str] = frozenset()
        """From the last incomplete list, if that came later."""
        self._first_read_s: dict[str, float] = {}
        """By node id, for the busy nodes that are draining."""
        self._least_use: dict[str, Resources] = {}

    async def aclose(self) -> None:
        self._give_up()

    def expire(self) -> None:
        """Call it when a node is to be closed. Accepted or refused, that dates the list."""
        self.renew()
        self._give_up()

    def renew(self) -> None:
        """Call it when the list is too old for a plan. A reading that is under way goes on."""
        self._expires_s = -math.inf

    async def add_to(
        self, snapshot: Snapshot, fleet: Fleet, *, is_wanted: bool, may_drain: bool = True
    ) -> Snapshot:
        """Without `may_drain` the plan is only shown, and an older list will do."""
        draining, now_s = _busy_draining_nodes(snapshot, fleet), time.monotonic()
        self._count_failing_time(now_s, is_wanted=is_wanted, is_outage=snapshot.stale)
        self._take_answer()
        is_wanted &= not snapshot.stale
        self._first_read_s = {x: t for x, t in self._first_read_s.items() if x in draining}
        self._least_use = {x: use for x, use in self._least_use.items() if x in draining}
        is_urgent = bool(draining - self._first_read_s.keys()) or any(
            now_s >= due_s for due_s in self._second_readings().values()
        )
        if now_s >= self._expires_s:
            self._list = ActorList()
        if is_urgent and self._under_way and not self._under_way.draining:
            self._give_up()
        is_due = now_s >= self._expires_s and (is_wanted or any(self._least_use.values()))
        is_paused = now_s < self._paused_until_s and not draining
        if (is_urgent or (is_due and not is_paused)) and self._under_way is None:
            await self._begin(draining, snapshot.time_s)
        unsure = (*self._second_readings(), *(draining - self._first_read_s.keys()))
        use = {**self._least_use, **{node_id: {} for node_id in unsure}}
        is_coming = self._under_way is not None or (is_due and is_paused)
        found = replace(self._list, use_besides_serve=use)
        if found.nodes_with_actors is None and (is_coming or found.is_late):
            wait_s = max(GIVE_UP_AFTER_S - self._failed_for_s, 0)
            found = replace(
                found,
                nodes_with_owners=self._last_owners | self._owners_since,
                is_late=wait_s > 0,
                problem=self._problem,
                wait_s=wait_s,
            )
        elif may_drain and now_s > self._taken_s + NEW_FOR_S:
            found = replace(found, time_s=-math.inf)
        return found.added_to(snapshot)

    def _count_failing_time(self, now_s: float, *, is_wanted: bool, is_outage: bool) -> None:
        """An outage of the GCS, or a long gap between rounds, says nothing about the list."""
        if not is_wanted or not self._problem:
            self._problem, self._failed_for_s = "", 0.0
        elif not is_outage:
            self._failed_for_s += min(now_s - self._counted_s, MAX_AGE_S)
        self._counted_s = now_s

    def _second_readings(self) -> dict[str, float]:
        """By node id: when one is due, if it has not been taken yet."""
        firsts_s = ((x, self._first_read_s[x]) for x, use in self._least_use.items() if use)
        due_s = ((node_id, first_s + SECOND_READING_AFTER_S) for node_id, first_s in firsts_s)
        return {node_id: each for node_id, each in due_s if self._read_s < each}

    async def _begin(self, draining: set[str], snapshot_s: float) -> None:
        async def read() -> tuple[ActorList, float]:
            found = await self._read(not draining, READ_TIMEOUT_S)
            return replace(found, time_s=snapshot_s), time.monotonic()

        task = asyncio.create_task(read())
        self._under_way = _Read(task, time.monotonic(), draining)
        if not self._is_slow:
            await asyncio.wait([task], timeout=LONGEST_WAIT_S)
        if task.done():
            self._take_answer()
        else:
            task.add_done_callback(lambda _: self._wake())

    def _take_answer(self) -> None:
        if self._under_way is None or not self._under_way.task.done():
            return
        (task, self._read_s, draining), self._under_way = self._under_way, None
        self._list, arrived_s = task.result()
        self._taken_s = time.monotonic()
        self._problem = self._list.problem
        if self._list.is_incomplete:
            self._owners_since = self._list.nodes_with_owners
        elif not self._list.is_late:
            self._last_owners, self._owners_since = self._list.nodes_with_owners, frozenset()
        self._is_slow = arrived_s - self._read_s > SLOW_S
        if self._is_slow and self._list.nodes_with_actors is not None:
            pause_s = min((arrived_s - self._read_s) * PAUSE_PER_READ, LONGEST_PAUSE_S)
            self._paused_until_s = arrived_s + pause_s
        # However long it took, the list is of use for a while.
        self._expires_s = max(self._read_s + MAX_AGE_S, arrived_s + MAX_AGE_S / 2)
        for node_id in draining & self._list.use_besides_serve.keys():
            use = self._list.use_besides_serve[node_id]
            self._least_use[node_id] = smallest(use, self._least_use.get(node_id, use))
        if new := draining - self._first_read_s.keys():
            self._first_read_s |= dict.fromkeys(new, self._read_s)
            if any(map(self._least_use.get, new)):
                asyncio.get_running_loop().call_later(SECOND_READING_AFTER_S, self._wake)

    def _give_up(self) -> None:
        if self._under_way is not None:
            self._under_way.task.cancel()
            self._under_way = None


def _busy_draining_nodes(snapshot: Snapshot, fleet: Fleet) -> set[str]:
    leaving = (x for x in fleet.instances.unsettled.values() if x.state in BEING_DRAINED)
    nodes = filter(None, (snapshot.nodes.by_id.get(each.node_id) for each in leaving))
    return {node.id for node in nodes if node.status is NodeStatus.DRAINING and node.used}
