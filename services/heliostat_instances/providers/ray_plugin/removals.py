"""Deletion calls. A machine counts as on its way out from the call until it is no longer listed."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from heliostat.errors import HeliostatError
from heliostat.model.reason import duration
from heliostat_instances.providers.ray_plugin import threads
from heliostat_instances.providers.ray_plugin.cloud import Cloud

MAX_CALLS_AT_ONCE = 10
CALL_TIMEOUT_S = 600.0
UNLISTED_WITHIN_S = 120.0
# A launch can take the place of a machine that goes: its host, its quota or its very id.
LAUNCH_WAITS_S = 10.0


class DeletionCalls:
    def __init__(self, cloud: Cloud, on_change: Callable[[], None]) -> None:
        self.failures: dict[str, str] = {}
        self._cloud = cloud
        self._on_change = on_change
        self._until: dict[str, float] = {}
        self._gone: dict[str, tuple[str, asyncio.Event]] = {}
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    def __contains__(self, machine_id: str) -> bool:
        return machine_id in self._until

    def __bool__(self) -> bool:
        return bool(self._until)

    def awaited_by(self, node_type: str) -> list[asyncio.Event]:
        return [event for name, event in self._gone.values() if name == node_type]

    def update_from(self, listed: Collection[str], as_of: float) -> None:
        for machine_id, until in list(self._until.items()):
            if machine_id not in listed:
                del self._until[machine_id]
            elif as_of > until:
                self._failed([machine_id], "the machine is still listed after its deletion")
        self.failures = {key: cause for key, cause in self.failures.items() if key in listed}
        for machine_id in self._gone.keys() - self._until.keys():
            self._gone.pop(machine_id)[1].set()

    def add(self, machines: Mapping[str, str]) -> None:
        """By id, with its node type. One that has failed goes alone, so as to spare the others."""
        loop = asyncio.get_running_loop()
        for machine_id, node_type in machines.items():
            self._until[machine_id] = float("inf")
            self._gone[machine_id] = node_type, (event := asyncio.Event())
            loop.call_later(LAUNCH_WAITS_S, event.set)
        batches = [[each] for each in machines if each in self.failures]
        batches.append([each for each in machines if each not in self.failures])
        for batch in filter(None, batches):
            task = asyncio.create_task(self._send(batch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _send(self, machine_ids: Sequence[str]) -> None:
        async with self._slots:
            call = threads.begin(lambda: self._cloud.terminate(machine_ids))
            await threads.ends_within(call, CALL_TIMEOUT_S)
        try:
            call.result(0)
        except TimeoutError:
            self._failed(machine_ids, f"the call has not returned in {duration(CALL_TIMEOUT_S)}")
        except HeliostatError as error:
            self._failed(machine_ids, str(error))
        else:
            for machine_id in self._until.keys() & machine_ids:
                self._until[machine_id] = time.monotonic() + UNLISTED_WITHIN_S
        self._on_change()

    def _failed(self, machine_ids: Sequence[str], cause: str) -> None:
        for machine_id in machine_ids:
            if self._until.pop(machine_id, None) is not None:
                self.failures[machine_id] = f"cannot delete {machine_id}: {cause}"
