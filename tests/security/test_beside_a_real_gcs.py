"""What a real GCS's own guard means for reads and metrics, and a connection to it that dies."""

import contextlib

import pytest

from heliostat.api.state.v1 import state_pb2
from heliostat.rpc.default_token import find_token, read_only_token
from heliostat_instances.providers.process.head import LocalHead
from tests.cli.processes import heliostat, server
from tests.security.calls import code_of_call, scrape
from tests.state.caller import state_service
from tests.support.ports import free_address, free_port
from tests.support.relay import Relay
from tests.support.waiting import eventually, wait_until

pytestmark = pytest.mark.ray

STATUS = "/heliostat.api.autoscaler.v1.AutoscalerService/GetStatus"
PAUSE = "/heliostat.api.autoscaler.v1.AutoscalerService/Pause"
PROMISED_S = 30


@contextlib.contextmanager
def autoscaler_beside(head, folder, env=None):
    """As in the chart, only the state service knows anything of Ray's token."""
    port = free_port()
    rays = {"RAY_AUTH_TOKEN": head.token or "left over from another cluster"}
    with server(folder, "serve", "state", "--gcs-address", head.address, env=rays) as state:
        peers = [f"--{name}-address={free_address()}" for name in ("instances", "telemetry")]
        flags = ["--state-address", state, *peers, "--monitor-ip", "127.0.0.1"]
        env = {"AUTOSCALER_METRIC_PORT": str(port)} | (env or {})
        with server(folder, "serve", "autoscaler", *flags, env=env) as address:
            wait_until(lambda: scrape(port), "the metrics port")
            yield address, port


def test_gcs_with_a_token_closes_reads_and_metrics_even_after_it_stops(tmp_path):
    with LocalHead() as head:
        with autoscaler_beside(head, tmp_path, {"RAY_AUTH_SKIP_METRICS": "1"}) as (_, port):
            assert scrape(port)[0] == 200
        with autoscaler_beside(head, tmp_path) as (address, port):
            wait_until(lambda: scrape(port)[0] == 401, "metrics to want a token")
            for is_up in (True, False):
                assert code_of_call(address, STATUS) == "UNAUTHENTICATED"
                assert code_of_call(address, PAUSE, token=head.token) == "UNAUTHENTICATED"
                for token in (None, "a guess"):
                    code, body = scrape(port, token)
                    assert (code, "autoscaler_" in body) == (401, False)
                for token in (head.token, find_token(), read_only_token(find_token())):
                    assert "autoscaler_active_nodes" in scrape(port, token)[1]
                assert scrape(port, head.token, "X-Ray-Authorization")[0] == 200
                if is_up:
                    head.stop()


@pytest.fixture(scope="module")
def open_head():
    with LocalHead(token_auth=False) as head:
        yield head


def test_open_gcs_opens_reads_and_metrics_but_no_change(tmp_path, open_head):
    with autoscaler_beside(open_head, tmp_path) as (address, port):
        wait_until(lambda: code_of_call(address, STATUS) == "OK", "reads to open")
        assert code_of_call(address, PAUSE) == "UNAUTHENTICATED"
        assert "autoscaler_active_nodes" in scrape(port)[1]
    # The default token now exists, and this GCS would refuse it.
    assert "nodeStates" in heliostat("snapshot", "--address", open_head.address).stdout


async def test_connection_that_dies_is_replaced_and_blindness_is_not_health(open_head):
    async with (
        Relay("127.0.0.1", open_head.port) as relay,
        state_service(f"127.0.0.1:{relay.port}") as caller,
    ):

        async def is_fresh():
            return (await caller.snapshot()).freshness == state_pb2.FRESHNESS_FRESH

        await caller.fresh()
        relay.is_silent = True
        relay.forget_connections()
        await eventually(lambda: not caller.service.is_healthy(), "ill health", PROMISED_S)
        assert caller.service.is_alive()
        # The connections made meanwhile stay dead too, as those to a head's old address would.
        relay.is_silent = False
        await eventually(is_fresh, "a new connection", PROMISED_S)
        assert caller.service.is_healthy()
