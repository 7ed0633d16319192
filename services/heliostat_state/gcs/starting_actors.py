"""Finds the nodes that Ray calls idle although an actor is starting on them.

An actor that reserves no resources, as is Ray's default, makes its node busy only once its worker
process is up, which takes minutes if it has a runtime environment to install. Until then the node
accepts an idle drain, and the actor dies unless it has restarts left. So does an actor that stands
in the node's queue while it waits for room elsewhere.

The list is read just before each drain. An actor that Ray sends to the node between that read and
the node's exit can still be lost.
"""

import asyncio
import math
import time
from collections.abc import Callable

from heliostat.pacing import Pacer
from heliostat_state.gcs.tables import Tables

REFUSAL = "an actor is starting on the node or waits in its queue, and would die with it"


class StartingActors:
    def __init__(self, tables: Callable[[], Tables]) -> None:
        self._tables = tables
        self._lock = asyncio.Lock()
        self._node_ids: set[bytes] = set()
        self._asked_s = -math.inf

    async def are_on(self, node_id: bytes) -> bool:
        """By a list that was asked for after this call began. Raises if there is none."""
        wanted_s = time.monotonic()
        async with self._lock:
            # Drains that queue up behind one read share the next.
            if self._asked_s <= wanted_s:
                asked_s = time.monotonic()
                actors = self._tables().starting_actors(Pacer())
                self._node_ids = {each.address.node_id async for each in actors}
                self._asked_s = asked_s
            return node_id in self._node_ids
