"""A drain as a message. Whoever asks Ray for a drain chooses its words and its deadline freely."""

from heliostat.api.state.v1 import drains_pb2

MAX_MESSAGE_CHARS = 500
# A later time stands for "never", and may not fit a timestamp.
_NEVER_MS = 2**32 * 1000


def node_drain(
    node_id: bytes, message: str = "", *, deadline_ms: int = 0, end_ms: int = 0
) -> drains_pb2.NodeDrain:
    drain = drains_pb2.NodeDrain(node_id=node_id.hex(), message=message[:MAX_MESSAGE_CHARS])
    if 0 < deadline_ms < _NEVER_MS:
        drain.deadline_time.FromMilliseconds(deadline_ms)
    if 0 < end_ms < _NEVER_MS:
        drain.end_time.FromMilliseconds(end_ms)
    return drain
