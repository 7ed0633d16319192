"""`heliostat adopt` and `unadopt` on a real API server. `tests/kubelet` adds a real kubelet."""

import os
import signal
import subprocess

import httpx2
import lightkube
import pytest

from heliostat_cli.commands.adopt import api, swap
from heliostat_cli.commands.adopt.sidecar import WHICH_SCRIPT
from heliostat_instances.providers.kuberay.pods import CANCELLED_SUFFIX
from tests.kubernetes.adopt_rig import BRIEFLY, HELIOSTAT, NEWER, OWN_RAY, Rig
from tests.kubernetes.api_server import core_path
from tests.kubernetes.kubelets import write_status
from tests.kubernetes.manifests import IMAGE as RAY
from tests.kubernetes.manifests import group
from tests.kubernetes.pods import head_pod
from tests.kubernetes.sidecar_kubelet import SidecarKubelet
from tests.support.programs import ROOT


@pytest.fixture
def rig(api_server, namespace, monkeypatch, capsys):
    monkeypatch.setenv("KUBECONFIG", str(api_server.kubeconfig()))
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    monkeypatch.setattr(api, "POLL_S", 0.05)
    monkeypatch.setattr(swap, "FIRST_BACKOFF_S", 0.01)
    with SidecarKubelet(api_server, namespace) as kubelet:
        monkeypatch.setattr(lightkube.AsyncClient, "exec", staticmethod(kubelet.exec))
        monkeypatch.setattr(lightkube.AsyncClient, "log", staticmethod(kubelet.log))
        yield Rig(api_server, namespace, kubelet, monkeypatch, capsys)


def succeeds(done):
    assert done.status == 0, done.text
    return done.text


def fails(done, *phrases):
    assert done.status == 1, done.text
    for phrase in phrases:
        assert phrase in done.text


def spec(**fields):
    return lambda manifest: manifest["spec"].update(fields)


def metadata(**fields):
    return lambda manifest: manifest["metadata"].update(fields)


def owned_by(kind):
    owner = {"apiVersion": "ray.io/v1", "kind": kind, "name": "app", "uid": "1", "controller": True}
    return metadata(ownerReferences=[owner])


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: None,
        lambda manifest: manifest["spec"].pop("autoscalerOptions"),
        spec(autoscalerOptions={}),
        spec(autoscalerOptions={"version": "v2", "image": OWN_RAY}),
    ],
    ids=["v2", "no options", "empty options", "own image"],
)
def test_unadopt_restores_what_was_there_before_adopt_and_an_upgrade(rig, edit):
    rig.create(edit)
    before, first = rig.state(), rig.kubelet.starts[0]
    assert "Heliostat scales" in succeeds(rig.adopt())
    assert rig.images() == (HELIOSTAT, HELIOSTAT)
    assert "Warning" not in succeeds(rig.adopt(NEWER))
    assert rig.images() == (NEWER, NEWER)
    assert "Ray's autoscaler scales" in succeeds(rig.unadopt())
    assert rig.state() == before
    assert rig.kubelet.starts == [first, HELIOSTAT, NEWER, first]


def test_running_either_command_twice_changes_nothing_more(rig):
    rig.create(image=OWN_RAY)
    for command in (rig.adopt, rig.unadopt):
        succeeds(command())
        with rig.unchanged():
            succeeds(command())
    assert rig.images() == (OWN_RAY, OWN_RAY)


@pytest.mark.parametrize("upgraded", [False, True])
def test_cluster_that_was_adopted_by_hand_goes_back_to_the_heads_image(rig, upgraded):
    rig.create(image="registry.test/in-house:1")
    if upgraded:
        succeeds(rig.adopt())
    succeeds(rig.unadopt())
    assert rig.images() == (None, RAY)


@pytest.mark.parametrize(("edited", "restored"), [(OWN_RAY, OWN_RAY), ("x.test/in-house", None)])
def test_image_that_only_the_resource_names_is_restored_if_it_is_rays(rig, edited, restored):
    rig.create()
    rig.patch(autoscalerOptions={"image": edited})
    succeeds(rig.adopt())
    succeeds(rig.unadopt())
    assert rig.images() == (restored, restored or RAY)


def test_sidecar_that_never_started_for_a_typo_is_mended(rig):
    rig.create(image="registry.test/heliostat:missing")
    succeeds(rig.unadopt())
    assert rig.images() == (None, RAY)


def test_unadopt_can_be_given_the_image(rig):
    rig.create(image=HELIOSTAT)
    with rig.unchanged():
        fails(rig.unadopt("--image", NEWER), "holds Heliostat, not Ray's autoscaler")
    succeeds(rig.unadopt("--image", OWN_RAY))
    assert rig.images() == (OWN_RAY, OWN_RAY)


def test_dry_run_shows_both_changes_and_makes_none(rig):
    rig.create()
    with rig.unchanged():
        text = succeeds(rig.adopt(HELIOSTAT, "--dry-run"))
    assert f"spec.autoscalerOptions.image: (not set) -> {HELIOSTAT}" in text
    assert f"container autoscaler: {RAY} -> {HELIOSTAT}" in text
    assert not rig.kubelet.tested
    succeeds(rig.adopt())
    rig.kubelet.leaving = 2
    with rig.unchanged():
        text = succeeds(rig.unadopt("--dry-run"))
    assert f"{HELIOSTAT} -> {RAY}" in text
    assert "would wait for 2 nodes" in text
    assert not any("pause" in each for each in rig.kubelet.commands)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("registry.test/heliostat:missing", "imagePullSecrets (it has none)"),
        ("registry.test/heliostat:huge", "raise --timeout"),
        ("registry.test/nginx", "ray: command not found"),
        (OWN_RAY, "holds Ray's autoscaler, not Heliostat"),
    ],
)
def test_image_that_fails_its_test_never_reaches_the_head_pod(rig, image, cause):
    rig.create()
    with rig.unchanged():
        fails(rig.adopt(image, *BRIEFLY), cause, "Nothing was changed")


def test_image_is_tested_as_the_sidecar_would_run(rig):
    secrets, user = [{"name": "registry"}], {"runAsUser": 1234}
    rig.create(
        edit_pod=lambda pod: pod["spec"].update(imagePullSecrets=secrets),
        securityContext=user,
        imagePullPolicy="Always",
    )
    succeeds(rig.adopt())
    (pod,) = rig.kubelet.tested
    (container,) = pod["spec"]["containers"]
    assert (pod["spec"]["nodeName"], pod["spec"]["imagePullSecrets"]) == ("node-1", secrets)
    assert (container["securityContext"], container["imagePullPolicy"]) == (user, "Always")
    assert container["resources"]["requests"] == {"cpu": "0", "memory": "0"}


def test_image_is_tested_within_a_limit_range(rig):
    rig.create()
    limits = [{"type": "Container", "min": {"cpu": "100m"}}]
    manifest = {"metadata": {"name": "floor"}, "spec": {"limits": limits}}
    rig.server.request("POST", core_path(rig.namespace, "limitranges"), manifest)
    succeeds(rig.adopt())
    assert rig.kubelet.tested[0]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "500m"


@pytest.mark.parametrize("first", [OWN_RAY, HELIOSTAT])
@pytest.mark.parametrize(
    ("kind", "cause"),
    [("sick", "the GCS refuses the token"), ("second", "another Heliostat"), ("mute", "refused")],
)
def test_heliostat_that_does_not_scale_is_rolled_back(rig, first, kind, cause):
    rig.create(image=first)
    before, image = rig.state(), f"registry.test/heliostat:{kind}"
    fails(rig.adopt(image, *BRIEFLY), cause, f"has {first} again, and it scales")
    assert (rig.state(), rig.kubelet.starts) == (before, [first, image, first])


def test_earlier_image_that_must_be_pulled_again_and_cannot_be_is_not_put_back(rig):
    rig.create(image=OWN_RAY, imagePullPolicy="Always")
    rig.kubelet.deleted_images.add(OWN_RAY)
    image = "registry.test/heliostat:sick"
    fails(rig.adopt(image, *BRIEFLY), f"cannot pull {OWN_RAY}", f"may still have {image}")
    assert rig.kubelet.starts == [OWN_RAY, image]


def test_rays_autoscaler_that_logs_errors_is_rolled_back(rig):
    rig.create(image=HELIOSTAT)
    fails(rig.unadopt("--image", "registry.test/ray:sick", *BRIEFLY), "KeyError: 'CPU'")
    assert rig.images() == (HELIOSTAT, HELIOSTAT)


def test_rays_autoscaler_that_logs_nothing_stays(rig):
    rig.create(image=HELIOSTAT)
    rig.kubelet.rays_log = ""
    assert "RAY_LOGGER_LEVEL" in succeeds(rig.unadopt(*BRIEFLY))
    assert rig.images() == (None, RAY)


def test_container_that_ends_for_good_is_reported_and_the_next_head_is_spared(rig):
    rig.create()
    fails(rig.adopt("registry.test/heliostat:crashing"), "nothing scales the cluster")
    assert rig.images()[0] is None
    with rig.unchanged():
        fails(rig.adopt(), "has ended (exit status 137, Error)", "delete the head pod")


def test_container_that_may_restart_is_rolled_back_after_a_crash(rig):
    rig.create(lambda manifest: manifest["spec"].pop("autoscalerOptions"))
    fails(rig.adopt("registry.test/heliostat:crashing", *BRIEFLY), "again, and it scales")
    assert rig.images() == (None, RAY)


def test_swap_that_the_kubelet_ignores_is_taken_back(rig):
    rig.create()
    rig.kubelet.is_stalled = True
    with rig.unchanged():
        fails(rig.adopt(HELIOSTAT, *BRIEFLY), "has not replaced", "again, and it scales")
    rig.kubelet.is_stalled = False
    succeeds(rig.adopt())


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


REFUSED = {
    "Recreate": (spec(upgradeStrategy={"type": "Recreate"}), "would delete every pod"),
    "RayService": (owned_by("RayService"), "rolling out a new cluster"),
    "RayJob": (owned_by("RayJob"), "spec.rayClusterSpec.autoscalerOptions.image"),
    "other owner": (owned_by("AppWrapper"), "belongs to AppWrapper app"),
    "MultiKueue": (spec(managedBy="kueue.x-k8s.io/multikueue"), "runs its pods elsewhere"),
    "copy": (metadata(labels={"kueue.x-k8s.io/multikueue-origin": "hub"}), "MultiKueue's copy"),
    "suspended": (spec(suspend=True), "is suspended"),
    "command": (spec(autoscalerOptions={"args": ["python my.py"]}), "command of your own"),
    "idle": (spec(autoscalerOptions=env(HELIOSTAT_SIDECAR="idle")), "HELIOSTAT_SIDECAR=idle"),
    "shadow": (spec(autoscalerOptions=env(HELIOSTAT_MODE="shadow")), "HELIOSTAT_MODE=shadow"),
    "memory": (spec(autoscalerOptions={"resources": {"limits": {"memory": "64Mi"}}}), "256Mi"),
    "policy": (metadata(annotations={"heliostat/policy": "prices: 3"}), "prices"),
    "group": (spec(workerGroupSpecs=[group("cpu", minReplicas=5, maxReplicas=2)]), "minReplicas"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_adopt_is_refused_with_the_cause(rig, case):
    edit, cause = REFUSED[case]
    rig.create(edit)
    with rig.unchanged():
        fails(rig.adopt(), cause, "Nothing was changed")
        fails(rig.adopt(HELIOSTAT, "--dry-run"), cause)
    assert not rig.kubelet.tested


def test_adopt_is_refused_for_the_state_of_the_head_pod(rig):
    rig.create(
        edit_pod=lambda pod: pod["metadata"]["labels"].update({"kueue.x-k8s.io/managed": "true"})
    )
    fails(rig.adopt(), "Kueue admitted head pod")
    rig.kubelet.is_stalled = True
    write_status(rig.server, rig.head(), {"containerStatuses": []})
    fails(rig.adopt(), "(1) Ray is not running", "(2) Kueue")
    second = rig.add_pod(head_pod(rig.resource()))
    fails(rig.adopt(), "has 2 head pods")
    rig.patch(enableInTreeAutoscaling=False)
    fails(rig.adopt(), "autoscaling is off")
    for path in (second, rig.head_path):
        rig.server.request("DELETE", path, {"gracePeriodSeconds": 0})
    without_sidecar = head_pod(rig.resource())
    rig.patch(enableInTreeAutoscaling=True)
    fails(rig.adopt(), "has no head pod")
    rig.add_pod(without_sidecar)
    fails(rig.adopt(), "has no autoscaler container")


def test_elastic_kueue_cluster_and_a_wrapped_stock_command_are_adopted(rig):
    rig.create(
        metadata(
            labels={"kueue.x-k8s.io/queue-name": "team"},
            annotations={"kueue.x-k8s.io/elastic-job": "true"},
        ),
        args=["ulimit -n 65536; $KUBERAY_GEN_AUTOSCALER_START_CMD"],
    )
    succeeds(rig.adopt())


def test_recreate_allows_a_pod_to_catch_up_with_its_resource(rig):
    rig.create(spec(upgradeStrategy={"type": "Recreate"}))
    rig.patch(autoscalerOptions={"image": HELIOSTAT})
    generation = rig.resource()["metadata"]["generation"]
    succeeds(rig.adopt())
    assert rig.resource()["metadata"]["generation"] == generation
    with rig.unchanged():
        fails(rig.unadopt(), "would delete every pod")


def test_checks_are_repeated_after_the_image_test(rig):
    rig.create()
    rig.kubelet.on_test = lambda: rig.patch(upgradeStrategy={"type": "Recreate"})
    fails(rig.adopt(), "would delete every pod", "Nothing was changed")
    assert rig.images() == (None, RAY)


def test_scaling_during_the_swap_is_kept(rig, monkeypatch):
    rig.create()
    write, counts = api.ClusterApi.set_resource, [2, 1]

    async def after_a_scale_up(*arguments, dry_run=False):
        if counts and not dry_run:
            rig.patch(workerGroupSpecs=[group("cpu", replicas=counts.pop())])
        await write(*arguments, dry_run=dry_run)

    monkeypatch.setattr(api.ClusterApi, "set_resource", after_a_scale_up)
    succeeds(rig.adopt())
    assert rig.resource()["spec"]["workerGroupSpecs"][0]["replicas"] == 2
    assert rig.images() == (HELIOSTAT, HELIOSTAT)


def test_someone_elses_change_of_the_image_is_left_alone(rig):
    rig.create()
    rig.kubelet.on_test = lambda: rig.patch(autoscalerOptions={"image": OWN_RAY})
    fails(rig.adopt(), "someone else has changed")
    assert rig.images() == (OWN_RAY, RAY)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_during_the_image_test_leaves_nothing(rig):
    rig.create()
    rig.kubelet.on_test = interrupt
    with rig.unchanged():
        fails(rig.adopt("registry.test/heliostat:huge"), "interrupted. Nothing was changed")


@pytest.mark.parametrize("then", ["adopt", "unadopt"])
@pytest.mark.parametrize("is_stored", [False, True], ids=["before the pod", "reply lost"])
def test_either_command_finishes_after_a_lost_connection(rig, monkeypatch, is_stored, then):
    rig.create(image=OWN_RAY)
    before, patch = rig.state(), lightkube.AsyncClient.patch

    async def lost_at_the_pod(client, kind, *arguments, dry_run, **options):
        is_lost = kind.__name__ == "Pod" and not dry_run
        if is_stored or not is_lost:
            stored = await patch(client, kind, *arguments, dry_run=dry_run, **options)
        if is_lost:
            raise httpx2.ReadError("connection reset")
        return stored

    with monkeypatch.context() as broken:
        broken.setattr(lightkube.AsyncClient, "patch", lost_at_the_pod)
        fails(rig.adopt(), "connection reset", "Run the same command again")
    if then == "adopt":
        succeeds(rig.adopt())
        assert rig.kubelet.starts == [OWN_RAY, HELIOSTAT]
    succeeds(rig.unadopt())
    assert rig.state() == before


def test_ctrl_c_while_it_waits_leaves_the_tested_image(rig):
    rig.create()
    image = "registry.test/heliostat:sick"
    rig.kubelet.on_start[image] = interrupt
    fails(rig.adopt(image), "interrupted", "Run the same command again")
    with rig.unchanged():
        fails(rig.adopt(image, *BRIEFLY), "the GCS refuses the token", "`heliostat unadopt`")
    succeeds(rig.unadopt())


def test_missing_permissions_are_all_named_before_any_change(rig, monkeypatch):
    rig.create()
    token = rig.server.default_role_account(rig.namespace, "demo")
    monkeypatch.setenv("KUBECONFIG", str(rig.server.kubeconfig(token)))
    missing = "create pods, delete pods, get pods/exec, create pods/exec, get pods/log."
    with rig.unchanged():
        fails(rig.adopt(), f"in namespace {rig.namespace}: {missing}")


def test_kubeconfig_is_used_before_a_pods_service_account(rig, monkeypatch, tmp_path):
    rig.create()
    for name, value in rig.server.in_cluster_env(tmp_path, rig.namespace, "no token").items():
        monkeypatch.setenv(name, value)
    assert "in context test" in succeeds(rig.adopt(HELIOSTAT, "--dry-run"))
    done = rig.adopt(HELIOSTAT, "--context", "other")
    assert (done.status, "Context 'other' not found" in done.text) == (2, True)


@pytest.mark.parametrize(
    ("marks", "tool"),
    [
        ({"annotations": {"argocd.argoproj.io/tracking-id": "app"}}, "Argo CD"),
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "app"}}, "Flux"),
        ({"annotations": {"meta.helm.sh/release-name": "app"}}, "Helm"),
    ],
)
def test_tool_that_would_undo_the_change_is_named(rig, marks, tool):
    rig.create(metadata(**marks))
    assert f"Warning: {tool} manages this RayCluster" in succeeds(rig.adopt())


def test_variable_that_the_running_pod_lacks_is_named(rig):
    rig.create()
    rig.patch(autoscalerOptions=env(HELIOSTAT_POLICY="prices: {cpu: 1}"))
    text = succeeds(rig.adopt(HELIOSTAT, "--dry-run"))
    assert "HELIOSTAT_POLICY in spec.autoscalerOptions.env applies only from the next" in text


def test_unadopt_waits_for_nodes_that_are_being_removed(rig):
    rig.create(image=HELIOSTAT)
    rig.kubelet.leaving = 1
    with rig.unchanged():
        fails(rig.unadopt(*BRIEFLY), "still removing 1 node", "--now")
    assert not any("pause" in each for each in rig.kubelet.commands)
    succeeds(rig.unadopt("--now"))


def test_unadopt_pauses_heliostat_so_that_it_begins_no_drain(rig):
    rig.create(image=HELIOSTAT)
    succeeds(rig.unadopt())
    assert any(each.startswith("heliostat pause --for") for each in rig.kubelet.commands)


def test_unadopt_leaves_a_heliostat_that_does_not_answer(rig):
    rig.create(metadata(annotations={"heliostat/policy": "["}), image="x.test/heliostat:mute")
    assert "not known whether Heliostat is removing nodes" in succeeds(rig.unadopt())
    assert rig.images() == (None, RAY)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [(["cpu"] * 3, "has 3 pods and a maximum of 2"), (["old"], "no longer in the RayCluster")],
)
def test_unadopt_is_refused_where_ray_would_remove_busy_nodes(rig, groups, cause):
    rig.create(image=HELIOSTAT)
    for name in groups:
        rig.add_worker(name)
    with rig.unchanged():
        fails(rig.unadopt(), cause)


def test_unadopt_is_refused_where_rays_autoscaler_would_fail(rig):
    rig.create(lambda manifest: manifest["spec"].pop("workerGroupSpecs"), image=HELIOSTAT)
    with rig.unchanged():
        fails(rig.unadopt(), "Ray's autoscaler fails on this cluster")


def test_pod_that_was_only_half_cancelled_may_start_under_ray(rig):
    rig.create(image=HELIOSTAT)
    half, named = (rig.add_worker(image=RAY + CANCELLED_SUFFIX) for _ in range(2))
    strategy = {"workersToDelete": [named.rpartition("/")[2]]}
    rig.patch(workerGroupSpecs=[group("cpu", replicas=1, scaleStrategy=strategy)])
    succeeds(rig.unadopt())
    images = [rig.server.request("GET", x)["spec"]["containers"][0]["image"] for x in (half, named)]
    assert images == [RAY, RAY + CANCELLED_SUFFIX]


@pytest.mark.parametrize(
    ("shim", "is_heliostat"),
    [
        ((ROOT / "deploy/image/ray").read_text(), True),
        ('#!/bin/sh\nexec "$python" -P -m heliostat_cli.sidecar "$@"', True),
        ("#!/opt/heliostat/bin/python\nfrom ray.scripts.scripts import main", False),
    ],
    ids=["today's", "the first release's", "Ray's"],
)
def test_sidecar_is_known_by_its_ray_program(tmp_path, shim, is_heliostat):
    (tmp_path / "ray").write_text(shim)
    (tmp_path / "ray").chmod(0o755)
    done = subprocess.run(["/bin/bash", "-c", WHICH_SCRIPT], env={"PATH": str(tmp_path)})
    assert (done.returncode == 0) == is_heliostat


def test_bad_input_is_named(rig):
    fails(rig.adopt(), "not found")
    assert rig.adopt("two words") == (
        2,
        "heliostat: --image is 'two words', which is not the name of an image\n",
    )
    rig.create(metadata(annotations={"adopt.heliostat/record": "{"}))
    done = rig.unadopt()
    assert (done.status, "adopt.heliostat/record is damaged" in done.text) == (2, True)
