"""Gives a cluster work and watches its GCS, in the same way whichever autoscaler it has."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from benchmarks.rig.contenders import Autoscaler
from benchmarks.rig.programs import Program, events, python_program
from benchmarks.rig.waiting import POLL_S, wait_for
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.errors import HeliostatError, UnavailableError

FAST_POLL_S = 0.005
RPC_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class ScaleUp:
    """Three moments on this machine's wall clock."""

    submit_s: float
    visible_s: float
    """The start of the last read that lacked the demand, which is early by about one poll."""
    call_s: float


class Cluster:
    def __init__(self, autoscaler: Autoscaler, driver: Program, channel: grpc.Channel) -> None:
        self._autoscaler = autoscaler
        self._driver = driver
        self._gcs = AutoscalerStateServiceStub(channel)
        self._tasks = 0

    def wait_until_ready(self) -> None:
        self._wait("the driver to connect", lambda: events(self._driver.log, "connected"))
        # Heliostat's report on an empty cluster has no bytes in it.
        self._wait(
            "the autoscaler's first report", lambda: self._status().HasField("autoscaling_state")
        )

    def tell_driver(self, line: str) -> None:
        assert self._driver.process.stdin is not None
        self._driver.check_alive()
        self._driver.process.stdin.write(f"{line}\n".encode())

    def check_alive(self) -> None:
        self._autoscaler.check_alive()
        self._driver.check_alive()

    def live_nodes(self) -> list[ray_pb.NodeState]:
        nodes = self._status().cluster_resource_state.node_states
        return [node for node in nodes if node.status != ray_pb.DEAD]

    def scale_up(self) -> ScaleUp:
        """Submit one more task, and wait for the provider call. Earlier ones must still wait."""
        earlier = self._tasks
        self._tasks += 1
        self.tell_driver(str(self._tasks))
        unseen_s = self._watch_for_demand()
        self._wait("the submit", lambda: events(self._driver.log, "submitted")[earlier:])
        self._wait("the provider call", lambda: self._autoscaler.calls()[earlier:])
        calls = self._autoscaler.calls()
        submit_s = events(self._driver.log, "submitted")[earlier]["time_s"]
        result = ScaleUp(submit_s, max(unseen_s, submit_s), calls[-1].time_s)
        one_each = [call.workers for call in calls] == list(range(1, self._tasks + 1))
        if not one_each or result.call_s < result.visible_s:
            raise HeliostatError(f"expected each task to bring one call for one node: {calls}")
        return result

    def wait_for_scale_down(self) -> None:
        self._wait("the tasks to start", lambda: not self._waiting_tasks())
        self._wait("the last removal", lambda: not self._autoscaler.calls()[-1].workers)
        self._wait("the head to be the only node", lambda: len(self.live_nodes()) == 1)

    def _watch_for_demand(self) -> float:
        unseen_s = 0.0

        def look() -> bool:
            nonlocal unseen_s
            asked_s = time.time()
            if self._waiting_tasks() >= self._tasks:
                return True
            unseen_s = asked_s
            return False

        self._wait("the demand to show in the GCS", look, FAST_POLL_S)
        return unseen_s

    def _waiting_tasks(self) -> int:
        demand = self._status().cluster_resource_state.pending_resource_requests
        return sum(shape.count for shape in demand)

    def _status(self) -> ray_pb.GetClusterStatusReply:
        token = ("authorization", f"Bearer {self._autoscaler.head.token}")
        try:
            return self._gcs.GetClusterStatus(
                ray_pb.GetClusterStatusRequest(), timeout=RPC_TIMEOUT_S, metadata=(token,)
            )
        except grpc.RpcError as error:
            raise UnavailableError(f"cannot read the GCS: {error.details()}") from error

    def _wait(self, what: str, probe: Callable[[], object], interval_s: float = POLL_S) -> None:
        def checked() -> object:
            self.check_alive()
            return probe()

        wait_for(what, checked, interval_s)


@contextlib.contextmanager
def connect(
    autoscaler: Autoscaler, driver_module: str = "benchmarks.rig.driver_main"
) -> Iterator[Cluster]:
    head = autoscaler.head
    with (
        python_program("driver", head, driver_module) as driver,
        grpc.insecure_channel(head.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        cluster = Cluster(autoscaler, driver, channel)
        cluster.wait_until_ready()
        yield cluster
