"""What a kubelet does with the image patches by which Heliostat cancels and restarts a pod."""

from ray.core.generated import autoscaler_pb2 as ray_pb

from tests.e2e.proxy import proxy_to
from tests.kubelet.node import NODE_IP, until
from tests.kubelet.ray_cluster import RayCluster, container_status, group, manifest
from tests.kubernetes.api_server import core_path
from tests.kubernetes.pods import AUTOSCALER_COMMAND, NODE_TYPE


def test_cancelled_pod_that_gets_a_host_before_the_operator_acts_never_starts_ray(namespace):
    cluster = RayCluster.start(namespace, manifest(group("gpu", gpu=1, minReplicas=1)))
    (pod,) = until(lambda: cluster.pods("gpu"), "its pod")
    namespace.operator.pause()
    cluster.set_fields("gpu", minReplicas=0, maxReplicas=0)
    until(lambda: cluster.named_for_deletion("gpu") == [pod], "the cancellation")

    def ray_container():
        return container_status(cluster.pods("gpu")[pod])

    namespace.node.set_gpus(1)
    until(lambda: "InvalidImageName" in str(ray_container()), "the kubelet to refuse the image")
    assert "containerID" not in ray_container()
    assert list(cluster.live_nodes()) == [cluster.head]
    namespace.operator.resume()
    cluster.wait_for_no_pods("gpu")


def test_drained_host_is_restarted_in_place_when_its_sibling_has_taken_work(namespace):
    """Work lands between the replica's two drains, which a proxy before the GCS holds apart."""
    gcs = {"selector": {NODE_TYPE: "head"}, "ports": [{"port": 6379}]}
    service = {"metadata": {"name": "gcs"}, "spec": gcs | {"publishNotReadyAddresses": True}}
    service = namespace.api.request("POST", core_path(namespace.name, "services"), service)

    def nodes(*statuses):
        listed = cluster.live_nodes().items()
        return {pod: n.node_id for pod, n in listed if "slice" in pod and n.status in statuses}

    def land_work_on_the_second_host():
        until(lambda: len(nodes(ray_pb.IDLE)) == 1, "the first host to leave")
        driver.signal("first")
        busy.extend(until(lambda: nodes(ray_pb.RUNNING), "the second host to take the actor"))

    with proxy_to(f"{service['spec']['clusterIP']}:6379", NODE_IP) as proxy:
        spec = manifest(group("slice", numOfHosts=2, minReplicas=1, maxReplicas=1))
        command = f"{AUTOSCALER_COMMAND} --gcs-address {proxy.address}"
        spec["spec"]["autoscalerOptions"]["args"] = [command]
        cluster = RayCluster.start(namespace, spec)
        driver = cluster.driver("""
            report("connected")
            actors = []
            for signal in ("first", "second"):
                wait_for(signal)
                actors.append(Resident.options(num_cpus=1).remote())
            report(ray.get([actor.pod.remote() for actor in actors]))
        """)
        driver.next_report()
        before = until(lambda: len(idle := nodes(ray_pb.IDLE)) == 2 and idle, "both hosts")
        busy, hooks = [], proxy.before
        hooks["DrainNode"] = lambda: hooks.update(DrainNode=land_work_on_the_second_host)
        cluster.set_fields("slice", minReplicas=0)
        (refused,) = until(lambda: busy, "the second drain")
        (accepted,) = before.keys() - {refused}

        until(lambda: accepted in nodes(ray_pb.IDLE), "Ray to start again on the drained host")
        after, pods = nodes(ray_pb.IDLE, ray_pb.RUNNING), cluster.pods("slice")
        assert (after[accepted] != before[accepted], after[refused]) == (True, before[refused])
        assert [container_status(pods[p])["restartCount"] for p in (accepted, refused)] == [1, 0]
        assert not namespace.operator.deletions

        driver.signal("second")
        assert driver.next_report() == [refused, accepted]
        cluster.wait_for_no_pods("slice")
