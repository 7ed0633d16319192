"""The calls that the command line makes to a running Heliostat."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.rpc.address import Address
from heliostat.rpc.peer import Peer
from heliostat.rpc.security import Security

AnswerT = TypeVar("AnswerT")


def ask(
    address: Address, security: Security, query: Callable[[Peer], Awaitable[AnswerT]]
) -> AnswerT:
    async def connected() -> AnswerT:
        async with Peer("Heliostat's autoscaler", str(address), security) as peer:
            return await query(peer)

    return asyncio.run(connected())


async def status(peer: Peer) -> autoscaler_pb2.Status:
    method = AutoscalerServiceStub(peer.channel).GetStatus
    return (await peer.call_idempotent(method, autoscaler_pb2.GetStatusRequest())).status
