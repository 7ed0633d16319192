"""The measured phases, of Heliostat's sidecar and of Ray's provider."""

import contextlib
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from benchmarks.kuberay.stage import GROUP, NAME, NAMESPACE, Stage
from benchmarks.rig.meter import Usage, metered
from benchmarks.rig.programs import events, free_ports
from benchmarks.rig.waiting import pause, wait_for
from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.errors import UnavailableError
from heliostat_instances.providers.process.children import OFFLINE_SWITCHES
from tests.kubernetes import containers

SETTLE_S = 10.0
RAY_ROUND_S = 5.0
"""The default interval of Ray's autoscaler, which syncs at least once in each round."""


@dataclass(frozen=True)
class Phase:
    usage: Usage
    requests: dict[str, int] = field(default_factory=dict)
    """By verb."""


@dataclass(frozen=True)
class Burst:
    replicas: int
    launching_rounds: int
    patches: int
    to_last_patch_s: float


@dataclass(frozen=True)
class Sidecar:
    pid: int
    address: str
    log: Path

    def wait_for_busy(self, nodes: int) -> None:
        wait_for(f"Heliostat to be healthy with {nodes} busy nodes", lambda: self._has(nodes), 0.1)

    def _has(self, nodes: int) -> bool:
        if restarts := events(self.log, "sidecar_restarting"):
            raise UnavailableError(f"{restarts[0]['cause']}:\n{self.log.read_text()[-2000:]}")
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        request = autoscaler_pb2.GetStatusRequest()
        with contextlib.suppress(grpc.RpcError), grpc.insecure_channel(self.address, options) as to:
            status = AutoscalerServiceStub(to).GetStatus(request, timeout=10).status
            counts = [(t.busy, t.starting) for t in status.node_types if t.name == GROUP]
            return status.healthy and counts == [(nodes, 0)]
        return False


@contextlib.contextmanager
def _phase(stage: Stage, pid: int, phases: dict[str, Phase], name: str) -> Iterator[None]:
    began_s = time.time()
    with metered(pid) as usage:
        yield
    phases[name] = Phase(usage, dict(Counter(each.verb for each in stage.requests(began_s))))


@contextlib.contextmanager
def _sidecar(stage: Stage, name: str) -> Iterator[Sidecar]:
    """In a new folder, so with no journal."""
    (stage.folder / name).mkdir()
    log, (port, metrics_port) = stage.folder / name / "sidecar.log", free_ports(2)
    address = f"127.0.0.1:{port}"
    ports = {"HELIOSTAT_LISTEN": address, "AUTOSCALER_METRIC_PORT": str(metrics_port)}
    with containers.sidecar(stage.head_pod, stage.in_cluster | ports, log) as process:
        yield Sidecar(process.pid, address, log)


def heliostat(stage: Stage, nodes: int, window_s: float) -> tuple[dict[str, Phase], Burst]:
    phases: dict[str, Phase] = {}
    with _sidecar(stage, "first") as sidecar:
        sidecar.wait_for_busy(0)
        pause(SETTLE_S)
        with _phase(stage, sidecar.pid, phases, "burst"):
            submitted_s = time.time()
            stage.gcs.submit(nodes)
            wait_for(f"{nodes} replicas", lambda: stage.replicas() >= nodes, 0.5)
            stage.fill()
            sidecar.wait_for_busy(nodes)
        pause(SETTLE_S)
        with _phase(stage, sidecar.pid, phases, "steady"):
            pause(window_s)
        sidecar.wait_for_busy(nodes)
    patches = [each.answered_s for each in stage.requests(submitted_s) if each.verb == "patch"]
    burst = Burst(
        replicas=stage.replicas(),
        launching_rounds=len(events(sidecar.log, "launch")),
        patches=len(patches),
        to_last_patch_s=max(patches) - submitted_s,
    )
    with _sidecar(stage, "second") as sidecar, _phase(stage, sidecar.pid, phases, "start"):
        sidecar.wait_for_busy(nodes)
    return phases, burst


def ray_provider(stage: Stage, nodes: int, window_s: float) -> dict[str, Phase]:
    phases: dict[str, Phase] = {}
    env = {
        "HOME": str(stage.folder),
        "KUBERNETES_SERVICE_PORT_HTTPS": str(stage.api.port),
        "RAY_HEAD_POD_NAME": stage.head_pod["metadata"]["name"],
    }
    log = stage.folder / "peer.log"
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("peer_main.py"), NAME, NAMESPACE],
            env=stage.in_cluster | OFFLINE_SWITCHES | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            bufsize=0,
            start_new_session=True,
        ) as peer,
    ):

        def sync() -> None:
            assert peer.stdin is not None
            assert peer.stdout is not None
            peer.stdin.write(b"\n")
            if (listed := peer.stdout.readline().decode().strip()) != str(nodes + 1):
                said = log.read_text()[-2000:]
                raise UnavailableError(f"Ray's provider listed {listed or 'no'} instances:\n{said}")

        with _phase(stage, peer.pid, phases, "start"):
            sync()
        with _phase(stage, peer.pid, phases, "sync"):
            sync()
        with _phase(stage, peer.pid, phases, "steady"):
            for _ in range(max(1, round(window_s / RAY_ROUND_S))):
                due_s = time.monotonic() + RAY_ROUND_S
                sync()
                pause(due_s - time.monotonic())
    return phases
