"""Real heads with settings or lives of their own."""

import asyncio

import pytest
import trustme

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat_instances.providers.process.head import LocalHead
from heliostat_state import keys
from heliostat_state.gcs.client import GcsClient
from tests.state.caller import floor_of, pending_types, state_service
from tests.state.real_ray import ray_status, read_directly, request_resources

pytestmark = pytest.mark.ray


async def restart(head, caller):
    """Return the snapshot from before, and the first fresh one after."""
    before = await caller.fresh()
    await asyncio.to_thread(head.stop)
    stale = await caller.until(lambda s: s.freshness == state_pb.FRESHNESS_STALE, "staleness")
    assert stale.state.node_states[0].node_id == before.state.node_states[0].node_id
    await asyncio.to_thread(head.start)
    return before, await caller.fresh()


async def test_cluster_with_the_v2_flag_off_is_served_and_so_is_its_replacement():
    with LocalHead(token_auth=False, autoscaler_v2=False) as head:
        async with state_service(head.address) as caller:
            await request_resources(head, "num_cpus=3")
            await caller.until(lambda s: floor_of(s) == [({"CPU": 1}, 3)], "the request")
            direct = await read_directly(head)
            assert not direct.cluster_resource_state.cluster_resource_constraints
            async with GcsClient(head.address) as client:
                assert await client.get(keys.AUTOSCALER_V2) != b"1"
            await caller.publish("before")

            before, after = await restart(head, caller)
            assert after.cluster_id != before.cluster_id
            assert floor_of(after) == []
            await caller.publish("after")
            assert "after, 1 launching" in await ray_status(head.env, head.address)


async def test_gcs_that_restarts_from_storage_is_the_same_cluster_and_takes_our_state(tmp_path):
    storage = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(tmp_path / "gcs")}
    (tmp_path / "gcs").mkdir()
    with LocalHead(token_auth=False, env=storage) as head:
        async with state_service(head.address) as caller:
            await caller.publish("before")
            before, after = await restart(head, caller)
            assert after.cluster_id == before.cluster_id
            assert pending_types((await caller.status()).autoscaling_state) == []
            await caller.publish("after")
            assert pending_types((await read_directly(head)).autoscaling_state) == ["after"]


async def test_gcs_with_mutual_tls_is_read_only_with_rays_tls_settings(tmp_path, monkeypatch):
    write_guard = trustme.CA()
    certificate = write_guard.issue_cert("127.0.0.1", "localhost")
    settings = {"RAY_USE_TLS": "1"}
    for name, pem in (
        ("RAY_TLS_CA_CERT", write_guard.cert_pem),
        ("RAY_TLS_SERVER_CERT", certificate.cert_chain_pems[0]),
        ("RAY_TLS_SERVER_KEY", certificate.private_key_pem),
    ):
        settings[name] = str(tmp_path / name)
        pem.write_to_path(settings[name])
    with LocalHead(token_auth=False, env=settings) as head:
        async with state_service(head.address) as caller:
            await caller.until(lambda s: "TLS" in s.problem, "a hint at TLS")
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        async with state_service(head.address) as caller:
            assert len((await caller.fresh()).state.node_states) == 1
