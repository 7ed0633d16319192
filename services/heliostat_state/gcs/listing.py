"""Asks the GCS for one of its lists, with a bound on the reply's size, and parses it in pieces.

A GCS has no paging: a list comes whole, or cut off at a number of records. A record can be
kilobytes long, because it holds a runtime environment. So we learn how long the records are, and
set the limit by that. Parsing a long reply at once would hold the GIL, and double the memory.

A parsed record still holds its undeclared fields, and with them the user's secrets. Copy values
out of it, and do not keep it.
"""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.errors import UnavailableError
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient

# gRPC needs about three times a reply's size to receive it.
MAX_REPLY_BYTES = 48 * 2**20
FIRST_LIMIT = 1000
PIECE_BYTES = 64 * 1024

_Request = (
    gcs_pb2.GetAllActorInfoRequest
    | gcs_pb2.GetAllJobInfoRequest
    | gcs_pb2.GetAllWorkerInfoRequest
    | gcs_pb2.GetTaskEventsRequest
)
RecordT = TypeVar("RecordT")
# In all these replies, field 2 has the records. This is its tag on the wire.
_RECORDS_FIELD, _RECORD_TAG = 2, 0x12


@dataclass(frozen=True)
class ListCall(Generic[RecordT]):
    path: str
    reply_type: Any


ACTORS = ListCall[gcs_pb2.ActorTableData](
    "/ray.rpc.ActorInfoGcsService/GetAllActorInfo", gcs_pb2.GetAllActorInfoReply
)
JOBS = ListCall[gcs_pb2.JobTableData](
    "/ray.rpc.JobInfoGcsService/GetAllJobInfo", gcs_pb2.GetAllJobInfoReply
)
WORKERS = ListCall[gcs_pb2.WorkerTableData](
    "/ray.rpc.WorkerInfoGcsService/GetAllWorkerInfo", gcs_pb2.GetAllWorkerInfoReply
)
TASKS = ListCall[gcs_pb2.TaskEvents](
    "/ray.rpc.TaskInfoGcsService/GetTaskEvents", gcs_pb2.GetTaskEventsReply
)


@dataclass
class ListSize:
    """How long a list was when it was last read."""

    records: int = 0
    bytes: int = 0

    def limit_for(self, max_bytes: int) -> int:
        return max(max_bytes * self.records // self.bytes, 1) if self.records else FIRST_LIMIT


class Reply(Generic[RecordT]):
    """Its records can be read once, which frees it."""

    def __init__(self, call: ListCall[RecordT], data: bytes, pacer: Pacer) -> None:
        self.count = 0
        self.is_cut_off = False
        self.header = call.reply_type()
        """The reply without its records."""
        self._call, self._data, self._pacer = call, data, pacer
        self._cuts = [0]

    async def split(self) -> None:
        self._cuts += [each async for each in self._pacer.each(self._find_cuts())]

    def __aiter__(self) -> AsyncIterator[RecordT]:
        return self._pacer.each(self._records())

    def _records(self) -> Iterator[RecordT]:
        data, self._data = self._data, b""
        field = self.header.DESCRIPTOR.fields_by_number[_RECORDS_FIELD].name
        for start, end in pairwise(self._cuts):
            try:
                piece = self._call.reply_type.FromString(data[start:end])
            except DecodeError:
                raise _malformed(self._call) from None
            yield from getattr(piece, field)

    def _find_cuts(self) -> Iterator[int]:
        """A message that is cut between two of its fields gives two messages of the same type."""
        data, at, cut = self._data, 0, 0
        while at < len(data):
            start = at
            tag, at = _varint(data, at)
            if tag & 7 in (0, 2):
                number, at = _varint(data, at)
                at += number if tag & 7 else 0
            else:
                at += 8 if tag & 7 == 1 else 4
            if tag == _RECORD_TAG:
                self.count += 1
            else:
                self.header.MergeFromString(data[start:at])
            if at - cut >= PIECE_BYTES or at >= len(data):
                yield (cut := at)


async def read_list(
    client: GcsClient,
    call: ListCall[RecordT],
    request: _Request,
    pacer: Pacer,
    size: ListSize | None = None,
) -> Reply[RecordT]:
    """With the request's own limit, if it has one. `size` is brought up to date."""
    method: grpc.aio.UnaryUnaryMultiCallable[_Request, bytes] = client.channel.unary_unary(
        call.path, type(request).SerializeToString
    )
    data = await pacer.wait_for(client.send(method, request))
    reply = Reply(call, data, pacer)
    try:
        await reply.split()
    except (DecodeError, IndexError):
        raise _malformed(call) from None
    client.check(reply.header.status)
    reply.is_cut_off = 0 < request.limit <= reply.count
    if size is not None:
        size.records, size.bytes = reply.count, len(data)
    return reply


async def read_bounded_list(
    client: GcsClient,
    call: ListCall[RecordT],
    request: _Request,
    pacer: Pacer,
    size: ListSize,
    max_bytes: int,
) -> Reply[RecordT]:
    """A list that has grown a lot may have longer records too, so it is sampled first."""
    request.limit = min(max(2 * size.records, FIRST_LIMIT), size.limit_for(max_bytes))
    reply = await read_list(client, call, request, pacer, size)
    if reply.is_cut_off and size.limit_for(max_bytes) > 1.1 * request.limit:
        del reply
        request.limit = size.limit_for(max_bytes)
        reply = await read_list(client, call, request, pacer, size)
    return reply


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the number, and the position after it."""
    number = shift = 0
    while (byte := data[at]) & 0x80:
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1


def _malformed(call: ListCall[Any]) -> UnavailableError:
    return UnavailableError(f"the GCS's reply to {call.path.rpartition('/')[2]} is malformed")
