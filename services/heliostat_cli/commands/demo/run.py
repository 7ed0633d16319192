"""Sets the demo up, follows it to its end, and takes everything down again however it ends."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.config.loading import load_config
from heliostat.errors import HeliostatError, TimedOutError
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat_cli import queries
from heliostat_cli.commands.demo.display import Display
from heliostat_cli.signals import stop_on_signals
from heliostat_instances.providers.process.head import LocalHead
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings

CONFIG = Path(__file__).with_name("cluster.yaml")
WORKLOAD = Path(__file__).with_name("workload.py")
REFRESH_S = 0.1
TIME_LIMIT_S = 600
MAX_FAILED_LAUNCHES = 3
INTERRUPTED = 130


def run_demo() -> int:
    """Returns the exit status."""
    head = LocalHead()
    # The services run in this process, and so find the head's token and switches here.
    os.environ.clear()
    os.environ.update(head.env)
    with Display() as display:
        return asyncio.run(_demo(head, display))


async def _demo(head: LocalHead, display: Display) -> int:
    interrupted = stop_on_signals()
    async with _cluster(head, display):
        story = asyncio.create_task(_story(head, display))
        interruption = asyncio.create_task(interrupted.wait())
        try:
            await asyncio.wait(
                [story, interruption], timeout=TIME_LIMIT_S, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            story.cancel()
            interruption.cancel()
            await asyncio.wait([story, interruption])
        if interrupted.is_set():
            display.say("demo", "Interrupted; ending every process")
            return INTERRUPTED
        if story.cancelled():
            raise TimedOutError(f"the demo did not finish within {TIME_LIMIT_S} s")
        story.result()
    display.say("demo", "The cluster grew for its work and is back to zero workers.", "bold")
    return 0


@contextlib.asynccontextmanager
async def _cluster(head: LocalHead, display: Display) -> AsyncIterator[None]:
    # Imported only now that `LocalHead` has said what to do if the `ray` extra is missing.
    from heliostat_instances.providers.process.provider import ProcessProvider

    display.say("demo", "Starting a private Ray head with no CPUs of its own")
    await asyncio.to_thread(head.start)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(head.stop)
        configure_logging(LogOptions(file=head.folder / "heliostat.log"))
        name = load_config(CONFIG).spec.name
        workers = ProcessProvider(name, head.address, head.folder / "state" / "nodes")
        stack.push_async_callback(workers.close)
        stack.push_async_callback(workers.remove_all)
        yield


async def _story(head: LocalHead, display: Display) -> None:
    settings = Settings(
        "127.0.0.1:0", gcs_address=head.address, config=CONFIG, state_dir=head.folder / "state"
    )
    stop = asyncio.Event()
    async with assemble(settings, Security(head.token)) as (host, services):
        peer = host.own_peer()
        serving = asyncio.create_task(host.serve(services, stop))
        display.say("demo", "Starting Heliostat's four services")
        program = asyncio.create_task(_run_workload(head, display))
        try:
            await peer.channel.channel_ready()
            await _follow(peer, display, program)
        finally:
            program.cancel()
            stop.set()
            await asyncio.wait([program, serving])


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
        for backoff in status.backoffs:
            if backoff.attempts >= MAX_FAILED_LAUNCHES:
                raise HeliostatError(f"nodes of type {backoff.node_type} fail: {backoff.message}")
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


async def _run_workload(head: LocalHead, display: Display) -> None:
    errors = head.folder / "workload.log"
    with errors.open("wb") as log:
        # `-P` keeps this folder's modules off its path. Its own session keeps Ctrl-C from it.
        program = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", WORKLOAD),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    try:
        assert program.stdout is not None
        async for raw in program.stdout:
            mark, _, text = raw.decode(errors="replace").rstrip().partition(" ")
            if mark in ("<", ">"):
                display.say("program", text, "bold" if mark == ">" else "")
        if await program.wait():
            last = errors.read_text(errors="replace").strip().rpartition("\n")[2]
            raise HeliostatError(f"the demo's Ray program failed: {last}")
    finally:
        if program.returncode is None:
            program.kill()
            await program.wait()
