"""Calls built from the descriptors that a GCS gives, for what differs between Ray's releases."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, json_format, message_factory
from google.protobuf.message import DecodeError, Message
from grpc_reflection.v1alpha import reflection_pb2

from heliostat_state.gcs.client import GcsClient


class UnknownFormError(Exception):
    """This version of Ray does not describe the call as we expect."""


async def services_with(client: GcsClient, method: str) -> dict[str, Any]:
    """The descriptor of `method`, by the name of each service that has it."""
    # The method streams both ways. One question and one answer are a unary call on the wire.
    call = client.channel.unary_unary(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    request = f"ray.rpc.{method}Request"
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=request)
    answer: reflection_pb2.ServerReflectionResponse = await client.send(call, question)
    encoded = answer.file_descriptor_response.file_descriptor_proto
    try:
        files = [descriptor_pb2.FileDescriptorProto.FromString(each) for each in encoded]
        # In a pool of their own, where they cannot clash with a Ray in this process.
        messages: dict[str, type[Message]] = message_factory.GetMessages(files)
        services = messages[request].DESCRIPTOR.file.services_by_name
    except (DecodeError, KeyError, TypeError) as error:
        raise UnknownFormError(f"its descriptors cannot be used: {error!r}") from None
    return {
        name: services[name].methods_by_name[method]
        for name in services
        if method in services[name].methods_by_name
    }


async def call_described(client: GcsClient, method: Any, content: Mapping[str, Any]) -> Any:
    """`content` is the request in protobuf's JSON form."""
    request_type = message_factory.GetMessageClass(method.input_type)
    reply_type = message_factory.GetMessageClass(method.output_type)
    try:
        request = json_format.ParseDict(dict(content), request_type())
    except json_format.ParseError as error:
        raise UnknownFormError(str(error)) from None
    call = client.channel.unary_unary(
        f"/{method.containing_service.full_name}/{method.name}",
        request_type.SerializeToString,
        reply_type.FromString,
    )
    return await client.send(call, request)


async def node_records(client: GcsClient, content: Mapping[str, Any]) -> Sequence[Any]:
    """The GCS's `GcsNodeInfo` records, for dead nodes too. Empty if it has no such call."""
    method = (await services_with(client, "GetAllNodeInfo")).get("NodeInfoGcsService")
    return (await call_described(client, method, content)).node_info_list if method else ()
