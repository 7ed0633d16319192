"""The cluster's pods, listed once and then kept up to date by a watch."""

import asyncio
from collections.abc import Callable, Mapping

import lightkube
import structlog
from lightkube.resources.core_v1 import Pod

from heliostat.errors import HeliostatError, RefusedError, StaleError
from heliostat.kubernetes.client import translated
from heliostat_instances.providers.kuberay.pods import CLUSTER_LABEL, PodSummary, read_pod

log = structlog.get_logger()

PAGE_SIZE = 250
# The server ends each watch after this long, and lightkube opens the next where it left off.
# That end is the only sign of life on a quiet watch.
WATCH_S = 10


class PodInformer:
    """A watch that breaks is never resumed, since deletions in the gap would be missed.

    The next `current` lists again, and so it is that caller who hears of an outage.
    """

    def __init__(
        self,
        client: lightkube.AsyncClient,
        namespace: str,
        cluster: str,
        on_change: Callable[[], None],
    ) -> None:
        self.warnings: tuple[str, ...] = ()
        self._client = client
        self._namespace = namespace
        self._cluster = cluster
        self._on_change = on_change
        self._hosts: dict[str, PodSummary] = {}
        self._version = ""
        self._watch: asyncio.Task[None] | None = None

    @property
    def last_seen(self) -> Mapping[str, PodSummary]:
        return self._hosts

    async def current(self) -> Mapping[str, PodSummary]:
        if self._watch is None or self._watch.done():
            ended, self._watch = self._watch, None
            if ended is not None:
                ended.result()
            try:
                await self._list()
            except StaleError:
                # The pages' continue token expired.
                await self._list()
            self._watch = asyncio.create_task(self._follow())
        return self._hosts

    async def stop(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.cancel()
            await asyncio.wait([watch])

    async def _list(self) -> None:
        hosts = {}
        with translated(f"list the pods of {self._cluster}"):
            pods = self._client.list(
                Pod,
                namespace=self._namespace,
                labels={CLUSTER_LABEL: self._cluster},
                chunk_size=PAGE_SIZE,
            )
            async for pod in pods:
                if host := read_pod(pod):
                    hosts[host.instance.id] = host
        self._hosts, self._version = hosts, pods.resourceVersion

    async def _follow(self) -> None:
        try:
            with translated("watch pods"):
                await self._take_events()
        except HeliostatError as error:
            log.info("pod_watch_ended", cause=str(error))
            if isinstance(error, RefusedError):
                self.warnings = (f"Heliostat lists all pods every second, since it {error}",)
            # A watch that is always refused must not turn into listing at full speed.
            if not isinstance(error, StaleError):
                await asyncio.sleep(1)
        finally:
            self._on_change()

    async def _take_events(self) -> None:
        events = self._client.watch(
            Pod,
            namespace=self._namespace,
            labels={CLUSTER_LABEL: self._cluster},
            resource_version=self._version,
            server_timeout=WATCH_S,
        )
        async for kind, pod in events:
            self.warnings = ()
            if pod.metadata is None or pod.metadata.name is None:
                continue
            name, host = pod.metadata.name, None if kind == "DELETED" else read_pod(pod)
            if host == self._hosts.get(name):
                continue
            if host is None:
                del self._hosts[name]
            else:
                self._hosts[name] = host
            self._on_change()
