"""The autoscalers that are compared, and how each is started beside a head of its own."""

import asyncio
import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.rig.programs import Program, events, free_ports, python_program
from benchmarks.rig.slow_boot import sitecustomize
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
class WorkerType:
    resources: Mapping[str, float]
    price_per_hour: float
    boot_s: float
    """From the launch until its raylet is allowed to start."""


@dataclass(frozen=True)
class Scenario:
    max_workers: int
    idle_timeout_s: float | None
    """None leaves it out of the config."""
    nodes_join: bool
    """If not, the provider lists each new instance, but Ray never finishes starting on it."""
    worker_types: Mapping[str, WorkerType] = field(default_factory=dict)
    """With these, both autoscalers get their nodes from the `process` provider.

    Without them there is one type, which has no price and starts as fast as it can.
    """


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
        with _head(env=_node_environment(scenario)) as head, contextlib.ExitStack() as stack:
            config = head.folder / "cluster.yaml"
            config.write_text(yaml.safe_dump(heliostat_config(scenario)))
            # Nodes outlive Heliostat, and it has to stop first or it would replace them.
            stack.callback(_remove_nodes, head)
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
            head = _head(config, env | _node_environment(scenario))
            document = _config(scenario) | _stock_settings(scenario, head, calls)
            config.write_text(yaml.safe_dump(document))
            calls.touch()
            # Its nodes descend from the monitor, and so end with the head.
            with head, contextlib.ExitStack() as stack:
                monitor = _find_monitor(config)
                if scenario.worker_types:
                    # The `process` provider also has a lock file, outside the head's folder.
                    stack.callback(_remove_nodes, head)
                    stack.callback(_kill, monitor)

                def check_alive() -> None:
                    if not monitor.is_running() or monitor.status() == psutil.STATUS_ZOMBIE:
                        raise UnavailableError("Ray's monitor has ended")

                yield Autoscaler(head, {"monitor": monitor}, lambda: _noted(calls), check_alive)


Contender = Heliostat | Stock

ONE_PROCESS = Heliostat("heliostat", "Heliostat, one process", split=False)
FOUR_PROCESSES = Heliostat("heliostat-split", "Heliostat, four processes", split=True)
STOCK_DEFAULT = Stock("stock", "Ray v2, 5 s loop (default)", loop_s=5)
STOCK_FASTEST = Stock("stock-1s", "Ray v2, 1 s loop", loop_s=1)


def process_provider(head: LocalHead) -> ProcessProvider:
    """It sees the same instances as the autoscaler's own `process` provider."""
    return ProcessProvider(CLUSTER_NAME, head.address, _nodes_folder(head))


def heliostat_config(scenario: Scenario) -> dict[str, Any]:
    prices = {name: each.price_per_hour for name, each in scenario.worker_types.items()}
    policy = {"heliostat": {"prices": prices}} if prices else {}
    return _config(scenario) | {"provider": {"type": "process", **policy}}


def _nodes_folder(head: LocalHead) -> Path:
    return head.folder / "state" / "nodes"


def _remove_nodes(head: LocalHead) -> None:
    asyncio.run(process_provider(head).remove_all())


def _kill(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def _python_path(*first: Path) -> str:
    """The caller's own path stays, so that children run the same Heliostat as it does."""
    return os.pathsep.join(filter(None, [*map(str, first), str(ROOT), os.getenv("PYTHONPATH")]))


def _head(config: Path | None = None, env: Mapping[str, str] | None = None) -> LocalHead:
    shared = {
        "PYTHONPATH": _python_path(),
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_NODE_TYPE_NAME": HEAD_TYPE,
        "AUTOSCALER_METRIC_PORT": str(free_ports(1)[0]),
    }
    head = LocalHead(autoscaling_config=config, env=shared | dict(env or {}))
    # The caller's own token, certificates or trace collector are not for this cluster.
    head.env = {k: v for k, v in head.env.items() if not k.startswith(("HELIOSTAT_", "OTEL_"))}
    return head


def _node_environment(scenario: Scenario) -> dict[str, str]:
    """In it, each node waits for the boot time of its type."""
    if not scenario.worker_types:
        return {}
    boots_s = {name: each.boot_s for name, each in scenario.worker_types.items()}
    return {
        "PYTHONPATH": _python_path(Path(sitecustomize.__file__).parent),
        sitecustomize.BOOT_TIMES_VARIABLE: json.dumps(boots_s),
        # At Ray's default of 15, a worker can take most of a minute to start on a busy machine.
        "RAY_worker_niceness": "0",
    }


def _stall_nodes(folder: Path) -> dict[str, str]:
    """An environment in which importing Ray never ends. Heliostat's nodes do so; it does not."""
    folder.mkdir()
    (folder / "ray.py").write_text("import threading\nthreading.Event().wait()\n")
    return {"PYTHONPATH": str(folder)}


def _config(scenario: Scenario) -> dict[str, Any]:
    most, timeout_s = scenario.max_workers, scenario.idle_timeout_s
    # The default type has room for exactly one of the driver's tasks.
    workers = {name: dict(each.resources) for name, each in scenario.worker_types.items()} or {
        "worker": {"CPU": 1, "ticket": most, "object_store_memory": OBJECT_STORE_BYTES}
    }
    return {
        "cluster_name": CLUSTER_NAME,
        "max_workers": most,
        # Nodes that are still starting must not hold the next one back.
        "upscaling_speed": most,
        **({} if timeout_s is None else {"idle_timeout_minutes": timeout_s / 60}),
        "head_node_type": HEAD_TYPE,
        "available_node_types": {
            HEAD_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            **{
                name: {"resources": resources, "node_config": {}, "max_workers": most}
                for name, resources in workers.items()
            },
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
    if scenario.worker_types:
        provider |= {
            "module": "benchmarks.rig.process_nodes.ProcessNodes",
            "nodes_folder": str(_nodes_folder(head)),
            "heliostat_config": json.dumps(heliostat_config(scenario)),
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
