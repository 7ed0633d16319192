"""Seconds as protobuf's `Timestamp` and `Duration`."""

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp


def timestamp(time_s: float | None) -> Timestamp | None:
    if time_s is None:
        return None
    whole, micros = divmod(round(time_s * 1e6), 10**6)
    return Timestamp(seconds=whole, nanos=micros * 1000)


def duration(length_s: float | None) -> Duration | None:
    if length_s is None:
        return None
    message = Duration()
    message.FromMicroseconds(round(length_s * 1e6))
    return message


def seconds(message: Timestamp | Duration) -> float:
    return message.seconds + message.nanos / 1e9
