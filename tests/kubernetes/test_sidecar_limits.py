"""The whole sidecar, short of disk and of memory, each in a mount namespace of its own."""

import asyncio
import contextlib
import os
import sys

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.client import AsyncClient
from tests.cli.processes import environment
from tests.cli.sidecars import PATH, running
from tests.kubernetes.api_server import cluster_path
from tests.kubernetes.manifests import group, ray_cluster
from tests.state.stand_in import stand_in_gcs, want_cpus
from tests.support.disk import small_disk
from tests.support.ports import free_address, free_port
from tests.support.waiting import eventually

LIMIT_BYTES = 512 * 2**20
# What a container with KubeRay's default limit is shown, on a host with 192 cores. No cgroup
# enforces it, so the test compares the memory that was really used.
AS_IN_A_CONTAINER = f"""
mount -t tmpfs tmpfs /sys/fs/cgroup && echo {LIMIT_BYTES} > /sys/fs/cgroup/memory.max &&
echo 0-191 > /sys/fs/cgroup/cpus &&
for name in online possible; do mount --bind /sys/fs/cgroup/cpus /sys/devices/system/cpu/$name; done
"""
# Linux counts a parent's memory towards its child's peak, so a small parent has to measure it.
WRITE_PEAK_KIB = """
import resource, signal, subprocess, sys
child = subprocess.Popen(sys.argv[2:])
signal.signal(signal.SIGTERM, lambda *_: child.terminate())
status = child.wait()
with open(sys.argv[1], "w") as file:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=file)
sys.exit(status)
"""


class Sidecar:
    def __init__(self, api, namespace, folder, gcs):
        self.gcs, self.address = gcs, free_address()
        self._api, self._namespace, self._folder = api, namespace, folder
        del gcs.state.node_states[1:]
        cluster = ray_cluster("demo", group("cpu", 4), gcs_port=gcs.address.split(":")[1])
        api.request("POST", cluster_path(namespace), cluster)

    @contextlib.contextmanager
    def started(self, disk, prelude=""):
        api, namespace = self._api, self._namespace
        token = api.default_role_account(namespace, "demo")
        env = api.in_cluster_env(self._folder / "account", namespace, token) | {
            "PATH": f"{PATH}{os.pathsep}{os.environ['PATH']}",
            "RAY_TMPDIR": str(disk.path),
            "HELIOSTAT_LISTEN": self.address,
            "HELIOSTAT_TOKEN": "token",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
        }
        line = f"exec ray kuberay-autoscaler --cluster-name demo --cluster-namespace {namespace}"
        measured = [sys.executable, "-c", WRITE_PEAK_KIB, self._folder / "peak"]
        command = [*measured, *disk.prefix, "/bin/bash", "-ec", f"{prelude}\n{line}"]
        with running(self._folder, command, environment(env)) as process:
            yield process

    def peak_bytes(self):
        return int((self._folder / "peak").read_text()) * 1024

    async def scales_to(self, count):
        def replicas():
            stored = self._api.request("GET", cluster_path(self._namespace, "demo"))
            return stored["spec"]["workerGroupSpecs"][0]["replicas"]

        want_cpus(self.gcs, count)
        await eventually(lambda: replicas() == count, f"{count} replicas", 60)

    async def warnings(self):
        async with AsyncClient(self.address, token="token") as client:
            return " ".join((await client.status()).warnings)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        (mounted.outside / "ray" / "session_latest" / "logs").mkdir(parents=True)
        yield mounted


@pytest.fixture
def flood(monkeypatch):
    """Bytes that the GCS adds to each of its answers, and that this process never parses."""
    added, serialize = bytearray(), ray_pb.GetClusterStatusReply.SerializeToString
    monkeypatch.setattr(
        ray_pb.GetClusterStatusReply,
        "SerializeToString",
        lambda reply: serialize(reply) + bytes(added),
    )
    return added


@pytest.fixture
async def sidecar(api_server, namespace, tmp_path, flood):
    async with stand_in_gcs() as gcs:
        yield Sidecar(api_server, namespace, tmp_path, gcs)


async def test_it_scales_while_rays_volume_is_full_and_then_stores_there(sidecar, disk):
    disk.fill(inodes=True)
    with sidecar.started(disk) as process:
        await sidecar.scales_to(1)
        assert "is full" in await sidecar.warnings()
        assert process.events("disk_full")
        disk.free()
        await eventually(lambda: any(disk.outside.glob("ray/*/*/journal.sqlite")), "the journal")
        assert not process.events("sidecar_restarting")


async def test_sudden_need_for_memory_ends_the_worker_within_the_containers_limit(
    sidecar, disk, flood
):
    with sidecar.started(disk, AS_IN_A_CONTAINER) as process:
        await sidecar.scales_to(1)
        assert not process.events("sidecar_restarting")

        # Each takes a few bytes in the GCS's answer, and hundreds once that is parsed.
        nodes = {"node_states": [{"total_resources": {"a": 1}}] * 1000}
        flood += (
            ray_pb.GetClusterStatusReply(cluster_resource_state=nodes).SerializeToString() * 2000
        )
        (restart, *_) = await eventually(
            lambda: process.events("sidecar_restarting"), "the end", 60
        )
        assert "ran out of memory" in restart["cause"]

        flood.clear()
        await sidecar.scales_to(2)
        process.process.terminate()
        assert await asyncio.to_thread(process.process.wait) == 0
    assert LIMIT_BYTES / 2 < sidecar.peak_bytes() < LIMIT_BYTES
