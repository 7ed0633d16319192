"""The standard health service, which callers reach without a token."""

import asyncio
from collections.abc import Container
from typing import Any

from grpc_health.v1 import health, health_pb2


class Health(health.aio.HealthServicer):
    _server_status: Container[str]

    async def Watch(self, request: Any, context: Any) -> None:
        """The library keeps every name that was ever watched, so it gets only those that exist."""
        if request.service in self._server_status:
            await super().Watch(request, context)
            return
        answer = health_pb2.HealthCheckResponse
        await context.write(answer(status=answer.SERVICE_UNKNOWN))
        await asyncio.Event().wait()
