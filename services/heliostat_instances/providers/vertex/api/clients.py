"""Google's generated clients, in JSON data and our errors. Importing this takes seconds."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, TypeVar

import google.auth
import grpc
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import GoogleAuthError
from google.cloud import aiplatform_v1beta1 as aiplatform
from google.cloud import resourcemanager_v3 as resourcemanager
from google.protobuf import json_format

from heliostat.errors import HeliostatError, InvalidInputError, UnauthenticatedError
from heliostat.rpc.address import Address
from heliostat_instances.providers.vertex.api.failures import SIGN_IN, call_error, status_error

T = TypeVar("T")

# A call that has heard nothing for this long pings, so a connection that has died is replaced.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
)
_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
_RESOURCE_MANAGER = Address("cloudresourcemanager.googleapis.com", 443)
_WITH_PROGRESS = (
    aiplatform.CreatePersistentResourceOperationMetadata,
    aiplatform.UpdatePersistentResourceOperationMetadata,
)


def find_credentials() -> object:
    """It blocks: it reads files, and may run `gcloud` or ask a metadata server."""
    try:
        credentials, _ = google.auth.default(scopes=_SCOPES)
    except GoogleAuthError as error:
        raise UnauthenticatedError(f"no credentials for Vertex AI ({error}): {SIGN_IN}") from error
    return credentials


class Clients:
    """Each call is sent once. Without credentials, all go to `address` in the clear."""

    def __init__(self, address: Address, credentials: object | None, timeout_s: float) -> None:
        self._options = {"retry": None, "timeout": timeout_s}
        self._vertex = _client(
            aiplatform.PersistentResourceServiceAsyncClient, address, credentials
        )
        self._projects = _client(
            resourcemanager.ProjectsAsyncClient,
            address if credentials is None else _RESOURCE_MANAGER,
            credentials,
        )

    async def get(self, name: str) -> dict[str, Any]:
        call = self._vertex.get_persistent_resource(name=name, **self._options)
        return _as_data(await _answer(call))

    async def list(self, parent: str, size: int, token: str) -> tuple[list[dict[str, Any]], str]:
        request = {"parent": parent, "page_size": size, "page_token": token}
        page = await _answer(self._vertex.list_persistent_resources(request, **self._options))
        return [_as_data(each) for each in page.persistent_resources], page.next_page_token

    async def create(self, request: Mapping[str, Any]) -> str:
        message = _as_message(request, aiplatform.CreatePersistentResourceRequest, lenient=False)
        return await _begun(self._vertex.create_persistent_resource(message, **self._options))

    async def update(self, request: Mapping[str, Any]) -> str:
        # The mask names what counts, so the rest may lose what this client has no field for.
        message = _as_message(request, aiplatform.UpdatePersistentResourceRequest, lenient=True)
        return await _begun(self._vertex.update_persistent_resource(message, **self._options))

    async def delete(self, name: str) -> str:
        return await _begun(self._vertex.delete_persistent_resource(name=name, **self._options))

    async def poll(self, name: str) -> tuple[bool, str, HeliostatError | None]:
        operation = await _answer(self._vertex.get_operation({"name": name}, **self._options))
        progress = ""
        for kind in _WITH_PROGRESS:
            if operation.metadata.Unpack(metadata := kind.pb()()):
                progress = metadata.progress_message
        if operation.HasField("error"):
            return True, progress, status_error(operation.error.code, operation.error.message)
        return operation.done, progress, None

    async def project_number(self, project: str) -> str:
        call = self._projects.get_project(name=f"projects/{project}", **self._options)
        found = await _answer(call, f"Resource Manager, asked for the number of {project}")
        return str(found.name).removeprefix("projects/")

    async def close(self) -> None:
        await self._vertex.transport.close()
        await self._projects.transport.close()


def _client(kind: Any, address: Address, credentials: object | None) -> Any:
    transport = kind.get_transport_class("grpc_asyncio")

    def open_channel(host: str, *, options: Sequence[tuple[str, int]], **rest: Any) -> Any:
        return transport.create_channel(host, options=[*options, *KEEPALIVE], **rest)

    if credentials is not None:
        return kind(
            transport=transport(host=str(address), credentials=credentials, channel=open_channel)
        )
    # Given only an address, the transport would speak TLS and look for credentials.
    channel = grpc.aio.insecure_channel(str(address), [("grpc.enable_http_proxy", 0), *KEEPALIVE])
    return kind(transport=transport(channel=channel))


async def _answer(call: Awaitable[T], service: str = "Vertex AI") -> T:
    try:
        return await call
    except GoogleAPICallError as error:
        raise call_error(service, error.grpc_status_code, error.message) from error


async def _begun(call: Awaitable[Any]) -> str:
    future = await _answer(call)
    if future.operation.done:
        # `poll` reports a failure. Left unread here, asyncio would log it too.
        await future.exception()
    return str(future.operation.name)


def _as_data(resource: Any) -> dict[str, Any]:
    """An enum value that the client does not know stays a number."""
    message = type(resource).pb(resource)
    if message.HasField("error"):
        # They can be of any type, and one that is not loaded has no JSON form.
        message.error.ClearField("details")
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _as_message(request: Mapping[str, Any], kind: Any, *, lenient: bool) -> Any:
    try:
        message = json_format.ParseDict(dict(request), kind.pb()(), ignore_unknown_fields=lenient)
    except json_format.ParseError as error:
        raise InvalidInputError(
            f"Google's client cannot express the request; upgrade google-cloud-aiplatform: {error}"
        ) from error
    return kind.wrap(message)
