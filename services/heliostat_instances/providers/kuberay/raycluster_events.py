"""Writes an Event on the RayCluster."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import lightkube
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Event

from heliostat.kubernetes.client import FIELD_MANAGER, translated
from heliostat_instances.providers.protocol import Notice

_MAX_MESSAGE_CHARS = 1000


async def write_event(
    client: lightkube.AsyncClient, cluster: Mapping[str, Any], notice: Notice
) -> None:
    name, namespace, uid = (cluster["metadata"][key] for key in ("name", "namespace", "uid"))
    now = datetime.now(UTC).replace(microsecond=0)
    event = Event(
        metadata=ObjectMeta(generateName=f"{name}-", namespace=namespace),
        involvedObject=ObjectReference(
            apiVersion="ray.io/v1", kind="RayCluster", name=name, namespace=namespace, uid=uid
        ),
        source=EventSource(component=FIELD_MANAGER),
        type="Warning" if notice.is_warning else "Normal",
        reason=notice.reason,
        message=notice.message[:_MAX_MESSAGE_CHARS],
        count=1,
        firstTimestamp=now,
        lastTimestamp=now,
    )
    with translated(f"create an Event on RayCluster {namespace}/{name}"):
        await client.create(event)
