"""`host:port` addresses."""

import ipaddress
import re
from typing import NamedTuple, Self

from heliostat.errors import InvalidInputError

# `run` and `serve autoscaler` share a port, so that clients find either without being told.
DEFAULT_ADDRESS = "127.0.0.1:7460"
TELEMETRY_ADDRESS = "127.0.0.1:7463"
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""Where to reach a server on this machine that listens on every address."""
# Dots part labels of up to 63 characters. Python's resolver raises on any other name.
_HOST = re.compile(r"(?=.{1,254}$)([\w:%-]{1,63}(\.|$))+", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        name = host[1:-1] if bracketed else host
        well_formed = _HOST.fullmatch(name) and (bracketed or ":" not in name)
        if not (well_formed and port.isascii() and port.isdigit() and len(port) <= 5):
            raise InvalidInputError(
                f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:6379 or [::1]:6379"
            )
        if int(port) > 65535:
            raise InvalidInputError(f"{text!r} is not an address: a port is at most 65535")
        return cls(name, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def canonical(self) -> Self:
        """One spelling for an address, as far as that is known without looking names up."""
        host = self.host.lower()
        return self._replace(host="127.0.0.1" if host == "localhost" else host)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def address_of(text: str, flag: str) -> Address:
    """Parses the value of a flag or a variable, which an error names."""
    try:
        return Address.parse(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{flag}: {error}") from None
