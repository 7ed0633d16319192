"""The checks of a public client's arguments."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from google.protobuf.timestamp_pb2 import Timestamp

from heliostat.errors import InvalidInputError
from heliostat.wire.times import timestamp

DEFAULT_TIMEOUT_S = 30.0
_MAX_TIMEOUT_S = 86_400


def check_timeout(timeout_s: float) -> None:
    if not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise InvalidInputError("timeout_s must be above zero and at most a day")


@contextlib.contextmanager
def sendable_arguments() -> Iterator[None]:
    """Protobuf refuses some values itself, such as a huge number or text that is not Unicode."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f"an argument cannot be sent: {error}") from None


def moment(time: datetime | None, name: str) -> Timestamp | None:
    if time is not None and time.utcoffset() is None:
        raise InvalidInputError(f"{name} needs a time zone, as in datetime.now(UTC)")
    return None if time is None else timestamp(time.timestamp())
