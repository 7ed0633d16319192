"""Sends what is left of the clusters that came before the current one, and says that they ended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from heliostat.errors import HeliostatError, LimitExceededError, UnavailableError
from heliostat_telemetry import cost_store
from heliostat_telemetry.cluster_files import ClusterFiles, open_files
from heliostat_telemetry.hub_sender.delivery import Call, Delivery
from heliostat_telemetry.hub_sender.reported_clusters import ReportedClusters

# Of the folders of replaced RayClusters, the newest first.
MAX_FOLDERS = 10


class EndedClusters:
    """They are in the same files, or in the folder of a RayCluster that has been replaced.

    The services do not wait for the hub as they leave such a folder. It is finished from here.
    """

    def __init__(
        self, clusters: ReportedClusters, folders: Callable[[], Sequence[Path]], call: Call
    ) -> None:
        self._own = clusters
        self._folders = folders
        self._call = call
        self._finished: set[Path] = set()

    async def finish(self, pause_s: Callable[[], float]) -> None:
        """Raises the first failure, after trying the other clusters unless the hub is down."""
        failures: list[HeliostatError] = []
        await self._finish(self._own, pause_s, failures, with_latest=False)
        for folder in (await asyncio.to_thread(self._folders))[:MAX_FOLDERS]:
            if folder in self._finished or not (folder / cost_store.FILE_NAME).exists():
                continue
            known = len(failures)
            try:
                async with _opened(folder) as files:
                    clusters = ReportedClusters(files)
                    await clusters.disk.run(clusters.stop)
                    await self._finish(clusters, pause_s, failures, with_latest=True)
            except (UnavailableError, LimitExceededError):
                raise
            except HeliostatError as error:
                failures.append(error)
            if len(failures) == known:
                self._finished.add(folder)
        if failures:
            raise failures[0]

    async def _finish(
        self,
        clusters: ReportedClusters,
        pause_s: Callable[[], float],
        failures: list[HeliostatError],
        *,
        with_latest: bool,
    ) -> None:
        for cluster in await clusters.disk.run(clusters.all):
            if cluster.hub_has_all or (cluster.end_s is None and not with_latest):
                continue
            delivery = Delivery(clusters, cluster, self._call)
            try:
                while await delivery.send({}):  # noqa: ASYNC110
                    await asyncio.sleep(pause_s())
            except (UnavailableError, LimitExceededError):
                raise
            except HeliostatError as error:
                failures.append(error)
            failures += map(HeliostatError, delivery.problems())


@contextlib.asynccontextmanager
async def _opened(folder: Path) -> AsyncIterator[ClusterFiles]:
    """On a thread, since opening checks the whole file and the control loop may share this loop."""
    with contextlib.ExitStack() as stack:
        opening = asyncio.ensure_future(asyncio.to_thread(stack.enter_context, open_files(folder)))
        try:
            yield await asyncio.shield(opening)
        finally:
            await asyncio.wait([opening])
