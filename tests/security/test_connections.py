"""Connections that sit idle, die with no reset, or outlive their certificates."""

import asyncio
import contextlib
import resource
import socket

import grpc
import pytest
import trustme

from heliostat.api.ray.v1.autoscaler_pb2 import ReportAutoscalingStateRequest
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.client import AsyncClient
from heliostat.errors import HeliostatError
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security, Tls
from heliostat.rpc.channel import Peer
from heliostat_state.service import StateService
from tests.cli.processes import COMMAND, environment, server
from tests.clients.played import EXAMPLE, PLUGIN_ENV
from tests.security.calls import HEALTH, OWN_CONNECTION, code_of_call, scrape
from tests.state.caller import state_service
from tests.state.stand_in import stand_in_gcs
from tests.support.hosting import hosted
from tests.support.ports import free_address, free_port
from tests.support.relay import Relay
from tests.support.waiting import eventually

PROMISED_S = 30
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
SNAPSHOT = "/heliostat.api.state.v1.StateService/GetSnapshot"
# The shell sets the limit. `preexec_fn` would fork this process, which gRPC's threads can abort.
WITH_FEW_FILES = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh")


@contextlib.contextmanager
def idle_connections(address, count, greeting=b""):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle = stack.enter_context(socket.create_connection(Address.parse(address), 30))
            with contextlib.suppress(OSError):
                idle.sendall(greeting)
        yield


@pytest.mark.slow
async def test_idle_connections_stop_neither_scaling_nor_probes_and_are_closed(tmp_path):
    address, health, metrics = free_address(), free_address(), free_port()

    async def answers(where):
        return await asyncio.to_thread(code_of_call, where, HEALTH) == "OK"

    async with contextlib.AsyncExitStack() as stack:
        gcs = await stack.enter_async_context(stand_in_gcs())
        relay = await stack.enter_async_context(Relay(*Address.parse(gcs.address)))
        flags = [f"--listen={address}", f"--gcs-address=127.0.0.1:{relay.port}"]
        flags += [f"--state-dir={tmp_path}", "--monitor-ip=127.0.0.1"]
        flags += [f"--config={EXAMPLE / 'cluster.yaml'}"]
        env = PLUGIN_ENV | {
            "AUTOSCALER_METRIC_PORT": str(metrics),
            "HELIOSTAT_HEALTH_LISTEN": health,
        }
        process = await asyncio.create_subprocess_exec(
            *WITH_FEW_FILES, *COMMAND, "run", *flags, env=environment(env)
        )
        stack.push_async_callback(process.wait)
        stack.callback(process.terminate)
        await eventually(
            lambda: any(isinstance(each, ReportAutoscalingStateRequest) for each in gcs.writes),
            "a first report",
            60,
        )
        for where, greeting in (
            (address, HTTP2_GREETING),
            (address, b""),
            (f"127.0.0.1:{metrics}", b""),
        ):
            await asyncio.to_thread(stack.enter_context, idle_connections(where, 1200, greeting))

        # It needs a new connection of its own to see this demand.
        relay.forget_connections()
        gcs.state.pending_resource_requests.add(count=1).request.resources_bundle["GPU"] = 1
        assert await answers(health)
        assert (await asyncio.to_thread(scrape, metrics))[0] == 200
        await eventually(lambda: gcs.autoscaling_state.pending_instances, "a launch", 60)
        await eventually(lambda: answers(address), "the idle connections to be closed", 60)


def test_health_port_serves_only_small_health_checks_and_so_does_the_main_one(tmp_path):
    health = free_address()
    with server(tmp_path, "run", "--health-listen", health) as address:
        large = b"\x0a\x80\x20" + b"x" * 4096
        for where in (address, health):
            assert code_of_call(where, HEALTH) == "OK"
            assert code_of_call(where, HEALTH, large) == "RESOURCE_EXHAUSTED"
        for path in (SNAPSHOT, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"):
            assert code_of_call(health, path) == "UNIMPLEMENTED"


@pytest.mark.slow
async def test_calls_and_quiet_watches_between_services_leave_a_dead_connection():
    async with (
        state_service() as caller,
        Relay(*Address.parse(caller.address)) as relay,
        Peer("the state service", f"127.0.0.1:{relay.port}", Security()) as peer,
        AsyncClient(f"127.0.0.1:{relay.port}") as client,
        contextlib.aclosing(client.watch_snapshots()) as watch,
    ):
        stub = state_pb2_grpc.StateServiceStub(peer.channel)

        async def is_answered():
            with contextlib.suppress(HeliostatError):
                return await peer.call(stub.GetSnapshot, state_pb2.GetSnapshotRequest())

        assert await is_answered()
        await anext(watch)
        relay.forget_connections()
        await caller.heartbeat("joined meanwhile")
        async with asyncio.timeout(PROMISED_S):
            _, snapshot = await asyncio.gather(eventually(is_answered, "an answer"), anext(watch))
        assert len(snapshot.state.node_states) == 1


async def test_server_and_client_take_renewed_certificates_without_a_restart(tmp_path):
    files = [tmp_path / name for name in ("cert", "key", "ca")]

    def issue():
        """From a new CA each time, so that the old certificate is as useless as an expired one."""
        write_guard = trustme.CA()
        leaf = write_guard.issue_cert("127.0.0.1")
        pems = leaf.cert_chain_pems[0], leaf.private_key_pem, write_guard.cert_pem
        for pem, path in zip(pems, files, strict=True):
            pem.write_to_path(path)
        return Security(tls=Tls.load(*files))

    async def is_answered(peer):
        method = state_pb2_grpc.StateServiceStub(peer.channel).GetSnapshot
        with contextlib.suppress(HeliostatError):
            return await peer.call(method, state_pb2.GetSnapshotRequest())

    first = issue()
    async with (
        hosted(lambda _: [StateService(None)], first) as direct,
        Peer("Heliostat", direct.address, first) as made_before,
    ):
        async with Peer("Heliostat", direct.address, issue()) as made_after:
            assert await is_answered(made_after)
        await eventually(lambda: is_answered(made_before), "the older client to be let in")
        # A renewal that is half written changes nothing.
        files[1].write_text("")
        credentials = made_after.security.tls.channel_credentials()
        async with grpc.aio.secure_channel(direct.address, credentials, OWN_CONNECTION) as channel:
            assert await channel.unary_unary(HEALTH)(b"", timeout=30)
