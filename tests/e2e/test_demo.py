"""Ctrl-C during the demo, which `test_packaging.py` runs to its end, and `demo --ui`."""

import contextlib
import re
import socket

import grpc
import httpx2
import pytest

from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.autoscaler.v1.listings_pb2 import ListJobsRequest
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsRequest
from tests.e2e.demo import Demo
from tests.e2e.processes import HELIOSTAT
from tests.security.calls import OWN_CONNECTION

pytestmark = pytest.mark.ray

INTERRUPTED = 130


@pytest.fixture
def demo(tmp_path):
    with contextlib.closing(Demo(HELIOSTAT, tmp_path)) as started:
        started.wait_for_gcs()
        yield started


def test_ctrl_c_while_the_head_starts_leaves_nothing_behind(demo):
    demo.press_ctrl_c()
    demo.check_it_ends_cleanly(INTERRUPTED)
    assert "launch" not in demo.output()


def test_ctrl_c_while_workers_run_leaves_nothing_behind(demo):
    demo.wait_for(lambda: "is running" in demo.output(), "a worker to join")
    assert demo.names().count("raylet") >= 2
    demo.press_ctrl_c()
    demo.check_it_ends_cleanly(INTERRUPTED)
    assert "Interrupted" in demo.output()


def test_ui_demo_signs_its_link_in_on_a_free_port_and_has_teams_and_a_saving(tmp_path):
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", 7470)))
        demo = stack.enter_context(contextlib.closing(Demo(HELIOSTAT, tmp_path, "--ui")))
        demo.wait_for_gcs()
        printed = re.compile(r"(http://\S+).*HELIOSTAT_TOKEN=(\w+) .* --address (\S+)\n", re.DOTALL)
        link, token, address = demo.wait_for(
            lambda: printed.search(demo.output()), "a link"
        ).groups()
        assert ":7470/" not in link
        page = httpx2.get(link, follow_redirects=True, trust_env=False, timeout=60)
        assert (page.status_code, page.url.path) == (200, "/")

        api = AutoscalerServiceStub(
            stack.enter_context(grpc.insecure_channel(address, OWN_CONNECTION))
        )
        call = {"metadata": [("authorization", f"Bearer {token}")], "timeout": 60}

        def teams():
            with contextlib.suppress(grpc.RpcError):
                return {(x.name, x.team) for x in api.ListJobs(ListJobsRequest(), **call).jobs}
            return set()

        early = {("notebook", "research"), ("chat-api", "product"), ("clean-logs-1", "data")}
        demo.wait_for(lambda: teams() >= early, "a job of each team")
        demo.wait_for(
            lambda: "embedding-cache" in str(api.ListSavings(ListSavingsRequest(), **call).savings),
            "the left-over actor's saving",
        )
        demo.press_ctrl_c()
        demo.check_it_ends_cleanly(0)
