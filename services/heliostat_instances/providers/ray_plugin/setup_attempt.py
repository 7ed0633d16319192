"""One try at starting Ray on one machine.

Start commands usually begin with `ray stop`. So they, and each command before them, are run only
while a fresh snapshot shows no live node on the machine, and never once its removal has been
accepted.
"""

import contextlib
import threading
import time
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError
from heliostat.model.provider import Phase
from heliostat_instances.providers.ray_plugin.cloud import CloudMachine
from heliostat_instances.providers.ray_plugin.commands import Commands
from heliostat_instances.providers.ray_plugin.ray_nodes import RayNodes
from heliostat_instances.providers.ray_plugin.updater import Updater, has_raylet

# From the end of a start command until a snapshot surely shows the node that it started.
SHOWS_WITHIN_S = 10.0
_SNAPSHOT_POLL_S = 0.2


class SetupKind(Enum):
    FIRST = auto()
    """Ray has not run on the machine since its launch, so that can still be cancelled."""
    RESUMED = auto()
    """An earlier set-up was cut short, perhaps after it had started Ray."""
    CHECK = auto()
    """The machine was set up, but has no node. Ray is started only if no raylet runs."""


class SetupStage(Enum):
    ASKING = auto()
    PREPARING = auto()
    STARTING = auto()
    DONE = auto()
    FAILED = auto()


class SetupProgress(NamedTuple):
    phase: Phase
    detail: str = ""
    setting_up: bool = False


class _HasNodeError(BaseException):
    """Ray is running there after all."""


class SetupAttempt:
    def __init__(
        self,
        kind: SetupKind,
        machine: CloudMachine,
        ray_nodes: RayNodes,
        starting: threading.Lock,
        log: Path,
        earlier: "SetupAttempt | None",
    ) -> None:
        self.stage = SetupStage.ASKING if kind is SetupKind.CHECK else SetupStage.PREPARING
        self.commands = Commands(log, self._before_command)
        self.ended_at = 0.0
        self.failure = ""
        self._kind, self._machine = kind, machine
        self._ray_nodes, self._starting = ray_nodes, starting
        self._finding: str = earlier._finding if earlier else ""
        """What there is to say while the machine has no node."""
        self._started_in: str | None = earlier._started_in if earlier else None
        """The cluster for which the start commands were last run."""

    @property
    def node_due_at(self) -> float:
        return self.ended_at + SHOWS_WITHIN_S

    def progress(self, machine: CloudMachine) -> SetupProgress:
        if self.stage is SetupStage.FAILED:
            is_kept = self._ray_nodes.may_hold_work(machine)
            return SetupProgress(Phase.UP if is_kept else Phase.EXITED, self._detail(machine))
        if self.stage is SetupStage.DONE:
            is_awaited = self._started_in is not None and time.monotonic() < self.node_due_at
            return SetupProgress(Phase.UP, self._detail(machine), is_awaited)
        is_cancellable = self._kind is SetupKind.FIRST and self.stage is SetupStage.PREPARING
        return SetupProgress(
            Phase.PENDING if is_cancellable else Phase.UP, self._detail(machine), True
        )

    def run(self, plugin: Any, config: Config, head_ip: str) -> None:
        """Blocks. Its caller then calls `end`."""
        if self.stage is SetupStage.ASKING:
            if has_raylet(plugin, config, self._machine, self.commands):
                self._finding = "Ray runs on the machine, but its node is not in this cluster"
                return
            self.stage = SetupStage.PREPARING
            if self._started_in == self._ray_nodes.cluster_id:
                raise HeliostatError(self.commands.with_log("Ray did not stay up after its start"))
        updater = Updater(plugin, config, self._machine, head_ip, self.commands, self._before_start)
        try:
            self._refuse_if_live()
            updater.run()
            self._finding = "the machine's start commands have run"
        except _HasNodeError:
            updater.mark_done()
        except HeliostatError as error:
            self.failure = str(error)
            if not self._runs_ray_anyway(plugin, config):
                raise
            # Tagged as failed, it would be released whenever Ray lost sight of its node.
            updater.mark_done()

    def end(self, failure: str = "") -> None:
        self.commands.stop()
        if failure and self.stage is SetupStage.ASKING:
            self.stage, self._finding = (
                SetupStage.DONE,
                f"cannot ask the machine whether Ray runs: {failure}",
            )
        elif failure:
            self.stage, self.failure = SetupStage.FAILED, self.failure or failure
        else:
            self.stage = SetupStage.DONE
        self.ended_at = time.monotonic()

    def _runs_ray_anyway(self, plugin: Any, config: Config) -> bool:
        if self.stage is not SetupStage.STARTING:
            return self._has_node(within_s=0)
        if self._has_node(within_s=SHOWS_WITHIN_S):
            return True
        # It may have joined, and taken work, before the head was lost.
        with contextlib.suppress(HeliostatError):
            return has_raylet(plugin, config, self._machine, self.commands)
        return False

    def _detail(self, machine: CloudMachine) -> str:
        if self.failure:
            return f"the machine's set-up failed: {self.failure}"
        if self.stage in (SetupStage.PREPARING, SetupStage.STARTING):
            # Ray tries ssh again and again in silence, even if the key is refused.
            return ": ".join(
                filter(
                    None, [f"the machine's set-up is at {machine.status}", self.commands.failure]
                )
            )
        return "" if self._ray_nodes.is_live(machine) else self._finding

    def _before_command(self) -> None:
        if self.stage is SetupStage.PREPARING:
            self._refuse_if_live()

    def _before_start(self) -> None:
        self._refuse_if_live()
        with self._starting:
            self.commands.go_on()
            self.stage, self._started_in = SetupStage.STARTING, self._ray_nodes.cluster_id

    def _refuse_if_live(self) -> None:
        if self._has_node(within_s=0):
            raise _HasNodeError

    def _has_node(self, within_s: float) -> bool:
        """It waits for a fresh snapshot for as long as that takes."""
        deadline = time.monotonic() + within_s
        while True:
            self.commands.go_on()
            if self._ray_nodes.is_fresh:
                is_live = self._ray_nodes.is_live(self._machine)
                if is_live or time.monotonic() >= deadline:
                    return is_live
            time.sleep(_SNAPSHOT_POLL_S)
