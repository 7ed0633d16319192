"""Who asked for something, for the record."""

import getpass
import os
import socket
import urllib.parse
from typing import Any

import grpc

from heliostat.errors import InvalidInputError

MAX_NAME_CHARS = 200


def own_name() -> str:
    """Such as `alice@laptop`."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has no name.
        user = f"uid-{os.getuid()}"
    return f"{user}@{socket.gethostname()}".encode(errors="replace").decode()[:MAX_NAME_CHARS]


def describe_caller(name: str, context: "grpc.aio.ServicerContext[Any, Any]") -> str:
    """The name that a caller gave, which proves nothing, and what the connection shows."""
    if len(name) > MAX_NAME_CHARS:
        raise InvalidInputError(f"requested_by can have at most {MAX_NAME_CHARS} characters")
    # gRPC writes a peer as `ipv4:10.0.0.5:41234` or `ipv6:%5B::1%5D:41234`.
    host = urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    identity = next(iter(context.peer_identities() or ()), b"").decode(errors="replace")
    certificate = f", certificate {identity[:MAX_NAME_CHARS]}" if identity else ""
    return f"{name or 'a caller'} (from {host}{certificate})"
