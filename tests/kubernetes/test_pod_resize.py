"""Resizing a pod on the real API server, and taking turns at it with Ray's own autoscaler."""

import json
import types

import pytest
from ray.autoscaler.v2.instance_manager.cloud_providers.kuberay.ippr_provider import (
    KubeRayIPPRProvider,
)

from heliostat.errors import RefusedError, StaleError, UnavailableError
from heliostat.model.resize import ResizeLimits
from heliostat.model.resources import to_floats
from tests.kubernetes.api_server import DEFAULT_ROLE, ApiError, core_path
from tests.kubernetes.kubelets import pod_path
from tests.kubernetes.resizing_kubelet import ResizingKubelet
from tests.providers.contract import SMALL
from tests.support.values import GIB, fixed
from tests.support.waiting import eventually

NODE_ID = "ab" * 28
START, LARGEST = {"CPU": 1, "memory": GIB}, {"CPU": 4, "memory": 8 * GIB}
LIMITS = ResizeLimits(fixed(LARGEST), 300)
ANNOTATION = {"groups": {SMALL: {"max-cpu": 4, "max-memory": "8Gi", "resize-timeout": 300}}}
BURSTABLE = {"limits": {"cpu": "1", "memory": "1Gi"}, "requests": {"cpu": "250m", "memory": "1Gi"}}
BUSY = "PodResizeInProgress", "", "the runtime is slow"


class Worker:
    """One running pod, and the sizes that its Ray node has been given."""

    def __init__(self, rig, provider, name):
        self.rig, self.provider, self.name, self.kubelet = rig, provider, name, rig.kubelet
        self.told = []

    @property
    def pod(self):
        return self.rig.operator.pods()[self.name]

    @property
    def resources(self):
        return self.pod["spec"]["containers"][0]["resources"]

    @property
    def record(self):
        return json.loads(self.pod["metadata"]["annotations"]["ray.io/ippr-status"])

    async def step(self, limits=LIMITS):
        async def attempt():
            try:
                return await self.provider.resize(self.name, NODE_ID, limits, self._tell)
            except StaleError:
                return None

        return await eventually(attempt, "a step that no status write comes between")

    async def finish(self, timeout_s=300):
        async def probe():
            progress = await self.step(ResizeLimits({}, timeout_s))
            return None if progress.is_under_way else progress

        return await eventually(probe, "the resize to end")

    async def _tell(self, size):
        assert self.pod["status"]["containerStatuses"][0]["resources"] == self.resources
        self.told.append(to_floats(size))

    def rays_autoscaler(self):
        """Ray's own code, after one look at the cluster."""
        api, namespace = self.rig.api, self.rig.namespace

        def patch(path, payload, content_type=None):
            return api.request("PATCH", core_path(namespace, path), payload, content_type)

        def resize(node_id, size):
            assert node_id == NODE_ID
            self.told.append(size)
            return size

        theirs = KubeRayIPPRProvider(
            types.SimpleNamespace(resize_raylet_resource_instances=resize),
            types.SimpleNamespace(patch=patch),
        )
        cluster = api.request("GET", self.rig.path)
        cluster["metadata"]["annotations"] = {"ray.io/ippr": json.dumps(ANNOTATION)}
        theirs.validate_and_set_ippr_specs(cluster)
        theirs.sync_ippr_status_from_pods([self.pod])
        theirs.sync_with_raylets()
        return theirs, theirs.get_ippr_statuses()[self.name]


@pytest.fixture
def worker(start):
    async def started(resources=BURSTABLE):
        rig, provider = await start(kubelet=ResizingKubelet())

        def one_pod(groups):
            groups[0]["template"]["spec"]["containers"][0]["resources"] = resources
            groups[0]["replicas"] = 1

        def reporting():
            pods = rig.operator.pods(SMALL).items()
            return [x for x, pod in pods if "resources" in str(pod["status"])]

        rig.edit(one_pod)
        (name,) = await eventually(reporting, "the pod to run")
        return Worker(rig, provider, name)

    return started


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BURSTABLE, {"limits": {"cpu": "4"}, "requests": {"cpu": "3250m"}}),
        ({"limits": BURSTABLE["limits"]}, {"limits": {"cpu": "4"}, "requests": {"cpu": "4"}}),
        ({"requests": BURSTABLE["limits"]}, {"requests": {"cpu": "4"}}),
    ],
    ids=["burstable", "guaranteed", "no limits"],
)
async def test_pod_grows_with_the_default_role_and_ray_is_told_last(worker, before, after):
    pod = await worker(before)
    pod.kubelet.stuck_with = BUSY
    for _ in range(2):
        progress = await pod.step()
        assert (progress.is_under_way, progress.target, pod.told) == (True, LIMITS.largest, [])
    assert pod.resources == {key: each | {"memory": "8Gi"} for key, each in after.items()}
    await pod.provider.observe()
    assert pod.provider.resizes()[pod.name].is_under_way

    pod.kubelet.stuck_with = None
    assert not (await pod.finish()).obstacle
    assert (pod.told[-1], pod.record["resizing-at"]) == (LARGEST, None)


async def test_other_resources_stay_and_nothing_shrinks(worker):
    pod = await worker({"limits": {"cpu": "1", "memory": "16Gi", "nvidia.com/gpu": "1"}})
    await pod.step()
    await pod.finish()
    assert pod.resources["limits"] == {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "1"}


@pytest.mark.parametrize(
    ("cpus", "in_use", "granted"),
    [(2.9, 0, 3), (8, 6.5, 2), (8, 7.75, 1)],
    ids=["infeasible", "deferred", "no room at all"],
)
async def test_pod_takes_the_whole_cpus_that_its_node_has_room_for(worker, cpus, in_use, granted):
    pod = await worker()
    pod.kubelet.cpus, pod.kubelet.cpus_in_use = cpus, in_use
    await pod.step()
    assert (
        await pod.finish()
    ).obstacle == f"the pod's Kubernetes node had room for only {granted} CPU"
    assert pod.told[-1] == LARGEST | {"CPU": granted}
    assert not (await pod.step()).is_under_way
    _, seen = pod.rays_autoscaler()
    assert (seen.max_cpu(), seen.can_resize_up()) == (granted, False)


@pytest.mark.parametrize(
    ("answer", "timeout_s", "said"),
    [
        (("PodResizeInProgress", "Error", "runc update failed"), 300, "runc update failed"),
        (("PodResizePending", "Infeasible", "static CPU policy"), 300, "static CPU policy"),
        (("PodResizePending", "Deferred", "not now"), 0, "the resize took over 0 s"),
        (BUSY, 0, "the resize took over 0 s"),
    ],
    ids=["error", "infeasible", "deferred", "in progress"],
)
async def test_failed_resize_is_undone_and_not_tried_again(worker, answer, timeout_s, said):
    pod = await worker()
    pod.kubelet.stuck_with = answer
    await pod.step()
    assert said in (await pod.finish(timeout_s)).obstacle
    assert (pod.resources, pod.told[-1]) == (BURSTABLE, START)
    assert said in (await pod.step()).obstacle
    assert pod.resources == BURSTABLE
    _, seen = pod.rays_autoscaler()
    assert (said in seen.last_failed_reason, seen.can_resize_up()) == (True, False)


async def test_rays_autoscaler_finishes_what_heliostat_has_begun(worker):
    pod = await worker()
    await pod.step()
    await eventually(lambda: pod.rays_autoscaler() and pod.told, "Ray to resize the raylet")
    assert (pod.told, pod.record["resizing-at"]) == ([LARGEST], None)


@pytest.mark.parametrize(("cpus", "granted"), [(64, 4), (2.25, 3)])
async def test_heliostat_finishes_what_rays_autoscaler_has_begun(worker, cpus, granted):
    pod = await worker()
    pod.kubelet.cpus = cpus
    theirs, status = pod.rays_autoscaler()
    status.raylet_id = NODE_ID
    status.queue_resize_request(status.max_cpu(), status.max_memory())
    theirs.do_ippr_requests([status])
    rays_keys = pod.record.keys()
    await pod.provider.observe()
    assert pod.provider.resizes()[pod.name].is_under_way
    await pod.finish()
    assert (pod.told[-1], pod.record.keys()) == (LARGEST | {"CPU": granted}, rays_keys)


async def test_record_stays_until_ray_has_the_new_size(worker, monkeypatch):
    pod = await worker()
    await pod.step()

    async def fails(size):
        raise UnavailableError("the GCS is down")

    with monkeypatch.context() as patched:
        patched.setattr(pod, "_tell", fails)
        with pytest.raises(UnavailableError):
            await pod.finish()
    assert pod.record["resizing-at"]
    assert not (await pod.finish(timeout_s=0)).obstacle


async def test_role_without_pods_resize_is_reported_and_marks_no_pod_as_failed(worker):
    pod = await worker()
    rig, path = pod.rig, pod_path(pod.pod, "resize")
    rules = [each for each in DEFAULT_ROLE if each["resources"] != ["pods/resize"]]
    rig.api.request("PATCH", rig.role, {"rules": rules})

    def is_forbidden():
        try:
            rig.api.request("PATCH", path, {}, token=rig.token_file.read_text())
        except ApiError as error:
            return error.code == 403

    await eventually(is_forbidden, "the Role to lose pods/resize")
    with pytest.raises(RefusedError, match='cannot patch resource "pods/resize"'):
        await pod.step()
    assert not any(pod.record.values())


async def test_pod_that_a_resize_would_restart_is_left_alone(worker):
    policy = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    pod = await worker()
    manifest = pod.pod
    spec = manifest["spec"] | {"restartPolicy": "Always"}
    spec["containers"][0]["resizePolicy"] = policy
    pod.name, pods = "older", core_path(pod.rig.namespace, "pods")
    pod.rig.api.request("POST", pods, {"metadata": {"name": pod.name}, "spec": spec})
    await eventually(lambda: "resources" in str(pod.pod["status"]), "the pod to run")
    with pytest.raises(RefusedError, match="would restart Ray"):
        await pod.step()
    assert pod.resources == BURSTABLE


@pytest.mark.parametrize("text", ["{", '{"resizing-at": "soon"}', '{"suggested-max-cpu": 1e999}'])
async def test_record_that_cannot_be_read_is_replaced(worker, text):
    pod = await worker()
    annotations = {"ray.io/ippr-status": text}
    pod.rig.api.request("PATCH", pod_path(pod.pod), {"metadata": {"annotations": annotations}})
    await pod.step()
    await pod.finish()
    assert pod.told[-1] == LARGEST
