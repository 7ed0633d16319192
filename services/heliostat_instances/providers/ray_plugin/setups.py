"""Which machines need Ray started on them, and how far each has come."""

import asyncio
import contextlib
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import structlog

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError
from heliostat.model.provider import Phase
from heliostat_instances.providers.ray_plugin import internals as ray
from heliostat_instances.providers.ray_plugin import setup_attempt, threads
from heliostat_instances.providers.ray_plugin.cloud import Cloud, CloudMachine
from heliostat_instances.providers.ray_plugin.commands import Stopped
from heliostat_instances.providers.ray_plugin.ray_nodes import RayNodes
from heliostat_instances.providers.ray_plugin.setup_attempt import (
    SetupAttempt,
    SetupKind,
    SetupProgress,
    SetupStage,
)

log = structlog.get_logger()

MAX_AT_ONCE = 64
KEPT_LOGS = 50
# A set-up gives up this long before its launch would, since only it can say where it hung.
GIVES_UP_EARLY_S = 5.0
# A raylet outlives its GCS by a minute, so the first check may still find it.
CHECKS_AWAITED = 3
_OVERTIME_POLL_S = 1.0


class Setups:
    def __init__(
        self, cloud: Cloud, ray_nodes: RayNodes, folder: Path, on_change: Callable[[], None]
    ) -> None:
        self.lock = threading.Lock()
        """While it is held, no set-up goes on to its start commands."""
        self._cloud = cloud
        self._ray_nodes = ray_nodes
        self._folder = folder
        self._on_change = on_change
        self._latest: dict[str, SetupAttempt] = {}
        self._launched: set[str] = set()
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()

    def update_from(self, listed: Collection[str], launched: Collection[str]) -> None:
        for machine_id in [each for each in self._latest if each not in listed or each in launched]:
            self._latest.pop(machine_id).commands.stop()
        self._launched = {each for each in (*self._launched, *launched) if each in listed}

    def was_launched(self, machine: CloudMachine) -> bool:
        return machine.id in self._launched

    def is_due(self, machine: CloudMachine, config: Config) -> bool:
        is_ours = _gets_set_up(machine, config) and machine.node_type in config.declared
        if not is_ours or not self._ray_nodes.is_fresh:
            return False
        return self._next_kind(machine) is not SetupKind.CHECK or self._lacks_its_node(
            machine, config
        )

    def describe(self, machine: CloudMachine, config: Config) -> SetupProgress:
        if not _gets_set_up(machine, config):
            return SetupProgress(Phase.UP, setting_up=self.was_launched(machine))
        since = self._ray_nodes.unlisted_since(machine)
        may_be_revived = since <= time.monotonic() < since + CHECKS_AWAITED * _grace_s(config)
        if latest := self._latest.get(machine.id):
            progress = latest.progress(machine)
            return progress._replace(setting_up=progress.setting_up or may_be_revived)
        if (kind := self._next_kind(machine)) is not SetupKind.CHECK:
            phase = Phase.PENDING if kind is SetupKind.FIRST else Phase.UP
            return SetupProgress(phase, "the machine's set-up has not begun", setting_up=True)
        if machine.status == ray.UPDATE_FAILED and not self._ray_nodes.may_hold_work(machine):
            return SetupProgress(Phase.EXITED, f"the machine is tagged {ray.UPDATE_FAILED}")
        return SetupProgress(Phase.UP, setting_up=may_be_revived)

    def begin(self, machines: Mapping[str, CloudMachine], config: Config, head_ip: str) -> None:
        with contextlib.suppress(OSError):
            self._folder.chmod(0o700)
            self._prune_logs()
        for machine in machines.values():
            kind, earlier = self._next_kind(machine), self._latest.get(machine.id)
            path = self._folder / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', machine.id)}.log"
            begun = SetupAttempt(kind, machine, self._ray_nodes, self.lock, path, earlier)
            self._latest[machine.id] = begun
            task = asyncio.create_task(self._follow(begun, machine, config, head_ip))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def stop(self, machine_id: str) -> None:
        if latest := self._latest.get(machine_id):
            latest.commands.stop()

    def close(self) -> None:
        for latest in self._latest.values():
            latest.commands.stop()
        for task in self._tasks:
            task.cancel()

    def _next_kind(self, machine: CloudMachine) -> SetupKind:
        is_new = self.was_launched(machine)
        is_finished = not is_new and machine.status in (ray.UP_TO_DATE, ray.UPDATE_FAILED)
        if is_finished or machine.id in self._latest:
            return SetupKind.CHECK
        is_untouched = is_new or machine.status in (ray.UNINITIALIZED, ray.WAITING_FOR_SSH)
        return (
            SetupKind.FIRST
            if is_untouched and not self._ray_nodes.is_live(machine)
            else SetupKind.RESUMED
        )

    def _lacks_its_node(self, machine: CloudMachine, config: Config) -> bool:
        """It was set up, and Ray has long listed no node for it, as after a restart of the head."""
        latest = self._latest.get(machine.id)
        is_set_up = latest.stage is SetupStage.DONE if latest else machine.status == ray.UP_TO_DATE
        since = max(self._ray_nodes.unlisted_since(machine), latest.ended_at if latest else 0)
        return is_set_up and time.monotonic() > since + _grace_s(config)

    async def _follow(
        self, begun: SetupAttempt, machine: CloudMachine, config: Config, head_ip: str
    ) -> None:
        timeout_s = config.spec.policy.start_timeout_s
        async with self._slots:
            call = threads.begin(lambda: begun.run(self._cloud.plugin, config, head_ip))
            await threads.ends_within(call, max(timeout_s - GIVES_UP_EARLY_S, timeout_s / 2))
        # Hanging up on a start command could end the node that it has started.
        while not call.done() and self._ray_nodes.may_hold_work(machine):
            await threads.ends_within(call, _OVERTIME_POLL_S)
        failure, is_stopped = "", False
        try:
            call.result(0)
        except TimeoutError:
            commands = begun.commands
            failure = commands.with_log(f"{commands.step} did not end within start_timeout_s")
        except HeliostatError as error:
            is_stopped = isinstance(error.__cause__, Stopped)
            failure = "the set-up was stopped" if is_stopped else str(error)
        begun.end(failure)
        if begun.failure and not is_stopped:
            path = str(begun.commands.log)
            log.warning("set_up_failed", instance_id=machine.id, detail=begun.failure, log=path)
        self._on_change()

    def _prune_logs(self) -> None:
        in_use = {each.commands.log for each in self._latest.values()}
        others = sorted(set(self._folder.iterdir()) - in_use, key=lambda path: path.stat().st_mtime)
        for path in others[:-KEPT_LOGS]:
            path.unlink()


def _grace_s(config: Config) -> float:
    return max(config.spec.policy.node_grace_s, setup_attempt.SHOWS_WITHIN_S)


def _gets_set_up(machine: CloudMachine, config: Config) -> bool:
    return not machine.is_head and not config.launcher["provider"].get("disable_node_updaters")
