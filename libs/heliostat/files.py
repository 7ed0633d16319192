"""Whole files: read up to a limit, as editors and shells save them, and replaced in one step."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from heliostat.errors import InvalidInputError


def read_bytes(path: Path, max_bytes: int, what: str = "") -> bytes:
    """Never reads past the limit, since the path may be a pipe or a device with no end."""
    source = f"the {what} {path}" if what else str(path)
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"cannot read {source}: {error.strerror}") from error
    check_size(len(raw), source, max_bytes)
    return raw


def replace_file(path: Path, content: bytes) -> None:
    """For a file with one writer, whose crash then leaves the old content or the new."""
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """A private file that gets this name only once it is complete and on the disk."""
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f".{path.name}.", suffix=".partial", delete=False
    ) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def open_private_log(path: Path) -> IO[bytes]:
    """For a child process's output, which can hold secrets. Only the file's owner can read it."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    # The file may be older, and some file systems have no modes.
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, 0o600)
    return os.fdopen(descriptor, "a+b", buffering=0)


def check_size(size: int, source: str, max_bytes: int) -> None:
    if size > max_bytes:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
        raise InvalidInputError(f"{source} is larger than the limit of {limit}")


def text_of(raw: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, as `json.loads` does when it is given bytes."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"{source}, line {line}: not UTF-8; save the file as UTF-8"
        ) from error
