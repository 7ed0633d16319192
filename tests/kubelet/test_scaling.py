"""Heliostat's image as the sidecar of a RayCluster, with KubeRay's default Role."""

from tests.kubelet.ray_cluster import RayCluster, container_status, group, manifest

TWO_ACTORS = """
    @ray.remote(num_cpus=1)
    class Worker:
        def pod(self):
            return os.environ["RAY_CLOUD_INSTANCE_ID"]

    workers = [Worker.remote() for _ in range(2)]
    report(ray.get([worker.pod.remote() for worker in workers]))
    wait_for("done")
"""


def test_work_gets_pods_which_go_when_it_ends(namespace):
    cluster = RayCluster.start(namespace, manifest(group("cpu")))
    driver = cluster.driver(TWO_ACTORS)
    pods = driver.next_report()
    assert sorted(pods) == sorted(cluster.pods("cpu"))
    driver.signal("done")
    driver.finish()
    cluster.wait_for_no_pods("cpu")
    assert {(d.name, d.cause) for d in namespace.operator.deletions} == {
        (p, "listed") for p in pods
    }
    assert container_status(cluster.pods("headgroup")[cluster.head], "autoscaler")["ready"]
    assert "sidecar_restarting" not in cluster.sidecar_log()
