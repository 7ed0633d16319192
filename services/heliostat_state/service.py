"""The state service, put together."""

from collections.abc import Sequence

import grpc

from heliostat.api.ray.v1 import autoscaler_service_pb2_grpc, gcs_service_pb2_grpc
from heliostat.api.state.v1 import state_pb2_grpc
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.source import GcsSource
from heliostat_state.heartbeats.source import HeartbeatSource
from heliostat_state.ray_servicer import AutoscalerStateServicer, KeyValueServicer, NodeInfoServicer
from heliostat_state.servicer import StateServicer
from heliostat_state.source import Source


class StateService:
    """Mirrors the GCS at `gcs_address` or, with none, listens for heartbeats.

    Make it inside the event loop that will run it.
    """

    def __init__(
        self, gcs_address: str | None, heartbeat_timeout_s: float = 30.0, *, read_only: bool = False
    ) -> None:
        """With `read_only` it refuses every call that would write to the GCS."""
        self._gcs_address = gcs_address or ""
        self._source: Source = (
            HeartbeatSource(heartbeat_timeout_s)
            if gcs_address is None
            else GcsSource(GcsClient(gcs_address, read_only=read_only))
        )

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        source = self._source
        state_pb2_grpc.add_StateServiceServicer_to_server(
            StateServicer(source, self._gcs_address), server
        )
        autoscaler_service_pb2_grpc.add_AutoscalerStateServiceServicer_to_server(
            AutoscalerStateServicer(source), server
        )
        gcs_service_pb2_grpc.add_NodeInfoGcsServiceServicer_to_server(
            NodeInfoServicer(source), server
        )
        gcs_service_pb2_grpc.add_InternalKVGcsServiceServicer_to_server(
            KeyValueServicer(source), server
        )
        return (
            "heliostat.api.state.v1.StateService",
            "ray.rpc.autoscaler.AutoscalerStateService",
            "ray.rpc.NodeInfoGcsService",
            "ray.rpc.InternalKVGcsService",
        )

    async def run(self) -> None:
        await self._source.run()

    def is_healthy(self) -> bool:
        return self._source.is_healthy()

    def is_alive(self) -> bool:
        return self._source.is_alive()
