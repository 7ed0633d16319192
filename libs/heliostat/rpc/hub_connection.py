"""How a cluster or a command reaches a hub."""

import base64
import contextlib
import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

import grpc

from heliostat.errors import InvalidInputError, UnauthenticatedError
from heliostat.kubernetes.service_account import ServiceAccountToken
from heliostat.rpc import local_hub_ca
from heliostat.rpc.address import Address, address_of
from heliostat.rpc.auth import Security, Tls, check_ca, clean_token, read_token
from heliostat.rpc.channel import DEFAULT_TIMEOUT_S, Metadata, Peer, RequestT, ResponseT
from heliostat.rpc.connection_problems import Mismatch

DEFAULT_HUB_ADDRESS = "127.0.0.1:7464"
HUB_AUDIENCE = "heliostat-hub"
PROJECTED_TOKEN = Path("/var/run/secrets/heliostat-hub/token")
TOKEN_VARIABLE = "HELIOSTAT_HUB_TOKEN"
CA_VARIABLE = "HELIOSTAT_HUB_CA"

_ADVICE = {
    Mismatch.WANTS_TLS: "leave out --hub-plaintext, unless the hub was started with --plaintext",
    Mismatch.HAS_NO_TLS: "for a hub that was started with --plaintext, give --hub-plaintext",
    Mismatch.UNKNOWN_CA: f"give the hub's CA with --hub-ca, or its PEM in {CA_VARIABLE}",
    Mismatch.WRONG_NAME: "use a name that it has, or start the hub with --tls-host NAME",
    Mismatch.EXPIRED: "renew the hub's certificate, or check this machine's clock",
    Mismatch.NOT_YET_VALID: "check the clocks here and at the hub",
}


def is_plaintext_by_variable() -> bool:
    """A value that is no clear yes leaves TLS on. It is no error, which would stop scaling."""
    given = os.environ.get("HELIOSTAT_HUB_PLAINTEXT", "").strip().lower()
    return given in ("1", "true", "t", "yes", "y", "on")


@dataclass(frozen=True, slots=True)
class HubConnection:
    address: str
    token_file: Path | None = None
    ca_file: Path | None = None
    plaintext: bool = False
    token_variable: str = TOKEN_VARIABLE
    sends_token: bool = True
    """False for a client that gives each call a token itself."""

    def peer(self) -> Peer:
        """Raises `InvalidInputError` if the address, the token or the CA cannot be used."""
        address_of(self.address, "--hub")
        return _HubPeer(self)

    def token(self) -> str | None:
        """The token as it is now. None means the default token, which is for loopback only."""
        if not self.sends_token:
            return None
        if self.token_file is None and (text := os.environ.get(self.token_variable)):
            token, source = clean_token(text, self.token_variable), self.token_variable
        elif self.token_file or os.access(PROJECTED_TOKEN, os.F_OK):
            path = self.token_file or PROJECTED_TOKEN
            token, source = read_token(path), str(path)
        else:
            return None
        claimed = ServiceAccountToken.parse(token)
        if claimed and HUB_AUDIENCE not in claimed.audiences:
            raise InvalidInputError(
                f"the service account token in {source} lacks the audience {HUB_AUDIENCE}. It is "
                "not sent, since the hub could use it elsewhere; project one with that audience"
            )
        return token

    def tls(self) -> Tls | None:
        """With the CA as it is now."""
        if self.plaintext:
            return None
        if self.ca_file is None and (text := os.environ.get(CA_VARIABLE)):
            pem = os.fsencode(text)
            # The admission policy copies it from a Secret, and cannot decode it. PEM has dashes.
            with contextlib.suppress(ValueError):
                pem = base64.b64decode(pem.strip(), validate=True)
            check_ca(pem, f"{CA_VARIABLE} (for a file, use {CA_VARIABLE}_FILE)")
            return Tls(ca=pem)
        return Tls.load(None, None, self.ca_file or local_hub_ca.find(Address.parse(self.address)))


class _HubPeer(Peer):
    """Follows its token, which a kubelet replaces, and its CA, which may appear only later."""

    # A hub has a thousand peers. None of them watches, so deadlines find a dead connection.
    keepalive = ()
    advice = _ADVICE

    def __init__(self, hub: HubConnection) -> None:
        self._hub = hub
        self._accepted_token: str | None = None
        self._is_reached = False
        token = hub.token()
        is_default = token is None and hub.sends_token
        super().__init__("the hub", hub.address, Security(token, hub.tls(), is_default=is_default))

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]",
        request: RequestT,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        metadata: Metadata = (),
    ) -> ResponseT:
        """If the hub refuses a new token, the one that it last accepted is tried.

        A pod may be deleted just after its token was replaced. Kubernetes then no longer vouches
        for either token, but the hub still remembers the old one.
        """
        once = functools.partial(super().call, method, timeout_s=timeout_s, metadata=metadata)
        await self._read_again()
        self._is_reached = False
        try:
            reply = await once(request)
        except UnauthenticatedError:
            if self._accepted_token in (None, self.security.token):
                raise
            self.security = replace(self.security, token=self._accepted_token)
            reply = await once(request)
        self._accepted_token, self._is_reached = self.security.token, True
        return reply

    async def _read_again(self) -> None:
        """What cannot be read stays as it was: a pod's volumes can go before its last report."""
        with contextlib.suppress(InvalidInputError):
            if token := self._hub.token():
                self.security = Security(token, self.security.tls)
        with contextlib.suppress(InvalidInputError):
            if not self._is_reached and (tls := self._hub.tls()) != self.security.tls:
                self.security = replace(self.security, tls=tls)
                await self.reconnect()
