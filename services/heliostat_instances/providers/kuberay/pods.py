"""What a pod's status says about its instance."""

from typing import NamedTuple

from lightkube.models.core_v1 import Container, ContainerStatus, Pod, PodCondition, PodStatus

from heliostat.config.kuberay.schema import HEAD_GROUP
from heliostat.model.provider import ObservedInstance, Phase, WaitReason

CLUSTER_LABEL = "ray.io/cluster"
MAX_DETAIL_CHARS = 500
# An image name cannot hold a "+", so the kubelet neither pulls nor starts a container with this.
CANCELLED_SUFFIX = "+cancelled-by-heliostat"
RESTARTED_AFTER = "heliostat/restarted-after-node"
RESIZE_STATUS = "ray.io/ippr-status"

_OPERATORS_REPLICA = "ray.io/worker-group-replica-name"
KUEUE_MANAGED = "kueue.x-k8s.io/managed"
"""Kueue has admitted the pod by itself, and deletes it if its containers change."""
_GKE_REPLICA = "replicaIndex"
# The operator adds it after the template's own. It takes a few seconds.
_LAST_INIT_CONTAINER = "wait-gcs-ready"
_SERVE_HEALTH = "/-/healthz"
_IMAGE_ERRORS = frozenset(
    {
        "ErrImagePull",
        "ImagePullBackOff",
        "ErrImageNeverPull",
        "ImageInspectError",
        "InvalidImageName",
        "RegistryUnavailable",
    }
)
_PROGRESS = frozenset({"", "ContainerCreating", "PodInitializing"})
# One exit may be bad luck.
_RESTARTS_OF_A_LOOP = 2
_WITHOUT_QUEUES = (None, "default-scheduler", "gke.io/optimize-utilization-scheduler")


class PodSummary(NamedTuple):
    """The little that is kept of a pod."""

    instance: ObservedInstance
    """Its `replica_id` is whatever its labels say, even in a single-host group."""
    goes_with_siblings: bool
    """The operator deletes all the pods of its replica when one is named."""
    terminating_since_s: float | None
    may_be_queued: bool = False
    """It has a batch scheduler, such as Volcano or YuniKorn."""
    gates: tuple[str, ...] = ()
    uid: str = ""
    """Kept only while it has a scheduling gate."""
    resize_status: str = ""


class _Standing(NamedTuple):
    phase: Phase
    hindrance: WaitReason = WaitReason.NONE
    detail: str = ""


def read_pod(pod: Pod) -> PodSummary | None:
    """None for a pod that is not a Ray node, such as the one that cleans up Redis."""
    meta, status = pod.metadata, pod.status or PodStatus()
    labels = (meta and meta.labels) or {}
    role = labels.get("ray.io/node-type")
    if meta is None or role not in ("head", "worker"):
        return None
    phase, hindrance, detail = _standing(pod, status)
    # Under another policy the kubelet restarts the container, and the operator spares the replica.
    ends_for_good = pod.spec is not None and pod.spec.restartPolicy == "Never"
    instance = ObservedInstance(
        id=meta.name or "",
        node_type=HEAD_GROUP if role == "head" else labels.get("ray.io/group", ""),
        phase=phase,
        create_time_s=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0.0,
        replica_id=labels.get(_OPERATORS_REPLICA) or labels.get(_GKE_REPLICA, ""),
        ip=status.podIP or "",
        detail=" ".join(detail.split())[:MAX_DETAIL_CHARS],
        is_head=role == "head",
        hindrance=hindrance,
        restartable=phase is Phase.UP
        and ends_for_good
        and _OPERATORS_REPLICA in labels
        and KUEUE_MANAGED not in labels,
        restarted_after=(meta.annotations or {}).get(RESTARTED_AFTER, ""),
    )
    since_s = None
    if meta.deletionTimestamp is not None:
        since_s = meta.deletionTimestamp.timestamp() - (meta.deletionGracePeriodSeconds or 0)
    may_be_queued = pod.spec is not None and pod.spec.schedulerName not in _WITHOUT_QUEUES
    resize_status = (meta.annotations or {}).get(RESIZE_STATUS, "")
    gates = tuple(gate.name for gate in (pod.spec and pod.spec.schedulingGates) or ())
    uid = (meta.uid or "") if gates else ""
    return PodSummary(
        instance, _OPERATORS_REPLICA in labels, since_s, may_be_queued, gates, uid, resize_status
    )


def ray_status(pod: Pod) -> ContainerStatus | None:
    """Ray is the first container of the spec. The statuses are sorted by name instead."""
    name = pod.spec.containers[0].name if pod.spec else ""
    statuses = pod.status.containerStatuses if pod.status else None
    return next((each for each in statuses or () if each.name == name), None)


def _standing(pod: Pod, status: PodStatus) -> _Standing:
    if pod.metadata is None or pod.spec is None:
        return _Standing(Phase.UP)
    ray = ray_status(pod)
    if pod.metadata.deletionTimestamp:
        return _Standing(Phase.DELETING, detail=_last_exit(ray) or "the pod is terminating")
    if (pod.spec.containers[0].image or "").endswith(CANCELLED_SUFFIX):
        return _Standing(Phase.EXITED, detail="Heliostat has cancelled the pod")
    state = ray.state if ray else None
    conditions = {each.type: each for each in status.conditions or ()}
    has_ended = state is not None and state.terminated is not None
    if status.phase in ("Failed", "Succeeded") or (has_ended and pod.spec.restartPolicy == "Never"):
        cause = _said(status.reason, status.message) or _last_exit(ray)
        return _Standing(Phase.EXITED, detail=cause)
    if ray is not None and state is not None and state.running is not None:
        ready = conditions.get("Ready")
        if ready is None or ready.status == "True" or _probes_serve(pod.spec.containers[0]):
            return _Standing(Phase.UP)
        cause = _said("the pod is not Ready", ready.message)
        return _Standing(Phase.UP, WaitReason.NOT_READY, cause)
    if status.phase == "Unknown":
        return _Standing(Phase.UP, WaitReason.NOT_READY, "the pod's kubelet has stopped reporting")
    if status.phase == "Running" and ray is None:
        return _Standing(Phase.UP)
    if not pod.spec.nodeName:
        gates = [gate.name for gate in pod.spec.schedulingGates or ()]
        return _unscheduled(status, conditions.get("PodScheduled"), gates)
    if _is_about_to_run(status, conditions.get("Initialized"), ray):
        return _Standing(Phase.UP, detail="the pod is scheduled, and its Ray container is starting")
    return _starting([*(status.initContainerStatuses or ()), *([ray] if ray else ())])


def _is_about_to_run(
    status: PodStatus, initialized: PodCondition | None, ray: ContainerStatus | None
) -> bool:
    """Whether a patch could come too late to keep the Ray container from starting.

    A kubelet starts a container from the spec that it has already read, however long the pull
    takes. It can have read that spec a second before it reports the last init container as done.
    """
    if initialized is not None and initialized.status == "True":
        waiting = ray.state.waiting if ray and ray.state else None
        return waiting is not None and (waiting.reason or "") in _PROGRESS
    return any(
        each.name == _LAST_INIT_CONTAINER and each.state and each.state.running is not None
        for each in status.initContainerStatuses or ()
    )


def _probes_serve(container: Container) -> bool:
    """A RayService's workers are Ready only while they host a Serve proxy, which many never do."""
    probe = container.readinessProbe
    command = probe.exec.command if probe and probe.exec else None
    path = probe.httpGet.path if probe and probe.httpGet else None
    return any(_SERVE_HEALTH in each for each in (*(command or ()), path or ""))


def _unscheduled(status: PodStatus, scheduled: PodCondition | None, gates: list[str]) -> _Standing:
    if gates:
        detail = f"the pod is queued behind the scheduling gate {', '.join(gates)}"
        return _Standing(Phase.PENDING, WaitReason.GATED, detail)
    if status.nominatedNodeName:
        detail = f"Kubernetes is making room for the pod on {status.nominatedNodeName}"
        return _Standing(Phase.PENDING, WaitReason.PROVISIONING, detail)
    # A gang scheduler may keep a pod in its queue and never give it a condition.
    cause = _said(scheduled.reason, scheduled.message) if scheduled else ""
    return _Standing(
        Phase.PENDING, WaitReason.UNSCHEDULABLE, cause or "the pod is not scheduled yet"
    )


def _starting(containers: list[ContainerStatus]) -> _Standing:
    for container in containers:
        waiting = container.state.waiting if container.state else None
        ended = container.state.terminated if container.state else None
        reason = (waiting.reason if waiting else None) or ""
        between_runs = reason == "CrashLoopBackOff" or (ended is not None and ended.exitCode != 0)
        if between_runs and container.restartCount >= _RESTARTS_OF_A_LOOP:
            cause = f"{container.name} has restarted {container.restartCount} times"
            return _Standing(
                Phase.PENDING, WaitReason.CRASH_LOOP, _said(cause, _last_exit(container))
            )
        if between_runs:
            return _Standing(Phase.PENDING, detail=_last_exit(container))
        if waiting is not None and reason not in _PROGRESS:
            hindrance = (
                WaitReason.IMAGE_PULL if reason in _IMAGE_ERRORS else WaitReason.CANNOT_START
            )
            return _Standing(Phase.PENDING, hindrance, _said(reason, waiting.message))
    return _Standing(Phase.PENDING, detail="the pod is scheduled, and its containers are starting")


def _last_exit(container: ContainerStatus | None) -> str:
    for state in (container.state, container.lastState) if container else ():
        if container and state and (ended := state.terminated):
            # Not its message, which can be the end of the container's log or quote its command.
            cause = ended.reason or "no reason"
            return f"{container.name} exited with code {ended.exitCode} ({cause})"
    return ""


def _said(reason: str | None, message: str | None) -> str:
    return ": ".join(filter(None, (reason, message)))
