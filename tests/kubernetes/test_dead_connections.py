"""Connections to the real API server that die with no reset. The timeouts are the real ones."""

import asyncio
import contextlib

from heliostat.api.autoscaler.v1.autoscaler_pb2 import GetStatusRequest
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.instances.v1.instances_pb2 import ListInstancesRequest
from heliostat.api.instances.v1.instances_pb2_grpc import InstancesServiceStub
from heliostat.rpc.auth import Security
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from tests.kubernetes.provider_rig import NAME, KubeRayHarness
from tests.providers.contract import SMALL
from tests.state.stand_in import stand_in_gcs
from tests.support.relay import Relay
from tests.support.waiting import eventually

PROMISED_S = 30


class Server:
    """Services whose every connection to the API server passes through `relay`."""

    def __init__(self, relay, peer):
        self.relay, self._peer = relay, peer

    async def status(self):
        method = AutoscalerServiceStub(self._peer.channel).GetStatus
        return (await self._peer.call(method, GetStatusRequest())).status

    async def until(self, holds, what):
        async def probe():
            return holds(status := await self.status()) and status

        return await eventually(probe, what, PROMISED_S)

    async def pods(self):
        method = InstancesServiceStub(self._peer.channel).ListInstances
        return {x.id for x in (await self._peer.call(method, ListInstancesRequest())).instances}


async def test_dead_connections_are_replaced_and_blindness_is_not_health(
    api_server, namespace, tmp_path, monkeypatch
):
    """The three cases wait side by side."""

    async def start(name, **settings):
        relay = await stack.enter_async_context(Relay(api_server.host, api_server.port))
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(relay.port))
        gcs = await stack.enter_async_context(stand_in_gcs())
        settings = Settings(
            "127.0.0.1:0", gcs_address=gcs.address, state_dir=tmp_path / name, **settings
        )
        host, services = await stack.enter_async_context(assemble(settings, Security()))
        server, stop = Server(relay, host.own_peer()), asyncio.Event()
        serving = asyncio.create_task(host.serve(services, stop))
        stack.push_async_callback(asyncio.wait, [serving])
        stack.callback(stop.set)
        await server.until(lambda s: s.healthy and s.last_good_round_time.seconds, "a good round")
        return server

    async def watch_is_replaced():
        # Reads of the RayCluster go on working, so they give no hint that pods are missed.
        await reader.relay.forget_watches()
        rig.edit(lambda groups: groups[0].update(replicas=1))

        async def sees_the_pod():
            return any(SMALL in name for name in await reader.pods())

        await eventually(sees_the_pod, "the new pod to be seen", PROMISED_S)

    async def outage_is_reported(server, cause):
        server.relay.is_silent = True
        server.relay.forget_connections()
        status = await server.until(lambda s: not s.healthy, "an unhealthy status")
        assert cause in status.problem
        assert "did not answer" in status.problem
        server.relay.is_silent = False
        await server.until(lambda s: s.healthy and not s.standby, "a new connection")

    async with contextlib.AsyncExitStack() as stack:
        rig = stack.enter_context(KubeRayHarness(api_server, namespace, tmp_path, monkeypatch))
        rig.token_file.write_text(api_server.admin_token)
        reader = await start("reader", raycluster=(namespace, NAME))
        blind = await start("blind", raycluster=(namespace, NAME))
        leader = await start("leader", lease=(namespace, "leader"))
        await leader.until(lambda s: not s.standby, "the Lease")
        await asyncio.gather(
            watch_is_replaced(),
            outage_is_reported(blind, "RayCluster"),
            outage_is_reported(leader, "Lease"),
        )
