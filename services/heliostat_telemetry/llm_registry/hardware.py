"""The accelerators on the cluster's live nodes, asked for only when a record names none."""

import asyncio
import time

from heliostat.errors import HeliostatError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.resources import ACCELERATOR_LABEL, ACCELERATOR_PREFIX, belongs_to_group
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer

# Well within a caller's own deadline.
TIMEOUT_S = 3.0


class Hardware:
    def __init__(self, state: Peer, conditions: Conditions) -> None:
        self._feed = SnapshotFeed(state, time.time, with_demand=False)
        self._conditions = conditions
        self._names: frozenset[str] = frozenset()

    async def names(self) -> frozenset[str]:
        """While the state service has no answer, its last one."""
        problem = None
        try:
            async with asyncio.timeout(TIMEOUT_S):
                snapshot = (await self._feed.fetch()).snapshot
        except (HeliostatError, TimeoutError) as error:
            cause = str(error) or "the state service did not answer in time"
            problem = f"the cluster's hardware cannot be read: {cause}"
        else:
            if snapshot is not None:
                live = (node for node in snapshot.nodes if node.status is not NodeStatus.DEAD)
                self._names = frozenset(name for node in live for name in _accelerators(node))
        self._conditions.report("hardware", problem)
        return self._names

    def unneeded(self) -> None:
        self._conditions.report("hardware", None)


def _accelerators(node: Node) -> list[str]:
    names = [
        name.removeprefix(ACCELERATOR_PREFIX)
        for name in node.total
        if name.startswith(ACCELERATOR_PREFIX) and not belongs_to_group(name)
    ]
    return [*names, node.labels[ACCELERATOR_LABEL]] if ACCELERATOR_LABEL in node.labels else names
