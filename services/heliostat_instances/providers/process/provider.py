"""The `process` provider: real Ray worker nodes as local processes.

Each instance is a small `keeper` in a session of its own, whose child, the `launcher`, becomes the
raylet. Their environment holds a `marker`, by which any later provider finds them in the process
`table`. A `lock_file` file lets one provider at a time look or act.
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from heliostat.errors import TimedOutError, UnavailableError
from heliostat.model.provider import Capabilities, Change, Observation
from heliostat.model.spec import ClusterSpec
from heliostat.rpc.address import Address
from heliostat_instances.providers.process import children

if TYPE_CHECKING:
    import psutil

RESCAN_S = 1.0
"""How soon another provider's change is noticed. On Linux, a node's end is noticed at once."""
REMOVE_ALL_TIMEOUT_S = 30.0
_REMOVE_ALL_POLL_S = 0.05


class ProcessProvider:
    """Nodes inherit `env`, by default this process's environment, less Heliostat's own settings."""

    def __init__(
        self,
        cluster_name: str,
        gcs_address: str,
        log_dir: Path,
        *,
        env: Mapping[str, str] | None = None,
    ) -> None:
        children.require_ray("the process provider")
        # Only now is psutil known to be there.
        from heliostat_instances.providers.process.local_nodes import LocalNodes

        gcs = Address.parse(gcs_address).canonical()
        self._fleet = LocalNodes(
            cluster_name, gcs, log_dir.absolute(), os.environ if env is None else env
        )
        self._observed: Observation | None = None
        self._waiters: set[asyncio.Event] = set()

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(multi_host=False)

    async def observe(self) -> Observation:
        self._observed, _ = await asyncio.to_thread(self._fleet.observe)
        return self._observed

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        abandoned = threading.Event()
        try:
            return await asyncio.to_thread(
                self._fleet.apply, change, spec, lambda: not abandoned.is_set()
            )
        finally:
            # A thread cannot be cancelled, but it can stop buying for a caller that has left.
            abandoned.set()
            for waiter in self._waiters:
                waiter.set()

    async def wait_for_change(self) -> None:
        last = self._observed
        woken = asyncio.Event()
        self._waiters.add(woken)
        try:
            while True:
                woken.clear()
                try:
                    current, anchors = await asyncio.to_thread(self._fleet.observe)
                except UnavailableError:
                    # `observe` will say why. The pause keeps the caller's loop from spinning.
                    await asyncio.sleep(RESCAN_S)
                    return
                if current != last:
                    return
                with _on_exit(anchors, woken), contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RESCAN_S):
                        await woken.wait()
        finally:
            self._waiters.discard(woken)

    async def remove_all(self) -> None:
        """End every node of this cluster, busy or not, and return once their processes are gone."""
        deadline = time.monotonic() + REMOVE_ALL_TIMEOUT_S
        while not await asyncio.to_thread(self._fleet.remove_all):
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"node processes still run {REMOVE_ALL_TIMEOUT_S:g} s after being told to end"
                )
            await asyncio.sleep(_REMOVE_ALL_POLL_S)
        await self.close()

    async def close(self) -> None:
        with contextlib.suppress(UnavailableError):
            await asyncio.to_thread(self._fleet.release)


@contextlib.contextmanager
def _on_exit(processes: "list[psutil.Process]", event: asyncio.Event) -> Iterator[None]:
    """Set `event` when one of the processes ends, where the system can tell. It is only a hint."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as watches:
        if sys.platform == "linux" and hasattr(os, "pidfd_open"):
            for process in processes:
                try:
                    fd = os.pidfd_open(process.pid)
                except ProcessLookupError:
                    event.set()
                except OSError:
                    break
                else:
                    watches.callback(os.close, fd)
                    loop.add_reader(fd, event.set)
                    watches.callback(loop.remove_reader, fd)
        yield
