"""Asks the GCS for the deadlines of draining nodes, and for why dead ones died."""

import asyncio
from collections.abc import Collection
from typing import cast

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.state.v1 import drains_pb2
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.poller import Poller
from heliostat_state.node_drain import node_drain


class DrainReader:
    def __init__(self, client: GcsClient, poller: Poller) -> None:
        self._client, self._poller = client, poller
        self._deaths: dict[str, drains_pb2.NodeDrain] = {}
        self._reading_deaths = asyncio.Lock()

    async def read(self, node_ids: Collection[str]) -> drains_pb2.ListDrainsResponse:
        nodes = filter(None, map(self._poller.mirror.node, node_ids))
        statuses = {each.node_id.hex(): each.status for each in nodes}
        answer = drains_pb2.ListDrainsResponse()
        if draining := {key for key, status in statuses.items() if status == ray_pb.DRAINING}:
            answer.drains.extend(x for x in await self._read_deadlines() if x.node_id in draining)
        if dead := [key for key, status in statuses.items() if status == ray_pb.DEAD]:
            async with self._reading_deaths:
                # The reply lists every node, and a death never changes, so it is remembered.
                if not all(key in self._deaths for key in dead):
                    self._deaths = await self._read_deaths()
            answer.drains.extend(self._deaths[key] for key in dead if key in self._deaths)
        return answer

    async def _read_deadlines(self) -> list[drains_pb2.NodeDrain]:
        # Neither method is in a stub, since our own server would then have to answer it too.
        method = self._client.channel.unary_unary(
            "/ray.rpc.NodeResourceInfoGcsService/GetDrainingNodes",
            request_serializer=gcs_pb2.GetDrainingNodesRequest.SerializeToString,
            response_deserializer=gcs_pb2.GetDrainingNodesReply.FromString,
        )
        request = gcs_pb2.GetDrainingNodesRequest()
        reply: gcs_pb2.GetDrainingNodesReply = await self._client.send(method, request)
        self._client.check(reply.status)
        return [
            node_drain(each.node_id, deadline_ms=each.draining_deadline_timestamp_ms)
            for each in reply.draining_nodes
        ]

    async def _read_deaths(self) -> dict[str, drains_pb2.NodeDrain]:
        method = self._client.channel.unary_unary(
            "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
            request_serializer=gcs_pb2.GetAllNodeInfoRequest.SerializeToString,
            response_deserializer=gcs_pb2.GetAllNodeInfoReply.FromString,
        )
        request = gcs_pb2.GetAllNodeInfoRequest()
        reply: gcs_pb2.GetAllNodeInfoReply = await self._client.send(method, request)
        self._client.check(reply.status)
        deaths = {}
        for each in reply.node_info_list:
            if each.state == gcs_pb2.GcsNodeInfo.DEAD:
                info = each.death_info
                death = node_drain(each.node_id, info.reason_message, end_ms=each.end_time_ms)
                # Our numbers are Ray's. One that a later Ray adds is left out.
                cause = cast("drains_pb2.DeathCause.ValueType", info.reason)
                if cause in drains_pb2.DeathCause.values():
                    death.death_cause = cause
                deaths[death.node_id] = death
        return deaths
