"""The plugin's list of machines, asked for at a bounded rate and one call at a time."""

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from heliostat.config.diagnostics import Config
from heliostat.errors import TimedOutError
from heliostat.model.reason import duration
from heliostat_instances.providers.ray_plugin import internals, threads
from heliostat_instances.providers.ray_plugin.cloud import Cloud, CloudMachine, launch_hash

QUIET_POLL_S = 5.0
BUSY_POLL_SHARE = 0.2
CALL_TIMEOUT_S = 600.0
# Some plugins hold one lock for all calls, so that a listing waits for a launch.
PATIENCE_S = 2.0
FIRST_PATIENCE_S = 50.0
LOOK_AGAIN_S = 0.2


@dataclass(frozen=True, slots=True)
class Listing:
    as_of: float = -math.inf
    """When its call began."""
    machines: Mapping[str, CloudMachine] = field(default_factory=dict)
    hashes: Mapping[str, str] = field(default_factory=dict)
    """By node type: the launch hash that a new machine would get."""
    faults: tuple[str, ...] = ()
    busy: bool = False


class Lister:
    def __init__(self, cloud: Cloud) -> None:
        self.latest = Listing()
        self._cloud = cloud
        self._call: Future[Listing] | None = None
        self._outdated_at = 0.0
        self._began_at = self._ended_at = -math.inf
        self._took_s = 0.0

    def outdate(self) -> None:
        self._outdated_at = time.monotonic()

    def due_in_s(self, is_busy: bool) -> float:
        if self._call is not None:
            return 0 if self._call.done() or self._is_overdue() else LOOK_AGAIN_S
        interval_s = QUIET_POLL_S * (BUSY_POLL_SHARE if is_busy else 1)
        if self.latest.as_of < self._outdated_at:
            interval_s = 0
        # Some plugins make several calls for each machine, and would be throttled.
        slow_s = self._took_s if self._took_s > PATIENCE_S else 0
        return self._ended_at + max(interval_s, slow_s) - time.monotonic()

    async def refresh(self, config: Config) -> None:
        """A slow answer is taken when it comes. Until then, the last one serves."""
        if self._call is None:
            self._call, self._began_at = threads.begin(lambda: self._list(config)), time.monotonic()
        call, is_first = self._call, self.latest.as_of == -math.inf
        if await threads.ends_within(call, FIRST_PATIENCE_S if is_first else PATIENCE_S):
            if self._call is call:
                self._call = None
                self.latest, self._ended_at = call.result(), time.monotonic()
                self._took_s = self._ended_at - self._began_at
            call.result()
        elif self._is_overdue():
            waited_s = time.monotonic() - self._began_at
            if waited_s > CALL_TIMEOUT_S:
                # It may hang for good, with a lock that every later call would wait for.
                self._call = None
                self._cloud.replace_plugin()
            raise TimedOutError(f"the plugin has not listed its machines in {duration(waited_s)}")

    def _is_overdue(self) -> bool:
        is_first = self.latest.as_of == -math.inf
        return is_first or time.monotonic() > self._began_at + CALL_TIMEOUT_S

    def _list(self, config: Config) -> Listing:
        as_of = time.monotonic()
        machines, faults, busy = self._cloud.list(self.latest.machines)
        hashes = {}
        if not config.launcher["provider"].get("disable_launch_config_check"):
            try:
                hashes = {name: launch_hash(config, name) for name in config.declared}
            except (OSError, ValueError, TypeError) as error:
                faults.append(f"no machine can be launched: {internals.words_of(error)}")
        return Listing(as_of, machines, hashes, tuple(faults[:3]), busy)
