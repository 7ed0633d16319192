"""A pod's service account: where it is mounted, and what its tokens say of themselves."""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec

_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"


def folder() -> Path:
    return Path(os.environ.get("HELIOSTAT_SERVICE_ACCOUNT_DIR") or _FOLDER)


def is_mounted() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (folder() / "token").exists()


def namespace_of(user: str) -> str | None:
    """`vision` for `system:serviceaccount:vision:train`, and None for any other kind of user."""
    match user.split(":"):
        case ["system", "serviceaccount", namespace, name] if namespace and name:
            return namespace
    return None


class _Header(msgspec.Struct):
    kid: str = ""


class _Claims(msgspec.Struct):
    sub: str
    aud: tuple[str, ...] | str = ()
    exp: float = 0.0


@dataclass(frozen=True, slots=True)
class ServiceAccountToken:
    """A JSON Web Token that names a service account. Nothing in it has been verified."""

    namespace: str
    audiences: tuple[str, ...]
    expiry_s: float
    key_id: str
    signed: bytes = field(repr=False)
    signature: bytes = field(repr=False)

    @classmethod
    def parse(cls, token: str) -> Self | None:
        """None for any other kind of token."""
        try:
            header, payload, signature = map(_decode_part, token.split("."))
            key_id = msgspec.json.decode(header, type=_Header).kid
            claims = msgspec.json.decode(payload, type=_Claims)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        if (namespace := namespace_of(claims.sub)) is None:
            return None
        audiences = (claims.aud,) if isinstance(claims.aud, str) else claims.aud
        signed = token.rpartition(".")[0].encode()
        return cls(namespace, audiences, claims.exp, key_id, signed, signature)


def _decode_part(text: str) -> bytes:
    """Python skips stray characters, which would give one token endless spellings."""
    raw = base64.urlsafe_b64decode(text + "==")
    if base64.urlsafe_b64encode(raw).rstrip(b"=") != text.encode():
        raise ValueError
    return raw
