"""The public keys with which the API server signs service account tokens.

They let no one in: only a TokenReview does. They tell a forged token from a real one without
asking the API server, so that forgeries cannot use up the reviews that real senders need.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable

import jwt
import structlog

from heliostat.errors import HeliostatError
from heliostat.kubernetes.service_account import ServiceAccountToken

log = structlog.get_logger()

FETCH_INTERVAL_S = 30.0


class SigningKeys:
    def __init__(self, fetch: Callable[[], Awaitable[bytes]]) -> None:
        """`fetch` returns the API server's JSON Web Key Set."""
        self._fetch = fetch
        self._keys: dict[str, jwt.PyJWK] = {}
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
        if (key := self._keys.get(token.key_id)) is None:
            return None
        return key.Algorithm.verify(token.signed, key.key, token.signature)

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
            await asyncio.wait([self._fetching])

    async def _refresh(self) -> None:
        try:
            published = jwt.PyJWKSet.from_json((await self._fetch()).decode())
            self._keys = {each.key_id: each for each in published.keys if each.key_id}
        except (HeliostatError, jwt.PyJWTError, ValueError) as error:
            if not self._has_warned:
                log.warning("cannot_read_signing_keys", detail=str(error))
            self._has_warned = True
        finally:
            self._next_fetch_s = asyncio.get_running_loop().time() + FETCH_INTERVAL_S
