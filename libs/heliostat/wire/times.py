"""Seconds as protobuf's `Timestamp` and `Duration`."""

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from heliostat.errors import InvalidInputError

_YEAR_10000_S = 253_402_300_800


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


def checked_seconds(moment: Timestamp, where: str) -> float:
    """For a time that a caller gave. `where` names it in the error."""
    if not (0 <= moment.seconds < _YEAR_10000_S and 0 <= moment.nanos < 10**9):
        raise InvalidInputError(f"{where} must be a time from 1970 to 9999")
    return seconds(moment)
