"""GPUs that are shared through a ResourceQuota, or through Kueue, which is a stand-in."""

from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, group, manifest
from tests.kubernetes.kueue import Kueue, elastic

TWO_GPU_ACTORS_AND_A_CPU_TASK = """
    def pod():
        return os.environ["RAY_CLOUD_INSTANCE_ID"]

    @ray.remote(num_cpus=0, num_gpus=1)
    class Trainer:
        def pod(self):
            return pod()

    trainers = [Trainer.remote() for _ in range(2)]
    waiting = [trainer.pod.remote() for trainer in trainers]
    report(ray.get(ray.remote(num_cpus=2, max_retries=0)(pod).remote()))
    started, waiting = ray.wait(waiting)
    report(ray.get(started[0]))
    wait_for("done")
"""


def test_cpu_work_runs_while_the_gpu_quota_is_full(namespace):
    namespace.node.set_gpus(2)
    namespace.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=0")
    groups = group("a100", gpu=1), group("h100", gpu=1), group("cpu", cpu=2)
    cluster = RayCluster.start(namespace, manifest(*groups))
    driver = cluster.driver(TWO_GPU_ACTORS_AND_A_CPU_TASK)
    assert "-cpu-worker-" in driver.next_report()
    until(lambda: "exceeded quota: gpus" in cluster.heliostat("why"), "the quota's own words")
    cluster.wait_for_no_pods("cpu")
    assert not cluster.pods("a100") | cluster.pods("h100")
    quota = '{"spec": {"hard": {"requests.nvidia.com/gpu": "1"}}}'
    namespace.kubectl("patch", "quota", "gpus", "--patch", quota)
    assert driver.next_report(300) in cluster.pods("a100") | cluster.pods("h100")


def test_gated_pod_keeps_its_place_while_what_fits_is_admitted(namespace):
    namespace.node.set_gpus(2)
    spec = elastic(manifest(group("gpu", gpu=1), group("cpu", cpu=2)))
    with Kueue(namespace.api, namespace.name, free_gpus=1) as kueue:
        cluster = RayCluster.start(namespace, spec, optional_role=True)
        driver = cluster.driver(TWO_GPU_ACTORS_AND_A_CPU_TASK)
        assert "-cpu-worker-" in driver.next_report()
        admitted = driver.next_report()
        (gated,) = cluster.pods("gpu").keys() - {admitted}
        (condition,) = cluster.pods("gpu")[gated]["status"]["conditions"]
        assert condition["reason"] == "SchedulingGated"
        until(lambda: "1 more needed" in cluster.heliostat("why"), "Kueue's own words")
        cluster.wait_for_no_pods("cpu")

        def described():
            return namespace.kubectl("describe", "raycluster", cluster.name)

        until(lambda: "Removing 1 pod of cpu" in described(), "the Events")
        assert "Launching 2 pods of gpu" in described()
        kueue.free_gpus = 2
        until(lambda: "nodeName" in cluster.pods("gpu")[gated]["spec"], "the same pod to be placed")
