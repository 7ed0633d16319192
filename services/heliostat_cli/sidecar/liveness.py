"""Asks the supervised process whether its loops still turn."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.rpc.address import DEFAULT_ADDRESS, Address
from heliostat.rpc.security import Tls
from heliostat_cli.sidecar.certificates import names_in
from heliostat_cli.sidecar.pod import LOOPBACK

TIMEOUT_S = 5.0


def listen_address() -> Address:
    try:
        address = Address.parse(os.environ.get("HELIOSTAT_LISTEN") or DEFAULT_ADDRESS)
    except InvalidInputError as error:
        raise InvalidInputError(f"HELIOSTAT_LISTEN: {error}") from None
    if not address.port:
        raise InvalidInputError("HELIOSTAT_LISTEN needs a fixed port, where health can be checked")
    return address


@dataclass(frozen=True, slots=True)
class Liveness:
    address: Address
    tls_files: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> Self:
        address = listen_address()
        if address.host in ("0.0.0.0", "::"):
            address = address._replace(host=LOOPBACK)
        files = tuple(os.environ.get(f"HELIOSTAT_TLS_{part}", "") for part in ("CERT", "KEY", "CA"))
        return cls(address, files if all(files) else ())

    def answers(self) -> bool:
        request = HealthCheckRequest(service="liveness")
        try:
            # A channel that is kept would wait ever longer to reconnect after each restart.
            with self._channel() as channel:
                check = channel.unary_unary(
                    "/grpc.health.v1.Health/Check",
                    HealthCheckRequest.SerializeToString,
                    HealthCheckResponse.FromString,
                )
                reply = check(request, timeout=TIMEOUT_S)
        except (grpc.RpcError, HeliostatError):
            return False
        return bool(reply.status == HealthCheckResponse.SERVING)

    def _channel(self) -> grpc.Channel:
        options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", 0)]
        if not self.tls_files:
            return grpc.insecure_channel(str(self.address), options)
        credentials = Tls.load(*map(Path, self.tls_files)).channel_credentials()
        # The certificate need not name loopback, so expect a name that it does have.
        for name in names_in(*self.tls_files)[:1]:
            options.append(("grpc.ssl_target_name_override", name.replace("*", "any")))
        return grpc.secure_channel(str(self.address), credentials, options)
