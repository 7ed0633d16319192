"""`heliostat adopt` and `unadopt` on a cluster that Ray's own sidecar scales, with work on it."""

from tests.kubelet.images import HELIOSTAT_IMAGE, RAY_IMAGE
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, container_status, group, is_ready, manifest
from tests.kubernetes.pods import HEAD_GROUP

# The counter would begin again in a restarted actor, if it were allowed to restart.
ACTOR_AND_TASKS = """
    @ray.remote(num_cpus=1, max_restarts=0)
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    @ray.remote(num_cpus=1, max_retries=0)
    def pod():
        return os.environ["RAY_CLOUD_INSTANCE_ID"]

    counter = Counter.remote()
    report(ray.get(counter.add.remote()))
    for signal in ("adopted", "unadopted"):
        wait_for(signal)
        report(ray.get([counter.add.remote(), pod.remote()]))
    wait_for("done")
"""


def test_adopting_and_rolling_back_under_an_actor_that_cannot_restart(namespace):
    spec = manifest(group("cpu"), stock=True, idle_timeout_s=5)
    # Ray's autoscaler ignores SIGTERM, so each swap away from it takes this long.
    spec["spec"]["headGroupSpec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 3
    # Unlike `env`, this is read at each start, and `adopt` cannot see it beforehand.
    spec["spec"]["autoscalerOptions"]["envFrom"] = [{"configMapRef": {"name": "mode"}}]
    namespace.kubectl("create", "configmap", "mode", "--from-literal=HELIOSTAT_MODE=shadow")
    cluster = RayCluster.start(namespace, spec)
    driver = cluster.driver(ACTOR_AND_TASKS)
    assert driver.next_report() == 1
    head, (actors_pod,) = cluster.head, cluster.pods("cpu")
    options = cluster.read()["spec"]["autoscalerOptions"]

    def run(verb, *flags):
        done = namespace.heliostat(verb, f"{namespace.name}/{cluster.name}", *flags, check=False)
        print(f"$ heliostat {verb}", *flags, f"\n{done.stdout}{done.stderr}")
        return done

    def sidecar():
        """Its image and its restarts, once the rest of the head pod is seen to be untouched."""
        pod = cluster.pods(HEAD_GROUP)[head]
        assert is_ready(pod)
        assert container_status(pod)["restartCount"] == 0
        restarts = container_status(pod, "autoscaler")["restartCount"]
        return pod["spec"]["containers"][1]["image"], restarts

    def scales_up_and_down(signal, count):
        driver.signal(signal)
        counted, tasks_pod = driver.next_report()
        assert (counted, tasks_pod != actors_pod) == (count, True)
        until(lambda: list(cluster.pods("cpu")) == [actors_pod], "the idle pod to go")

    assert "cannot pull" in run("adopt", "--image", "localhost/heliostat:typo").stderr
    assert "holds Ray's autoscaler" in run("adopt", "--image", RAY_IMAGE).stderr
    assert run("adopt", "--image", HELIOSTAT_IMAGE, "--dry-run").returncode == 0
    assert sidecar() == (RAY_IMAGE, 0)

    failed = run("adopt", "--image", HELIOSTAT_IMAGE, "--timeout", "45s").stderr
    assert "shadow mode" in failed
    assert "again, and it scales" in failed
    assert sidecar() == (RAY_IMAGE, 2)
    assert cluster.read()["spec"]["autoscalerOptions"] == options

    namespace.kubectl("patch", "configmap", "mode", "--type=merge", '--patch={"data": null}')
    assert run("adopt", "--image", HELIOSTAT_IMAGE).returncode == 0
    assert sidecar() == (HELIOSTAT_IMAGE, 3)
    assert cluster.read()["spec"]["autoscalerOptions"] == options | {"image": HELIOSTAT_IMAGE}
    scales_up_and_down("adopted", 2)

    assert "Warning" not in run("unadopt").stdout
    assert sidecar() == (RAY_IMAGE, 4)
    assert cluster.read()["spec"]["autoscalerOptions"] == options
    scales_up_and_down("unadopted", 3)

    driver.signal("done")
    driver.finish()
    assert "image-test" not in namespace.kubectl("get", "pods")
