"""A RayCluster with `idleTerminationOptions`."""

from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, manifest

TIMEOUT_S = 3
LEAVE_AN_ACTOR = """
    @ray.remote(num_cpus=0)
    class Cache:
        def is_up(self):
            return True

    cache = Cache.options(name="cache", namespace="app", lifetime="detached").remote()
    ray.get(cache.is_up.remote())
"""
END_THE_ACTOR = """
    cache = ray.get_actor("cache", namespace="app")
    report(ray.get(cache.is_up.remote()))
    wait_for("end")
    ray.kill(cache)
"""


def test_detached_actor_keeps_the_cluster_and_then_it_is_suspended(namespace):
    cluster = RayCluster.start(namespace, manifest(), optional_role=True)
    cluster.driver(LEAVE_AN_ACTOR).finish()
    cluster.patch({"spec": {"idleTerminationOptions": {"timeoutSeconds": TIMEOUT_S}}})
    until(lambda: "the detached actor 'cache'" in cluster.heliostat("status"), "status to name it")
    cluster.in_head("sleep", str(2 * TIMEOUT_S))
    assert "the detached actor 'cache'" in cluster.heliostat("why")

    driver = cluster.driver(END_THE_ACTOR)
    assert driver.next_report() is True
    assert "idleSuspend" not in cluster.read()["spec"]
    driver.signal("end")
    until(lambda: cluster.read()["spec"].get("idleSuspend"), "the cluster to be suspended")
    until(lambda: not cluster.pods("headgroup"), "the head pod to go")
    assert "SuspendedWhenIdle" in namespace.kubectl("get", "events")
