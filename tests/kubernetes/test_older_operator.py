"""A spec that the newest operator rejects, and that an older one accepts."""

from heliostat_instances.providers.kuberay import operator_probe
from tests.kubernetes.manifests import ray_cluster
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group


async def add_a_fault_that_changes_no_status(scaled):
    scaled.cpu_tasks = 1
    await scaled.wait_for_tasks(cpu=1)
    await scaled.wait(lambda: scaled.stored()["status"]["availableWorkerReplicas"], "the status")
    scaled.edit_groups(lambda groups: groups[0]["rayStartParams"].update(labels="a=b"))
    await scaled.until(scaled.fleet, lambda fleet: fleet.impairment, "the doubt")
    scaled.cpu_tasks = 0


async def test_idle_pod_goes_once_the_operator_has_shown_that_it_works(scaled):
    async with scaled.scaling(ray_cluster(NAME, gpu_group(), cpu_group()), validates=False):
        await add_a_fault_that_changes_no_status(scaled)
        await scaled.wait(lambda: not scaled.operator.pods("cpu"), "the idle pod to go")
        assert scaled.groups()["cpu"]["minReplicas"] == 0
        assert not scaled.stored()["metadata"].get("annotations")


async def test_no_node_is_drained_while_the_operator_has_stopped(scaled, monkeypatch):
    monkeypatch.setattr(operator_probe, "PROBE_FOR_S", 11)
    async with scaled.scaling(ray_cluster(NAME, gpu_group(), cpu_group())):
        await add_a_fault_that_changes_no_status(scaled)
        for least in (1, 0):
            await scaled.wait(lambda n=least: scaled.groups()["cpu"]["minReplicas"] == n, "a probe")
        await scaled.until_states(RUNNING=2)
        assert (await scaled.fleet()).impairment
