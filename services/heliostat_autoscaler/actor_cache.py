"""Decides when the control loop reads the list of actors, which can be long.

The list is read when the last plan might have closed a node, and when a busy node begins to drain.

For a draining node, the list says how much is in use by work other than Serve's replicas. That can
be too much: a replica that has just ended is gone from the list a second before its node reports
the room as free, and Serve ends the replicas that are still starting as soon as it sees the drain.
A draining node takes no new work, so the least of all readings is right, and none is believed until
a second one has been taken.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from heliostat.model.actor_list import ActorList
from heliostat.model.fleet import BEING_DRAINED, Fleet
from heliostat.model.resources import Resources, smallest
from heliostat.model.snapshot import NodeStatus, Snapshot

# `ApplyPlan` reads the list again before it closes a node.
MAX_AGE_S = 30.0
SECOND_READING_AFTER_S = 2.0


class ActorCache:
    def __init__(self, read: Callable[[], Awaitable[ActorList]], wake: Callable[[], None]) -> None:
        """`wake` is called when a second reading is due."""
        self._read = read
        self._wake = wake
        self._list = ActorList()
        self._read_s = self._expires_s = -math.inf
        self._first_read_s: dict[str, float] = {}
        """By node id, for the busy nodes that are draining."""
        self._least_use: dict[str, Resources] = {}

    def expire(self) -> None:
        """Call it when a node is to be closed. Accepted or refused, that dates the list."""
        self._expires_s = -math.inf

    async def add_to(self, snapshot: Snapshot, fleet: Fleet, *, is_wanted: bool) -> Snapshot:
        draining, now_s = _busy_draining_nodes(snapshot, fleet), time.monotonic()
        self._first_read_s = {x: t for x, t in self._first_read_s.items() if x in draining}
        self._least_use = {x: use for x, use in self._least_use.items() if x in draining}
        is_old = now_s >= self._expires_s
        if (
            (is_old and (is_wanted or any(self._least_use.values())))
            or draining - self._first_read_s.keys()
            or any(now_s >= due_s for due_s in self._second_readings().values())
        ):
            await self._refresh(draining)
        elif is_old:
            self._list = ActorList()
        use = {**self._least_use, **{node_id: {} for node_id in self._second_readings()}}
        return replace(self._list, use_besides_serve=use).added_to(snapshot)

    def _second_readings(self) -> dict[str, float]:
        """By node id: when one is due, if it has not been taken yet."""
        firsts_s = ((x, self._first_read_s[x]) for x, use in self._least_use.items() if use)
        due_s = ((node_id, first_s + SECOND_READING_AFTER_S) for node_id, first_s in firsts_s)
        return {node_id: each for node_id, each in due_s if self._read_s < each}

    async def _refresh(self, draining: set[str]) -> None:
        self._read_s = time.monotonic()
        self._expires_s = self._read_s + MAX_AGE_S
        self._list = await self._read()
        for node_id in draining & self._list.use_besides_serve.keys():
            use = self._list.use_besides_serve[node_id]
            self._least_use[node_id] = smallest(use, self._least_use.get(node_id, use))
        if new := draining - self._first_read_s.keys():
            self._first_read_s |= dict.fromkeys(new, self._read_s)
            if any(map(self._least_use.get, new)):
                asyncio.get_running_loop().call_later(SECOND_READING_AFTER_S, self._wake)


def _busy_draining_nodes(snapshot: Snapshot, fleet: Fleet) -> set[str]:
    leaving = (x for x in fleet.instances.unsettled.values() if x.state in BEING_DRAINED)
    nodes = filter(None, (snapshot.nodes.by_id.get(each.node_id) for each in leaving))
    return {node.id for node in nodes if node.status is NodeStatus.DRAINING and node.used}
