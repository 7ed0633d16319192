"""The gRPC calls of one request to the site, which carry that reader's token and no other."""

from dataclasses import dataclass, field

import grpc

from heliostat.rpc.channel import Peer, RequestT, ResponseT

TIMEOUT_S = 20.0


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
        return await self.peer.call(method, request, timeout_s=TIMEOUT_S, metadata=metadata)
