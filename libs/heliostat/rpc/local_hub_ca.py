"""Where the same user's clients find the CA of a hub on this machine, with no flag.

A hub's state folder can be anywhere, so the hub leaves a copy of its CA's certificate beside the
default token, named for its port.
"""

import contextlib
import os
import tempfile
from pathlib import Path

from heliostat.rpc.address import Address
from heliostat.rpc.default_token import token_path


def publish(port: int, pem: bytes) -> None:
    path = _path(port)
    if not path.is_absolute():
        raise OSError("this user has no home folder")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        try:
            file.write(pem)
            file.flush()
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def withdraw(port: int) -> None:
    with contextlib.suppress(OSError):
        _path(port).unlink()


def find(address: Address) -> Path | None:
    """None for another machine, and for a file that another user could have written."""
    path = _path(address.port)
    with contextlib.suppress(OSError):
        status = path.stat()
        if address.is_loopback and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            return path
    return None


def _path(port: int) -> Path:
    return token_path().with_name(f"hub-{port}-ca.crt")
