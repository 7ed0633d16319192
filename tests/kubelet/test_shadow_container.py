"""The example's third container, in shadow mode beside Ray's own sidecar."""

import json

import yaml

from tests.kubelet.images import HELIOSTAT_IMAGE
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, container_status, group, is_ready, manifest
from tests.kubernetes.pods import HEAD_GROUP
from tests.support.programs import ROOT

SHADOW = "heliostat-shadow"
ACTOR = """
    actor = ray.remote(num_cpus=1)(type("Actor", (), {})).remote()
    report(ray.get(actor.__ray_ready__.remote()))
    wait_for("done")
    ray.get(actor.__ray_ready__.remote())
"""


def with_the_examples_container():
    """Ray prefers the group that fits best, which here is the more expensive one."""
    job = yaml.safe_load((ROOT / "examples/kuberay/shadow-rayjob.yaml").read_text())
    example = job["spec"]["rayClusterSpec"]
    cluster = manifest(
        group("snug"),
        group("roomy", cpu=2),
        stock=True,
        annotations={"heliostat/policy": "prices: {snug: 1.0, roomy: 0.25}"},
        authOptions=example["authOptions"],
    )
    theirs, ours = (x["headGroupSpec"]["template"]["spec"] for x in (example, cluster["spec"]))
    ours["containers"].append(theirs["containers"][1] | {"image": HELIOSTAT_IMAGE})
    ours |= {"volumes": theirs["volumes"], "terminationGracePeriodSeconds": 3}
    return cluster


def test_third_container_compares_and_harms_nothing(namespace):
    cluster = RayCluster.start(namespace, with_the_examples_container())
    head = cluster.head

    def in_shadow(*words):
        return namespace.exec(head, SHADOW, *words, check=False).stdout

    def report():
        return json.loads(in_shadow("heliostat", "shadow", "--output=json") or "{}")

    def totals():
        return report().get("totals", {})

    until(lambda: totals().get("observed", "0s") != "0s", "the comparison to begin", poll_s=3)
    driver = cluster.driver(ACTOR)
    driver.next_report()
    until(lambda: totals().get("differences") and totals()["ray_cost"], "a difference", poll_s=3)
    print(text := in_shadow("heliostat", "shadow"))
    assert "Ray launched 1 x snug; Heliostat would have launched 1 x roomy" in " ".join(
        text.split()
    )
    assert not cluster.pods("roomy")

    before = report()
    lines = map(json.loads, namespace.logs(head, SHADOW).splitlines())
    (pid,) = (line["pid"] for line in lines if line["event"] == "sidecar_started")
    in_shadow("bash", "-c", f"kill -KILL {pid}")
    until(lambda: "sidecar_restarting" in namespace.logs(head, SHADOW), "the restart")
    after = until(lambda: (now := report()).get("differences") and now, "the totals", poll_s=3)
    assert after["differences"] == before["differences"]
    assert after["totals"]["start_time"] == before["totals"]["start_time"]
    assert "Address already in use" not in cluster.sidecar_log()

    # The next step for someone who likes the report. The two Heliostats then share the pod's ports.
    namespace.heliostat("adopt", f"{namespace.name}/{cluster.name}", "--image", HELIOSTAT_IMAGE)
    assert "metrics are not served" not in cluster.heliostat("status")
    pod = cluster.pods(HEAD_GROUP)[head]
    assert is_ready(pod)
    assert container_status(pod, SHADOW)["restartCount"] == 0
    driver.signal("done")
    driver.finish()
