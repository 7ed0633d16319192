"""Plain `heliostat demo`: tells what happens while one Ray program runs, and after it ends."""

import asyncio
from pathlib import Path

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.errors import TimedOutError
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat_cli import queries
from heliostat_cli.commands.demo.display import Display
from heliostat_cli.commands.demo.private_cluster import PrivateCluster, check_launches

CONFIG = Path(__file__).with_name("cluster.yaml")
WORKLOAD = Path(__file__).with_name("workload.py")
REFRESH_S = 0.1
TIME_LIMIT_S = 600
INTERRUPTED = 130


def run_demo() -> int:
    """Returns the exit status."""
    display = Display()
    cluster = PrivateCluster(CONFIG, display)
    with display:
        if not asyncio.run(cluster.run(lambda: _story(cluster, display))):
            return INTERRUPTED
        display.say("demo", "The cluster grew for its work and is back to zero workers.", "bold")
    return 0


async def _story(cluster: PrivateCluster, display: Display) -> None:
    def tell(line: str) -> None:
        mark, _, text = line.partition(" ")
        if mark in ("<", ">"):
            display.say("program", text, "bold" if mark == ">" else "")

    async with cluster.services() as (peer, _):
        program = asyncio.create_task(cluster.run_program(WORKLOAD, on_line=tell))
        try:
            await asyncio.wait_for(_follow(peer, display, program), TIME_LIMIT_S)
        except TimeoutError:
            raise TimedOutError(f"the demo did not finish within {TIME_LIMIT_S} s") from None
        finally:
            program.cancel()
            await asyncio.wait([program])


async def _follow(peer: Peer, display: Display, program: asyncio.Task[None]) -> None:
    """Tell each event, until the program has ended and its last node has gone."""
    list_events = TelemetryServiceStub(peer.channel).ListEvents
    request = telemetry_pb2.ListEventsRequest(page_size=MAX_PAGE_SIZE)
    told: set[str] = set()
    # Events reach the history later than the status changes, so the story waits for the last.
    running: set[str] = set()
    finished = False
    while running or not finished:
        status = await queries.status(peer)
        display.show_status(status)
        check_launches(status)
        if program.done():
            program.result()
            finished = not _workers(status)
        await asyncio.sleep(REFRESH_S)
        for event in reversed((await peer.call_idempotent(list_events, request)).events):
            if event.id not in told:
                told.add(event.id)
                display.show_event(event)
                if event.to_state == instances_pb2.INSTANCE_STATE_RUNNING:
                    running.add(event.instance_id)
                elif event.to_state == instances_pb2.INSTANCE_STATE_GONE:
                    running.discard(event.instance_id)


def _workers(status: autoscaler_pb2.Status) -> int:
    hosts = (t.busy + t.idle + t.starting + t.leaving for t in status.node_types if t.max_workers)
    return sum(hosts)
