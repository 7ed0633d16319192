"""One listening gRPC port, with its limits on connections."""

import resource
import socket
from collections.abc import Sequence

import grpc

from heliostat.errors import RefusedError
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Tls
from heliostat.rpc.channel import MAX_MESSAGE_BYTES

MAX_CONNECTIONS = 2_000
MAX_HEALTH_CONNECTIONS = 128
MAX_CALLS_PER_CONNECTION = 256
# A connection is closed if it sends nothing at first, or later makes no call, for this long.
HANDSHAKE_TIMEOUT_S = 5
IDLE_TIMEOUT_S = 20

_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second Heliostat on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
    ("grpc.server_handshake_timeout_ms", HANDSHAKE_TIMEOUT_S * 1000),
    # With this on, gRPC takes in megabytes of a request before we decide whether to read it.
    ("grpc.http2.bdp_probe", 0),
    # Our clients ping to find a dead connection. By default gRPC would hang up on them for it.
    ("grpc.http2.max_ping_strikes", 0),
    # A watcher whose machine has died gives its place back.
    ("grpc.keepalive_time_ms", 60_000),
)


class Listener:
    def __init__(
        self,
        listen: Address,
        tls: Tls | None,
        interceptors: Sequence[grpc.aio.ServerInterceptor],
        *,
        max_connections: int,
        max_request_bytes: int,
        idle_timeout_s: int | None = IDLE_TIMEOUT_S,
    ) -> None:
        # Callers never get the open files that the journal and our own connections need.
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        options = [
            *_OPTIONS,
            ("grpc.max_allowed_incoming_connections", min(max_connections, open_files // 2)),
            ("grpc.max_receive_message_length", max_request_bytes),
        ]
        if idle_timeout_s is not None:
            options.append(("grpc.max_connection_idle_ms", idle_timeout_s * 1000))
        self.server = grpc.aio.server(interceptors=interceptors, options=options)
        self.address = Address(listen.host, self._bind(listen, tls))

    def _bind(self, listen: Address, tls: Tls | None) -> int:
        # gRPC does not say why it cannot bind, so ask the system first.
        bound_socket(listen).close()
        try:
            if tls is None:
                return self.server.add_insecure_port(str(listen))
            return self.server.add_secure_port(str(listen), tls.server_credentials())
        except RuntimeError as error:
            raise RefusedError(f"cannot listen on {listen}: {error}") from error


def bound_socket(listen: Address) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(*listen, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise RefusedError(f"cannot listen on {listen}: {cause}") from error
