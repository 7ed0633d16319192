"""A worker group whose pods the API server refuses does not hold up the groups after it."""

import pytest

from heliostat.model.fleet import CAPACITY_DEADLINE_S
from heliostat_instances.providers.kuberay import quota_held_by_queue
from heliostat_instances.providers.kuberay.min_replicas import ANNOTATION
from tests.kubernetes.api_server import ApiError, core_path
from tests.kubernetes.kueue import queued
from tests.kubernetes.manifests import ray_cluster, template
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group
from tests.support.ports import free_port
from tests.support.waiting import wait_until

GPUS = "requests.nvidia.com/gpu"


def fill_the_quota(scaled):
    quotas, hard = core_path(scaled.namespace, "resourcequotas"), {GPUS: "1"}
    scaled.api.request("POST", quotas, {"metadata": {"name": "gpus"}, "spec": {"hard": hard}})
    # There is no controller here to count what is used.
    scaled.api.request("PATCH", f"{quotas}/gpus/status", {"status": {"hard": hard, "used": hard}})
    return "exceeded quota", f"{quotas}/gpus"


def deny_by_webhook(scaled):
    """Nothing listens at the webhook's address. As with a denial, the error names no pod."""
    hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    has_gpus = "'nvidia.com/gpu' in object.spec.containers[0].resources.limits"
    hook = {
        "name": "gpus.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"},
        "rules": [pods | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scaled.namespace}},
        "matchConditions": [{"name": "gpus", "expression": has_gpus}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    scaled.api.request("POST", hooks, {"metadata": {"name": scaled.namespace}, "webhooks": [hook]})

    def is_in_force():
        pod = template({"nvidia.com/gpu": 1}) | {"metadata": {"name": "trial"}}
        try:
            scaled.api.request("POST", core_path(scaled.namespace, "pods?dryRun=All"), pod)
        except ApiError as error:
            return "trial" not in error.message
        return False

    wait_until(is_in_force, "the webhook")
    return "gpus.example.com", f"{hooks}/{scaled.namespace}"


@pytest.mark.parametrize("block", [fill_the_quota, deny_by_webhook])
async def test_cpu_group_grows_and_shrinks_behind_two_refused_gpu_groups(scaled, block):
    cause, obstacle = block(scaled)
    async with scaled.scaling(ray_cluster(NAME, gpu_group("a100"), gpu_group("h100"), cpu_group())):
        scaled.gpu_tasks, scaled.cpu_tasks = 3, 2
        await scaled.wait_for_tasks(cpu=2)
        scaled.cpu_tasks = 0
        await scaled.wait(lambda: not scaled.operator.pods("cpu"), "the CPU pods to go")
        fleet = await scaled.until(scaled.fleet, lambda x: len(x.backoffs) > 1, "both to fail")
        assert {x.node_type: cause in x.message for x in fleet.backoffs} == {
            "a100": True,
            "h100": True,
        }
        scaled.api.request("DELETE", obstacle)
        await scaled.wait_for_tasks(gpu=3)


async def test_minimums_that_a_quota_refuses_make_way_and_are_put_back(scaled):
    _, obstacle = fill_the_quota(scaled)
    groups = gpu_group("a100", minReplicas=2), gpu_group("h100", minReplicas=1), cpu_group()
    manifest = ray_cluster(NAME, *groups)

    def is_as_written():
        stored = scaled.stored()
        minimums = [each["minReplicas"] for each in stored["spec"]["workerGroupSpecs"]]
        return minimums == [2, 1, 0] and ANNOTATION not in stored["metadata"].get("annotations", {})

    async with scaled.scaling(manifest):
        scaled.cpu_tasks = 1
        await scaled.wait_for_tasks(cpu=1)
        await scaled.wait(is_as_written, "the minimums to be put back")
        scaled.cpu_tasks = 0
        await scaled.wait(lambda: not scaled.operator.pods("cpu"), "the CPU pod to go")
        await scaled.wait(is_as_written, "the minimums to be put back")
        scaled.api.request("DELETE", obstacle)
        await scaled.wait(lambda: len(scaled.operator.pods()) == 4, "the pods of the minimums")


@pytest.mark.parametrize("stop", ["pause", "shutdown"])
async def test_lowered_minimum_is_put_back_when_heliostat_stops_acting(scaled, stop):
    fill_the_quota(scaled)

    def minimum():
        return scaled.groups()["gpu"]["minReplicas"]

    async with scaled.scaling(ray_cluster(NAME, gpu_group(minReplicas=2), cpu_group())):
        await scaled.until(scaled.fleet, lambda fleet: "quota" in str(fleet), "the refusal")
        scaled.operator.pause()
        scaled.cpu_tasks = 1
        await scaled.wait(lambda: minimum() == 0, "the minimum to be lowered")
        if stop == "pause":
            await scaled.pause_instances()
            await scaled.wait(lambda: minimum() == 2, "the minimum to be put back")
    assert minimum() == 2
    assert not scaled.stored()["metadata"].get("annotations")


async def test_gated_pods_give_up_a_quota_that_another_group_could_use(scaled, monkeypatch):
    monkeypatch.setattr(quota_held_by_queue, "LONG_GATED_S", 1)
    monkeypatch.setattr(quota_held_by_queue, "FREED_WITHIN_S", 4)
    quotas, hard = core_path(scaled.namespace, "resourcequotas"), {GPUS: "2"}
    scaled.api.request("POST", quotas, {"metadata": {"name": "gpus"}, "spec": {"hard": hard}})

    def count_the_quota():
        """As the controller manager would. The API server adds each new pod by itself."""
        used = {GPUS: str(len(scaled.operator.pods("a100") | scaled.operator.pods("h100")))}
        status = {"status": {"hard": hard, "used": used}}
        scaled.api.request("PATCH", f"{quotas}/gpus/status", status)
        return scaled.running_tasks["gpu"] == 2

    manifest = ray_cluster(NAME, queued(gpu_group("a100")), gpu_group("h100"))
    policy = {"prices": {"a100": 1, "h100": 3}}
    async with scaled.scaling(manifest, policy=policy):
        count_the_quota()
        scaled.gpu_tasks = 2
        await scaled.until_states(RUNNING=1, STARTING=2)
        scaled.skew_s += CAPACITY_DEADLINE_S
        await scaled.wait(count_the_quota, "both tasks to run")
        assert {each.group for each in scaled.operator.deletions} == {"a100"}
