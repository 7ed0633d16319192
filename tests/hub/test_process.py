"""`heliostat hub` as a real process: its start and end, a kill, a full disk, and a restore."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from typer.testing import CliRunner

from heliostat.api.hub.v1.report_pb2 import Progress
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.wire.times import seconds
from heliostat_cli.main import app
from tests.hub.rig import HOUR_S, TOKEN, HubProcess, event, hour, report, status, step
from tests.support.disk import small_disk
from tests.support.ports import free_address
from tests.support.waiting import eventually


def heliostat(hub, *arguments, **options):
    env = os.environ | hub.env | {"HELIOSTAT_STATE_DIR": str(hub.state_dir)}
    command = [sys.executable, "-m", "heliostat_cli", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, timeout=120, **options)


@pytest.mark.slow
async def test_a_hub_serves_and_is_backed_up_restored_and_ended(tmp_path):
    probes = free_address()
    with HubProcess(tmp_path, "--health-listen", probes) as hub:
        async with grpc.aio.insecure_channel(probes) as channel:
            health = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest()
            )
        assert health.status == health.SERVING
        trusted = grpc.ssl_channel_credentials(hub.ca_file.read_bytes())
        async with grpc.aio.secure_channel(hub.address, trusted) as channel:
            call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                [reflection_pb2.ServerReflectionRequest(list_services="")],
                metadata=[("authorization", f"Bearer {TOKEN}")],
            )
            services = (await call.read()).list_services_response.service
            assert "heliostat.api.hub.v1.HubService" in {each.name for each in services}

        async with hub.client() as client:
            await client.report(report("saved", cost_steps=[step(hour(), 2)]))
            piped = heliostat(hub, "hub", "backup", "-", check=True).stdout
            heliostat(hub, "hub", "backup", tmp_path / "nightly.gz", check=True)
            await client.report(report("later"))
        assert (tmp_path / "nightly.gz").read_bytes() == piped
        staged = heliostat(hub, "hub", "restore", "-", input=piped, check=True)
        assert b"It has 1 cluster, with reports up to" in staged.stdout

        assert hub.stop() == 0
        assert "Traceback" not in hub.log()
        failed = heliostat(hub, "hub", "backup", tmp_path / "nightly.gz")
        assert (failed.returncode, b"cannot reach the hub" in failed.stderr) == (1, True)
        assert [each.read_bytes() for each in tmp_path.glob("*nightly*")] == [piped]

        hub.start()
        async with hub.client() as client:
            (cluster,) = (await client.clusters()).clusters
        assert (cluster.info.name, cluster.total_cost) == ("saved", 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--listen", "nowhere"], "--listen"),
        (["--metrics-listen", "7465"], "--metrics-listen"),
        (["--report-interval", "nan"], "--report-interval is nan"),
        (["--history-days", "0"], "--history-days is 0"),
        (["--state-dir", "x", "restore", "y"], "give --state-dir after `restore`"),
        (["restore", "no-such-file"], "cannot read no-such-file"),
        (["backup", "."], "is not a regular file"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    error = CliRunner().invoke(app, ["hub", *arguments]).exception
    assert isinstance(error, InvalidInputError)
    assert words in str(error)


class Sender:
    """Its report number n has three events, and brings the cluster's cost to n + 1."""

    STEPS_AN_HOUR = 100

    def __init__(self, name):
        self.name = name
        self.start_s = hour(47)
        self.acknowledged = 0
        self.progress = Progress()

    def next_report(self):
        number = self.acknowledged
        hours, part = divmod(number, self.STEPS_AN_HOUR)
        covered_s = (part + 1) * HOUR_S // self.STEPS_AN_HOUR
        return report(
            self.name,
            status=status(number + 1),
            events=[event(f"{number}-{n}") for n in range(3)],
            cost_steps=[step(self.start_s + hours * HOUR_S, part + 1, covered_s=covered_s)],
            continues_from=self.progress,
        )

    async def send(self, client):
        self.progress = (await client.report(self.next_report())).progress
        assert self.progress.last_event_id == f"{self.acknowledged}-2"
        self.acknowledged += 1

    async def send_until_refused(self, hub):
        async with hub.client() as client:
            with contextlib.suppress(UnavailableError):
                while True:
                    await self.send(client)

    async def stored_reports(self, client):
        """Every part of the hub must agree on it."""
        found = await client.cluster(self.name)
        count = int(found.status.cost.per_hour)
        assert found.cluster.total_cost == pytest.approx(count)
        assert (await client.cost(cluster=self.name)).cost == pytest.approx(count)
        ids = [each.id for each in await client.events(cluster=self.name)]
        assert sorted(ids) == sorted(f"{number}-{n}" for number in range(count) for n in range(3))
        progress = (await client.report(report(self.name))).progress
        assert progress.last_event_id == f"{count - 1}-2"
        assert seconds(progress.cost_end_time) == self.start_s + count * HOUR_S / self.STEPS_AN_HOUR
        return count


@pytest.mark.slow
async def test_a_killed_hub_loses_nothing_acknowledged_and_doubles_nothing(tmp_path):
    senders = [Sender(f"c{number}") for number in range(8)]
    with HubProcess(tmp_path) as hub:
        for _ in range(int(os.environ.get("HELIOSTAT_TEST_HUB_KILLS", "5"))):
            before = [each.acknowledged for each in senders]
            load = asyncio.gather(*(each.send_until_refused(hub) for each in senders))
            await eventually(
                lambda had=before: all(
                    x.acknowledged > n for x, n in zip(senders, had, strict=True)
                ),
                "a report from each sender",
            )
            await asyncio.sleep(random.uniform(0, 0.4))
            hub.stop(signal.SIGKILL)
            await load
            hub.start()
            async with hub.client() as client:
                for each in senders:
                    assert await each.stored_reports(client) - each.acknowledged in (0, 1)
                    await each.send(client)
                    assert await each.stored_reports(client) == each.acknowledged
        assert not list(hub.state_dir.glob("*damaged*"))


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
async def test_a_full_disk_acknowledges_nothing_and_is_no_clusters_silence(tmp_path, restarts):
    sender, flags = Sender("train"), ("--plaintext", "--report-interval", 0.5)
    with (
        small_disk(tmp_path / "disk") as disk,
        HubProcess(tmp_path, *flags, state_dir=disk.path / "hub", prefix=disk.prefix) as hub,
    ):
        async with hub.client() as client:
            await sender.send(client)
        disk.fill(inodes=False)
        if restarts:
            hub.stop(signal.SIGKILL)
            hub.start()
        async with hub.client() as client:
            until_s = time.monotonic() + 3
            while time.monotonic() < until_s:
                with pytest.raises(UnavailableError, match=r"the disk that holds .* is full"):
                    await sender.send(client)
                await asyncio.sleep(0.1)
            answer = await client.clusters()
            assert "the hub cannot store reports" in answer.warnings[0]
            assert (answer.clusters[0].total_cost, answer.clusters[0].problem) == (1, "")

            disk.free()
            await sender.send(client)
        hub.stop(signal.SIGKILL)
        hub.start()
        async with hub.client() as client:
            assert await sender.stored_reports(client) == 2
