"""How the GCS is guarded, which decides who may read from Heliostat without its token."""

import asyncio
import contextlib
import math
import time
from collections import deque

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.rpc.channel import Peer
from heliostat.rpc.permissions import carries

_REUSE_S = 1.0
_TIMEOUT_S = 2.0


class GcsAccess:
    """During an outage the last answers hold, since status and metrics matter most then."""

    def __init__(self, state: Peer) -> None:
        self._state = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._lock = asyncio.Lock()
        self._last = state_pb2.GetGcsAccessResponse()
        self._asked_s = -math.inf
        self._taken: deque[str] = deque(maxlen=16)

    async def is_open(self) -> bool:
        return (await self._current()).is_open

    async def wants_token(self) -> bool:
        return (await self._current()).wants_token

    async def takes(self, token: str) -> bool:
        """The GCS decides, since with Kubernetes authentication it takes many tokens."""
        try:
            is_taken = (await self._ask(token)).takes_token
        except HeliostatError:
            return any(carries(f"Bearer {token}", each) for each in self._taken)
        with contextlib.suppress(ValueError):
            self._taken.remove(token)
        if is_taken:
            self._taken.append(token)
        return is_taken

    async def _current(self) -> state_pb2.GetGcsAccessResponse:
        async with self._lock:
            if time.monotonic() - self._asked_s > _REUSE_S:
                with contextlib.suppress(HeliostatError):
                    self._last = await self._ask("")
                self._asked_s = time.monotonic()
        return self._last

    async def _ask(self, token: str) -> state_pb2.GetGcsAccessResponse:
        request = state_pb2.GetGcsAccessRequest(token=token)
        return await self._state.call(self._stub.GetGcsAccess, request, timeout_s=_TIMEOUT_S)
