"""Leader election on a Kubernetes Lease.

Machines' clocks need not agree, so the times in the Lease are never read. A rival waits until it
has itself seen the same version for the whole duration. The holder counts a shorter time from
before it sent the write that made that version, and so always gives up first.
"""

import asyncio
import contextlib
import copy
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import lightkube
import tenacity
from lightkube.generic_resource import GenericNamespacedResource, create_api_info

from heliostat.errors import HeliostatError, InvalidInputError, NotFoundError, StaleError
from heliostat.kubernetes.client import translated

# Shares of the duration. What the holder leaves unused is for its calls that are under way.
HOLD_SHARE = 2 / 3
RETRY_SHARE = 2 / 15
CALL_SHARE = 1 / 3
RELEASE_TIMEOUT_S = 2.0


class _LeaseSpec(GenericNamespacedResource):
    """lightkube's own model drops the decimals of a whole second, which the API server refuses."""

    _api_info = create_api_info("coordination.k8s.io", "v1", "Lease", "leases")


class Lease:
    """One candidate, whose `identity` no other may share.

    `on_change` is called, with no arguments, after `held`, `holder` or `problem` has changed.
    """

    def __init__(
        self,
        client: lightkube.AsyncClient,
        namespace: str,
        name: str,
        identity: str,
        duration_s: float = 15,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        if not identity:
            raise InvalidInputError("a candidate for a Lease needs an identity")
        if not 0 < duration_s < 2**31 - 1:
            raise InvalidInputError(f"a Lease cannot last {duration_s} s")
        self._client = client
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._duration_s = duration_s
        self._on_change = on_change
        self.holder = ""
        """Who held it when it was last read. Empty if nobody did."""
        self.problem: str | None = None
        """Why the last attempt failed. Losing the election is no problem."""
        self._held_until = -math.inf
        self._version: str | None = None
        self._free_at = -math.inf
        self._announced: tuple[bool, str, str | None] = (False, "", None)

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    async def run(self) -> None:
        """Campaign and renew until cancelled, then release."""
        loop = asyncio.get_running_loop()
        try:
            while True:
                lapse_s = self._held_until - time.monotonic()
                # The hold can run out in the middle of a call that hangs.
                lapse = loop.call_later(max(lapse_s, 0) + 0.001, self._announce)
                try:
                    await asyncio.sleep(self._pause_s())
                    await self._attempt()
                finally:
                    lapse.cancel()
                self._announce()
        finally:
            self._held_until = -math.inf
            self._announce()
            await self._release()
            self._announce()

    def _pause_s(self) -> float:
        if self._version is None and self.problem is None:
            return 0
        retry_s = self._duration_s * RETRY_SHARE
        free_in_s = self._free_at - time.monotonic()
        return min(retry_s, free_in_s) if free_in_s > 0 else retry_s

    async def _attempt(self) -> None:
        self._version = self._version or ""
        what = f"the Lease {self._namespace}/{self._name}"
        try:
            async with asyncio.timeout(self._duration_s * CALL_SHARE):
                with contextlib.suppress(StaleError), translated(f"take or renew {what}"):
                    await self._campaign()
            self.problem = None
        except TimeoutError:
            self.problem = f"cannot take or renew {what}: the Kubernetes API did not answer in time"
        except HeliostatError as error:
            self.problem = str(error)

    async def _campaign(self) -> None:
        record = await self._read()
        self._observe(record)
        if self.holder != self._identity:
            self._held_until = -math.inf
            if time.monotonic() < self._free_at:
                return
        sent_at = time.monotonic()
        claim = self._claim(record)
        # Both fail with a conflict if a rival has written since we read.
        write = self._client.create if record is None else self._client.replace
        self._observe(await write(claim))
        self._held_until = sent_at + self._duration_s * HOLD_SHARE

    async def _read(self) -> _LeaseSpec | None:
        try:
            with translated(f"read the Lease {self._namespace}/{self._name}"):
                return await self._client.get(_LeaseSpec, self._name, namespace=self._namespace)
        except NotFoundError:
            return None

    def _observe(self, record: _LeaseSpec | None) -> None:
        version = record["metadata"]["resourceVersion"] if record else ""
        if version == self._version:
            return
        self._version = version
        if record is None:
            # Whoever held a Lease that was deleted may not know yet, so it still has its time.
            self._free_at = time.monotonic() + self._duration_s if self.holder else -math.inf
            return
        spec = record.get("spec") or {}
        self.holder = spec.get("holderIdentity") or ""
        duration_s = spec.get("leaseDurationSeconds") or self._duration_s
        self._free_at = time.monotonic() + duration_s if self.holder else -math.inf

    def _claim(self, record: _LeaseSpec | None) -> _LeaseSpec:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        metadata = {"name": self._name, "namespace": self._namespace}
        body: dict[str, Any] = copy.deepcopy(dict(record)) if record else {"metadata": metadata}
        spec = body["spec"] = body.get("spec") or {}
        if spec.get("holderIdentity") != self._identity:
            spec["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
            spec["acquireTime"] = now
        spec["holderIdentity"] = self._identity
        spec["leaseDurationSeconds"] = math.ceil(self._duration_s)
        spec["renewTime"] = now
        return _LeaseSpec(**body)

    async def _release(self) -> None:
        """It reads first, since a write that was cancelled may still have been carried out."""
        with contextlib.suppress(HeliostatError, TimeoutError):
            async with asyncio.timeout(RELEASE_TIMEOUT_S):
                await self._give_up()

    @tenacity.retry(retry=tenacity.retry_if_exception_type(StaleError))
    async def _give_up(self) -> None:
        record = await self._read()
        if record and record.get("spec", {}).get("holderIdentity") == self._identity:
            record["spec"]["holderIdentity"] = ""
            with translated("release the Lease"):
                self._observe(await self._client.replace(record))

    def _announce(self) -> None:
        state = (self.held, self.holder, self.problem)
        if state != self._announced:
            self._announced = state
            self._on_change()
