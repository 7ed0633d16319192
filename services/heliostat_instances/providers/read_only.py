"""The provider that is used without a config. It lists Ray's nodes and can change nothing."""

from collections import Counter
from collections.abc import Mapping

from heliostat.errors import UnsupportedError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.provider import Capabilities, Change, Observation, ObservedInstance, Phase
from heliostat.model.reason import ONLY_OBSERVES
from heliostat.model.snapshot import NodeStatus
from heliostat.model.spec import ClusterSpec


class ReadOnlyProvider:
    capabilities = Capabilities(launch=False, remove=False)

    def __init__(self, snapshots: SnapshotFeed) -> None:
        self._snapshots = snapshots
        self._first_seen_s: dict[str, float] = {}

    async def observe(self) -> Observation:
        reading = await self._snapshots.fetch()
        if reading.snapshot is None:
            return Observation(reading.header.version)
        seen_s = reading.snapshot.time_s
        nodes = {
            instance_id: node
            for instance_id, node in reading.snapshot.nodes.by_instance.items()
            if node.status is not NodeStatus.DEAD
        }
        self._first_seen_s = {each: self._first_seen_s.get(each, seen_s) for each in nodes}
        instances = tuple(
            ObservedInstance(
                instance_id,
                node.node_type,
                Phase.UP,
                self._first_seen_s[instance_id],
                ip=node.ip,
                is_head=node.is_head,
            )
            for instance_id, node in nodes.items()
        )
        targets = Counter(each.node_type for each in instances if not each.is_head)
        return Observation(reading.header.version, instances, targets)

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        raise UnsupportedError(ONLY_OBSERVES.message)

    async def wait_for_change(self) -> None:
        await self._snapshots.wait_for_change()

    async def close(self) -> None:
        """It holds nothing."""
