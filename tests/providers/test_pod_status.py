"""What the statuses that a scheduler and a kubelet write mean for an instance."""

import pytest
from lightkube.resources.core_v1 import Pod

from heliostat.model.provider import Phase, WaitReason
from heliostat_instances.providers.kuberay.pods import read_pod

RUNNING = {"running": {}}
CRASHED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "KEY=s3cret"}}
SCHEDULED = {"nodeName": "node-1"}


def container(state, name="ray", restarts=0, **fields):
    common = {"image": "", "imageID": "", "ready": False}
    return {"name": name, "restartCount": restarts, "state": state, **common, **fields}


def waiting(reason, **fields):
    return container({"waiting": {"reason": reason, "message": "the cause"}}, **fields)


def condition(kind, reason):
    return [{"type": kind, "status": "False", "reason": reason, "message": "the cause"}]


def read(spec, status, role="worker", **metadata):
    labels = {"ray.io/node-type": role, "ray.io/group": "gpu"}
    pod = {
        "metadata": {"name": "pod", "labels": labels, **metadata},
        "spec": {"containers": [{"name": "ray"}, {"name": "logs"}], **spec},
        "status": {"phase": "Pending", **status},
    }
    return read_pod(Pod.from_dict(pod))


@pytest.mark.parametrize(
    ("spec", "status", "hindrance", "words"),
    [
        ({}, {}, "UNSCHEDULABLE", "not scheduled yet"),
        ({}, {"conditions": condition("PodScheduled", "Unschedulable")}, "UNSCHEDULABLE", "cause"),
        ({"schedulingGates": [{"name": "kueue/admission"}]}, {}, "GATED", "kueue/admission"),
        ({}, {"nominatedNodeName": "node-9"}, "PROVISIONING", "node-9"),
        (SCHEDULED, {"containerStatuses": [waiting("ContainerCreating")]}, "NONE", "is scheduled"),
        (SCHEDULED, {"containerStatuses": [waiting("ImagePullBackOff")]}, "IMAGE_PULL", "cause"),
        (
            SCHEDULED,
            {"initContainerStatuses": [waiting("ErrImagePull", name="wait-gcs-ready")]},
            "IMAGE_PULL",
            "ErrImagePull",
        ),
        (
            SCHEDULED,
            {"containerStatuses": [waiting("CreateContainerConfigError")]},
            "CANNOT_START",
            "cause",
        ),
        (
            SCHEDULED,
            {"containerStatuses": [waiting("CrashLoopBackOff", restarts=3, lastState=CRASHED)]},
            "CRASH_LOOP",
            "restarted 3 times: ray exited with code 137 (OOMKilled)",
        ),
        (SCHEDULED, {"containerStatuses": [container(CRASHED)]}, "NONE", "OOMKilled"),
    ],
)
def test_waiting_pod_says_why(spec, status, hindrance, words):
    instance = read(spec, status).instance
    assert (instance.phase, instance.hindrance) == (Phase.PENDING, WaitReason[hindrance])
    assert words in instance.detail
    assert "s3cret" not in instance.detail


def test_ray_container_is_judged_and_not_the_sidecar_that_is_listed_first():
    never = {"restartPolicy": "Never", **SCHEDULED}
    ended = [container(RUNNING, "logs"), container(CRASHED)]
    assert read(never, {"containerStatuses": ended}).instance.phase is Phase.EXITED
    working = [container(CRASHED, "logs"), container(RUNNING)]
    assert read(never, {"containerStatuses": working}).instance.phase is Phase.UP


def test_pod_whose_kubelet_is_silent_may_still_hold_work():
    instance = read(SCHEDULED, {"phase": "Unknown"}).instance
    assert (instance.phase, instance.hindrance) == (Phase.UP, WaitReason.NOT_READY)


def test_running_pod_that_fails_its_probe_is_not_ready():
    status = {"containerStatuses": [container(RUNNING)], "conditions": condition("Ready", "x")}
    instance = read(SCHEDULED, status).instance
    assert (instance.phase, instance.hindrance) == (Phase.UP, WaitReason.NOT_READY)


def test_terminating_pod_is_on_its_way_out():
    host = read(SCHEDULED, {"phase": "Running"}, deletionTimestamp="2026-01-01T00:00:00Z")
    assert host.instance.phase is Phase.DELETING


def test_pod_that_is_no_ray_node_is_ignored():
    assert read({}, {}, role="redis-cleanup") is None
