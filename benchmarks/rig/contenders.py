"""The autoscalers that are compared, and how each is started beside a head of its own."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.rig.programs import Program, events, free_ports, python_program
from heliostat.errors import UnavailableError
from heliostat_instances.providers.process.head import HOST, LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider

ROOT = Path(__file__).parents[2]
CLUSTER_NAME = "benchmark"
OBJECT_STORE_BYTES = 80 * 2**20
# Ray's provider of local nodes knows the head by this type and this id.
HEAD_TYPE = "ray.head.default"
HEAD_ID = "f" * 51 + "00000"


@dataclass(frozen=True)
class Scenario:
    max_workers: int
    idle_timeout_s: float
    nodes_join: bool
    """If not, the provider lists each new instance, but Ray never finishes starting on it."""


@dataclass(frozen=True)
class ProviderCall:
    time_s: float
    workers: int
    """How many there are to be once it has taken effect."""


@dataclass(frozen=True)
class Autoscaler:
    head: LocalHead
    processes: Mapping[str, psutil.Process]
    """Its own processes, by name. Worker nodes are not among them."""
    calls: Callable[[], list[ProviderCall]]
    check_alive: Callable[[], None]


@dataclass(frozen=True)
class Heliostat:
    key: str
    title: str
    split: bool
    loop_s: float = 0.1
    """How often it reads the GCS."""

    @contextlib.contextmanager
    def start(self, scenario: Scenario) -> Iterator[Autoscaler]:
        with _head() as head, contextlib.ExitStack() as stack:
            config = head.folder / "cluster.yaml"
            document = _config(scenario) | {"provider": {"type": "process"}}
            config.write_text(yaml.safe_dump(document))
            # Nodes outlive Heliostat, and it has to stop first or it would replace them.
            nodes = ProcessProvider(CLUSTER_NAME, head.address, head.folder / "state" / "nodes")
            stack.callback(lambda: asyncio.run(nodes.remove_all()))
            env = {} if scenario.nodes_join else _stall_nodes(head.folder / "stalled")
            programs = {
                name: stack.enter_context(
                    python_program(name, head, "heliostat_cli", *command, **env)
                )
                for name, command in self._commands(head, config).items()
            }
            provider_owner = programs["instances" if self.split else "heliostat"]

            def check_alive() -> None:
                for program in programs.values():
                    program.check_alive()

            processes = {name: psutil.Process(each.process.pid) for name, each in programs.items()}
            yield Autoscaler(head, processes, lambda: _applies(provider_owner), check_alive)

    def _commands(self, head: LocalHead, config: Path) -> dict[str, list[str]]:
        gcs = f"--gcs-address={head.address}"
        spec = f"--config={config}"
        folder = f"--state-dir={head.folder / 'state'}"
        # Ray's monitor serves metrics too.
        metrics = f"--monitor-ip={HOST}"
        if not self.split:
            return {"heliostat": ["run", f"--listen={HOST}:0", gcs, spec, folder, metrics]}
        names = ("state", "telemetry", "instances", "autoscaler")
        at = {name: f"{HOST}:{port}" for name, port in zip(names, free_ports(4), strict=True)}
        peer = {name: f"--{name}-address={address}" for name, address in at.items()}
        flags = {
            "state": [gcs],
            "telemetry": [folder],
            "instances": [gcs, spec, folder, peer["state"], peer["telemetry"]],
            "autoscaler": [metrics, peer["state"], peer["instances"], peer["telemetry"]],
        }
        return {name: ["serve", name, f"--listen={at[name]}", *flags[name]] for name in names}


@dataclass(frozen=True)
class Stock:
    key: str
    title: str
    loop_s: int

    @contextlib.contextmanager
    def start(self, scenario: Scenario) -> Iterator[Autoscaler]:
        # The head reads the config as it starts, which is before its own folder exists.
        with tempfile.TemporaryDirectory(prefix="heliostat-benchmark-") as folder:
            config, calls = Path(folder, "cluster.yaml"), Path(folder, "calls.log")
            env = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": str(self.loop_s)}
            head = _head(config, env)
            document = _config(scenario) | _stock_settings(scenario, head, calls)
            config.write_text(yaml.safe_dump(document))
            calls.touch()
            # Its nodes descend from the monitor, and so end with the head.
            with head:
                monitor = _find_monitor(config)

                def check_alive() -> None:
                    if not monitor.is_running() or monitor.status() == psutil.STATUS_ZOMBIE:
                        raise UnavailableError("Ray's monitor has ended")

                yield Autoscaler(head, {"monitor": monitor}, lambda: _noted(calls), check_alive)


Contender = Heliostat | Stock

ONE_PROCESS = Heliostat("heliostat", "Heliostat, one process", split=False)
FOUR_PROCESSES = Heliostat("heliostat-split", "Heliostat, four processes", split=True)
STOCK_DEFAULT = Stock("stock", "Ray v2, 5 s loop (default)", loop_s=5)
STOCK_FASTEST = Stock("stock-1s", "Ray v2, 1 s loop", loop_s=1)


def _head(config: Path | None = None, env: Mapping[str, str] | None = None) -> LocalHead:
    shared = {
        "PYTHONPATH": str(ROOT),
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_NODE_TYPE_NAME": HEAD_TYPE,
        "AUTOSCALER_METRIC_PORT": str(free_ports(1)[0]),
    }
    head = LocalHead(autoscaling_config=config, env=shared | dict(env or {}))
    # The caller's own token, certificates or trace collector are not for this cluster.
    head.env = {k: v for k, v in head.env.items() if not k.startswith(("HELIOSTAT_", "OTEL_"))}
    return head


def _stall_nodes(folder: Path) -> dict[str, str]:
    """An environment in which importing Ray never ends. Heliostat's nodes do so; it does not."""
    folder.mkdir()
    (folder / "ray.py").write_text("import threading\nthreading.Event().wait()\n")
    return {"PYTHONPATH": str(folder)}


def _config(scenario: Scenario) -> dict[str, Any]:
    """A worker has room for exactly one of the driver's tasks."""
    most = scenario.max_workers
    resources = {"CPU": 1, "ticket": most, "object_store_memory": OBJECT_STORE_BYTES}
    return {
        "cluster_name": CLUSTER_NAME,
        "max_workers": most,
        # Nodes that are still starting must not hold the next one back.
        "upscaling_speed": most,
        "idle_timeout_minutes": scenario.idle_timeout_s / 60,
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            HEAD_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "max_workers": most},
        },
    }


def _stock_settings(scenario: Scenario, head: LocalHead, calls: Path) -> dict[str, Any]:
    provider = {
        "type": "external",
        "module": "benchmarks.rig.timed_provider.TimedProvider",
        "calls_file": str(calls),
        "nodes_join": scenario.nodes_join,
        "gcs_address": head.address,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    }
    steps = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    commands: dict[str, list[str]] = {f"{step}_commands": [] for step in steps.split()}
    files: dict[str, object] = {"file_mounts": {}, "cluster_synced_files": []}
    return {"provider": provider, "auth": {}, **files, **commands}


def _find_monitor(config: Path) -> psutil.Process:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if f"--autoscaling-config={config}" in process.cmdline():
                return process
    raise UnavailableError("the head has not started Ray's monitor")


def _applies(program: Program) -> list[ProviderCall]:
    return [
        ProviderCall(
            datetime.fromisoformat(line["timestamp"]).timestamp(), line["targets"]["worker"]
        )
        for line in events(program.log, "provider_apply")
    ]


def _noted(calls: Path) -> list[ProviderCall]:
    return [ProviderCall(line["time_s"], line["workers"]) for line in events(calls, "call")]
