"""Reads the annotation `ray.io/ippr`, which says how far each group's pods may grow in place."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.fields import MAX_NODE_TYPES, ConfigSection, Name
from heliostat.config.kuberay.kueue import ELASTIC_JOB, QUEUE_LABEL
from heliostat.config.kuberay.manifest import kind_of
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.ray_differences import RAY_FAILS
from heliostat.config.kuberay.schema import RAY_CONTAINER, Int32, Text
from heliostat.config.parsing.document import Document, FieldError, did_you_mean, shown
from heliostat.model.resize import ResizeLimits, growth
from heliostat.model.resources import MAX_AMOUNT, UNIT, describe, to_shape
from heliostat.model.spec import NodeType

ANNOTATION = "ray.io/ippr"
RESIZABLE = {"CPU": "cpu", "memory": "memory"}
"""From Ray's name of each resource that can be resized to Kubernetes' name."""


class _Annotation(ConfigSection):
    groups: Annotated[dict[Name, Any], Field(max_length=MAX_NODE_TYPES)]


class _Limits(ConfigSection):
    max_cpu: Text = Field(alias="max-cpu")
    max_memory: Text = Field(alias="max-memory")
    timeout_s: Int32 = Field(alias="resize-timeout", gt=0)


def with_resize_limits(
    document: Document, groups: Mapping[str, Document], node_types: Mapping[str, NodeType]
) -> tuple[dict[str, NodeType], list[Diagnostic]]:
    """A fault in one group's entry leaves that group's pods at their size, and scaling goes on."""
    annotation, result = document.part("metadata", "annotations", ANNOTATION), dict(node_types)
    if annotation.data in (None, ""):
        return result, []
    try:
        entries = _entries(annotation, kind_of(document))
    except FieldError as error:
        cause = f"{error.cause}; no pod is resized in place"
        return result, [Diagnostic.at(error.at, DiagnosticCode.RESIZE_OFF, cause)]
    notes = []
    for name, entry in entries.items():
        try:
            if name not in groups:
                raise entry.error(f"the cluster has no such group{did_you_mean(name, groups)}")
            if name in node_types:
                _check_not_queued(document, groups[name])
                _check_group(groups[name])
                result[name] = replace(node_types[name], resize=_limits(entry, node_types[name]))
                notes += _without_requests(groups[name], name)
        except FieldError as error:
            cause = f"{error.cause}; no pod of {name!r} is resized in place"
            notes.append(Diagnostic.at(error.at, DiagnosticCode.RESIZE_OFF, cause, name))
    return result, notes


def _entries(annotation: Document, kind: str) -> dict[str, Document]:
    if kind == "RayCronJob":
        raise annotation.error("the operator does not copy this annotation to the job's clusters")
    if not isinstance(annotation.data, str):
        raise annotation.error(f"must be JSON in a string, not {shown(annotation.data)}")
    try:
        parsed = replace(annotation, data=json.loads(annotation.data))
    except (ValueError, RecursionError) as error:
        raise annotation.error(f"is not JSON: {error}") from None
    return {name: parsed.part("groups", name) for name in parsed.validate(_Annotation).groups}


def _limits(entry: Document, node_type: NodeType) -> ResizeLimits:
    given = entry.validate(_Limits)
    largest = {
        "CPU": _units(entry.part("max-cpu"), given.max_cpu, 1000),
        "memory": _units(entry.part("max-memory"), given.max_memory, 1),
    }
    if not growth(node_type.resources, largest):
        size = describe(to_shape({name: node_type.resources.get(name, 0) for name in RESIZABLE}))
        raise entry.error(
            f"neither max-cpu nor max-memory is above the {size} that a pod starts with"
        )
    return ResizeLimits(largest, float(given.timeout_s))


def _units(at: Document, text: str, steps: int) -> int:
    """Kubernetes counts in thousandths of a CPU and in whole bytes."""
    quantity = parse_quantity(text)
    if quantity is None or not 0 < quantity <= MAX_AMOUNT:
        raise at.error(f"must be a quantity above 0, such as 4, 1500m or 8Gi, not {shown(text)}")
    return math.ceil(quantity * steps) * UNIT // steps


def _check_not_queued(document: Document, group: Document) -> None:
    if (label := group.part("template", "metadata", "labels", QUEUE_LABEL)).data:
        raise label.error("Kueue would delete a pod whose size has changed, with its work")
    uncounted = "Kueue counts the template's size, so a larger pod would pass its quota"
    if (label := document.part("metadata", "labels", QUEUE_LABEL)).data:
        raise label.error(uncounted)
    gates = group.part("template", "spec", "schedulingGates")
    if any(each.part("name").data == ELASTIC_JOB for each in gates.entries()):
        raise gates.error(uncounted)


def _check_group(group: Document) -> None:
    """These are the conditions of Ray's autoscaler, except that a limit can stand for a request."""
    for section, keys in (
        ("rayStartParams", ("num-cpus", "memory")),
        ("resources", ("cpu", "memory")),
    ):
        for key in group.part(section).data or ():
            if key.lower() in keys:
                cause = f"this fixes the node's size, which {ANNOTATION} needs to follow the pod's"
                raise group.part(section).error(cause, key)
    resources = group.part(*RAY_CONTAINER, "resources")
    for key in RESIZABLE.values():
        if not any(resources.part(each, key).data for each in ("requests", "limits")):
            raise resources.error(
                f"{ANNOTATION} needs a {key} request, from which the pod can grow"
            )
    for policy in group.part(*RAY_CONTAINER, "resizePolicy").entries():
        if policy.part("restartPolicy").data not in (None, "NotRequired"):
            raise policy.error(
                "must be NotRequired, or a resize would restart Ray", "restartPolicy"
            )


def _without_requests(group: Document, name: str) -> list[Diagnostic]:
    requests = group.part(*RAY_CONTAINER, "resources", "requests")
    if all(requests.part(key).data for key in RESIZABLE.values()):
        return []
    cause = f"{RAY_FAILS}: with {ANNOTATION}, it needs both cpu and memory here"
    return [Diagnostic.at(requests, DiagnosticCode.RAY_FAILS, cause, name)]
