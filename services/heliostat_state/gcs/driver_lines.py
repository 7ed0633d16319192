"""Publishes lines on Ray's log channel, from which every driver prints them.

The channel's number, its message's field and the service differ between releases, and a GCS can
abort on a channel that the service does not carry. So no number is kept here: each call is built
from the descriptors that the GCS gives by reflection just before it.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, json_format, message_factory
from google.protobuf.message import DecodeError, Message
from grpc_reflection.v1alpha import reflection_pb2

from heliostat.errors import RefusedError, UnavailableError
from heliostat_state.gcs.client import GcsClient

_METHOD = "GcsPublish"
_REQUEST = "ray.rpc.GcsPublishRequest"
# By the services that can publish, the one that carries logs. Descriptors do not tell that.
_LOG_SERVICES = {
    ("InternalPubSubGcsService",): "InternalPubSubGcsService",
    ("ControlPlanePubSubGcsService", "ObservabilityPubSubService"): "ObservabilityPubSubService",
}
_V1_MARK = ":event_summary:"
# A driver cuts a line at the first two, and takes one with the third for a progress bar.
_MARKS = re.compile(r"(?<=:event)_(?=summary:)|(?<=:info)_(?=message:)|(?<=__ray_tqdm)_")


async def publish_lines(client: GcsClient, lines: Sequence[str], head_ip: str) -> None:
    """A driver names the IP in its prefix unless it is its own, as with Ray's autoscaler."""
    service, method = _log_method(await _descriptors(client))
    batch = {"ip": head_ip, "pid": "autoscaler", "lines": [as_event(line) for line in lines]}
    content = {"pub_messages": [{"channel_type": "RAY_LOG_CHANNEL", "log_batch_message": batch}]}
    request_type = message_factory.GetMessageClass(method.input_type)
    reply_type = message_factory.GetMessageClass(method.output_type)
    try:
        request = json_format.ParseDict(content, request_type())
    except json_format.ParseError as error:
        raise _unknown_form(str(error)) from None
    call = client.channel.unary_unary(
        f"/{service}/{_METHOD}", request_type.SerializeToString, reply_type.FromString
    )
    reply: Any = await client.send(call, request)
    if reply.status.code:
        raise UnavailableError(f"the GCS did not publish the lines: {reply.status.message}")


def as_event(line: str) -> str:
    """One form for both kinds of driver, since each keeps the kind that it first found.

    With Ray's v2 flag a driver prints the message of a JSON event. Without it, it prints what
    follows the first mark, up to the next.
    """
    shown = (char if char.isprintable() else repr(char).strip("'") for char in line)
    text = _MARKS.sub("-", "".join(shown))
    # The space keeps the end of the text from forming a mark with ours.
    event = {"message": text, "severity": "INFO", "label": f"{_V1_MARK}{text} {_V1_MARK}"}
    return json.dumps(event, ensure_ascii=False)


async def _descriptors(client: GcsClient) -> Iterable[bytes]:
    # The method streams both ways. One question and one answer are a unary call on the wire.
    call = client.channel.unary_unary(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=_REQUEST)
    answer: reflection_pb2.ServerReflectionResponse = await client.send(call, question)
    return answer.file_descriptor_response.file_descriptor_proto


def _log_method(encoded: Iterable[bytes]) -> tuple[str, Any]:
    """The full name of the service that carries logs, and the descriptor of its method."""
    try:
        files = [descriptor_pb2.FileDescriptorProto.FromString(each) for each in encoded]
        # In a pool of their own, where they cannot clash with a Ray in this process.
        messages: dict[str, type[Message]] = message_factory.GetMessages(files)
        services = messages[_REQUEST].DESCRIPTOR.file.services_by_name
    except (DecodeError, KeyError, TypeError) as error:
        raise _unknown_form(f"its descriptors cannot be used: {error!r}") from None
    publishers = tuple(
        sorted(name for name in services if _METHOD in services[name].methods_by_name)
    )
    if publishers not in _LOG_SERVICES:
        raise _unknown_form(f"it publishes through {', '.join(publishers) or 'no service'}")
    service = services[_LOG_SERVICES[publishers]]
    return service.full_name, service.methods_by_name[_METHOD]


def _unknown_form(cause: str) -> RefusedError:
    return RefusedError(
        f"this version of Ray takes log lines in a way that Heliostat does not know ({cause}); "
        "upgrade Heliostat"
    )
