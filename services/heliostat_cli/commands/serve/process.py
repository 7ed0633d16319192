"""The life of a server process: logs, traces, services, and a clean end on a signal."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import structlog

from heliostat.errors import HeliostatError
from heliostat.observability import out_of_memory, tracing
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.address import Address, address_of
from heliostat.rpc.auth import Security
from heliostat_cli.commands.serve.options import LoggingOptions, ProcessOptions
from heliostat_cli.server_tokens import with_server_tokens
from heliostat_cli.signals import stop_on_signals
from heliostat_server import memory_limit, tuning
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from heliostat_server.state_folder.follower import FolderFollower

log = structlog.get_logger()


def run_until_signalled(options: ProcessOptions, settings: Settings) -> None:
    alone = len(settings.services) == 1
    with server_process(options, f"heliostat-{settings.services[0]}" if alone else "heliostat"):
        security, token_from = with_server_tokens(
            options.security(to_serve=True), options.token_file, options.read_token_file
        )
        health = (
            address_of(options.health_listen, "--health-listen") if options.health_listen else None
        )
        asyncio.run(_serve(settings, security, health, token_from))


@contextlib.contextmanager
def server_process(options: LoggingOptions, name: str) -> Iterator[None]:
    """Sets up logs, limits and traces under that name, and logs why the server failed."""
    tuning.share_one_heap()
    tuning.allow_many_files()
    logs = _log_options(options)
    configure_logging(logs)
    memory_limit.apply()
    try:
        with tracing.exporting(name):
            yield
    except HeliostatError as error:
        out_of_memory.check()
        # It also goes to standard error, which may be all that anyone reads.
        if logs.file is not None:
            log.error("cannot_start", error=str(error))
        raise
    except Exception as error:
        log.exception("crashed")
        raise HeliostatError(f"stopped by an internal error: {error!r}") from error


async def _serve(
    settings: Settings, security: Security, health: Address | None, token_from: str | None
) -> None:
    """The services start again, in another state folder, when their cluster is replaced."""
    signalled, stop = stop_on_signals(), asyncio.Event()
    follower = FolderFollower(settings, on_move=stop.set)
    waiting = asyncio.create_task(signalled.wait())
    waiting.add_done_callback(lambda _: stop.set())
    while not signalled.is_set():
        stop.clear()
        async with assemble(settings, security, health, follower, signalled) as (host, services):
            tuning.settle()
            folder = follower.folder and str(follower.folder)
            log.info(
                "starting",
                pid=os.getpid(),
                gcs_address=settings.gcs_address,
                state_folder=folder,
                token_from=token_from,
            )
            await host.serve(services, stop)


def _log_options(options: LoggingOptions) -> LogOptions:
    to_file = options.logs_dir and options.logging_filename
    return LogOptions(
        level=options.logging_level,
        format=options.logging_format,
        file=Path(options.logs_dir, options.logging_filename) if to_file else None,
        rotate_bytes=options.logging_rotate_bytes,
        rotate_backups=options.logging_rotate_backup_count,
        stdout_file=Path(options.stdout_filepath) if options.stdout_filepath else None,
        stderr_file=Path(options.stderr_filepath) if options.stderr_filepath else None,
    )
