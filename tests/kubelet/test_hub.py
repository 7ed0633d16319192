"""The chart's hub and its admission policy, with the commands that the docs give."""

import functools
import json
import re

import httpx2

from tests.kubelet.images import HELIOSTAT_IMAGE
from tests.kubelet.node import until
from tests.kubelet.ray_cluster import RayCluster, group, manifest
from tests.kubelet.test_chart import CHART, WAIT, make_volumes
from tests.kubernetes.chart_pods import secret_data
from tests.support.programs import ROOT, program

HUB = "deploy/heliostat-hub"
HEALTHY, ENDED = "CLUSTER_CONDITION_HEALTHY", "CLUSTER_CONDITION_ENDED"


def test_hub_keeps_the_cost_of_an_adopted_cluster_through_its_end_and_a_restore(
    namespace, tmp_path
):
    def ask(*words):
        done = namespace.exec(HUB, "hub", "heliostat", *words, "--output=json", check=False)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def states():
        clusters = ask("status", "--all-clusters", "--ended")["clusters"]
        return {(x["info"]["namespace"], x["info"]["name"]): x["condition"] for x in clusters}

    make_volumes(namespace, tmp_path)
    repository, tag = HELIOSTAT_IMAGE.split(":")
    values = f"--set=image.repository={repository},image.tag={tag},hub.persistence.size=1Gi"
    example = f"--values={ROOT}/examples/kuberay/hub-values.yaml"
    namespace.helm("install", "heliostat", CHART, example, values, *WAIT)
    namespace.kubectl("label", "namespace", namespace.name, "heliostat/hub=heliostat")

    stock = manifest(group("small"), stock=True)
    assert "heliostat" not in json.dumps(stock).lower()
    cluster = RayCluster.start(namespace, stock)
    key = namespace.name, cluster.name
    until(lambda: states() == {key: HEALTHY}, "the cluster to report", poll_s=3)
    token = secret_data(namespace.api, namespace.name, "heliostat-read-token")["token"].decode()
    with namespace.port_forward("service/heliostat-ui", 7470) as address:
        get = functools.partial(httpx2.get, f"http://{address}/", trust_env=False, timeout=60)
        assert get().headers["location"].startswith("/sign-in")
        assert cluster.name in get(headers={"Authorization": f"Bearer {token}"}).text
    assert "link" not in namespace.kubectl("logs", "deploy/heliostat-ui")
    until(lambda: "headgroup" in cluster.heliostat("cost", check=False), "a cost", poll_s=3)
    namespace.kubectl("delete", "raycluster", cluster.name)
    until(lambda: states() == {key: ENDED}, "the cluster to say goodbye", poll_s=3)
    teams = ask("cost", "--by=team")["groups"]
    assert sum(each["cost"] for each in teams) > 0

    docs = (ROOT / "docs/helm.md").read_text().partition("### Backup and restore")[2]
    backup, restore = re.findall("```sh\n(.*?)```", docs, re.DOTALL)[:2]
    lose_the_data = f"kubectl exec {HUB} -- sh -c 'rm /var/lib/heliostat/hub.sqlite*'\n"
    script = (backup + lose_the_data + restore).replace("-n heliostat", f"-n {namespace.name}")
    namespace.command(
        "sh", "-ec", f"cd {tmp_path}\n{script}".replace("kubectl", program("kubectl"))
    )
    assert (states(), ask("cost", "--by=team")["groups"]) == ({key: ENDED}, teams)
    namespace.helm("uninstall", "heliostat")
