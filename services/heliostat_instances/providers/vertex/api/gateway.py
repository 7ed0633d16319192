"""Vertex AI's persistent resources in one region.

Resources and requests are proto JSON with proto field names. Google's libraries are loaded by the
first call, in a thread.
"""

import asyncio
import importlib
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from heliostat.errors import (
    HeliostatError,
    UnauthenticatedError,
    UnsupportedError,
)
from heliostat.rpc.address import address_of
from heliostat.rpc.channel import retrying_briefly
from heliostat_instances.providers.vertex.api.failures import SIGN_IN
from heliostat_instances.providers.vertex.api.names import check_location, check_project

if TYPE_CHECKING:
    from heliostat_instances.providers.vertex.api.clients import Clients

T = TypeVar("T")

ENDPOINT_VARIABLE = "HELIOSTAT_VERTEX_ENDPOINT"
CALL_TIMEOUT_S = 30.0
CREDENTIALS_TIMEOUT_S = 60.0


class OperationStatus(NamedTuple):
    done: bool
    progress: str
    error: HeliostatError | None


class Gateway:
    """Reads are retried briefly. A write is sent once, since Vertex AI has no request ids."""

    def __init__(self, location: str) -> None:
        check_location(location)
        default = f"{location}-aiplatform.googleapis.com:443"
        self.address = address_of(os.environ.get(ENDPOINT_VARIABLE) or default, ENDPOINT_VARIABLE)
        self._clients: Clients | None = None
        self._connecting = asyncio.Lock()
        self._numbers: dict[str, str] = {}

    async def get(self, name: str) -> dict[str, Any]:
        return await self._read(lambda clients: clients.get(name))

    async def list(self, parent: str, size: int, token: str) -> tuple[list[dict[str, Any]], str]:
        """One page, and the token of the next."""
        return await self._read(lambda clients: clients.list(parent, size, token))

    async def create(self, request: Mapping[str, Any]) -> str:
        """Returns the operation's name, as do `update` and `delete`."""
        return await (await self._connected()).create(request)

    async def update(self, request: Mapping[str, Any]) -> str:
        return await (await self._connected()).update(request)

    async def delete(self, name: str) -> str:
        return await (await self._connected()).delete(name)

    async def poll(self, operation_name: str) -> OperationStatus:
        """Raises `NotFoundError` if Vertex AI has forgotten the operation."""
        return OperationStatus(*await self._read(lambda clients: clients.poll(operation_name)))

    async def project_number(self, project: str) -> str:
        check_project(project)
        if project.isdigit():
            return project
        if project not in self._numbers:
            self._numbers[project] = await self._read(lambda each: each.project_number(project))
        return self._numbers[project]

    async def close(self) -> None:
        clients, self._clients = self._clients, None
        if clients is not None:
            await clients.close()

    async def _read(self, call: "Callable[[Clients], Awaitable[T]]") -> T:
        clients = await self._connected()

        async def attempt() -> T:
            return await call(clients)

        return await retrying_briefly(CALL_TIMEOUT_S / 2)(attempt)

    async def _connected(self) -> "Clients":
        async with self._connecting:
            if self._clients is None:
                await asyncio.to_thread(_load_google)
                from heliostat_instances.providers.vertex.api.clients import (
                    Clients,
                    find_credentials,
                )

                local = self.address.is_loopback
                credentials = None if local else await _in_time(find_credentials)
                self._clients = Clients(self.address, credentials, CALL_TIMEOUT_S)
            return self._clients


def _load_google() -> None:
    try:
        importlib.import_module("heliostat_instances.providers.vertex.api.clients")
    except ImportError as error:
        raise UnsupportedError(
            f"Vertex AI needs Google's client ({error}): install the `vertex` extra, "
            "heliostat[vertex]"
        ) from error


async def _in_time(find_credentials: Callable[[], object]) -> object:
    try:
        return await asyncio.wait_for(asyncio.to_thread(find_credentials), CREDENTIALS_TIMEOUT_S)
    except TimeoutError:
        raise UnauthenticatedError(
            f"no credentials for Vertex AI were found in {CREDENTIALS_TIMEOUT_S:g} s: {SIGN_IN}"
        ) from None
