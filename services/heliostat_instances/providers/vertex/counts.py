"""The replica counts of one cluster: what Vertex AI has, and the one resize that is under way."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import structlog

from heliostat.errors import (
    HeliostatError,
    NotFoundError,
    PermissionDeniedError,
    RefusedError,
    UnavailableError,
)
from heliostat_instances.providers.vertex.api.gateway import Gateway
from heliostat_instances.providers.vertex.api.pools import (
    Resource,
    is_ray_cluster,
    pools_of,
    resize_request,
)
from heliostat_instances.providers.vertex.config import VertexConfig
from heliostat_instances.providers.vertex.pending_resize import Resize, ResizeFile

log = structlog.get_logger()

REST_AFTER_FAILURE_S = 300.0


class Pools:
    def __init__(self, config: VertexConfig, folder: Path) -> None:
        self.resource: Resource = {}
        self.progress = ""
        self.read_at = -math.inf
        self._config = config
        self._gateway = Gateway(config.location)
        self._file = ResizeFile(folder)
        self.resize = self._file.load(config.name)
        self._failed_at: dict[str, float] = {}
        self._turn = asyncio.Lock()

    @property
    def counts(self) -> dict[str, int]:
        """With the resize under way as if done, since Vertex AI may show it only at its end."""
        shown = (
            {pool.id: pool.replicas for pool in pools_of(self.resource)} if self.resource else {}
        )
        return shown | (self.resize.counts if self.resize and not self.resize.failure else {})

    @property
    def is_busy(self) -> bool:
        is_ours = self.resize is not None and not self.resize.failure
        return is_ours or self.resource.get("state") != "RUNNING"

    @property
    def revision(self) -> str:
        resize = self.resize and (self.resize.counts, self.resize.failure)
        facts = [self.counts, self.is_busy, self.resource.get("update_time"), resize]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def failed_at(self, pool: str) -> float:
        """When the last resize with this pool failed, unless one has worked since."""
        return self._failed_at.get(pool, -math.inf)

    def is_backing_off(self, pool: str) -> bool:
        return time.monotonic() < self.failed_at(pool) + REST_AFTER_FAILURE_S

    async def refresh(self) -> None:
        async with self._turn:
            # The operation first: read the other way round, an end could come with old counts.
            has_ended, failure = await self._outcome()
            resource = await self._gateway.get(self._config.name)
            if not is_ray_cluster(resource):
                raise RefusedError(f"{self._config.name} is not a Ray cluster")
            self._config.see(resource)
            self.resource, self.read_at = resource, time.monotonic()
            if self.resize and failure:
                self._fail(self.resize, failure)
            elif self.resize and has_ended and resource.get("state") != "UPDATING":
                for pool in self.resize.counts:
                    self._failed_at.pop(pool, None)
                self._keep(None)

    async def send(self, counts: Mapping[str, int], released: list[str]) -> None:
        resize = Resize(self._config.name, dict(counts), released=released)
        async with self._turn:
            before, self.progress = self.resize, ""
            self._keep(resize)
            try:
                operation = await self._gateway.update(resize_request(self.resource, counts))
            except (UnavailableError, asyncio.CancelledError):
                self.read_at = -math.inf
                raise
            except HeliostatError:
                self._failed_at |= dict.fromkeys(counts, time.monotonic())
                self._keep(before)
                raise
            self._keep(replace(resize, operation=operation))

    def dismiss_failure(self, pools: Mapping[str, object]) -> None:
        if self.resize and self.resize.failure:
            left = {name: n for name, n in self.resize.counts.items() if name not in pools}
            self._keep(replace(self.resize, counts=left) if left else None)

    async def close(self) -> None:
        await self._gateway.close()

    async def _outcome(self) -> tuple[bool, str]:
        """Without an operation to ask, the cluster's state alone says when the resize has ended."""
        if self.resize is None or self.resize.failure:
            return False, ""
        if not self.resize.operation:
            return True, ""
        try:
            status = await self._gateway.poll(self.resize.operation)
        except (NotFoundError, PermissionDeniedError):
            return True, ""
        self.progress = status.progress
        return status.done, str(status.error or "")

    def _fail(self, resize: Resize, failure: str) -> None:
        log.warning("resize_failed", counts=resize.counts, detail=failure)
        self._failed_at |= dict.fromkeys(resize.counts, time.monotonic())
        self.resize = None
        unmet = {name: n for name, n in resize.counts.items() if n > self.counts.get(name, n)}
        self._keep(Resize(resize.cluster, unmet, failure=failure) if unmet else None)

    def _keep(self, resize: Resize | None) -> None:
        self.resize = resize
        self._file.store(resize)
