"""How a cluster or a command reaches a hub."""

from dataclasses import dataclass
from pathlib import Path

from heliostat.rpc.auth import Security, read_token
from heliostat.rpc.channel import Peer

DEFAULT_HUB_ADDRESS = "127.0.0.1:7464"


@dataclass(frozen=True, slots=True)
class HubConnection:
    address: str
    token_file: Path | None = None
    ca_file: Path | None = None
    plaintext: bool = False

    def peer(self) -> Peer:
        """Raises `InvalidInputError` if the address, the token or the CA cannot be used."""
        token = read_token(self.token_file) if self.token_file else None
        return Peer("the hub", self.address, Security(token, is_default=token is None))
