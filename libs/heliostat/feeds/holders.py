"""Asks the state service what holds the cluster's nodes."""

from collections import defaultdict
from collections.abc import Iterable

from heliostat.api.state.v1 import holders_pb2, state_pb2_grpc
from heliostat.model.holders import HolderList, Owner, OwnerUsage, UsageByNode
from heliostat.model.resources import to_fixed, to_shape
from heliostat.pacing import Pacer
from heliostat.rpc.channel import Peer
from heliostat.wire.holders import read_holder_list


async def list_holders(
    state: Peer, *, node_ids: Iterable[str] = (), name: str = "", left_over: bool = False
) -> HolderList:
    """It raises `RefusedError` if the state service has no GCS."""
    request = holders_pb2.ListHoldersRequest(node_ids=node_ids, name=name, left_over=left_over)
    method = state_pb2_grpc.StateServiceStub(state.channel).ListHolders
    return read_holder_list(await state.call(method, request))


class UsageFeed:
    """Who holds how much of each node."""

    def __init__(self, state: Peer) -> None:
        self.usage: UsageByNode = {}
        self.warnings: list[str] = []
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._version = ""

    async def refresh(self, team_key: str) -> None:
        request = holders_pb2.GetUsageByOwnerRequest(team_key=team_key, known_version=self._version)
        answer = await self._peer.call(self._stub.GetUsageByOwner, request)
        self.warnings = list(answer.warnings)
        if answer.version != self._version:
            self.usage = await _read_usage(answer)
            self._version = answer.version

    def forget(self) -> None:
        if self._version:
            self.usage, self.warnings, self._version = {}, [], ""


async def _read_usage(answer: holders_pb2.GetUsageByOwnerResponse) -> UsageByNode:
    owners = [Owner(each.job, each.team, each.app) for each in answer.owners]
    by_node: defaultdict[str, list[OwnerUsage]] = defaultdict(list)
    # Many nodes hold the same, and then share one value.
    known: dict[OwnerUsage, OwnerUsage] = {}
    async for each in Pacer(unhurried=True).each(answer.usage):
        reserved, tasks = (to_shape(to_fixed(x, "usage")) for x in (each.reserved, each.tasks))
        parents = to_fixed({"CPU": each.parent_task_cpus}, "usage").get("CPU", 0)
        usage = OwnerUsage(owners[each.owner], reserved, tasks, parents)
        by_node[each.node_id].append(known.setdefault(usage, usage))
    return {node_id: tuple(found) for node_id, found in by_node.items()}
