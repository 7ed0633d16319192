"""Whether a node autoscaler is adding a host for an unschedulable pod. Only Events say so.

A shortage is not taken as certain for a pod with a batch scheduler, such as Volcano, since that pod
may only be waiting its turn.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import lightkube
from lightkube.resources.core_v1 import Event

from heliostat.kubernetes.client import translated
from heliostat.model.provider import WaitReason
from heliostat_instances.providers.kuberay.optional_read import OptionalRead
from heliostat_instances.providers.kuberay.pod_informer import PAGE_SIZE
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS

READ_EVERY_S = 15.0

_CLUSTER_AUTOSCALER, _KARPENTER = "cluster-autoscaler", "karpenter"
_NO_INSTANCE = "InsufficientCapacityError"
# By the reason of the event: who writes it, and whether a host is coming.
_REASONS = {
    "TriggeredScaleUp": (_CLUSTER_AUTOSCALER, WaitReason.PROVISIONING),
    "NotTriggerScaleUp": (_CLUSTER_AUTOSCALER, WaitReason.NO_CAPACITY),
    "FailedScaleUp": (_CLUSTER_AUTOSCALER, WaitReason.NO_CAPACITY),
    "Nominated": (_KARPENTER, WaitReason.PROVISIONING),
    "FailedScheduling": (_KARPENTER, WaitReason.NO_CAPACITY),
    _NO_INSTANCE: (_KARPENTER, WaitReason.NO_CAPACITY),
}
_NODE_CLAIM = re.compile(r"nodeclaim/([\w.-]+)")

Verdict = tuple[WaitReason, str]
"""With the node autoscaler's own words."""


class ProvisioningEvents:
    def __init__(self, client: lightkube.AsyncClient, namespace: str) -> None:
        self.by_pod: Mapping[str, Verdict] = {}
        self._client = client
        self._namespace = namespace
        self._on_pods = OptionalRead[list[Event]]([])
        self._on_node_claims = OptionalRead[list[Event]]([])

    async def refresh(self) -> None:
        before = self._on_pods.value
        read = partial(self._list, self._namespace, "Pod", _REASONS)
        await self._on_pods.refresh(read, READ_EVERY_S)
        if self._on_pods.value is before:
            return
        if any(each.reason == "Nominated" for each in self._on_pods.value):
            # A NodeClaim has no namespace, so Kubernetes keeps its events in `default`.
            read = partial(self._list, "default", "NodeClaim", [_NO_INSTANCE])
            await self._on_node_claims.refresh(read, 0)
        self.by_pod = verdicts([*self._on_pods.value, *self._on_node_claims.value])

    async def _list(self, namespace: str, kind: str, reasons: Iterable[str]) -> list[Event]:
        found: list[Event] = []
        for reason in reasons:
            fields = {"reason": reason, "involvedObject.kind": kind}
            if reason == "FailedScheduling":
                # The scheduler has an event of this name too, for every pod that has to wait.
                fields["source"] = _KARPENTER
            with translated("list events"):
                listing = self._client.list(
                    Event, namespace=namespace, fields=dict(fields), chunk_size=PAGE_SIZE
                )
                found += [event async for event in listing]
        return found


def verdicts(events: Iterable[Event]) -> dict[str, Verdict]:
    """By pod. A cluster may have both node autoscalers, and one that adds a host is enough."""
    latest: defaultdict[str, dict[str, Verdict]] = defaultdict(dict)
    claims: dict[str, str] = {}
    for event in sorted(events, key=_order):
        writer, hindrance = _REASONS[event.reason or ""]
        name, message = event.involvedObject.name or "", event.message or ""
        pods = [name]
        if event.involvedObject.kind == "NodeClaim":
            pods = [pod for pod, claim in claims.items() if claim == name]
        elif event.reason == "Nominated":
            claims[name] = found[1] if (found := _NODE_CLAIM.search(message)) else ""
        for pod in pods:
            latest[pod][writer] = hindrance, f"{event.reason}: {message}"[:MAX_DETAIL_CHARS]
    return {pod: min(by_writer.values()) for pod, by_writer in latest.items()}


def _order(event: Event) -> tuple[float, WaitReason]:
    """Times are whole seconds. Within one, the failure is of the attempt before it."""
    repeated = event.series.lastObservedTime if event.series else None
    when = repeated or event.lastTimestamp or event.eventTime or event.metadata.creationTimestamp
    return when.timestamp() if when else 0, _REASONS[event.reason or ""][1]
