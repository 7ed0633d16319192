"""Heliostat's image as the sidecar of a RayCluster, with KubeRay's default Role."""

import json

from tests.kubelet.every_command import run_every_command
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, container_status, group, manifest

TWO_TASKS = """
    @ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.01})
    class Meeting:
        pods, is_over = [], False

        def join(self, pod):
            self.pods.append(pod)

        def end(self):
            self.is_over = True

        def state(self):
            return self.pods, self.is_over

    # A task gives up its CPU while it waits for a result, but not its memory.
    @ray.remote(num_cpus=1, memory=600 * 2**20, max_retries=0)
    def task(meeting):
        meeting.join.remote(own_pod())
        while not ray.get(meeting.state.remote())[1]:
            time.sleep(0.5)
        return own_pod()

    meeting = Meeting.remote()
    tasks = [task.remote(meeting) for _ in range(2)]
    while len(pods := ray.get(meeting.state.remote())[0]) < 2:
        time.sleep(0.5)
    report(pods)
    wait_for("done")
    meeting.end.remote()
    report(ray.get(tasks))
"""


def events(cluster, name):
    lines = (json.loads(line) for line in cluster.sidecar_log().splitlines())
    return [line for line in lines if line["event"] == name]


def test_tasks_get_pods_which_go_when_they_end_although_heliostat_is_killed(namespace):
    cluster = RayCluster.start(namespace, manifest(group("cpu")))
    driver = cluster.driver(TWO_TASKS)
    pods = sorted(driver.next_report())
    assert pods == sorted(cluster.pods("cpu"))

    assert "is healthy" in cluster.heliostat("status")
    why = cluster.heliostat("why")
    assert "launch 2 x cpu" in why
    assert all(pod in why for pod in pods)
    assert "2 cpu" in cluster.in_head("ray", "status")
    # `pause` and `resume` need the token, which this container has nowhere to store.
    run_every_command(namespace, cluster.head, "autoscaler")

    (started,) = events(cluster, "sidecar_started")
    namespace.exec(cluster.head, "autoscaler", "bash", "-c", f"kill -KILL {started['pid']}")
    driver.signal("done")
    assert sorted(driver.next_report()) == pods
    cluster.wait_for_no_pods("cpu")
    deleted = sorted((each.name, each.cause) for each in namespace.operator.deletions)
    assert deleted == [(pod, "listed") for pod in pods]
    assert len(events(cluster, "sidecar_restarting")) == 1
    sidecar = container_status(cluster.pods("headgroup")[cluster.head], "autoscaler")
    assert (sidecar["ready"], sidecar["restartCount"]) == (True, 0)
    assert "sidecar_restarting" in cluster.in_head(
        "cat", "/tmp/ray/session_latest/logs/monitor.log"
    )


def test_work_falls_back_to_another_group_when_the_scheduler_has_no_room(namespace):
    namespace.node.set_gpus(1)
    cluster = RayCluster.start(namespace, manifest(group("pair", gpu=2), group("single", gpu=1)))
    prices = {"pair": 1, "single": 3}
    cluster.set_policy(prices=prices)
    until(lambda: "3.00" in cluster.heliostat("status", check=False), "the prices to be read")
    driver = cluster.driver("report(ray.get(ray.remote(num_gpus=1)(own_pod).remote()))")
    until(
        lambda: "1 Insufficient nvidia.com/gpu" in cluster.heliostat("status", check=False),
        "status to give the scheduler's message",
    )
    (stuck,) = cluster.pods("pair")
    assert not cluster.pods("single")

    # The default is five minutes.
    cluster.set_policy(prices=prices, capacity_deadline_s=5)
    assert driver.next_report().startswith("shop-single-worker-")
    cluster.wait_for_no_pods("pair")
    assert stuck in [each.name for each in namespace.operator.deletions]
    assert "Insufficient nvidia.com/gpu" in cluster.heliostat("why", "pair")
