"""`heliostat run --hub`: all four services, as the command puts them together."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from dataclasses import replace

import grpc
import pytest
from typer.testing import CliRunner

from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.hub.v1 import relay_pb2_grpc
from heliostat.api.hub.v1.report_pb2 import ReportRequest
from heliostat.api.instances.v1.instances_pb2_grpc import InstancesServiceStub
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import PermissionDeniedError
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.server import Service
from heliostat_autoscaler.leader_election import LeaderElection
from heliostat_autoscaler.savings import SavingsFinder
from heliostat_cli.commands.serve import commands
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from heliostat_telemetry.cluster_files import open_files
from heliostat_telemetry.cost_store import CostStore
from heliostat_telemetry.hub_sender.sender import GOODBYE_PATIENCE_S
from tests.hub_sender.rig import condition, event_ids, settle, total
from tests.services.stack import Stack
from tests.state.stand_in import stand_in_gcs, want_cpus
from tests.support.fake_provider import FakeProvider
from tests.support.hosting import hosted
from tests.support.ports import free_address

virtual_time = pytest.mark.virtual_time


class Cluster(Stack):
    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        super().__init__(folder)
        self.config["cluster_name"] = "train"
        self.config["provider"]["heliostat"]["prices"]["head"] = 1
        self.write_config()
        make_provider = lambda *_: FakeProvider(self.cloud)  # noqa: E731
        monkeypatch.setattr("heliostat_instances.service.make_provider", make_provider)

    @contextlib.asynccontextmanager
    async def run(self, hub, **settings):
        """It ends with SIGTERM."""
        usual = {"config": self.folder / "cluster.yaml", "heartbeat_timeout_s": 6000}
        chosen = Settings(
            free_address(), state_dir=self.folder / "state", hub=hub, **usual | settings
        )
        stop = asyncio.Event()
        async with (
            assemble(chosen, Security(), signalled=stop) as (host, services),
            Peer("Heliostat", chosen.listen, Security()) as self.peer,
        ):
            self.instances = InstancesServiceStub(self.peer.channel)
            self.autoscaler = AutoscalerServiceStub(self.peer.channel)
            serving = asyncio.create_task(host.serve(services, stop))
            try:
                await self.peer.channel.channel_ready()
                yield
            finally:
                stop.set()
                await serving

    def stored(self):
        """Its ledger's total, and the ids in its history."""
        (path,) = self.folder.glob("state/*/ledger.sqlite")
        with open_files(path.parent) as files:
            costs = CostStore(files.ledger)
            money = sum(each.money for each in costs.sums(*costs.extent()).amounts.values())
            return money, sorted(each for (each,) in files.history.execute("SELECT id FROM events"))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path / "cluster", monkeypatch)


class BrokenHub(Service):
    def __init__(self, answers):
        self.answers = answers

    def register(self, server):
        method = grpc.unary_unary_rpc_method_handler(self.Report, ReportRequest.FromString)
        name = "heliostat.api.hub.v1.HubService"
        handler = grpc.method_handlers_generic_handler(name, {"Report": method})
        server.add_generic_rpc_handlers([handler])
        return []

    async def Report(self, request, context):
        if self.answers:
            raise PermissionDeniedError("not for you")
        await asyncio.Event().wait()


async def decisions(cluster, hub):
    """Two waves of work, after which the nodes go idle. Returns what was decided, and when."""
    began_s = time.time()

    async def at(time_s):
        await asyncio.sleep(began_s + time_s - time.time())

    async with cluster.run(hub):
        for start_s, count in ((1, 2), (101, 3)):
            await at(start_s)
            await cluster.beat("head", waiting=[(count, {"CPU": 4})])
            await at(start_s + 11)
            await cluster.beat("head")
            for idle_s, time_s, stopped in ((0, 12, False), (1, 22, False), (70, 91, True)):
                await at(start_s + time_s)
                for name in cluster.cloud.of_type("cpu"):
                    await cluster.beat(name, idle_s=idle_s, stopped=stopped)
        await at(200)
        kinds = telemetry_pb2.EVENT_KIND_LAUNCH, telemetry_pb2.EVENT_KIND_REMOVAL
        made = [each for each in await cluster.events() if each.kind in kinds]
        what = [(x.kind, x.node_type, x.count, x.instance_id) for x in made]
        return what, [x.time.ToMicroseconds() / 1e6 - began_s for x in made], await cluster.status()


@virtual_time
@pytest.mark.parametrize("kind", ["down", "refusing", "silent"])
async def test_scaling_is_unchanged_with_the_hub_down_or_slow(site, tmp_path, monkeypatch, kind):
    what, when, status = await decisions(Cluster(tmp_path / "alone", monkeypatch), None)
    assert [kind for kind, *_ in what].count(telemetry_pb2.EVENT_KIND_REMOVAL) == 5
    assert not status.HasField("hub")
    broken, port = BrokenHub(kind == "refusing"), int(site.address.rpartition(":")[2])
    async with (
        contextlib.nullcontext() if kind == "down" else hosted(lambda _: [broken], port=port)
    ):
        beside = Cluster(tmp_path / "beside", monkeypatch)
        same, same_time, status = await decisions(beside, site.connection)
    # Each turn of the event loop takes 10 microseconds of virtual time.
    assert (same, same_time) == (what, pytest.approx(when, abs=0.01))
    assert status.healthy
    cause = {"down": "connection refused", "refusing": "not for you", "silent": "did not answer"}
    assert cause[kind] in status.hub.problem


@virtual_time
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"address": "no port"}, "--hub"),
        ({"address": "\udcff:7464"}, "--hub"),
        ({"token_file": "\udcff-token"}, "-token"),
        ({"token_file": "missing-token"}, "missing-token"),
        ({"ca_file": "missing-ca", "plaintext": False}, "missing-ca"),
    ],
)
async def test_wrong_setting_is_shown_and_scaling_goes_on(site, cluster, mistake, cause):
    files = {key: site.folder / name for key, name in mistake.items() if key.endswith("_file")}
    async with cluster.run(replace(site.connection, **mistake | files)):
        await cluster.beat("head", waiting=[(1, {"CPU": 4})])
        await settle(1)
        status = await cluster.status()
        assert (status.healthy, len(cluster.cloud.machines)) == (True, 1)
        assert cause in status.hub.problem


@virtual_time
async def test_token_file_that_appears_later_is_used(site, cluster):
    token = site.connection.token_file
    token.rename(away := site.folder / "away")
    async with site.hub() as hub, cluster.run(site.connection):
        await cluster.beat("head")
        await settle(1)
        away.rename(token)
        await settle()
        assert (await condition(hub), (await cluster.status()).hub.problem) == ("HEALTHY", "")


@virtual_time
@pytest.mark.parametrize(("life_s", "gcs_dies_first"), [(3, False), (120, False), (120, True)])
async def test_hub_has_the_whole_ledger_and_history_after_sigterm(
    site, cluster, life_s, gcs_dies_first
):
    async with site.hub() as hub, stand_in_gcs() as gcs:
        del gcs.state.node_states[1:]
        async with cluster.run(site.connection, gcs_address=gcs.address, hub_namespace="vision"):
            want_cpus(gcs, 2)
            await asyncio.sleep(life_s)
            if gcs_dies_first:
                gcs.answering.clear()
                await asyncio.sleep(15)
            began_s = time.time()
        assert time.time() - began_s < 20
        money, events = cluster.stored()
        assert money > 0
        assert events
        assert (await total(hub), await event_ids(hub)) == (money, events)
        found = await hub.cluster("train")
        info = found.cluster.info
        assert (info.uid, info.namespace, info.team) == (gcs.cluster_id.hex(), "vision", "vision")
        assert await condition(hub) == "ENDED"
        assert found.savings.cluster_name == ("train" if life_s > 60 else "")


@virtual_time
async def test_exit_is_not_held_up_for_long_by_a_hub_that_never_answers(site, cluster):
    async with hosted(lambda _: [BrokenHub(False)], port=int(site.address.rpartition(":")[2])):
        async with cluster.run(site.connection):
            await cluster.beat("head")
            await settle(1)
            began_s = time.time()
        assert time.time() - began_s < GOODBYE_PATIENCE_S + 2


@virtual_time
async def test_gcs_that_starts_anew_is_a_new_cluster(site, cluster):
    async with site.hub() as hub, stand_in_gcs() as gcs:
        async with cluster.run(site.connection, gcs_address=gcs.address):
            await settle(3)
            old = gcs.cluster_id.hex()
            gcs.restart(keeping_storage=False)
            await settle(3)
            new = gcs.cluster_id.hex()
            assert (await condition(hub, old), await condition(hub, new)) == ("ENDED", "HEALTHY")
        money, events = cluster.stored()
        assert (await total(hub), await event_ids(hub)) == (money, events)
        assert (await hub.cost(cluster=old)).cost == pytest.approx(money / 2, rel=0.05)


@virtual_time
async def test_cluster_whose_provider_never_answers_is_listed_as_unhealthy(site, cluster):
    cluster.cloud.listing_fails = True
    async with (
        site.hub() as hub,
        stand_in_gcs() as gcs,
        cluster.run(site.connection, gcs_address=gcs.address),
    ):
        await settle(1)
        found = (await hub.cluster("train")).cluster
        assert (await condition(hub), found.info.uid) == ("UNHEALTHY", gcs.cluster_id.hex())
        assert "the fake cloud is down" in found.problem


@virtual_time
async def test_clusters_without_a_gcs_are_told_apart_and_outlast_a_restart(
    site, tmp_path, monkeypatch
):
    one, other = (Cluster(tmp_path / name, monkeypatch) for name in ("one", "other"))
    async with site.hub() as hub:
        for each in (one, other, one):
            async with each.run(site.connection):
                await each.beat("head")
                await asyncio.sleep(5)
        assert len((await hub.clusters(include_ended=True)).clusters) == 2


@virtual_time
async def test_savings_are_worked_out_seldom_and_only_for_a_hub(site, cluster, monkeypatch):
    found_s, find = [], SavingsFinder._find
    monkeypatch.setattr(SavingsFinder, "_find", lambda x: found_s.append(time.time()) or find(x))
    for hub, most in ((None, 0), (site.connection, 4)):
        async with cluster.run(hub):
            await cluster.beat("head")
            await asyncio.sleep(600 if hub else 100)
        assert len(found_s) == most


@virtual_time
async def test_standby_gives_no_status(site, cluster, monkeypatch):
    monkeypatch.setattr(LeaderElection, "leads", False)
    async with site.hub() as hub, cluster.run(site.connection):
        await cluster.beat("head")
        await settle()
        assert (await condition(hub), (await cluster.status()).HasField("hub")) == (None, False)


@virtual_time
async def test_autoscaler_alone_seldom_asks_a_telemetry_service_that_has_no_hub(
    cluster, monkeypatch
):
    asked, stub = [], relay_pb2_grpc.HubRelayServiceStub
    async with cluster.running(autoscaler=False):
        await asyncio.sleep(1)
        monkeypatch.setattr(
            "heliostat_autoscaler.reporting.hub_status.relay_pb2_grpc.HubRelayServiceStub",
            lambda channel: asked.append(channel) or stub(channel),
        )
        await cluster.beat("head")
        peers = dict.fromkeys(("state", "instances", "telemetry"), cluster.peer.address)
        async with cluster.run(None, services=("autoscaler",), peers=peers, config=None):
            await asyncio.sleep(200)
            status = await cluster.status()
    assert (len(asked), status.healthy, status.HasField("hub")) == (1, True, False)


@pytest.mark.parametrize(("word", "plaintext"), [("1", True), ("True", True), ("maybe", False)])
def test_no_hub_variable_keeps_the_command_from_starting(tmp_path, monkeypatch, word, plaintext):
    started, unreadable = [], tmp_path / "file"
    unreadable.touch()
    monkeypatch.setattr(commands, "_start", lambda _, settings: started.append(settings))
    # Permissions do not hold for root.
    monkeypatch.setattr(os, "access", lambda path, _: str(path) != str(unreadable))
    env = {
        "HELIOSTAT_HUB": "no port",
        "HELIOSTAT_HUB_NAMESPACE": "vision",
        "HELIOSTAT_HUB_TOKEN_FILE": str(unreadable),
        "HELIOSTAT_HUB_CA_FILE": str(unreadable),
        "HELIOSTAT_HUB_PLAINTEXT": word,
    }
    assert CliRunner().invoke(commands.serve, ["telemetry"], env=env).exit_code == 0
    (settings,) = started
    assert (settings.hub.plaintext, settings.hub_namespace) == (plaintext, "vision")


def test_nothing_of_the_sender_is_loaded_without_a_hub(tmp_path):
    program = f"""
import asyncio, pathlib, sys
import heliostat_cli.commands.serve.commands, heliostat_cli.commands.serve.process
from heliostat.errors import PermissionDeniedError
from heliostat.rpc.auth import Security
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings

async def main():
    settings = Settings("127.0.0.1:0", state_dir=pathlib.Path({str(tmp_path)!r}))
    async with assemble(settings, Security()):
        print(*sys.modules)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    loaded = done.stdout.split()
    assert "heliostat_autoscaler.service" in loaded, done.stderr
    words = ("hub_sender.", "hub_status", "hub_connection", "hub_pb2")
    of_the_sender = [name for name in loaded if any(word in name for word in words)]
    assert of_the_sender == ["heliostat_telemetry.hub_sender.tables"]
