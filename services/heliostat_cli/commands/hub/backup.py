"""The files of `heliostat hub backup` and `heliostat hub restore`."""

import asyncio
import contextlib
import io
import signal
import sys
import time
from pathlib import Path
from typing import IO, cast

from rich import filesize

from heliostat.api.hub.v1 import hub_pb2, hub_pb2_grpc
from heliostat.errors import InvalidInputError, RefusedError
from heliostat.files import whole_file
from heliostat.rpc.hub_connection import HubConnection

BACKUP_TIMEOUT_S = 6 * 3600.0


def save_backup(hub: HubConnection, file: Path) -> None:
    _tidy_up_on_sigterm()
    to_output = str(file) == "-"
    if to_output and sys.stdout.isatty():
        raise InvalidInputError(
            "a backup is binary, and a terminal would change it; redirect it to a file, and use "
            "`kubectl exec` without -t"
        )
    if not to_output and file.exists() and not file.is_file():
        raise InvalidInputError(f"{file} is not a regular file; use `-` for standard output")
    name = "standard output" if to_output else str(file)
    try:
        with contextlib.nullcontext(sys.stdout.buffer) if to_output else whole_file(file) as out:
            size = asyncio.run(_download(hub, out))
            out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RefusedError(f"cannot write to {name}: {error.strerror}") from error
    print(
        f"Wrote {filesize.decimal(size)} from the hub at {hub.address} to {name}.", file=sys.stderr
    )


async def _download(hub: HubConnection, out: IO[bytes]) -> int:
    size = 0
    async with hub.peer() as peer:
        method = hub_pb2_grpc.HubServiceStub(peer.channel).Backup
        async for part in peer.stream(method, hub_pb2.BackupRequest(), timeout_s=BACKUP_TIMEOUT_S):
            size += await asyncio.to_thread(out.write, part.data)
    return size


def stage_backup(file: Path, folder: Path) -> None:
    from heliostat_telemetry.hub.restore import STAGED_NAME, stage

    _tidy_up_on_sigterm()
    if str(file) == "-":
        if sys.stdin.isatty():
            raise InvalidInputError(
                "standard input is a terminal; redirect the backup to it, and use `kubectl exec` "
                "with -i and without -t"
            )
        contents = stage(cast("io.BufferedReader", sys.stdin.buffer), "standard input", folder)
    else:
        try:
            source = file.open("rb")
        except OSError as error:
            raise InvalidInputError(f"cannot read {file}: {error.strerror}") from error
        with source:
            contents = stage(source, str(file), folder)
    clusters = "1 cluster" if contents.clusters == 1 else f"{contents.clusters:,} clusters"
    if contents.last_report_s is not None:
        clusters += time.strftime(
            ", with reports up to %Y-%m-%d %H:%M UTC", time.gmtime(contents.last_report_s)
        )
    print(f"The backup is sound. It has {clusters}.")
    print(f"Restart the hub to restore it. To call that off, delete {folder / STAGED_NAME}.")


def _tidy_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
