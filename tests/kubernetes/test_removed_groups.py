"""The operator leaves the pods of a removed worker group running. Heliostat does not."""

import pytest

from tests.kubernetes.manifests import group, ray_cluster
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group

SLICE = group("slice", numOfHosts=2)


async def with_one_idle_and_one_busy_pod(scaled):
    scaled.gpu_tasks = 2
    await scaled.wait_for_tasks(gpu=2)
    busy, idle = sorted(scaled.operator.pods("gpu"))
    scaled.edit_groups(lambda groups: groups.pop(0))
    await scaled.until(scaled.fleet, lambda x: len(x.spec.node_types) == 2, "the new config")
    scaled.gpu_tasks = 1
    return busy, idle


@pytest.mark.parametrize(("other", "optional_role"), [(cpu_group(), False), (SLICE, True)])
async def test_idle_pod_goes_and_the_busy_one_stays(scaled, other, optional_role):
    async with scaled.scaling(ray_cluster(NAME, gpu_group(), other), optional_role=optional_role):
        busy, idle = await with_one_idle_and_one_busy_pod(scaled)
        await scaled.wait(lambda: idle not in scaled.operator.pods(), "the idle pod to go")
        assert list(scaled.operator.pods("gpu")) == [busy]
        (left,) = scaled.groups()
        await scaled.wait(
            lambda: not scaled.groups()[left].get("scaleStrategy", {}).get("workersToDelete"),
            "its name to be cleared",
        )
        assert not scaled.operator.pods(left)


async def test_status_gives_the_cost_and_the_command_where_no_pod_can_be_deleted(scaled):
    async with scaled.scaling(ray_cluster(NAME, gpu_group(), SLICE)):
        await with_one_idle_and_one_busy_pod(scaled)
        status = await scaled.until(scaled.status, lambda x: "kubectl" in str(x.plan.notes), "it")
        (note,) = status.plan.notes
        assert '2 nodes of type "gpu", which is no longer in the config, at about ' in note.message
        assert "about 0.00" not in note.message
        selector = f"ray.io/cluster={NAME},ray.io/group=gpu"
        assert note.message.endswith(f"kubectl delete pod -n {scaled.namespace} -l {selector}")
        assert not status.plan.removals
