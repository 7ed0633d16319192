"""Asks the supervised process whether its loops still turn.

It asks on a port that serves only health, so callers that fill the API's port cause no restart.
"""

import os
import socket

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address, address_of
from heliostat_server.sidecar.pod import LOOPBACK

TIMEOUT_S = 5.0
_VARIABLE = "HELIOSTAT_HEALTH_LISTEN"


class Liveness:
    def __init__(self) -> None:
        """Unless the environment names a port for the child, this picks one and names it there."""
        if not os.environ.get(_VARIABLE):
            # A socket that is bound but not listening keeps the port free across restarts.
            self._reserved = socket.socket()
            self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._reserved.bind((LOOPBACK, 0))
            os.environ[_VARIABLE] = str(Address(*self._reserved.getsockname()))
        host, port = address_of(os.environ[_VARIABLE], _VARIABLE)
        if not port:
            raise InvalidInputError(f"{_VARIABLE} needs a fixed port, where health can be checked")
        self._address = Address(LOOPBACK if host in ("0.0.0.0", "::") else host, port)

    def answers(self) -> bool:
        try:
            # A channel that is kept would wait ever longer to reconnect after each restart.
            with grpc.insecure_channel(str(self._address), [("grpc.enable_http_proxy", 0)]) as to:
                check = to.unary_unary(
                    "/grpc.health.v1.Health/Check",
                    HealthCheckRequest.SerializeToString,
                    HealthCheckResponse.FromString,
                )
                reply = check(HealthCheckRequest(service="liveness"), timeout=TIMEOUT_S)
        except grpc.RpcError:
            return False
        return bool(reply.status == HealthCheckResponse.SERVING)
