"""Launch calls, each of which counts towards its target until its machines are listed.

A call is not idempotent and a listing can be late. So each is written down first and carries its
id as a tag, and one whose outcome is not known is waited for, never repeated.
"""

import asyncio
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import structlog

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError
from heliostat.model.reason import counted, duration
from heliostat_instances.providers.ray_plugin import threads
from heliostat_instances.providers.ray_plugin.cloud import Cloud, CloudMachine, is_refusal
from heliostat_instances.providers.ray_plugin.pending_launches import Content, PendingLaunch

log = structlog.get_logger()

MAX_CALLS_AT_ONCE = 10
MAX_HOSTS_A_CALL = 20
CALL_TIMEOUT_S = 600.0
LISTED_WITHIN_S = 120.0


class CallStage(Enum):
    QUEUED = auto()
    CALLING = auto()
    AWAITED = auto()
    FAILED = auto()


@dataclass(slots=True)
class LaunchCall:
    node_type: str
    count: int
    stage: CallStage
    seen: list[str] = field(default_factory=list)
    returned: Sequence[str] = ()
    until: float = 0.0
    """A listing that began after this, and lacks its machines, is the last word."""
    failure: str = ""
    is_refused: bool = False
    is_ours: bool = True

    @property
    def owed(self) -> int:
        return max(self.count - len(self.seen), 0)


class LaunchCalls:
    def __init__(self, cloud: Cloud, on_change: Callable[[], None]) -> None:
        self._cloud = cloud
        self._on_change = on_change
        self._open: dict[str, LaunchCall] = {}
        self._doubted: dict[str, tuple[float, str]] = {}
        self._hung: Counter[tuple[str, int]] = Counter()
        """Calls that have not returned, by node type and by generation of the plugin object."""
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    def owed(self) -> Counter[str]:
        hosts: Counter[str] = Counter()
        for launch in self._open.values():
            hosts[launch.node_type] += launch.owed
        return +hosts

    def types_in(self, *stages: CallStage) -> set[str]:
        return {each.node_type for each in self._open.values() if each.stage in stages}

    def refused(self) -> set[str]:
        """Only once nothing else of the type is under way, since all that is owed is taken back."""
        return self.types_in(CallStage.FAILED) - self.types_in(
            CallStage.QUEUED, CallStage.CALLING, CallStage.AWAITED
        )

    def delays(self) -> dict[str, str]:
        launches = sorted(self._open.values(), key=lambda each: bool(each.failure))
        return {
            each.node_type: each.failure or "the cloud has been asked for the machine"
            for each in launches
        }

    def refusal_of(self, machine_id: str) -> str:
        """A cloud can list a machine that it could not start. A sound one gets time to show."""
        until, failure = self._doubted.get(machine_id, (math.inf, ""))
        return failure if time.monotonic() > until else ""

    def update_from(
        self, stored: Content, machines: Mapping[str, CloudMachine], as_of: float
    ) -> dict[str, bool]:
        """Returns the machines that are first seen for a launch, and whether each has its tag."""
        self._take_others(stored)
        by_return = {each: launch for launch in self._open.values() for each in launch.returned}
        new = {}
        for machine in machines.values():
            # A plugin that starts a stopped machine again may leave its old tags on it.
            launch = self._open.get(machine.launch_id) or by_return.get(machine.id)
            if launch is not None and machine.id not in launch.seen:
                launch.seen.append(machine.id)
                new[machine.id] = machine.launch_id in self._open
        self._doubted = {key: each for key, each in self._doubted.items() if key in machines}
        for launch_id, launch in list(self._open.items()):
            for key in launch.seen if launch.is_refused else ():
                self._doubted.setdefault(key, (as_of + LISTED_WITHIN_S, launch.failure))
            is_over = launch.stage is CallStage.AWAITED and as_of > launch.until
            if (not launch.owed and launch.stage is not CallStage.CALLING) or (
                is_over and not launch.is_ours
            ):
                del self._open[launch_id]
                stored.launches.pop(launch_id, None)
            elif is_over:
                unlisted = f"no machine was listed within {duration(LISTED_WITHIN_S)} of its launch"
                launch.stage, launch.failure = CallStage.FAILED, launch.failure or unlisted
        self.record(stored)
        return new

    def record(self, stored: Content) -> None:
        for launch_id, launch in self._open.items():
            if launch.stage is CallStage.FAILED:
                stored.launches.pop(launch_id, None)
            else:
                stored.launches[launch_id] = PendingLaunch(
                    launch.node_type, launch.count, [*launch.seen]
                )

    def add(
        self, config: Config, node_type: str, hosts: int, after: Sequence[asyncio.Event]
    ) -> None:
        """The caller records them before it next awaits, and so before any is sent."""
        for start in range(0, hosts, MAX_HOSTS_A_CALL):
            launch_id = secrets.token_hex(16)
            count = min(hosts - start, MAX_HOSTS_A_CALL)
            self._open[launch_id] = launch = LaunchCall(node_type, count, CallStage.QUEUED)
            task = asyncio.create_task(self._send(config, launch_id, launch, after))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def take_back(self, stored: Content, node_type: str, hosts: int) -> None:
        """As many as can be: those that have failed, and then those that are not yet sent."""
        for stage in (CallStage.FAILED, CallStage.QUEUED):
            for launch_id, launch in reversed(list(self._open.items())):
                if launch.node_type == node_type and launch.stage is stage:
                    taken = min(hosts, launch.owed)
                    launch.count, hosts = launch.count - taken, hosts - taken
                    if not launch.owed:
                        del self._open[launch_id]
                        stored.launches.pop(launch_id, None)

    def close(self, stored: Content) -> None:
        for launch_id, launch in self._open.items():
            if launch.stage is CallStage.QUEUED:
                stored.launches.pop(launch_id, None)
        for task in self._tasks:
            task.cancel()

    def _take_others(self, stored: Content) -> None:
        """An earlier run may have sent these, and never heard the answer."""
        for launch_id, launch in list(self._open.items()):
            if not launch.is_ours and launch_id not in stored.launches:
                del self._open[launch_id]
        for launch_id, entry in stored.launches.items():
            if launch_id not in self._open:
                until = time.monotonic() + LISTED_WITHIN_S
                self._open[launch_id] = LaunchCall(
                    entry.node_type,
                    entry.count,
                    CallStage.AWAITED,
                    entry.seen,
                    until=until,
                    is_ours=False,
                )

    async def _send(
        self, config: Config, launch_id: str, launch: LaunchCall, after: Sequence[asyncio.Event]
    ) -> None:
        for event in after:
            await event.wait()
        name = launch.node_type
        async with self._slots:
            failures = (x.failure for x in self._open.values() if x.node_type == name and x.failure)
            place = name, self._cloud.generation
            if self._hung[place]:
                launch.stage, launch.failure = (
                    CallStage.FAILED,
                    "an earlier launch call still hangs",
                )
            elif earlier := next(failures, ""):
                launch.stage, launch.failure = CallStage.FAILED, earlier
            if launch.stage is CallStage.FAILED or launch_id not in self._open:
                self._on_change()
                return
            launch.stage = CallStage.CALLING
            call = threads.begin(lambda: self._cloud.create(config, name, launch.count, launch_id))
            timeout_s = CALL_TIMEOUT_S + self._cloud.launch_wait_s
            # Azure's plugin starts stopped VMs one by one. While they appear, it is not hung.
            has_ended, appeared = False, -1
            while not has_ended and appeared < len(launch.seen):
                appeared = len(launch.seen)
                has_ended = await threads.ends_within(call, timeout_s)
        launch.stage, launch.until = CallStage.AWAITED, time.monotonic() + LISTED_WITHIN_S
        try:
            launch.returned = call.result(0)
            if launch.returned and (short := launch.count - len(launch.returned)) > 0:
                made = (
                    f"the cloud made {len(launch.returned)} of {counted(launch.count, 'machine')}"
                )
                self._open[secrets.token_hex(16)] = LaunchCall(
                    name, short, CallStage.FAILED, failure=made
                )
                launch.count -= short
        except TimeoutError:
            launch.failure = f"the launch call has not returned in {duration(timeout_s)}"
        except HeliostatError as error:
            launch.failure = str(error)
            if is_refusal(error):
                launch.until, launch.is_refused = time.monotonic(), True
        if launch.failure:
            log.warning("launch_call_failed", node_type=name, detail=launch.failure)
        self._on_change()
        if not has_ended:
            self._hung[place] += 1
            await threads.ends_within(call, None)
            self._hung[place] -= 1
