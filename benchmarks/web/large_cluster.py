"""One real Heliostat beside a simulated cluster, with jobs, a decision and a day of costs."""

import contextlib
import time
from collections.abc import AsyncIterator

from benchmarks.hub import load
from benchmarks.rig import command
from benchmarks.scale.actors import RUNNING_JOBS
from benchmarks.scale.cluster import FULL_TYPES
from benchmarks.scale.stage import WARM_UP_S, staged
from benchmarks.web.site import Server
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.api.telemetry.v1.cost_pb2_grpc import CostServiceStub
from heliostat.cost.steps import HOUR_S
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.wire.cost import write_range

SEED = 11
COST_HOURS = 24


def _hour(end_s: float, nodes: int) -> cost_pb2.CostPeriod:
    """Each job has run on two node types."""
    period = cost_pb2.CostPeriod(range=write_range(end_s - HOUR_S, end_s))
    of_type, busy = nodes / len(FULL_TYPES), cost_pb2.ACTIVITY_BUSY
    for number, name in enumerate(FULL_TYPES):
        for activity, hours in ((busy, of_type), (cost_pb2.ACTIVITY_IDLE_TIMEOUT, of_type / 10)):
            period.entries.add(node_type=name, activity=activity, node_hours=hours, cost=hours)
        for job in range(number % 2, RUNNING_JOBS, 2):
            held = of_type / RUNNING_JOBS * (1 + job / RUNNING_JOBS)
            charge = period.charges.add(node_type=name, activity=busy, node_hours=held, cost=held)
            charge.job, charge.team = f"raysubmit_{job:016}", f"team-{job % 8}"
            charge.app = f"app-{job}" if job % 10 == 0 else ""
    return period


@contextlib.asynccontextmanager
async def scaling(nodes: int) -> AsyncIterator[Server]:
    command.progress(f"Starting a cluster of {nodes:,} nodes")
    began_s = time.time()
    with staged(nodes, SEED, actors=nodes) as stage:
        stage.buy(1)
        async with Peer("Heliostat", stage.address, Security(stage.token)) as peer:
            for ago in range(COST_HOURS):
                request = cost_pb2.RecordCostRequest(periods=[_hour(began_s - ago * HOUR_S, nodes)])
                await peer.call(CostServiceStub(peer.channel).RecordCost, request)
        await load.wait(WARM_UP_S)
        yield Server({"HELIOSTAT_TOKEN": stage.token}, stage.token, [f"--address={stage.address}"])
