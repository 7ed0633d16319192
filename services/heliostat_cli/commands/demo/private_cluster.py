"""What both demos run on: a private Ray cluster, the four services and Ray programs."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.config.loading import load_config
from heliostat.errors import HeliostatError
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat_cli.commands.demo.display import Display
from heliostat_cli.signals import stop_on_signals
from heliostat_instances.providers.process.head import LocalHead
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings

MAX_FAILED_LAUNCHES = 3


class PrivateCluster:
    def __init__(
        self, config: Path, display: Display, env: Mapping[str, str] | None = None
    ) -> None:
        self._config, self._display = config, display
        self._head = LocalHead(env=env)
        # The services run in this process, and so find the head's token and switches here.
        os.environ.clear()
        os.environ.update(self._head.env)
        self.token = self._head.token

    async def run(self, story: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """Returns False if a signal ended the story. However it ends, the cluster is taken down."""
        interrupted = stop_on_signals()
        async with self._ray():
            telling = asyncio.create_task(story())
            interruption = asyncio.create_task(interrupted.wait())
            try:
                await asyncio.wait([telling, interruption], return_when=asyncio.FIRST_COMPLETED)
            finally:
                telling.cancel()
                interruption.cancel()
                await asyncio.wait([telling, interruption])
            if interrupted.is_set():
                self._display.say("demo", "Interrupted; ending every process")
                return False
            telling.result()
        return True

    @contextlib.asynccontextmanager
    async def _ray(self) -> AsyncIterator[None]:
        # Imported only now that `LocalHead` has said what to do if the `ray` extra is missing.
        from heliostat_instances.providers.process.provider import ProcessProvider

        head = self._head
        self._display.say("demo", "Starting a private Ray head with no CPUs of its own")
        await asyncio.to_thread(head.start)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(head.stop)
            configure_logging(LogOptions(file=head.folder / "heliostat.log"))
            name = load_config(self._config).spec.name
            workers = ProcessProvider(name, head.address, head.folder / "state" / "nodes")
            stack.push_async_callback(workers.close)
            stack.push_async_callback(workers.remove_all)
            yield

    @contextlib.asynccontextmanager
    async def services(self, read_token: str | None = None) -> AsyncIterator[tuple[Peer, str]]:
        """Yields a connection to them, and the address at which other callers reach them."""
        head, stop = self._head, asyncio.Event()
        settings = Settings(
            "127.0.0.1:0",
            gcs_address=head.address,
            config=self._config,
            state_dir=head.folder / "state",
        )
        security = Security(self.token, read_token=read_token)
        async with assemble(settings, security) as (host, services):
            peer = host.own_peer()
            serving = asyncio.create_task(host.serve(services, stop))
            self._display.say("demo", "Starting Heliostat's four services")
            try:
                await peer.channel.channel_ready()
                yield peer, str(host.address)
            finally:
                stop.set()
                await asyncio.wait([serving])

    async def run_program(
        self,
        program: Path,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """`env` adds to its variables. It is killed if this is cancelled."""
        with tempfile.TemporaryFile(dir=self._head.folder) as errors:
            # `-P` keeps this folder's modules off its path. Its own session keeps Ctrl-C from it.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", str(program), *arguments),
                env={**os.environ, **(env or {})},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
            try:
                assert process.stdout is not None
                async for raw in process.stdout:
                    on_line(raw.decode(errors="replace").rstrip())
                if await process.wait():
                    errors.seek(0)
                    last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise HeliostatError(f"the demo's Ray program failed: {last}")
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()


def check_launches(status: Status) -> None:
    for backoff in status.backoffs:
        if backoff.attempts >= MAX_FAILED_LAUNCHES:
            raise HeliostatError(f"nodes of type {backoff.node_type} fail: {backoff.message}")
