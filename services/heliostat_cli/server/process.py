"""The life of a server process: logs, traces, services, and a clean end on a signal."""

import asyncio
import os
import signal
from pathlib import Path

import structlog

from heliostat.errors import HeliostatError
from heliostat.observability import tracing
from heliostat.observability.logs import LogOptions, configure_logging
from heliostat.rpc.security import Security
from heliostat_cli.assembly import assemble
from heliostat_cli.server import tuning
from heliostat_cli.server.options import ProcessOptions
from heliostat_cli.settings import Settings

log = structlog.get_logger()


def run_until_signalled(options: ProcessOptions, settings: Settings) -> None:
    tuning.share_one_heap()
    logs = _log_options(options)
    configure_logging(logs)
    alone = len(settings.services) == 1
    try:
        security = options.security(to_serve=True)
        with tracing.exporting(f"heliostat-{settings.services[0]}" if alone else "heliostat"):
            asyncio.run(_serve(settings, security))
    except HeliostatError as error:
        # It also goes to standard error, which may be all that anyone reads.
        if logs.file is not None:
            log.error("cannot_start", error=str(error))
        raise
    except Exception as error:
        log.exception("crashed")
        raise HeliostatError(f"stopped by an internal error: {error!r}") from error


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    # Under `nohup` a hang-up stays ignored.
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _serve(settings: Settings, security: Security) -> None:
    stop = stop_on_signals()
    async with assemble(settings, security) as (host, services):
        tuning.settle()
        log.info("starting", pid=os.getpid(), gcs_address=settings.gcs_address)
        await host.serve(services, stop)


def _log_options(options: ProcessOptions) -> LogOptions:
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
