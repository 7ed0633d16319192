"""The cluster service's own rules, through the Python client, against the stand-in."""

import asyncio
import contextlib
import time

import grpc
import pytest

from heliostat import errors
from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.client.clusters import AsyncClusterClient, Cluster, ClusterClient, ClusterRef
from heliostat.model.write_status import Mode
from heliostat_instances.clusters import tracker
from heliostat_instances.clusters.service import ClusterService
from heliostat_server.settings import Settings
from tests.support.hosting import hosted
from tests.support.waiting import eventually
from tests.vertex.site import HEAD, pool, resource
from tests.vertex.standin import CREATE, DELETE, LOCATION, PROJECT, QUOTA, UPDATE, WRITES

pytestmark = pytest.mark.virtual_time

POOL = "worker-pool1"


def ref(name="demo"):
    return ClusterRef(provider="vertex", project=PROJECT, location=LOCATION, name=name)


def new(name="demo", count=2):
    workers = [{"machine_type": "n1-standard-8", "node_count": count}]
    return Cluster(ref=ref(name), vertex={"worker_node_types": workers})


def resized(count, **fields):
    workers = [{"pool_id": POOL, "node_count": count}]
    return Cluster(ref=ref(), vertex={"worker_node_types": workers, **fields})


class Server:
    def __init__(self, folder):
        self.folder, self.ahead_s, self._port = folder, 0, 0
        self._running = contextlib.AsyncExitStack()

    async def start(self):
        service = ClusterService(self.folder, lambda: time.time() + self.ahead_s)
        peer = await self._running.enter_async_context(hosted(lambda _: [service], port=self._port))
        self.address, self._port = peer.address, int(peer.address.rpartition(":")[2])

    async def stop(self):
        await self._running.aclose()


@pytest.fixture
async def server(vertex, tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "WAIT_BEFORE_RESENDING", lambda _: 0)
    started = Server(tmp_path / "clusters")
    await started.start()
    yield started
    await started.stop()


@pytest.fixture
async def client(server):
    async with AsyncClusterClient(server.address) as opened:
        yield opened


@pytest.mark.real_time
async def test_blocking_client_goes_through_a_clusters_life(vertex, server):
    def life():
        with ClusterClient(server.address) as clusters:
            clusters.wait(clusters.create(new()))
            clusters.wait(clusters.update(resized(4)))
            (listed,) = clusters.list("vertex", project=PROJECT, location=LOCATION)
            assert listed == clusters.get(ref())
            clusters.wait(clusters.delete(ref()))
            with pytest.raises(errors.NotFoundError):
                clusters.get(ref())
            return listed

    listed = await asyncio.to_thread(life)
    assert listed.vertex.worker_node_types[0].node_count == 4
    assert (listed.state, listed.reconciling) == (pb.CLUSTER_STATE_RUNNING, False)


async def test_wait_shows_progress_and_outlasts_a_restart_of_the_service(vertex, server, client):
    vertex.hold, said = True, []
    waiting = asyncio.create_task(client.wait(await client.create(new()), on_progress=said.append))
    vertex.report("half way")
    await eventually(lambda: "half way" in said, "the progress")
    await server.stop()
    vertex.finish()
    await server.start()
    assert (await waiting).done
    assert len(vertex.sent(CREATE)) == 1


async def test_old_request_that_is_repeated_undoes_nothing(vertex, client):
    made = await client.wait(await client.create(new(), request_id="make"))
    await client.wait(await client.update(resized(5), request_id="grow"))
    await client.wait(await client.update(resized(3)))
    assert (await client.update(resized(5), request_id="grow")).done
    assert vertex.counts("demo")[POOL] == 3
    await client.wait(await client.delete(ref(), request_id="end"))
    assert await client.create(new(), request_id="make") == made
    assert (await client.delete(ref(), request_id="end")).done
    assert vertex.resources == {}
    with pytest.raises(errors.InvalidInputError, match="used for a different request"):
        await client.create(new(count=9), request_id="make")


async def test_generated_name_is_the_same_for_a_repeat(vertex, client):
    first, again, other = [await client.create(new(""), request_id=each) for each in "aab"]
    assert first.ref.name == again.ref.name != other.ref.name
    assert len(vertex.resources) == 2


async def test_equal_requests_at_once_share_one_operation(vertex, client):
    vertex.hold = True
    operations = await asyncio.gather(*(client.create(new()) for _ in range(5)))
    assert len({each.id for each in operations}) == len(vertex.sent(CREATE)) == 1


async def test_other_change_is_refused_meanwhile_but_a_deletion_overtakes(vertex, client):
    vertex.hold = True
    creation = await client.create(new())
    assert (await client.get(ref())).reconciling
    with pytest.raises(errors.AlreadyExistsError, match="still being created"):
        await client.create(new(count=3))
    with pytest.raises(errors.RefusedError, match="still being created"):
        await client.update(resized(3))
    deletion = await client.delete(ref())
    with pytest.raises(errors.StaleError, match="deleted meanwhile"):
        await client.wait(creation)
    assert not (await client.operation(deletion.id)).done
    vertex.finish()
    await client.wait(deletion)


@pytest.mark.parametrize("fault", ["lose_reply", "lose_request"])
@pytest.mark.parametrize("hold", [False, True])
async def test_each_change_takes_effect_once_when_a_message_is_lost(vertex, client, fault, hold):
    vertex.hold = hold
    changes = {
        CREATE: lambda: client.create(new()),
        UPDATE: lambda: client.update(resized(4)),
        DELETE: lambda: client.delete(ref()),
    }
    for rpc, change in changes.items():
        getattr(vertex, fault)()
        operation = await change()
        if hold:
            assert not (await client.operation(operation.id)).done
            vertex.finish()
        await client.wait(operation)
        assert len(vertex.sent(rpc)) == (1 if fault == "lose_reply" else 2)
    assert vertex.resources == {}


async def test_request_that_never_arrived_is_not_sent_by_a_read(vertex, server, client):
    for _ in range(9):
        vertex.lose_request()
    with pytest.raises(errors.UnavailableError, match="safe to repeat"):
        await client.create(new())
    with pytest.raises(errors.NotFoundError, match="has not confirmed"):
        await client.get(ref())
    server.ahead_s = tracker.ARRIVES_WITHIN_S + 1
    with pytest.raises(errors.NotFoundError, match="never reached the provider"):
        await client.get(ref())
    assert vertex.resources == {}
    await client.wait(await client.create(new()))


async def test_repeated_resize_leaves_a_pool_that_another_has_resized_meanwhile(vertex, client):
    def store(heads):
        pools = pool(HEAD, "n1-standard-16", heads), pool(POOL, "n1-standard-8", 2)
        vertex.store(resource(*pools))

    store(heads=1)
    for _ in range(9):
        vertex.lose_request()
    with pytest.raises(errors.UnavailableError):
        await client.update(resized(4))
    store(heads=6)
    await client.wait(await client.update(resized(4)))
    assert vertex.counts("demo") == {HEAD: 6, POOL: 4}


async def test_resize_is_not_sent_again_once_its_etag_is_out_of_date(vertex, client, monkeypatch):
    def store(workers):
        pools = pool(HEAD, "n1-standard-16", 1), pool(POOL, "n1-standard-8", workers)
        vertex.store(resource(*pools))

    def wait_in_which_another_grows_the_pool(_):
        store(workers=6)
        return 0

    store(workers=2)
    growth = resized(4)
    growth.etag = (await client.get(ref())).etag
    monkeypatch.setattr(tracker, "WAIT_BEFORE_RESENDING", wait_in_which_another_grows_the_pool)
    vertex.lose_request()
    with pytest.raises(errors.StaleError):
        await client.update(growth)
    assert vertex.counts("demo")[POOL] == 6


async def test_repeat_of_an_unanswered_creation_gets_the_same_generated_name(vertex, client):
    vertex.on_counts = lambda *_: setattr(vertex, "outage", True)
    vertex.lose_reply()
    with pytest.raises(errors.UnavailableError, match="the request for ray-cluster-"):
        await client.create(new(""))
    vertex.outage = False
    await client.wait(await client.create(new("")))
    assert len(vertex.resources) == 1


@pytest.mark.parametrize("code", ["RESOURCE_EXHAUSTED", "PERMISSION_DENIED"])
async def test_failure_to_poll_is_not_the_operations_failure(vertex, client, code):
    vertex.hold = True
    operation = await client.create(new())
    vertex.refuse(grpc.StatusCode[code], "no", ["GetOperation"])
    assert not (await client.operation(operation.id)).done
    vertex.finish()
    await client.wait(operation)


async def test_deletion_that_is_repeated_after_its_deadline_is_followed(vertex, server, client):
    await client.wait(await client.create(new()))
    vertex.hold = True
    await client.delete(ref(), timeout_s=1)
    server.ahead_s = 2
    again = await client.delete(ref())
    vertex.finish()
    await client.wait(again)
    assert vertex.resources == {}


async def test_errors_keep_their_meaning(vertex, client):
    vertex.quota_nodes = 2
    with pytest.raises(errors.LimitExceededError, match=QUOTA):
        await client.create(new(), request_id="again")
    vertex.quota_nodes = None
    await client.wait(await client.create(new(), request_id="again"))
    with pytest.raises(errors.AlreadyExistsError):
        await client.create(new())
    for call in (client.delete(ref("other")), client.operation("none")):
        with pytest.raises(errors.NotFoundError):
            await call
    with pytest.raises(errors.PermissionDeniedError):
        await client.list("vertex", project="not-ours", location=LOCATION)
    with pytest.raises(errors.StaleError):
        await client.delete(ref(), etag="old")
    vertex.hold = True
    resize = await client.update(resized(9))
    vertex.fail(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
    with pytest.raises(errors.LimitExceededError, match=QUOTA):
        await client.wait(resize)
    assert (await client.get(ref())).operation.error.code == "RESOURCE_EXHAUSTED"


async def test_operation_fails_at_its_deadline_but_not_for_an_outage(vertex, server, client):
    vertex.hold = True
    operation = await client.create(new(), timeout_s=60)
    vertex.outage = True
    assert "cannot be read" in (await client.operation(operation.id)).progress
    vertex.outage, server.ahead_s = False, 61
    with pytest.raises(errors.TimedOutError, match="not done within 60 s"):
        await client.wait(operation)
    assert (await client.get(ref())).reconciling


async def test_list_reads_every_page_and_leaves_out_what_is_not_ray(vertex, client):
    vertex.page_size = 1
    vertex.store({"name": "a-training"})
    for name in "bc":
        vertex.store(resource(pool(HEAD, "n1-standard-16", 1), name=name))
    listed = await client.list("vertex", project=PROJECT, location=LOCATION)
    assert [each.ref.name for each in listed] == ["b", "c"]
    with pytest.raises(errors.NotFoundError):
        await client.delete(ref("a-training"))
    assert vertex.sent(*WRITES) == []


async def test_mask_chooses_the_fields_that_are_read(vertex, client):
    await client.wait(await client.create(new()))
    change = resized(3, labels={"team": "new"})
    with pytest.raises(errors.InvalidInputError, match="labels"):
        await client.update(change)
    with pytest.raises(errors.InvalidInputError, match="no field of the given spec"):
        await client.update(change, fields=["process.config"])
    fields = ["vertex.worker_node_types", "vertex.enable_logging"]
    await client.wait(await client.update(change, fields=fields))
    assert (await client.update(change, fields=fields)).done
    assert len(vertex.sent(UPDATE)) == 1


async def test_server_without_the_service_says_how_to_get_it():
    async with hosted(lambda _: []) as peer, AsyncClusterClient(peer.address) as client:
        with pytest.raises(errors.UnsupportedError, match="--cluster-service"):
            await client.list()


@pytest.mark.parametrize(
    ("settings", "serves"),
    [
        ({}, True),
        ({"services": ("instances",)}, True),
        ({"services": ("state",)}, False),
        ({"raycluster": ("default", "ray")}, False),
        ({"raycluster": ("default", "ray"), "cluster_service": True}, True),
        ({"config": "cluster.yaml", "mode": Mode.SHADOW}, False),
    ],
)
def test_service_is_off_beside_a_raycluster_and_in_shadow_mode(settings, serves):
    assert Settings("127.0.0.1:0", **settings).serves_clusters() is serves
