"""Publishes lines on Ray's log channel, from which every driver prints them.

The channel's number, its message's field and the service differ between releases, and a GCS can
abort on a channel that the service does not carry. So no number is kept here: each call is built
from the descriptors that the GCS gives by reflection just before it.
"""

import json
import re
from collections.abc import Sequence

from heliostat.errors import RefusedError, UnavailableError
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.reflection import UnknownFormError, call_described, services_with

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
    batch = {"ip": head_ip, "pid": "autoscaler", "lines": [as_event(line) for line in lines]}
    content = {"pub_messages": [{"channel_type": "RAY_LOG_CHANNEL", "log_batch_message": batch}]}
    try:
        methods = await services_with(client, "GcsPublish")
        if (publishers := tuple(sorted(methods))) not in _LOG_SERVICES:
            raise UnknownFormError(f"it publishes through {', '.join(publishers) or 'no service'}")
        reply = await call_described(client, methods[_LOG_SERVICES[publishers]], content)
    except UnknownFormError as error:
        raise RefusedError(
            f"this version of Ray takes log lines in a way that Heliostat does not know ({error}); "
            "upgrade Heliostat"
        ) from None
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
