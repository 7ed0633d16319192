"""Asks the state service what holds the cluster's nodes."""

from collections.abc import Iterable

from heliostat.api.state.v1 import holders_pb2, state_pb2_grpc
from heliostat.model.holders import HolderList
from heliostat.rpc.channel import Peer
from heliostat.wire.holders import read_holder_list


async def list_holders(
    state: Peer, *, node_ids: Iterable[str] = (), name: str = "", left_over: bool = False
) -> HolderList:
    """It raises `RefusedError` if the state service has no GCS."""
    request = holders_pb2.ListHoldersRequest(node_ids=node_ids, name=name, left_over=left_over)
    method = state_pb2_grpc.StateServiceStub(state.channel).ListHolders
    return read_holder_list(await state.call(method, request))
