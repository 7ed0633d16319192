"""The Events that Heliostat writes on its RayCluster."""

from heliostat_instances import kubernetes_events
from tests.kubernetes.kubelets import MarkingKubelet
from tests.kubernetes.manifests import ray_cluster
from tests.kubernetes.scaled_cluster import NAME, cpu_group, gpu_group

NO_ROOM = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."


async def test_launches_removals_and_what_is_stuck_are_each_told_once(scaled, monkeypatch):
    monkeypatch.setattr(kubernetes_events, "EVERY_S", 0.2)
    monkeypatch.setattr(kubernetes_events, "STUCK_AFTER_S", 2)
    kubelet = MarkingKubelet()
    kubelet.unschedulable["gpu"] = NO_ROOM
    manifest = ray_cluster(NAME, gpu_group(), cpu_group(maxReplicas=1))
    async with scaled.scaling(manifest, optional_role=True, kubelet=kubelet):
        scaled.gpu_tasks, scaled.cpu_tasks = 1, 2
        await scaled.wait_for_tasks(cpu=1)
        (pod,) = scaled.operator.pods("cpu")
        await scaled.wait(lambda: "PodsStuck" in scaled.kubernetes_events(), "the stuck pod")
        scaled.cpu_tasks = 0
        await scaled.wait(lambda: "ScaledDown" in scaled.kubernetes_events(), "the removal")
        events = scaled.kubernetes_events()
    launches = sorted(each.partition(":")[0] for each in events.pop("ScaledUp"))
    assert launches == ["Launching 1 pod of cpu", "Launching 1 pod of gpu"]
    (removal,), (stuck,), (waiting,) = map(events.pop, ("ScaledDown", "PodsStuck", "WorkWaiting"))
    assert removal.startswith(f"Removing 1 pod of cpu ({pod}): the node has been idle for")
    assert NO_ROOM in stuck
    assert waiting.startswith(
        'No node for 1 x {2 CPU}: node type "cpu" is at its maximum of 1 node'
    )
    assert not events


async def test_work_that_goes_on_waiting_is_told_again(scaled, monkeypatch):
    monkeypatch.setattr(kubernetes_events, "EVERY_S", 0.2)

    def told():
        return len(scaled.kubernetes_events().get("WorkWaiting", ()))

    async with scaled.scaling(ray_cluster(NAME, cpu_group()), optional_role=True):
        scaled.gpu_tasks = 1
        await scaled.wait(lambda: told() == 1, "the first Event")
        scaled.skew_s += kubernetes_events.REPEAT_AFTER_S + 10
        await scaled.wait(lambda: told() == 2, "the second Event")
