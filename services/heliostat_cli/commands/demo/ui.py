"""`heliostat demo --ui`: the web page, on a cluster whose jobs come and go until Ctrl-C."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from heliostat.errors import RefusedError
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat_cli import queries
from heliostat_cli.commands.demo.display import Display
from heliostat_cli.commands.demo.private_cluster import PrivateCluster, check_launches
from heliostat_web.server import Site, serving
from heliostat_web.settings import SiteSettings
from heliostat_web.upstream import Target

CONFIG = Path(__file__).with_name("ui_cluster.yaml")
PROGRAM = Path(__file__).with_name("ui_jobs.py")
REFRESH_S = 1.0
RAY_SETTINGS = {
    # Ray would start a Python process for each CPU of each new node.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # If the demo is killed, its head ends at once, and the workers when they give up on the head.
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",
}


class Job(NamedTuple):
    kind: str
    team: str
    first_s: float
    """When it first starts. One at a time is easier on a small machine."""
    pause_s: float | None = None
    """Before it runs again. Above the idle timeout, so that its nodes go. None runs it once."""


JOBS = (
    Job("notebook", "research", 0),
    Job("chat-api", "product", 2),
    Job("clean-logs", "data", 6, pause_s=30),
    Job("train-ranker", "research", 12, pause_s=25),
    Job("build-index", "product", 30, pause_s=65),
)


def run_ui_demo() -> None:
    display = Display()
    cluster = PrivateCluster(CONFIG, display, RAY_SETTINGS)
    with display:
        asyncio.run(cluster.run(lambda: _story(cluster, display)))


async def _story(cluster: PrivateCluster, display: Display) -> None:
    read_token = secrets.token_hex(16)
    async with (
        cluster.services(read_token) as (peer, address),
        contextlib.AsyncExitStack() as stack,
    ):
        site = await _serve_site(stack, Target(address, Security(read_token)))
        display.show_text(
            "\nThree teams' jobs now come and go. Their work only sleeps, and the GPUs and prices "
            "are made up.\n"
            f"\nOpen this link, which signs you in:\n\n  {site.link}\n"
            "\nThe command line can read the same cluster:\n\n"
            f"  HELIOSTAT_TOKEN={read_token} heliostat status --address {address}\n"
            "\nCtrl-C ends it all.\n"
        )
        env = {"HELIOSTAT_ADDRESS": address, "HELIOSTAT_TOKEN": cluster.token or ""}
        work = [_follow(peer, display), *(_repeat(cluster, job, env) for job in JOBS)]
        # A task group would wrap the error that is to be shown.
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _serve_site(stack: contextlib.AsyncExitStack, target: Target) -> Site:
    usual = SiteSettings(cookie_key=secrets.token_hex(32))
    try:
        return await stack.enter_async_context(serving(target, usual))
    except RefusedError:
        return await stack.enter_async_context(
            serving(target, replace(usual, listen="127.0.0.1:0"))
        )


async def _follow(peer: Peer, display: Display) -> None:
    while True:
        status = await queries.status(peer)
        display.show_status(status)
        check_launches(status)
        await asyncio.sleep(REFRESH_S)


async def _repeat(cluster: PrivateCluster, job: Job, env: Mapping[str, str]) -> None:
    await asyncio.sleep(job.first_s)
    if job.pause_s is None:
        await cluster.run_program(PROGRAM, job.kind, job.kind, job.team, env=env)
        return
    for number in itertools.count(1):
        await cluster.run_program(PROGRAM, job.kind, f"{job.kind}-{number}", job.team, env=env)
        await asyncio.sleep(job.pause_s)
