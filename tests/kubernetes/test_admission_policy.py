"""The admission policies of the hub's chart, on the real API server."""

import base64
import copy
import json
import subprocess
from secrets import token_hex

import pytest

from heliostat.config.kuberay.cluster import LEAST_SIDECAR_MIB
from heliostat.config.loading import cluster_config_with_policy
from heliostat.config.parsing.document import Document
from tests.kubernetes import manifests
from tests.kubernetes.api_server import ApiError, cluster_path, core_path
from tests.kubernetes.pods import AUTOSCALER_COMMAND, head_pod, worker_pod
from tests.kubernetes.test_chart import CHART, helm, reaching, succeeded
from tests.support.programs import program
from tests.support.waiting import wait_until

IMAGE = "registry.example.com/heliostat:7"
VALUES = {
    "hub": {"enabled": True},
    "image": {"repository": IMAGE[:-2], "tag": "7", "pullSecrets": ["ours"]},
}
TOKEN_FOLDER = "/var/run/secrets/heliostat-hub"
SKIPPED = "adopt.heliostat/skipped"


def cluster(options=None, head=None, **fields):
    """`options` are added to `autoscalerOptions`, and `head` to the head pod's spec."""
    made = manifests.ray_cluster(f"c-{token_hex(4)}", manifests.group("small"), **fields)
    del made["metadata"]["annotations"]
    made["spec"]["autoscalerOptions"] |= options or {}
    made["spec"]["headGroupSpec"]["template"]["spec"] |= head or {}
    return made


def with_env(**variables):
    return {"env": [{"name": name, "value": value} for name, value in variables.items()]}


def sidecar(pod):
    (found,) = (each for each in pod["spec"]["containers"] if each["name"] == "autoscaler")
    return found


def hub_env(pod):
    entries = [each for each in sidecar(pod)["env"] if each["name"].startswith("HELIOSTAT_HUB")]
    found = {each["name"]: each.get("value") for each in entries}
    assert len(found) == len(entries)
    return found


def token_holders(pod):
    """The containers that mount a token for the hub, and where."""
    volumes = {
        each["name"]
        for each in pod["spec"]["volumes"]
        for source in each.get("projected", {}).get("sources", ())
        if source["serviceAccountToken"]["audience"] == "heliostat-hub"
    }
    return [
        (container["name"], mount["mountPath"])
        for container in pod["spec"]["containers"]
        for mount in container.get("volumeMounts", ())
        if mount["name"] in volumes
    ]


class Release:
    """A hub's release, and a namespace that has its label."""

    def __init__(self, api):
        self.api, self.name = api, f"heliostat-{token_hex(4)}"
        self.home, self.team, self._unlabelled = (api.new_namespace() for _ in range(3))
        self.address = f"{self.name}-hub.{self.home}.svc:7464"
        labels = {"heliostat/hub": self.name, "pod-security.kubernetes.io/enforce": "baseline"}
        api.request("PATCH", core_path(self.team), {"metadata": {"labels": labels}})

    def install(self, values=VALUES):
        where = reaching(self.api, self.home)
        succeeded(helm("upgrade", "--install", self.name, CHART, *where, values=values))

        def is_in_force():
            try:
                return hub_env(self.head(self.admit(cluster())))
            except ApiError as error:
                # For some seconds after its start, the server has not read the CRD's schema.
                if error.code != 503:
                    raise

        wait_until(is_in_force, "the policies to be in force", poll_s=0.2)

    def uninstall(self):
        command = [program("helm"), "uninstall", self.name, *reaching(self.api, self.home)]
        subprocess.run(command, check=True, timeout=120)

    def set_ca(self, ca):
        """Returns when head pods get it."""
        text = base64.b64encode(ca).decode() if ca else None
        path = core_path(self.home, "secrets", f"{self.name}-tls")
        self.api.request("PATCH", path, {"data": {"ca.crt": text}})
        adopted = self.admit(cluster())
        wait_until(lambda: hub_env(self.head(adopted)).get("HELIOSTAT_HUB_CA") == text, "the CA")
        return text

    def admit(self, manifest, namespace=None):
        path = cluster_path(namespace or self.team)
        return self.api.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", manifest)

    def as_written(self, manifest):
        """With the CRD's defaults."""
        return self.admit(manifest, self._unlabelled)

    def admit_pod(self, pod):
        return self.api.request("POST", core_path(self.team, "pods?dryRun=All"), pod)

    def head(self, admitted):
        return self.admit_pod(head_pod(admitted))

    def kubectl(self, *words, manifest):
        command = [program("kubectl"), *reaching(self.api, self.team), *words, "-ojson", "-f", "-"]
        done = subprocess.run(command, input=json.dumps(manifest), capture_output=True, text=True)
        return json.loads(succeeded(done))


@pytest.fixture(scope="module")
def hub(api_server):
    release = Release(api_server)
    release.install()
    release.ca = release.set_ca(b"the CA")
    yield release
    release.uninstall()


def test_new_cluster_gets_the_image_and_only_its_sidecar_gets_a_token(hub):
    manifest = cluster()
    del manifest["spec"]["autoscalerOptions"]
    admitted, expected = hub.admit(manifest), hub.as_written(manifest)["spec"]
    expected["autoscalerOptions"] = {"image": IMAGE, "imagePullPolicy": "IfNotPresent"}
    expected["headGroupSpec"]["template"]["metadata"] = {"labels": {"heliostat/hub": hub.name}}
    assert admitted["spec"] == expected
    head = hub.head(admitted)
    assert hub_env(head) == {"HELIOSTAT_HUB": hub.address, "HELIOSTAT_HUB_CA": hub.ca}
    assert token_holders(head) == [("autoscaler", TOKEN_FOLDER)]
    assert head["spec"]["imagePullSecrets"] == [{"name": "ours"}]
    worker = hub.admit_pod(worker_pod(admitted, admitted["spec"]["workerGroupSpecs"][0], {}))
    assert "heliostat" not in json.dumps(worker["spec"]).lower()


def test_what_the_user_wrote_is_kept_and_a_second_pass_adds_nothing(hub):
    mount = {"name": "data", "mountPath": "/data"}
    manifest = cluster(
        with_env(A="1") | {"volumeMounts": [mount], "imagePullPolicy": "Always"},
        {"volumes": [{"name": "data", "emptyDir": {}}], "imagePullSecrets": [{"name": "theirs"}]},
    )
    manifest["spec"]["headGroupSpec"]["template"]["metadata"] = {"labels": {"team": "a"}}
    admitted, expected = hub.admit(manifest), hub.as_written(manifest)["spec"]
    expected["autoscalerOptions"]["image"] = IMAGE
    expected["headGroupSpec"]["template"]["metadata"]["labels"]["heliostat/hub"] = hub.name
    assert admitted["spec"] == expected
    assert hub.admit(manifest | {"spec": expected})["spec"] == expected

    head = hub.head(admitted)
    assert {"name": "A", "value": "1"} in sidecar(head)["env"]
    assert mount in sidecar(head)["volumeMounts"]
    assert head["spec"]["imagePullSecrets"] == [{"name": "theirs"}, {"name": "ours"}]
    assert hub.admit_pod(head_pod(admitted) | {"spec": head["spec"]})["spec"] == head["spec"]


def test_own_image_is_kept_and_told_of_the_hub(hub):
    admitted = hub.admit(cluster({"image": "mine:1", "command": ["/my/wrapper"]}))
    head = hub.head(admitted)
    assert (sidecar(head)["image"], hub_env(head)["HELIOSTAT_HUB"]) == ("mine:1", hub.address)
    assert "imagePullPolicy" not in admitted["spec"]["autoscalerOptions"]
    assert "imagePullSecrets" not in head["spec"]


@pytest.mark.parametrize("address", ["elsewhere:7464", ""])
def test_own_hub_gets_neither_our_ca_nor_a_token(hub, address):
    head = hub.head(hub.admit(cluster(with_env(HELIOSTAT_HUB=address))))
    assert (sidecar(head)["image"], token_holders(head)) == (IMAGE, [])
    assert hub_env(head) == {"HELIOSTAT_HUB": address or None}


@pytest.mark.parametrize("name", ["HELIOSTAT_HUB_CA", "HELIOSTAT_HUB_CA_FILE"])
def test_own_ca_and_token_are_kept(hub, name):
    mounts = {"volumeMounts": [{"name": "mine", "mountPath": TOKEN_FOLDER}]}
    volumes = {"volumes": [{"name": "mine", "secret": {"secretName": "token"}}]}
    head = hub.head(hub.admit(cluster(with_env(**{name: "mine"}) | mounts, volumes)))
    assert hub_env(head) == {"HELIOSTAT_HUB": hub.address, name: "mine"}
    assert token_holders(head) == []


def _ray(image):
    return {"containers": [{"name": "ray", "image": image}]}


_SHADOW = {"name": "shadow", "image": IMAGE} | with_env(HELIOSTAT_MODE="shadow")


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        (cluster(upgradeStrategy={"type": "Recreate"}), "Recreate"),
        (cluster({"image": IMAGE}, upgradeStrategy={"type": "Recreate"}), "Recreate"),
        (cluster(managedBy="kueue.x-k8s.io/multikueue"), "managedBy"),
        (cluster({"command": ["python", "mine.py"]}), "command of your own"),
        (cluster({"args": [f"pip install x; {AUTOSCALER_COMMAND}"]}), "command of your own"),
        (cluster({"resources": {"limits": {"memory": f"{LEAST_SIDECAR_MIB - 1}Mi"}}}), "256Mi"),
        (cluster({"resources": {"limits": {"memory": 200_000_000}}}), "256Mi"),
        (cluster({"imagePullPolicy": "Never"}), "could not be pulled"),
        (cluster(with_env(HELIOSTAT_SIDECAR="idle")), "idle"),
        (cluster(head={"containers": [*_ray("ray")["containers"], _SHADOW]}), "shadow"),
        (cluster(head=_ray("rayproject/ray-ml:2.9.3-gpu")), "Ray 2.9 is older"),
        (cluster(head=_ray("mine:3.1"), rayVersion="2.46.0"), "Ray 2.46 is older"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cluster_that_could_lose_work_is_left_as_written_and_told_why(hub, manifest, reason):
    admitted = hub.admit(manifest)
    assert admitted["spec"] == hub.as_written(manifest)["spec"]
    assert reason in admitted["metadata"]["annotations"][SKIPPED]


@pytest.mark.parametrize(
    "manifest",
    [
        cluster({"args": ["ulimit -n 65536;\n  $KUBERAY_GEN_AUTOSCALER_START_CMD\n"]}),
        cluster({"command": ["/bin/bash", "-lc", "--"], "args": [AUTOSCALER_COMMAND]}),
        cluster({"resources": {"limits": {"memory": f"{LEAST_SIDECAR_MIB}Mi"}}}),
        cluster({"image": "", "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"key": "k"}}}]}),
        cluster(head=_ray("rayproject/ray:2.47.1"), rayVersion="2.9.0"),
        cluster(head=_ray("mine:1.0"), rayVersion="nightly"),
        cluster(upgradeStrategy={"type": "None"}, managedBy="ray.io/kuberay-operator"),
    ],
)
def test_harmless_settings_do_not_keep_a_cluster_from_being_adopted(hub, manifest):
    assert hub.admit(manifest)["spec"]["autoscalerOptions"]["image"] == IMAGE


def test_cluster_that_opts_out_or_does_not_autoscale_is_untouched(hub):
    labelled, head_labelled, unstated = cluster(), cluster(), cluster()
    opt_out = {"labels": {"heliostat/adopt": "false"}}
    labelled["metadata"] |= opt_out
    head_labelled["spec"]["headGroupSpec"]["template"]["metadata"] = opt_out
    del unstated["spec"]["enableInTreeAutoscaling"]
    for manifest in (labelled, head_labelled, unstated, cluster(enableInTreeAutoscaling=False)):
        admitted = hub.admit(manifest)
        assert admitted["spec"] == hub.as_written(manifest)["spec"]
        assert "heliostat" not in json.dumps(hub.head(admitted)["spec"]).lower()


def test_heliostat_finds_no_fault_in_what_the_policy_writes(hub):
    def diagnostics(admitted):
        config = cluster_config_with_policy(Document("cluster", admitted, None))
        return [each.code for each in config.diagnostics]

    for manifest in (cluster(), cluster(upgradeStrategy={"type": "Recreate"})):
        assert diagnostics(hub.admit(manifest)) == diagnostics(hub.as_written(manifest))


def test_cluster_that_the_policy_cannot_read_is_still_made(hub):
    manifest = cluster(head={"containers": []})
    assert hub.admit(manifest)["spec"] == hub.as_written(manifest)["spec"]


@pytest.mark.parametrize("side", ["--server-side=false", "--server-side=true"])
def test_applying_the_original_manifest_again_changes_nothing(hub, side):
    manifest = cluster(with_env(A="1"), {"volumes": [{"name": "data", "emptyDir": {}}]})
    manifest["spec"]["headGroupSpec"]["template"]["metadata"] = {"labels": {"team": "a"}}
    made = hub.kubectl("apply", side, manifest=manifest)
    again = hub.kubectl("apply", side, manifest=manifest)
    assert (again["spec"], again["metadata"]["generation"]) == (made["spec"], 1)
    assert token_holders(hub.head(again)) == [("autoscaler", TOKEN_FOLDER)]


def test_update_is_stored_as_it_was_sent(hub):
    """A RayService overwrites its cluster's spec in the same way."""
    manifest = cluster()
    made = hub.kubectl("create", manifest=manifest)
    assert made["spec"]["autoscalerOptions"]["image"] == IMAGE
    replaced = hub.kubectl("replace", manifest=manifest)
    assert replaced["spec"] == hub.as_written(manifest)["spec"]
    assert "heliostat" not in json.dumps(hub.head(replaced)["spec"]).lower()


def test_head_pods_are_made_at_every_stage_of_a_hub_and_get_its_current_ca(api_server, hub):
    # The API server lets go of a kind of parameter only when no binding at all names it.
    hub.uninstall()
    try:
        wait_until(lambda: hub.admit(cluster())["spec"] == hub.as_written(cluster())["spec"], "it")
        values = copy.deepcopy(VALUES) | {"tls": {"enabled": False}}
        hub.install(values)
        adopted = hub.admit(cluster())
        plaintext = {"HELIOSTAT_HUB": hub.address, "HELIOSTAT_HUB_PLAINTEXT": "true"}
        assert hub_env(hub.head(adopted)) == plaintext

        hub.install()
        hub.set_ca(b"a new CA")
        hub.set_ca(None)
        assert hub_env(hub.head(adopted)) == {"HELIOSTAT_HUB": hub.address}

        api_server.request("DELETE", core_path(hub.home, "secrets", f"{hub.name}-tls"))
        wait_until(lambda: not hub_env(hub.head(adopted)), "a head pod with no parameter")
    finally:
        hub.install()
        hub.set_ca(b"the CA")
