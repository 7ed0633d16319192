"""A resize for which the Kubernetes node has no room, as the real kubelet refuses it.

No resize may succeed here. Without cgroups, the kubelet of Kubernetes 1.34 crashes when it carries
one out. `tests/kubernetes/test_sidecar_features.py` has those that succeed, with a stand-in.
"""

import json

from heliostat.config.kuberay.quantity import parse_quantity
from tests.kubelet.ray_cluster import RayCluster, group, manifest

# Enough for two workers to start, and less than one more CPU.
FREE_MILLICORES = 700
ONE_ACTOR_AND_THEN_ANOTHER = """
    @ray.remote(num_cpus=1)
    class Worker:
        def pod(self):
            return os.environ["RAY_CLOUD_INSTANCE_ID"]

    first = Worker.remote()
    ray.get(first.pod.remote())
    second = Worker.remote()
    report(ray.get([first.pod.remote(), second.pod.remote()]))
    wait_for("done")
"""


def test_pod_is_launched_when_the_kubelet_finds_a_resize_infeasible_and_then_defers_it(namespace):
    node = namespace.api.request("GET", "/api/v1/nodes/node-1")
    cpus = int(parse_quantity(node["status"]["allocatable"]["cpu"]))
    limits = {"max-cpu": cpus + 8, "max-memory": "1Gi", "resize-timeout": 600}
    annotations = {"ray.io/ippr": json.dumps({"groups": {"cpu": limits}})}
    spec = manifest(group("cpu"), annotations=annotations)
    requests = {"cpu": f"{cpus * 1000 - FREE_MILLICORES}m", "memory": "512Mi"}
    spec["spec"]["autoscalerOptions"]["resources"] = {"requests": requests}
    cluster = RayCluster.start(namespace, spec)

    driver = cluster.driver(ONE_ACTOR_AND_THEN_ANOTHER)
    first, second = driver.next_report()
    assert first != second
    pod = cluster.pods("cpu")[first]
    assert pod["spec"]["containers"][0]["resources"]["limits"]["cpu"] == "1"
    record = json.loads(pod["metadata"]["annotations"]["ray.io/ippr-status"])
    assert (record["suggested-max-cpu"], record["resizing-at"]) == (1, None)
    assert "the pod's Kubernetes node had room for only 1 CPU" in cluster.heliostat("status")
    driver.signal("done")
    driver.finish()
