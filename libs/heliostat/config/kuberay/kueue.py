"""Kueue's conditions for a Ray cluster that autoscales.

Kueue takes a cluster in one of two ways. With the queue's label on the RayCluster, RayJob or
RayService, it admits the whole cluster as one Workload, and its webhook checks the spec. With the
label only on pod templates, it admits each pod by itself.

None of this changes how a cluster is scaled. A cluster that exists has passed the webhook, or Kueue
does not manage its kind, so what is an error in a new manifest is a warning there.

These rules are taken from Kueue's source. Kueue's own settings cannot be seen here, so a cluster
that is queued with no label, by a default queue or `manageJobsWithoutQueueName`, is missed.
Topology annotations are not checked.
"""

import re
from collections import Counter
from collections.abc import Iterator

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.manifest import cluster_spec_of, kind_of
from heliostat.config.labels import is_dns_name
from heliostat.config.parsing.document import Document, shown

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# The name of an annotation, and of the scheduling gate that Kueue then gives the pods.
ELASTIC_JOB = "kueue.x-k8s.io/elastic-job"
# A Workload has at most 18 pod sets, and the head is one.
MAX_GROUPS = 17

_POD_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
_MAX_TIME_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
_MULTIKUEUE = "kueue.x-k8s.io/multikueue"
_POD_SET_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")

_Findings = Iterator[tuple[Document, str]]


def kueue_diagnostics(document: Document) -> Iterator[Diagnostic]:
    spec = cluster_spec_of(document)
    queue = document.part("metadata", "labels", QUEUE_LABEL)
    exists = bool(document.part("metadata", "uid").data)
    doubts = [*_misplaced(document, spec)]
    if queue.data and kind_of(document) != "RayCronJob":
        for at, cause in _refusals(document, spec, exists):
            if exists:
                effect = "if Kueue manages this cluster, it refuses changes to it, even of replicas"
                doubts.append((at, f"{cause}; {effect}"))
            else:
                message = f"{cause}; Kueue refuses the manifest as it is"
                yield Diagnostic.at(at, DiagnosticCode.KUEUE_REJECTS, message)
        doubts += _about_one_workload(document, spec, exists)
    elif queued := [each for each in _groups(spec) if _pod_label(each, QUEUE_LABEL).data]:
        doubts += _about_pod_groups(queued)
        yield _pods_are_queued(spec, queued)
    yield from (Diagnostic.at(at, DiagnosticCode.KUEUE, cause) for at, cause in doubts)


def _refusals(document: Document, spec: Document, exists: bool) -> _Findings:
    """What the webhook checks, on creation and again on every update."""
    labels, kind = document.part("metadata", "labels"), kind_of(document)
    if not is_dns_name(str((queue := labels.part(QUEUE_LABEL)).data)):
        rule = "lower-case letters, digits, '-' and '.'"
        yield queue, f"a queue's name must be {rule}, not {shown(queue.data)}"
    seconds = labels.part(_MAX_TIME_LABEL)
    if seconds.data is not None and not re.fullmatch(r"\+?0*[1-9][0-9]*", str(seconds.data)):
        yield seconds, f"must be a whole number of seconds above 0, not {shown(seconds.data)}"
    annotation, workers = _elastic_annotation(document), spec.part("workerGroupSpecs")
    if _autoscales(spec) and not _is_elastic(document):
        if annotation.data is None:
            cause = f'to autoscale in a queue, it needs the annotation {ELASTIC_JOB}: "true"'
            yield spec.part("enableInTreeAutoscaling"), cause
        else:
            yield annotation, f'must be "true", in quotes, not {shown(annotation.data)}'
    if (count := len(workers.entries())) > MAX_GROUPS:
        yield workers, f"a cluster in a queue has at most {MAX_GROUPS} worker groups, not {count}"
    for group in workers.entries():
        if (name := group.part("groupName")).data == "head":
            yield name, "Kueue keeps the name 'head' for the head group"
    if kind == "RayJob":
        if (shutdown := document.part("spec", "shutdownAfterJobFinishes")).data is not True:
            yield shutdown, "must be true for a job in a queue, so that it gives its quota back"
        if (selector := document.part("spec", "clusterSelector")).data:
            yield selector, "a job in a queue cannot have both this and a cluster of its own"
    if kind == "RayCluster" and _is_elastic(document):
        if _autoscales(spec) and spec.part("managedBy").data == _MULTIKUEUE:
            yield spec.part("managedBy"), "MultiKueue does not take a cluster that autoscales"
        # Kueue adds the gate itself, but only when the cluster is made.
        for group in _groups(spec) if exists else ():
            gates = group.part("template", "spec", "schedulingGates")
            if all(each.part("name").data != ELASTIC_JOB for each in gates.entries()):
                yield gates, f"each template of an elastic cluster needs the gate {ELASTIC_JOB}"


def _about_one_workload(document: Document, spec: Document, exists: bool) -> _Findings:
    """What the webhook lets pass, although the cluster will not scale as its author expects."""
    if not (_autoscales(spec) or _is_elastic(document)):
        cause = (
            f'to autoscale in a queue, it also needs the annotation {ELASTIC_JOB}: "true", '
            "which Kueue allows only when a cluster is made"
        )
        yield document.part("metadata", "labels", QUEUE_LABEL), cause
    workers = spec.part("workerGroupSpecs").entries()
    names = [each.part("groupName") for each in workers]
    uses = Counter(["head", *(each.lower() for each in {str(name.data) for name in names})])
    for name in names:
        lower = str(name.data).lower()
        if name.data != "head" and (uses[lower] > 1 or not _POD_SET_NAME.fullmatch(lower)):
            cause = (
                f"Kueue cannot make the cluster's Workload, where this group is {shown(lower)}; "
                "that name must be unique, not 'head', and only letters, digits and '-'"
            )
            yield name, cause
    for group in () if exists else workers:
        replicas, least = group.part("replicas").data or 0, group.part("minReplicas").data
        if isinstance(replicas, int) and isinstance(least, int) and replicas < least:
            cause = (
                f"Kueue admits the cluster with quota for {replicas} of this group's replicas, "
                f"not for the {least} of minReplicas; set replicas to {least}"
            )
            yield group.part("replicas"), cause
    queue = document.part("metadata", "labels", QUEUE_LABEL).data
    for group in _groups(spec):
        if (own := _pod_label(group, QUEUE_LABEL)).data not in (None, queue):
            yield own, f"this queue is not used, since the whole cluster is in {shown(queue)}"


def _about_pod_groups(queued: list[Document]) -> _Findings:
    for group in queued:
        if (label := _pod_label(group, _POD_GROUP_LABEL)).data:
            cause = (
                "a Kueue pod group has a fixed size, and Kueue deletes the pods beyond it, so this "
                "group cannot scale; remove the label"
            )
            yield label, cause


def _pods_are_queued(spec: Document, queued: list[Document]) -> Diagnostic:
    inside = {each.keys for each in queued}
    outside = [
        str(each.part("groupName").data or "the head")
        for each in _groups(spec)
        if each.keys not in inside
    ]
    message = (
        "only pod templates name a queue, so Kueue admits their pods one at a time, if its `pod` "
        "integration is on. The cluster needs no elastic-job annotation"
    )
    if outside:
        message += f". These are in no queue: {', '.join(outside[:MAX_GROUPS])}"
    return Diagnostic.at(_pod_label(queued[0], QUEUE_LABEL), DiagnosticCode.KUEUE_PODS, message)


def _misplaced(document: Document, spec: Document) -> _Findings:
    metadata = document.part("metadata")
    queue = metadata.part("labels", QUEUE_LABEL)
    if queue.data and kind_of(document) == "RayCronJob":
        cause = (
            "this queue is lost, because the operator does not copy a RayCronJob's labels to its "
            "jobs; put the label on the worker groups' pod templates"
        )
        yield queue, cause
    if not queue.data and (annotation := metadata.part("annotations", QUEUE_LABEL)).data:
        yield annotation, "Kueue reads the queue from a label of this name, not an annotation"
    if not _is_elastic(document) and (label := metadata.part("labels", ELASTIC_JOB)).data:
        yield label, "Kueue reads this from an annotation, not a label"
    for group in _groups(spec):
        if _is_elastic(template := group.part("template")):
            cause = f"Kueue refuses a pod that has this; it belongs on the {kind_of(document)}"
            yield _elastic_annotation(template), cause


def _groups(spec: Document) -> list[Document]:
    return [spec.part("headGroupSpec"), *spec.part("workerGroupSpecs").entries()]


def _pod_label(group: Document, name: str) -> Document:
    """The operator gives a pod its group's `labels` too, and they come before the template's."""
    own = group.part("labels", name)
    return own if own.data is not None else group.part("template", "metadata", "labels", name)


def _autoscales(spec: Document) -> bool:
    return spec.part("enableInTreeAutoscaling").data is True


def _elastic_annotation(document: Document) -> Document:
    return document.part("metadata", "annotations", ELASTIC_JOB)


def _is_elastic(document: Document) -> bool:
    return bool(_elastic_annotation(document).data == "true")
