"""Knows which job deployed each Serve application.

A job that deploys over an application replaces its replicas. So Serve's checkpoint is read only
when there is a new replica, and after a slow reading comes a pause that grows with its cost.

The checkpoint names no deployer for an application from a config file. Such an application has no
job, unless the cluster had had only one when it was first seen.
"""

import math
import time
from collections.abc import Iterable

from heliostat.errors import HeliostatError
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.work import Work, clip
from heliostat_state.gcs.serve.checkpoint import read_deployer_ids

SLOW_S = 0.25
PAUSE_PER_COST = 100
MAX_PAUSE_S = 600.0


class Deployers:
    def __init__(self, client: GcsClient) -> None:
        self.job_ids: dict[str, bytes] = {}
        """By application. It is empty or missing if the job is not known."""
        self._client = client
        self._replica_ids: set[bytes] = set()
        self._assumed: dict[str, bytes] = {}
        self._problem = ""
        self._due_s = -math.inf

    async def refresh(
        self, actors: Iterable[Work], only_job_id: bytes, pacer: Pacer, warnings: list[str]
    ) -> None:
        """`only_job_id` is set if the cluster has had just one job, which then deployed all."""
        replicas = {x.id: x.traits.app async for x in pacer.each(actors) if x.traits.of_serve}
        apps = set(replicas.values())
        self._assumed = {x: only_job_id or self._assumed.get(x, b"") for x in apps}
        if replicas.keys() - self._replica_ids and time.monotonic() >= self._due_s:
            await self._read(pacer)
            if not self._problem:
                self._replica_ids = set(replicas)
        # An application without replicas has been deleted or scaled to zero, and is read anew.
        self.job_ids = {x: self.job_ids.get(x) or self._assumed[x] for x in apps}
        if self._problem and not all(self.job_ids.values()):
            warnings.append(f"which job deployed a Serve app could not be read: {self._problem}")

    async def _read(self, pacer: Pacer) -> None:
        cost_s = pacer.work_s + pacer.wait_s
        try:
            found = await read_deployer_ids(self._client, pacer)
        except HeliostatError as error:
            self._problem = str(error)
        else:
            self._problem = ""
            self.job_ids = {clip(app): job_id for app, job_id in found.items()}
            self._assumed |= {x: b"" for x, job_id in self.job_ids.items() if job_id}
        if (cost_s := pacer.work_s + pacer.wait_s - cost_s) > SLOW_S:
            self._due_s = time.monotonic() + min(cost_s * PAUSE_PER_COST, MAX_PAUSE_S)
