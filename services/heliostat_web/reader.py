"""The gRPC calls of one request to the site, which carry that reader's token and no other."""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import grpc

from heliostat.errors import LimitExceededError
from heliostat.rpc.channel import Peer, RequestT, ResponseT
from heliostat.rpc.concurrency import MAX_QUERIES

TIMEOUT_S = 20.0
# At once, with one token. Beyond its own limit, a server refuses every caller.
MAX_CALLS = MAX_QUERIES * 3 // 4
_TURNS = WeakValueDictionary[str | None, asyncio.Semaphore]()


@dataclass(frozen=True, slots=True)
class Reader:
    peer: Peer
    """It has no token of its own."""
    is_hub: bool
    token: str | None = field(repr=False)
    name: str = ""
    """Who a single-sign-on proxy says that this is."""
    can_sign_out: bool = False

    async def call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[RequestT, ResponseT]", request: RequestT
    ) -> ResponseT:
        """Calls once, since a page that fails asks again by itself."""
        metadata = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        turns = _TURNS.setdefault(self.token, asyncio.Semaphore(MAX_CALLS))
        try:
            async with asyncio.timeout(TIMEOUT_S):
                await turns.acquire()
        except TimeoutError:
            raise LimitExceededError("too many pages are waiting for the server") from None
        try:
            return await self.peer.call(method, request, timeout_s=TIMEOUT_S, metadata=metadata)
        finally:
            turns.release()
