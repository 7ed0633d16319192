"""A state folder that the release's own code wrote, opened by today's whole server.

`tests/kubernetes/test_shared_folder.py` does the same with a folder that its server wrote.
"""

import asyncio
import contextlib
import itertools
import shutil

import pytest

from heliostat.api.clusters.v1 import clusters_pb2, clusters_pb2_grpc
from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.state.v1.state_pb2 import HeartbeatRequest
from heliostat.api.telemetry.v1 import models_pb2, models_pb2_grpc
from heliostat.client import AsyncClient
from heliostat.errors import RefusedError, UnavailableError
from heliostat.rpc.auth import Security
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from heliostat_server.state_folder import legacy
from tests.cli.processes import server as server_process
from tests.state.stand_in import stand_in_gcs
from tests.stored import contents, release
from tests.support.ports import free_address
from tests.support.programs import ROOT
from tests.support.waiting import eventually
from tests.vertex import site as vertex_site
from tests.vertex.standin import VertexStandIn
from tests.vm import plugin
from tests.vm.site import write_config

STORED_COST = sum(x.money for amounts, _ in contents.LEDGER.values() for x in amounts.values())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    release.write_state_folder(tmp_path_factory.mktemp("release"), state)
    return state


@pytest.fixture
def state(written, tmp_path):
    return shutil.copytree(written, tmp_path / "state")


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Each call gives the config of a cluster with another name."""
    serials = itertools.count()

    def configured(*node_types):
        cloud = plugin.FakeCloud()
        cloud.name = f"cluster-{next(serials)}"
        monkeypatch.setitem(plugin.CLOUDS, cloud.name, cloud)
        cloud.entry = lambda name: {"resources": {"CPU": 1}, "node_config": {}}
        (folder := tmp_path / cloud.name).mkdir()
        return write_config(cloud, folder, **{name: {"max_workers": 9} for name in node_types})

    return configured


class Server:
    def __init__(self, peer, client):
        self._peer, self.client = peer, client

    async def call(self, stub, method, request):
        return await self._peer.call(getattr(stub(self._peer.channel), method), request)

    async def fleet(self):
        await eventually(self._has_fleet, "the provider to be read")
        stub = instances_pb2_grpc.InstancesServiceStub
        return (await self.call(stub, "GetFleet", instances_pb2.GetFleetRequest())).fleet

    async def _has_fleet(self):
        return (await self.client.status()).provider_type

    async def stored_events(self):
        events = await self.client.events(limit=1000)
        return [each for each in reversed(events) if each.id.startswith("e-")]

    async def models(self):
        stub = models_pb2_grpc.ModelRegistryServiceStub
        return (await self.call(stub, "ListModels", models_pb2.ListModelsRequest())).records


@contextlib.asynccontextmanager
async def serving(state, **settings):
    settings = Settings("127.0.0.1:0", state_dir=state, history_days=1e5, **settings)
    async with assemble(settings, Security("token")) as (host, services):
        peer, stop = host.own_peer(), asyncio.Event()
        task = asyncio.create_task(host.serve(services, stop))
        try:
            await peer.channel.channel_ready()
            async with AsyncClient(str(host.address), token="token") as client:
                yield Server(peer, client)
        finally:
            stop.set()
            await task


async def assert_telemetry_is_whole(server):
    assert await server.stored_events() == contents.HISTORY
    assert (await server.client.cost()).cost == pytest.approx(STORED_COST)
    deployments = [(reported or live).deployment for reported, live in contents.MODELS]
    assert [each.model.deployment for each in await server.models()] == deployments


async def test_cluster_that_wrote_it_finds_everything_in_place(state, configure):
    async with serving(state, config=configure("cpu", "gpu", "tpu")) as server:
        await assert_telemetry_is_whole(server)
        fleet = await server.fleet()
        # The cloud no longer has the journal's machines, so the end of each is recorded.
        await eventually(lambda: server.client.events(instance_id="i-4"), "the journal's record")
        # Only `launches.json` knows that a launch of this type is under way.
        assert [each.node_type for each in fleet.instances].count("cpu") == 1

        stub = clusters_pb2_grpc.ClusterServiceStub
        request = clusters_pb2.GetOperationRequest(id="o-2")
        operation = (await server.call(stub, "GetOperation", request)).operation
        assert operation.error.message == contents.OPERATIONS["r-2"].error_message
        request = clusters_pb2.ListClustersRequest(provider="process")
        (local,) = (await server.call(stub, "ListClusters", request)).clusters
        assert (local.ref.name, local.create_time.seconds) == ("demo", contents.NOW)
    assert not [*state.glob("*/journal.sqlite"), *state.glob("*.damaged-*")]


async def test_another_cluster_gets_none_of_it_whether_it_comes_first_or_second(state, configure):
    async def assert_nothing_is_inherited(config):
        async with serving(state, config=config) as server:
            assert all(each.is_head for each in (await server.fleet()).instances)
            assert not (await server.client.cost()).cost
            assert not await server.stored_events()
            assert not await server.models()

    await assert_nothing_is_inherited(configure("highmem"))
    async with serving(state, config=configure("cpu", "gpu")) as server:
        await assert_telemetry_is_whole(server)
        await assert_nothing_is_inherited(configure("cpu", "gpu"))
    await assert_nothing_is_inherited(configure("cpu", "gpu"))
    assert len(list(state.glob("*/journal.sqlite"))) == 3


async def test_files_in_use_by_the_release_are_never_claimed_by_a_lookalike(tmp_path, configure):
    state, old = tmp_path / "state", release.check_out(tmp_path / "release")
    config = configure("cpu")
    async with stand_in_gcs() as own, stand_in_gcs() as other:
        own_config = tmp_path / "process.yaml"
        own_config.write_text(config.read_text().replace("type: external", "type: process"))
        words = ["run", f"--config={own_config}", f"--gcs-address={own.address}"]
        with server_process(tmp_path, *words, env=old):
            await eventually(lambda: any(b"holding" in x for x in own.store.values()), "its claim")
            async with serving(state, config=config, gcs_address=other.address):
                assert any(state.glob("*/journal.sqlite"))
            with pytest.raises(RefusedError, match="another Heliostat is using"):
                await serving(state, config=own_config, gcs_address=own.address).__aenter__()
    assert not (state / "owner").exists()


@pytest.mark.ray
async def test_the_gcs_tells_its_cluster_from_a_lookalike(tmp_path, monkeypatch):
    monkeypatch.setattr(legacy, "_MARGIN_S", 0)
    state, old = tmp_path / "state", release.check_out(tmp_path / "release")
    example = ROOT / "examples" / "cluster.yaml"
    with_a_node, renamed = tmp_path / "with a node.yaml", tmp_path / "renamed.yaml"
    with_a_node.write_text(example.read_text().replace("small:\n", "small:\n    min_workers: 1\n"))
    renamed.write_text(example.read_text().replace("small", "cpu"))

    async def was_paused(config, gcs_address):
        async with serving(state, config=config, gcs_address=gcs_address) as server:
            await server.fleet()
            return (await server.client.resume()).was_paused

    async with contextlib.AsyncExitStack() as stack:
        other, own = (stack.enter_context(LocalHead(token_auth=False)) for _ in range(2))
        stack.push_async_callback(
            ProcessProvider("example", own.address, state / "nodes").remove_all
        )
        words = ["run", f"--config={with_a_node}", f"--gcs-address={own.address}"]
        with server_process(tmp_path, *words, env=own.env | old) as address:
            async with AsyncClient(address) as client:

                async def has_joined():
                    # The server answers before it has read its provider.
                    with contextlib.suppress(UnavailableError):
                        return any(each.node_id for each in await client.instances())

                await eventually(has_joined, "the release's node to join", 120)
                await client.pause()
        assert not await was_paused(example, other.address)
        assert await was_paused(renamed, own.address)
    assert (state / "owner").exists()


async def test_cluster_whose_gcs_does_not_answer_reads_it_but_does_not_claim_it(state, configure):
    async with serving(state, config=configure("cpu"), gcs_address=free_address()) as server:
        assert await server.stored_events() == contents.HISTORY
    assert not (state / "owner").exists()


async def test_reading_it_with_no_cluster_leaves_it_to_its_cluster(state, configure):
    alone = {"services": ("telemetry",), "peers": {"state": free_address()}}
    for settings in (alone, {}, {"config": configure("cpu")}):
        async with serving(state, **settings) as server:
            assert await server.stored_events() == contents.HISTORY


async def test_vertex_cluster_goes_on_following_its_resize(state, tmp_path, monkeypatch):
    with contextlib.closing(VertexStandIn()) as vertex:
        monkeypatch.setenv("HELIOSTAT_VERTEX_ENDPOINT", vertex.address)
        vertex.projects["example"] = "42"
        machines = [
            vertex_site.pool(name, "n1-standard-8", 1) for name in (vertex_site.HEAD, "gpu")
        ]
        vertex.store(vertex_site.resource(*machines, name=contents.VERTEX_CLUSTER))
        config = vertex_site.write_config(
            tmp_path / "vertex.yaml",
            {"gpu": {"min_workers": 1, "max_workers": 5}},
            cluster_name="train",
            provider={"type": "vertex", "project": "example", "location": "us-central1"},
        )
        async with serving(state, config=config) as server:
            head = HeartbeatRequest(node_id="head", is_head=True, total_resources={"CPU": 8})
            await server.client.heartbeat(head)

            async def tells_of_the_failure():
                return contents.RESIZE.failure in str(await server.fleet())

            await eventually(tells_of_the_failure, "the stored failure of the resize")
