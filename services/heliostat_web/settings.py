"""How the site is served. It is checked when it is made."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address, address_of

MIN_SECRET_CHARS = 16


@dataclass(frozen=True)
class SiteSettings:
    listen: str = "127.0.0.1:7470"
    plaintext: bool = False
    """Consent to plain HTTP on an address other than loopback."""
    allowed_hosts: Sequence[str] = ()
    proxy_secret: str | None = field(default=None, repr=False)
    cookie_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not (self.address.is_loopback or self.plaintext):
            raise InvalidInputError(
                f"listening on {self.address} needs --plaintext, since the site speaks plain HTTP "
                "and readers' tokens would travel unencrypted; put a proxy with TLS in front of it"
            )
        for host in self.allowed_hosts:
            try:
                Address.parse(f"{host}:80")
            except InvalidInputError:
                raise InvalidInputError(
                    "--allow-host takes a name such as heliostat.example.com, with no scheme, "
                    f"port or wildcard, not {host!r}"
                ) from None
        secrets = {"--proxy-secret-file": self.proxy_secret, "--cookie-key-file": self.cookie_key}
        for flag, secret in secrets.items():
            if secret is not None and len(secret) < MIN_SECRET_CHARS:
                raise InvalidInputError(
                    f"{flag} must hold at least {MIN_SECRET_CHARS} characters; make it with "
                    "`openssl rand -hex 32`"
                )

    @property
    def address(self) -> Address:
        return address_of(self.listen, "--listen")
