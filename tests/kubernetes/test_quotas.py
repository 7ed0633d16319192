"""A worker group whose pods the API server refuses does not hold up the groups after it."""

import pytest

from heliostat_instances.providers.kuberay.min_replicas import ANNOTATION
from tests.kubernetes.api_server import ApiError, core_path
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
