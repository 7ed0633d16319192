"""Vertex AI takes a count for each pool, lists no nodes, and itself picks which ones go.

So the instances are Ray's nodes. By default no count is ever lowered, since work can start on a
node during the minutes that a resize takes. With `shrink_without_drain` in the policy, a count is
lowered while the whole pool is seen idle.

Draining the whole pool first would not make that safe. A raylet exits as soon as it is drained and
idle, and a pool keeps at least one machine. Google does not say whether Ray is then started again:
if so, the machines take work during the resize, and if not, the one that stays is useless.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from heliostat.errors import (
    HeliostatError,
    RefusedError,
    StaleError,
    UnavailableError,
    UnsupportedError,
)
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.provider import Capabilities, Change, GroupChange, Observation
from heliostat.model.spec import ClusterSpec
from heliostat_instances.providers.vertex.api.peering import band_top
from heliostat_instances.providers.vertex.api.pools import head_pool_id
from heliostat_instances.providers.vertex.config import VertexConfig, has_native_autoscaling
from heliostat_instances.providers.vertex.counts import Pools
from heliostat_instances.providers.vertex.observation import PoolNodes, nodes_by_pool

# Ray's nodes change many times a second, and Vertex AI has a quota on requests.
QUIET_POLL_S = 10.0
JOINS_WITHIN_S = 300.0
_BUSY_POLL_SHARE = 0.2
_LEAST_WAIT_S = 0.05


class VertexProvider:
    capabilities = Capabilities(remove=False, shrink=True)

    def __init__(self, config: VertexConfig, snapshots: SnapshotFeed, folder: Path) -> None:
        self._config = config
        self._snapshots = snapshots
        self._pools = Pools(config, folder)
        self._observed = ""
        self._released: list[str] = self._pools.resize.released if self._pools.resize else []
        self._first_seen_s: dict[str, float] = {}
        self._short_since: dict[str, float] = {}

    async def observe(self) -> Observation:
        pools = self._pools
        if self._until_next_poll_s() <= 0:
            await pools.refresh()
        pool_nodes = await self._pool_nodes()
        have = self._workers(pools.counts, pool_nodes)
        failed = pools.resize if pools.resize and pools.resize.failure else None
        owed = self._workers(failed.counts, pool_nodes) if failed else {}
        doing = f"Vertex AI is resizing the pool: {pools.progress or 'no progress reported yet'}"
        delays = dict.fromkeys(have, doing if pools.is_busy else "the node has not joined Ray")
        # Vertex AI's own autoscaler does not keep the count up to date.
        if has_native_autoscaling(pools.resource):
            have = {pool: len(nodes) for pool, nodes in pool_nodes.workers.items()}
        self._observed = pools.revision
        return Observation(
            self._observed,
            tuple(pool_nodes.instances(have, self._released, self._first_seen_s)),
            have | owed,
            minimums={pool: self._least(pool, count, pool_nodes) for pool, count in have.items()},
            delays=delays | dict.fromkeys(owed, failed.failure if failed else ""),
            refused=frozenset(owed),
            warnings=tuple(self._warnings(pool_nodes, have)),
            impairment=self._impairment(),
            busy=pools.is_busy,
        )

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        if any(group.remove for group in change.groups.values()):
            raise UnsupportedError("Vertex AI cannot be told which node to remove")
        pools = self._pools
        await pools.refresh()
        if has_native_autoscaling(pools.resource):
            raise UnsupportedError("Vertex AI's own autoscaler has this cluster")
        # As late as can be, since work that lands after this is not seen.
        pool_nodes = await self._pool_nodes()
        if change.revision != pools.revision or pools.is_busy:
            raise StaleError("the cluster has changed, or is changing")
        counts = pools.counts
        have = self._workers(counts, pool_nodes)
        refusals = {name: "there is no such pool" for name in change.groups if name not in have}
        wanted = {
            name: group.target + (name == pool_nodes.head_pool)
            for name, group in change.groups.items()
            if name in have and self._is_allowed(name, group, have[name], pool_nodes)
        }
        pools.dismiss_failure(change.groups)
        for batch in self._batches(wanted):
            released = [each for name in batch for each in change.groups[name].release]
            try:
                await pools.send({name: wanted[name] for name in batch}, released)
            except UnavailableError:
                self._released = released
                raise
            except HeliostatError as error:
                await pools.refresh()
                # After someone else's growth, our next try could lower the count.
                if pools.is_busy or pools.counts != counts:
                    raise StaleError("someone else has changed the cluster") from error
                if len(batch) == 1:
                    refusals[batch[0]] = str(error)
            else:
                self._released = released or self._released
                break
        return refusals

    async def wait_for_change(self) -> None:
        """The caller watches Ray's nodes itself."""
        while self._pools.revision == self._observed:
            await asyncio.sleep(max(self._until_next_poll_s(), _LEAST_WAIT_S))
            if self._until_next_poll_s() <= 0:
                await self._pools.refresh()

    async def close(self) -> None:
        await self._pools.close()

    def _until_next_poll_s(self) -> float:
        interval_s = QUIET_POLL_S * (_BUSY_POLL_SHARE if self._pools.is_busy else 1)
        return self._pools.read_at + interval_s - time.monotonic()

    async def _pool_nodes(self) -> PoolNodes:
        snapshot = (await self._snapshots.fetch()).snapshot
        if snapshot is None or snapshot.stale:
            raise UnavailableError("only Ray lists Vertex AI's nodes, and the GCS is not answering")
        self._first_seen_s = {
            node.instance_id: self._first_seen_s.get(node.instance_id, snapshot.time_s)
            for node in snapshot.nodes
        }
        pool_nodes = nodes_by_pool(
            snapshot, head_pool_id(self._pools.resource), self._config.shapes
        )
        self._check_same_head(pool_nodes)
        return pool_nodes

    @staticmethod
    def _workers(counts: Mapping[str, int], pool_nodes: PoolNodes) -> dict[str, int]:
        return {name: max(n - (name == pool_nodes.head_pool), 0) for name, n in counts.items()}

    def _least(self, pool: str, count: int, pool_nodes: PoolNodes) -> int:
        can_shrink = pool != pool_nodes.head_pool and not self._pools.is_backing_off(pool)
        if self._config.may_shrink and can_shrink and pool_nodes.is_all_idle(pool, count):
            return min(count, 1)
        return count

    def _is_allowed(self, pool: str, group: GroupChange, count: int, pool_nodes: PoolNodes) -> bool:
        if group.target >= count:
            return group.target > count
        is_named = count - group.target <= len(group.release)
        return is_named and group.target >= self._least(pool, count, pool_nodes)

    def _batches(self, wanted: Mapping[str, int]) -> Iterator[list[str]]:
        """What to try until one is accepted. One pool's quota must not fail the others for ever."""
        by_failure = sorted(wanted, key=self._pools.failed_at)
        sound = [name for name in by_failure if not self._pools.is_backing_off(name)]
        if len(sound) > 1:
            yield sound
        yield from ([name] for name in by_failure)

    def _check_same_head(self, pool_nodes: PoolNodes) -> None:
        uris = self._pools.resource.get("resource_runtime", {}).get("access_uris", {})
        ip = str(uris.get("RAY_HEAD_NODE_INTERNAL_IP", "")).partition(":")[0]
        if ip and pool_nodes.head and pool_nodes.head.ip not in ("", ip):
            raise RefusedError(
                f"the cluster's head is at {ip}, and the GCS has one at {pool_nodes.head.ip}; "
                "check that --gcs-address is this cluster's"
            )

    def _warnings(self, pool_nodes: PoolNodes, have: Mapping[str, int]) -> Iterator[str]:
        now, seen = time.monotonic(), {pool: len(pool_nodes.workers.get(pool, ())) for pool in have}
        short = [] if self._pools.is_busy else [pool for pool in have if seen[pool] < have[pool]]
        self._short_since = {pool: self._short_since.get(pool, now) for pool in short}
        for pool in (each for each in short if now >= self._short_since[each] + JOINS_WITHIN_S):
            yield (
                f"{pool} is paid for with a count of {have[pool]}, and Ray shows {seen[pool]} of "
                "them; it is not shrunk, except by `heliostat cluster update`"
            )
        if stranger := pool_nodes.warning():
            yield stranger
        top = band_top(sum(self._pools.counts.values()))
        if self._pools.resource.get("network") and top <= self._config.most_workers:
            yield (
                f"under VPC peering the cluster cannot grow beyond {top} nodes with its head, "
                "unless it was created larger"
            )

    def _impairment(self) -> str:
        resource = self._pools.resource
        if resource.get("state") not in ("ERROR", "STOPPING"):
            return ""
        cause = resource.get("error", {}).get("message", "no cause given")
        return f"Vertex AI has the cluster as {resource['state']}: {cause}"
