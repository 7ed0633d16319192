"""Whether a node autoscaler is adding a host for an unschedulable pod. Only Events say so."""

import math
import time
from collections.abc import Mapping

import lightkube
import structlog
from lightkube.resources.core_v1 import Event

from heliostat.errors import HeliostatError, RefusedError
from heliostat.kubernetes.client import translated
from heliostat.model.provider import WaitReason
from heliostat_instances.providers.kuberay.pod_informer import PAGE_SIZE
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS

log = structlog.get_logger()

READ_EVERY_S = 15.0
# The operator's default Role has no Events, but someone may add them.
ASK_AGAIN_AFTER_REFUSAL_S = 600.0

# Whether a host is coming, by the reason of the event. Karpenter's is `Nominated`.
_VERDICTS = {
    "TriggeredScaleUp": WaitReason.PROVISIONING,
    "Nominated": WaitReason.PROVISIONING,
    "NotTriggerScaleUp": WaitReason.NO_CAPACITY,
}

Verdict = tuple[WaitReason, str]
"""With the node autoscaler's own words."""


class ProvisioningEvents:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self.by_pod: Mapping[str, Verdict] = {}
        self._client = client
        self._namespace = namespace
        self._due_at = -math.inf

    async def refresh(self) -> None:
        """Scaling works without it, so a failure keeps what was last read."""
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + READ_EVERY_S
        try:
            self.by_pod = await self._read()
        except HeliostatError as error:
            log.debug("events_not_read", cause=str(error))
            if isinstance(error, RefusedError):
                self._due_at += ASK_AGAIN_AFTER_REFUSAL_S

    async def _read(self) -> dict[str, Verdict]:
        found: list[tuple[float, str, Verdict]] = []
        for reason, hindrance in _VERDICTS.items():
            with translated("list events"):
                async for event in self._client.list(
                    Event,
                    namespace=self._namespace,
                    fields={"reason": reason, "involvedObject.kind": "Pod"},
                    chunk_size=PAGE_SIZE,
                ):
                    when = event.lastTimestamp or event.metadata.creationTimestamp
                    word = f"{reason}: {event.message or ''}"[:MAX_DETAIL_CHARS]
                    found.append(
                        (
                            when.timestamp() if when else 0,
                            event.involvedObject.name or "",
                            (hindrance, word),
                        )
                    )
        return {pod: verdict for _, pod, verdict in sorted(found)}
