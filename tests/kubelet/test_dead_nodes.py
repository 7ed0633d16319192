"""A pod outlives its drained Ray node until its liveness probe fails.

With `autoscalerOptions.version: v2` the pod then fails. Without it, the container starts again.
"""

from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, container_status, group, is_ready, manifest

HEALTH = {"httpGet": {"path": "/api/healthz", "port": 52365}, "timeoutSeconds": 10}
# KubeRay's own readiness probe fails after 50 s, and its liveness probe after ten minutes.
QUICK_PROBES = {
    "startupProbe": HEALTH | {"periodSeconds": 2, "failureThreshold": 100},
    "readinessProbe": HEALTH | {"periodSeconds": 1, "failureThreshold": 2},
    "livenessProbe": HEALTH | {"periodSeconds": 2, "failureThreshold": 6},
}


def drain_with_a_slow_operator(namespace, version):
    """Returns when the only worker's node is dead, and its Ray container still runs."""
    workers = group("cpu", minReplicas=1, maxReplicas=1)
    workers["template"]["spec"]["containers"][0] |= QUICK_PROBES
    spec = manifest(workers, idle_timeout_s=20)
    spec["spec"]["autoscalerOptions"]["version"] = version
    cluster = RayCluster.start(namespace, spec)
    (name,) = until(lambda: cluster.pods("cpu"), "its pod")
    until(lambda: is_ready(cluster.pods("cpu")[name]), "the pod to be ready")

    namespace.operator.pause()
    cluster.set_fields("cpu", minReplicas=0)
    until(lambda: cluster.named_for_deletion("cpu") == [name], "the pod to be named")
    assert name not in cluster.live_nodes()
    pod = until(lambda: not is_ready(pod := cluster.pods("cpu")[name]) and pod, "a failed probe")
    ray = container_status(pod)
    assert (list(ray["state"]), ray["restartCount"]) == (["running"], 0)
    return cluster, name


def test_with_version_v2_the_pod_fails_and_is_not_replaced(namespace):
    cluster, name = drain_with_a_slow_operator(namespace, "v2")
    until(
        lambda: cluster.pods("cpu")[name]["status"]["phase"] in ("Failed", "Succeeded"),
        "the liveness probe to end the pod",
    )
    namespace.operator.resume()
    cluster.wait_for_no_pods("cpu")
    assert [each.name for each in namespace.operator.deletions] == [name]


def test_without_a_version_ray_starts_again_and_the_pod_is_kept_for_its_work(namespace):
    cluster, name = drain_with_a_slow_operator(namespace, None)
    until(lambda: name in cluster.live_nodes(), "Ray to start again")
    driver = cluster.driver("""
        actor = Resident.options(num_cpus=1).remote()
        report(ray.get(actor.pod.remote()))
        wait_for("operator")
        report(ray.get(actor.pod.remote()))
    """)
    assert driver.next_report() == name
    until(lambda: not cluster.named_for_deletion("cpu"), "the pod's name to be taken back")
    assert cluster.groups()["cpu"]["replicas"] == 1
    namespace.operator.reconcile()
    namespace.operator.resume()
    driver.signal("operator")
    assert (driver.next_report(), namespace.operator.deletions) == (name, [])
    assert container_status(cluster.pods("cpu")[name])["restartCount"] == 1
