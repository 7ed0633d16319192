"""The public keys with which the API server signs service account tokens.

They let no one in: only a TokenReview does. They tell a forged token from a real one without
asking the API server, so that forgeries cannot use up the reviews that real senders need.
"""

import asyncio
import base64
import contextlib
import math
from collections.abc import Awaitable, Callable

import msgspec
import structlog
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils

from heliostat.errors import HeliostatError
from heliostat.kubernetes.service_account import ServiceAccountToken

log = structlog.get_logger()

FETCH_INTERVAL_S = 30.0

_Key = rsa.RSAPublicKey | ec.EllipticCurvePublicKey
_CURVES = {"P-256": ec.SECP256R1(), "P-384": ec.SECP384R1(), "P-521": ec.SECP521R1()}
_HASHES = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}


class _JsonWebKey(msgspec.Struct):
    kid: str = ""
    n: str = ""
    e: str = ""
    crv: str = ""
    x: str = ""
    y: str = ""


class _KeySet(msgspec.Struct):
    keys: list[_JsonWebKey]


class SigningKeys:
    def __init__(self, fetch: Callable[[], Awaitable[bytes]]) -> None:
        """`fetch` returns the API server's JSON Web Key Set."""
        self._fetch = fetch
        self._keys: dict[str, _Key] = {}
        self._fetching: asyncio.Task[None] | None = None
        self._next_fetch_s = -math.inf
        self._has_warned = False

    async def is_genuine(self, token: ServiceAccountToken) -> bool | None:
        """None if the token names a key that the API server has not published."""
        if token.key_id not in self._keys:
            if asyncio.get_running_loop().time() >= self._next_fetch_s:
                self._next_fetch_s = math.inf
                self._fetching = asyncio.create_task(self._refresh())
            if self._fetching:
                await asyncio.shield(self._fetching)
        key = self._keys.get(token.key_id)
        return None if key is None else _has_signed(key, token)

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])

    async def _refresh(self) -> None:
        try:
            published = msgspec.json.decode(await self._fetch(), type=_KeySet).keys
            self._keys = {
                each.kid: key for each in published if each.kid and (key := _public_key(each))
            }
        except (HeliostatError, msgspec.DecodeError) as error:
            if not self._has_warned:
                log.warning("cannot_read_signing_keys", detail=str(error))
            self._has_warned = True
        finally:
            self._next_fetch_s = asyncio.get_running_loop().time() + FETCH_INTERVAL_S


def _public_key(key: _JsonWebKey) -> _Key | None:
    with contextlib.suppress(ValueError, KeyError):
        if key.n:
            return rsa.RSAPublicNumbers(_number(key.e), _number(key.n)).public_key()
        point = _number(key.x), _number(key.y)
        return ec.EllipticCurvePublicNumbers(*point, _CURVES[key.crv]).public_key()
    return None


def _number(text: str) -> int:
    return int.from_bytes(base64.urlsafe_b64decode(text + "=="))


def _has_signed(key: _Key, token: ServiceAccountToken) -> bool:
    """Kubernetes chooses the algorithm by the key: RS256, ES256, ES384 or ES512."""
    signature = token.signature
    try:
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(signature, token.signed, padding.PKCS1v15(), hashes.SHA256())
        else:
            half = math.ceil(key.key_size / 8)
            r, s = int.from_bytes(signature[:half]), int.from_bytes(signature[half:])
            algorithm = ec.ECDSA(_HASHES[key.key_size])
            key.verify(utils.encode_dss_signature(r, s), token.signed, algorithm)
    except InvalidSignature:
        return False
    return True
