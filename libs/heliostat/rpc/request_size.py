"""A request from its bytes, measured before it is parsed.

Two bytes on the wire can be an empty message that takes over a hundred in memory, so a limit on
size alone would not bound what parsing costs.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message

from heliostat.errors import InvalidInputError, LimitExceededError

# The state of 10,000 nodes has under 10 MiB.
MAX_REQUEST_BYTES = 32 * 2**20
MAX_REQUEST_FIELDS = 1_000_000

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


async def parse_request(raw: bytes, parse: Callable[[bytes], Message]) -> Message:
    try:
        # No field has fewer than two bytes, so nearly every request is spared the count.
        if len(raw) > 2 * MAX_REQUEST_FIELDS:
            await asyncio.to_thread(check_fields, raw, parse(b"").DESCRIPTOR, MAX_REQUEST_FIELDS)
        return parse(raw)
    except (DecodeError, IndexError):
        name = parse(b"").DESCRIPTOR.full_name
        raise InvalidInputError(f"the request is not a {name} in protobuf's binary form") from None


def check_fields(raw: bytes, descriptor: Any, most: int) -> None:
    """Raises `DecodeError` or `IndexError` if the bytes are not a message."""
    waiting, count = [(0, len(raw), descriptor)], 0
    while waiting:
        at, end, kind = waiting.pop()
        fields = kind.fields_by_number
        while at < end:
            if (count := count + 1) > most:
                raise LimitExceededError(f"the request has more than the limit of {most:,} fields")
            tag, at = _varint(raw, at)
            if tag & 7 == _VARINT:
                _, at = _varint(raw, at)
            elif tag & 7 == _DELIMITED:
                size, start = _varint(raw, at)
                at = start + size
                field = fields.get(tag >> 3) if size else None
                inner = field and field.message_type
                # An entry of a map counts as one, unless its value has fields of its own.
                if inner and not (inner.GetOptions().map_entry and _is_flat(inner)):
                    waiting.append((start, at, inner))
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)


def _is_flat(entry: Any) -> bool:
    return entry.fields[1].message_type is None


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    if raw[at] < 0x80:
        return raw[at], at + 1
    value = 0
    for index in range(10):
        value |= (raw[at + index] & 0x7F) << 7 * index
        if raw[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
