"""Real Heliostat processes for several RayClusters, all given one state folder."""

import asyncio
import contextlib
import os
import signal
import time
from datetime import UTC, datetime

import pytest

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2_grpc
from heliostat.api.telemetry.v1.cost_pb2 import RecordCostRequest
from heliostat.client import AsyncClient
from heliostat.cost.accounts import Account, Activity, Amount
from heliostat.cost.meter import Period
from heliostat.errors import HeliostatError
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import write_period
from tests.cli.processes import COMMAND, environment
from tests.cli.sidecars import running
from tests.hub.rig import TOKEN as HUB_TOKEN
from tests.hub.rig import running_hub
from tests.kubernetes.api_server import cluster_path, core_path
from tests.kubernetes.kubelets import MarkingKubelet
from tests.kubernetes.manifests import group, ray_cluster
from tests.kubernetes.operator import Operator
from tests.state.stand_in import stand_in_gcs, want_cpus
from tests.stored import release
from tests.support.ports import free_address
from tests.support.waiting import eventually

TOKEN = "token"
LONG_AGO_S = time.time() - 86_400


async def answer_of(ask):
    """Services that start again in another folder are away for a moment."""

    async def probe():
        with contextlib.suppress(HeliostatError):
            return [await ask()]

    return (await eventually(probe, "an answer", 60))[0]


class Demo:
    """The RayCluster `demo` in a namespace of its own."""

    def __init__(self, api, gcs, folder, stack):
        self.api, self.gcs, self.namespace = api, gcs, api.new_namespace()
        self.addresses = {}
        self._state, self._folder, self._stack = folder / "state", folder / self.namespace, stack
        del gcs.state.node_states[1:]
        self.create()
        self.operator = stack.enter_context(Operator(api, self.namespace, MarkingKubelet()))

    def create(self):
        self.api.request("POST", cluster_path(self.namespace), ray_cluster("demo", group("cpu", 4)))

    def replace_head(self):
        (head,) = (name for name in self.operator.pods() if "-head" in name)
        path = core_path(self.namespace, "pods", head)
        self.api.request("DELETE", path, {"gracePeriodSeconds": 0})
        self.gcs.restart(keeping_storage=False)

    def make_again(self):
        self.api.request("DELETE", cluster_path(self.namespace, "demo"))
        self.gcs.restart(keeping_storage=False)
        self.create()

    def run(self, env=None):
        self.addresses = dict.fromkeys(("autoscaler", "telemetry"), free_address())
        flags = [f"--raycluster={self.namespace}/demo", f"--gcs-address={self.gcs.address}"]
        return self._start(self.addresses["autoscaler"], "run", *flags, env=env)

    def serve(self, env=None):
        services = ("state", "instances", "telemetry", "autoscaler")
        self.addresses = {name: free_address() for name in services}
        state, instances, telemetry, _ = (f"--{k}-address={v}" for k, v in self.addresses.items())
        flags = {
            "state": [f"--gcs-address={self.gcs.address}"],
            "instances": [state, telemetry, f"--raycluster={self.namespace}/demo"],
            "telemetry": [state],
            "autoscaler": [state, instances, telemetry],
        }
        return {x: self._start(self.addresses[x], "serve", x, *flags[x], env=env) for x in services}

    def _start(self, address, *words, env=None):
        (folder := self._folder / str(time.monotonic_ns())).mkdir(parents=True)
        env = (env or {}) | {
            "KUBECONFIG": str(self.api.kubeconfig()),
            "HELIOSTAT_STATE_DIR": str(self._state),
            "HELIOSTAT_TOKEN": TOKEN,
        }
        command = [*COMMAND, *words, f"--listen={address}"]
        return self._stack.enter_context(running(folder, command, environment(env)))

    async def ask(self, service, question):
        async def asked():
            async with AsyncClient(self.addresses[service], token=TOKEN) as client:
                return await question(client)

        return await answer_of(asked)

    async def is_up(self):
        async def has_planned():
            status = await self.ask("autoscaler", AsyncClient.status)
            return status.healthy and status.last_good_round_time.seconds and status

        return await eventually(has_planned, "a good round", 60)

    async def spend(self, money):
        amounts = {Account("cpu", Activity.BUSY, False): Amount(60, money)}
        period = write_period(Period(LONG_AGO_S, LONG_AGO_S + 60, amounts))

        async def record():
            async with Peer("telemetry", self.addresses["telemetry"], Security(TOKEN)) as peer:
                method = cost_pb2_grpc.CostServiceStub(peer.channel).RecordCost
                await peer.call(method, RecordCostRequest(periods=[period]))

        await answer_of(record)

    async def has_spent(self, money):
        async def probe():
            until = datetime.fromtimestamp(LONG_AGO_S + 3600, UTC)
            report = await self.ask("telemetry", lambda client: client.cost(end=until))
            return report.cost == pytest.approx(money)

        await eventually(probe, f"yesterday's costs to be {money}")


@pytest.fixture
async def demo(api_server, tmp_path):
    async with contextlib.AsyncExitStack() as stack:

        async def made():
            gcs = await stack.enter_async_context(stand_in_gcs())
            cluster = Demo(api_server, gcs, tmp_path, stack)
            await eventually(cluster.operator.pods, "the head pod")
            return cluster

        yield made


async def stop(process):
    assert await asyncio.to_thread(process.stop) == 0, process.text()


async def test_each_cluster_keeps_its_own_costs_and_pause(demo, tmp_path):
    one, other = await demo(), await demo()
    first, _ = one.run(), other.run()
    await asyncio.gather(one.is_up(), other.is_up())
    await asyncio.gather(one.spend(5), other.spend(7))
    await one.ask("autoscaler", AsyncClient.pause)

    await stop(first)
    one.replace_head()
    one.run()
    assert (await one.is_up()).standing.HasField("pause")
    await asyncio.gather(one.has_spent(5), other.has_spent(7))

    one.make_again()
    await one.has_spent(0)
    assert not (await one.is_up()).standing.HasField("pause")
    assert len(list(tmp_path.glob("state/kuberay_*_demo_*/ledger.sqlite"))) == 3


async def test_telemetry_service_that_runs_alone_follows_the_cluster(demo):
    cluster = await demo()
    together = cluster.run()
    await cluster.is_up()
    await cluster.spend(5)
    await stop(together)

    cluster.serve()
    await cluster.is_up()
    await cluster.has_spent(5)
    cluster.make_again()
    await cluster.has_spent(0)


async def test_folder_of_the_release_opens_in_place_only_for_its_own_cluster(demo, tmp_path):
    other, own = await demo(), await demo()
    old = own.run(release.check_out(tmp_path / "release"))
    await own.is_up()
    want_cpus(own.gcs, 1)
    await eventually(lambda: len(own.operator.pods()) == 2, "a worker pod")

    async def workers():
        listed = await own.ask("autoscaler", lambda client: client.instances("cpu"))
        return {each.id: each.decision_id for each in listed if each.id.startswith("demo-")}

    bought = await eventually(workers, "the worker's record")
    await own.ask("autoscaler", lambda client: client.pause(reason="a driver upgrade"))
    await own.spend(5)
    events = await own.ask("telemetry", AsyncClient.events)
    os.kill(old.process.pid, signal.SIGKILL)
    assert (tmp_path / "state" / "journal.sqlite-wal").stat().st_size

    other.run()
    assert not (await other.is_up()).standing.HasField("pause")
    await other.has_spent(0)

    own.replace_head()
    own.run()
    assert (await own.is_up()).standing.pause.reason == "a driver upgrade"
    await own.has_spent(5)
    assert await workers() == bought
    kept = await own.ask("telemetry", AsyncClient.events)
    assert events
    assert all(each in kept for each in events)


async def test_cluster_that_is_made_after_heliostat_starts_gets_no_earlier_costs(demo):
    cluster = await demo()
    first = cluster.run()
    await cluster.is_up()
    await cluster.spend(5)
    await stop(first)

    cluster.api.request("DELETE", cluster_path(cluster.namespace, "demo"))
    cluster.run()
    # While there is no such RayCluster, the last one's costs can still be read.
    await cluster.has_spent(5)
    cluster.create()
    await cluster.is_up()
    await cluster.has_spent(0)


def reporting_to(address):
    return {
        "HELIOSTAT_HUB": address,
        "HELIOSTAT_HUB_TOKEN": HUB_TOKEN,
        "HELIOSTAT_HUB_PLAINTEXT": "1",
    }


async def until_conditions(hub, expected):
    async def probe():
        listed = (await hub.clusters(include_ended=True)).clusters
        return {each.info.uid: each.condition for each in listed} == expected

    await eventually(probe, f"the hub to list {expected}", 60)


def uid_of(cluster):
    return cluster.api.request("GET", cluster_path(cluster.namespace, "demo"))["metadata"]["uid"]


@pytest.mark.parametrize("start", [Demo.run, Demo.serve])
async def test_raycluster_that_is_replaced_while_the_hub_is_down_ends_there(demo, tmp_path, start):
    cluster, address = await demo(), free_address()
    old = uid_of(cluster)
    start(cluster, reporting_to(address))
    async with running_hub(tmp_path / "hub", listen=address, report_interval_s=1) as hub:
        await until_conditions(hub, {old: hub_pb2.CLUSTER_CONDITION_HEALTHY})
    await cluster.spend(5)
    cluster.make_again()
    await cluster.has_spent(0)
    async with running_hub(tmp_path / "hub", listen=address, report_interval_s=1) as hub:
        new = {uid_of(cluster): hub_pb2.CLUSTER_CONDITION_HEALTHY}
        await until_conditions(hub, new | {old: hub_pb2.CLUSTER_CONDITION_ENDED})

        async def has_yesterday():
            return round((await hub.cost(cluster=old)).cost, 6) >= 5

        await eventually(has_yesterday, "the old RayCluster's costs")
        assert (await hub.cost(cluster=uid_of(cluster))).cost < 1


async def test_raycluster_whose_config_is_unusable_is_unhealthy_at_the_hub(demo, tmp_path):
    cluster = await demo()
    async with running_hub(tmp_path / "hub") as hub:
        cluster.run(reporting_to(hub.address) | {"HELIOSTAT_POLICY": "optimize_for: nonsense"})
        await until_conditions(hub, {uid_of(cluster): hub_pb2.CLUSTER_CONDITION_UNHEALTHY})
        found = (await hub.cluster("demo", namespace=cluster.namespace)).cluster
        assert "optimize_for" in found.problem


@pytest.mark.parametrize("start", [Demo.run, Demo.serve])
async def test_raycluster_has_ended_at_the_hub_while_it_is_suspended_or_gone(demo, tmp_path, start):
    healthy, ended = hub_pb2.CLUSTER_CONDITION_HEALTHY, hub_pb2.CLUSTER_CONDITION_ENDED
    cluster = await demo()
    old, path = uid_of(cluster), cluster_path(cluster.namespace, "demo")
    async with running_hub(tmp_path / "hub", report_interval_s=1) as hub:
        start(cluster, reporting_to(hub.address))
        await until_conditions(hub, {old: healthy})
        cluster.gcs.answering.clear()
        cluster.api.request("PATCH", path, {"spec": {"suspend": True}})
        await until_conditions(hub, {old: ended})
        cluster.gcs.answering.set()
        cluster.api.request("PATCH", path, {"spec": {"suspend": False}})
        await until_conditions(hub, {old: healthy})

        cluster.api.request("DELETE", path)
        await until_conditions(hub, {old: ended})
        cluster.gcs.restart(keeping_storage=False)
        cluster.create()
        await until_conditions(hub, {old: ended, uid_of(cluster): healthy})
