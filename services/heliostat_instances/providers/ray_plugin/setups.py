"""Which machines need Ray started on them, and how far each has come.

Start commands usually begin with `ray stop`. So they are run only while a fresh snapshot shows no
live node on the machine, and never once its removal has been accepted.
"""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import structlog

from heliostat.config.result import Config
from heliostat.errors import HeliostatError
from heliostat.model.provider import Phase
from heliostat_instances.providers.ray_plugin import internals as ray
from heliostat_instances.providers.ray_plugin import threads
from heliostat_instances.providers.ray_plugin.cloud import Cloud, Machine
from heliostat_instances.providers.ray_plugin.commands import Commands, Stopped
from heliostat_instances.providers.ray_plugin.sightings import Sightings
from heliostat_instances.providers.ray_plugin.updater import Updater

log = structlog.get_logger()

MAX_AT_ONCE = 64
KEPT_LOGS = 50
# From the end of a start command until a snapshot surely shows the node that it started.
SHOWS_WITHIN_S = 10.0
_SNAPSHOT_POLL_S = 0.2


class Stage(Enum):
    PREPARING = auto()
    STARTING = auto()
    DONE = auto()
    FAILED = auto()


@dataclass(slots=True)
class Setup:
    commands: Commands
    is_first: bool
    """Ray has not run on the machine since its launch, as far as is known."""
    stage: Stage = Stage.PREPARING
    started_in: str | None = None
    """The cluster for which the start commands were last run."""
    ended_at: float = 0.0
    detail: str = ""


class _HasNodeError(BaseException):
    """Ray is running there after all."""


class Setups:
    def __init__(
        self, cloud: Cloud, sightings: Sightings, folder: Path, on_change: Callable[[], None]
    ) -> None:
        self.lock = threading.Lock()
        """While it is held, no set-up goes on to its start commands."""
        self._cloud = cloud
        self._sightings = sightings
        self._folder = folder
        self._on_change = on_change
        self._all: dict[str, Setup] = {}
        self._launched: set[str] = set()
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    def take_in(self, listed: Collection[str], launched: Collection[str]) -> None:
        for machine_id in [each for each in self._all if each not in listed or each in launched]:
            self._all.pop(machine_id).commands.stop()
        self._launched = {each for each in (*self._launched, *launched) if each in listed}

    def was_launched(self, machine: Machine) -> bool:
        return machine.id in self._launched

    def is_due(self, machine: Machine, config: Config) -> bool:
        is_known = machine.node_type in config.declared
        if (
            machine.is_head
            or not is_known
            or not _is_enabled(config)
            or not self._sightings.is_fresh
        ):
            return False
        setup = self._all.get(machine.id)
        if setup is None and self._needs_first(machine):
            return True
        if (setup is None and machine.status != ray.UP_TO_DATE) or (
            setup is not None and setup.stage is not Stage.DONE
        ):
            return False
        # After a restart of the head, the machines are there and their nodes are not.
        since = max(self._sightings.unlisted_since(machine), setup.ended_at if setup else 0)
        return time.monotonic() > since + max(config.spec.policy.node_grace_s, SHOWS_WITHIN_S)

    def describe(self, machine: Machine, config: Config) -> tuple[Phase, str, bool]:
        """The phase, the detail, and whether Ray has yet to start."""
        setup, is_new = self._all.get(machine.id), self.was_launched(machine)
        if machine.is_head or not _is_enabled(config):
            return Phase.UP, "", is_new
        may_hold_work = not self._sightings.is_fresh or self._sightings.is_live(machine)
        if setup is None and self._needs_first(machine):
            is_untouched = is_new or machine.status in (ray.UNINITIALIZED, ray.WAITING_FOR_SSH)
            is_cancellable = is_untouched and not self._sightings.is_live(machine)
            return Phase.PENDING if is_cancellable else Phase.UP, "its set-up has not begun", True
        if setup is None:
            if machine.status == ray.UPDATE_FAILED and not may_hold_work:
                return Phase.EXITED, f"it is tagged {ray.UPDATE_FAILED}", False
            return Phase.UP, "", False
        if setup.stage in (Stage.PREPARING, Stage.STARTING):
            is_cancellable = setup.is_first and setup.stage is Stage.PREPARING
            detail = f"its set-up is at {machine.status}" if setup.is_first else setup.detail
            return Phase.PENDING if is_cancellable else Phase.UP, detail, True
        may_show = (
            time.monotonic() < setup.ended_at + SHOWS_WITHIN_S and setup.started_in is not None
        )
        if setup.stage is Stage.FAILED and not (may_hold_work or may_show):
            return Phase.EXITED, setup.detail, False
        is_stale = setup.stage is Stage.DONE and self._sightings.is_live(machine)
        return Phase.UP, "" if is_stale else setup.detail, may_show

    def begin(self, machines: Mapping[str, Machine], config: Config, head_ip: str) -> None:
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._prune_logs()
        for machine in machines.values():
            earlier = self._all.get(machine.id)
            is_check = earlier is not None or not self._needs_first(machine)
            is_first = not is_check and self.describe(machine, config)[0] is Phase.PENDING
            path = self._folder / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', machine.id)}.log"
            setup = self._all[machine.id] = Setup(Commands(path), is_first)
            if earlier is not None:
                setup.started_in, setup.detail = earlier.started_in, earlier.detail
            task = asyncio.create_task(self._follow(setup, machine, config, head_ip, is_check))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def stop(self, machine_id: str) -> None:
        if setup := self._all.get(machine_id):
            setup.commands.stop()

    def close(self) -> None:
        for setup in self._all.values():
            setup.commands.stop()
        for task in self._tasks:
            task.cancel()

    def _needs_first(self, machine: Machine) -> bool:
        is_finished = machine.status in (ray.UP_TO_DATE, ray.UPDATE_FAILED)
        return self.was_launched(machine) or not is_finished

    async def _follow(
        self, setup: Setup, machine: Machine, config: Config, head_ip: str, is_check: bool
    ) -> None:
        async with self._slots:
            call = threads.begin(lambda: self._run(setup, machine, config, head_ip, is_check))
            in_time = await threads.ends_within(call, config.spec.policy.start_timeout_s)
        try:
            setup.detail, stage = call.result(0), Stage.DONE
        except (HeliostatError, TimeoutError) as error:
            setup.commands.stop()
            cause = str(error) if in_time else "it took longer than start_timeout_s"
            setup.detail, stage = f"its set-up failed: {cause}", Stage.FAILED
            if not isinstance(error.__cause__, Stopped):
                path = str(setup.commands.log)
                log.warning("set_up_failed", instance_id=machine.id, detail=cause, log=path)
        setup.stage, setup.ended_at = stage, time.monotonic()
        self._on_change()

    def _run(
        self, setup: Setup, machine: Machine, config: Config, head_ip: str, is_check: bool
    ) -> str:
        """Blocks. Returns what there is to say if the node does not show."""

        def refuse_if_live() -> None:
            while not self._sightings.is_fresh:
                setup.commands.go_on()
                time.sleep(_SNAPSHOT_POLL_S)
            if self._sightings.is_live(machine):
                raise _HasNodeError

        def before_start() -> None:
            refuse_if_live()
            with self.lock:
                setup.commands.go_on()
                setup.stage, setup.started_in = Stage.STARTING, self._sightings.cluster_id

        updater = Updater(
            self._cloud.plugin, config, machine, head_ip, setup.commands, before_start
        )
        if is_check:
            try:
                if updater.has_raylet():
                    return "Ray runs on it, but its node is not in this cluster"
            except HeliostatError as error:
                return f"cannot ask it whether Ray runs: {error}"
            if setup.started_in == self._sightings.cluster_id:
                raise HeliostatError(
                    f"Ray did not stay up after its start; see {setup.commands.log}"
                )
        try:
            refuse_if_live()
            updater.run()
        except _HasNodeError:
            updater.mark_done()
        return "its start commands have run"

    def _prune_logs(self) -> None:
        in_use = {each.commands.log for each in self._all.values()}
        others = sorted(set(self._folder.iterdir()) - in_use, key=lambda path: path.stat().st_mtime)
        for path in others[:-KEPT_LOGS]:
            path.unlink()


def _is_enabled(config: Config) -> bool:
    return not config.launcher["provider"].get("disable_node_updaters")
