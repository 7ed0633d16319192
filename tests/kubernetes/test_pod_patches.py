"""The image patches that cancel and restart a pod, against the real API server."""

import contextlib

import lightkube
import pytest

from heliostat.errors import StaleError
from heliostat.model.provider import Change, GroupChange, Phase
from tests.kubernetes.api_server import ApiError, core_path
from tests.kubernetes.kubelets import (
    PendingKubelet,
    bind,
    container_statuses,
    ray_image,
    running_status,
    write_status,
)
from tests.kubernetes.manifests import IMAGE
from tests.kubernetes.provider_rig import NAME
from tests.kubernetes.role_rules import without_verb
from tests.providers.contract import SMALL, change, gone, observe_until, settled, workers
from tests.support.waiting import wait_until

CANCELLED = f"{IMAGE}+cancelled-by-heliostat"
NO_ROOM = "0/3 nodes are available: 3 Insufficient cpu."


async def launch(rig, provider, group, hosts=1):
    """The pods of one replica. From here on the operator is slow, and deletes nothing."""
    await change(provider, rig.spec, **{group: GroupChange(1)})
    pods = sorted(workers(await settled(provider, **{group: hosts}), group))
    rig.operator.pause()
    return pods


async def launch_unschedulable(rig, provider):
    rig.kubelet.unschedulable[SMALL] = NO_ROOM
    (pod,) = await launch(rig, provider, SMALL)
    await observe_until(provider, lambda seen: NO_ROOM in str(seen), "the scheduler's message")
    return pod


def cancellation(*pods):
    return GroupChange(0, pods, unjoined=dict.fromkeys(pods, Phase.PENDING))


async def apply_once(rig, provider, **groups):
    return await provider.apply(Change((await provider.observe()).revision, groups), rig.spec)


async def wait_for_phase(provider, pod, phase):
    def has_phase(seen):
        return any((each.id, each.phase) == (pod, phase) for each in seen.instances)

    await observe_until(provider, has_phase, f"{pod} to be {phase.name}")


def image_of(rig, pod):
    return ray_image(rig.operator.pods()[pod])


def wait_for_invalid_image(rig, pod):
    wait_until(lambda: "InvalidImageName" in str(rig.operator.pods()[pod]), "the kubelet's refusal")


@pytest.fixture
def before_patch(monkeypatch):
    """By the name of a pod or a RayCluster: what happens just before its next patch is sent."""
    actions, send = {}, lightkube.AsyncClient.patch

    async def patch(client, kind, name, *arguments, **options):
        actions.pop(name, lambda: None)()
        return await send(client, kind, name, *arguments, **options)

    monkeypatch.setattr(lightkube.AsyncClient, "patch", patch)
    return actions


def start_by_hand(rig, name):
    pod = rig.operator.pods()[name]
    bind(rig.api, pod)
    write_status(rig.api, pod, running_status(pod, "127.0.0.2"))


async def test_cancelled_pod_is_patched_before_it_is_named_and_never_starts(start, before_patch):
    rig, provider = await start()
    pod, when_named = await launch_unschedulable(rig, provider), []
    before_patch[NAME] = lambda: when_named.append(image_of(rig, pod))
    await change(provider, rig.spec, small=cancellation(pod))
    assert (when_named, rig.doomed(SMALL)) == ([CANCELLED], [pod])

    rig.kubelet.unschedulable.clear()
    wait_for_invalid_image(rig, pod)
    rig.operator.resume()
    await gone(provider, pod)
    assert rig.kubelet.starts[pod] == []


async def test_pod_that_started_since_it_was_observed_is_kept(start):
    rig, provider = await start()
    pod = await launch_unschedulable(rig, provider)
    rig.kubelet.unschedulable.clear()
    wait_until(lambda: rig.running(pod), "the pod to run")
    with pytest.raises(StaleError, match="has started"):
        await apply_once(rig, provider, small=cancellation(pod))
    assert (image_of(rig, pod), rig.doomed(SMALL)) == (IMAGE, [])


async def test_pod_that_starts_while_its_patch_is_on_its_way_is_kept(start, before_patch):
    rig, provider = await start(kubelet=PendingKubelet())
    (pod,) = await launch(rig, provider, SMALL)
    before_patch[pod] = lambda: start_by_hand(rig, pod)
    with pytest.raises(StaleError, match="has been modified"):
        await apply_once(rig, provider, small=cancellation(pod))
    assert (image_of(rig, pod), rig.doomed(SMALL)) == (IMAGE, [])


async def test_pod_whose_ray_image_is_being_pulled_is_kept(start):
    """The kubelet would start its container in spite of the patch, and then stop it."""
    rig, provider = await start()
    rig.kubelet.pulling.add(SMALL)
    (pod,) = await launch(rig, provider, SMALL)
    wait_until(lambda: "ContainerCreating" in str(rig.operator.pods()[pod]), "the pull to begin")
    with pytest.raises(StaleError, match="has started"):
        await apply_once(rig, provider, small=cancellation(pod))
    rig.kubelet.pulling.clear()
    assert ray_image(wait_until(lambda: rig.running(pod), "the pod to run")) == IMAGE


@pytest.mark.parametrize(
    ("running", "is_cancelled"), [("download-model", True), ("wait-gcs-ready", False)]
)
async def test_pod_can_be_cancelled_until_its_last_init_container_runs(
    start, running, is_cancelled
):
    """A kubelet may already have read the spec by which it starts the container after that one."""
    rig, provider = await start(kubelet=PendingKubelet())
    inits = [{"name": "download-model", "image": IMAGE}]
    rig.edit(lambda groups: groups[0]["template"]["spec"].update(initContainers=inits))
    (name,) = await launch(rig, provider, SMALL)
    pod = rig.operator.pods()[name]
    init = {"name": running, "image": IMAGE, "imageID": "", "ready": False, "restartCount": 0}
    status = {
        "conditions": [{"type": "Initialized", "status": "False"}],
        "initContainerStatuses": [init | {"state": {"running": {}}}],
        "containerStatuses": container_statuses(pod, {"waiting": {"reason": "PodInitializing"}}),
        "podIP": "127.0.0.2",
    }
    bind(rig.api, pod)
    write_status(rig.api, pod, status)
    await observe_until(provider, lambda seen: "127.0.0.2" in str(seen), "its status")
    with contextlib.nullcontext() if is_cancelled else pytest.raises(StaleError):
        await apply_once(rig, provider, small=cancellation(name))
    assert image_of(rig, name) == (CANCELLED if is_cancelled else IMAGE)


async def test_replica_of_which_one_host_starts_during_the_cancellation_stays_whole(
    start, before_patch
):
    rig, provider = await start(kubelet=PendingKubelet())
    await change(provider, rig.spec, slice=GroupChange(2))
    hosts = [each for each in (await settled(provider, slice=4)).instances if not each.is_head]
    started = hosts[0]
    before_patch[started.id] = lambda: start_by_hand(rig, started.id)
    with pytest.raises(StaleError):
        await apply_once(rig, provider, slice=cancellation(*(each.id for each in hosts)))
    assert {each.id: image_of(rig, each.id) for each in hosts} == {
        each.id: IMAGE if each.replica_id == started.replica_id else CANCELLED for each in hosts
    }
    assert rig.doomed("slice") == []


async def test_cancellation_that_is_undone_lets_the_pod_start(start):
    rig, provider = await start()
    pod = await launch_unschedulable(rig, provider)
    await change(provider, rig.spec, small=cancellation(pod))
    rig.kubelet.unschedulable.clear()
    wait_for_invalid_image(rig, pod)

    await change(provider, rig.spec, small=GroupChange(1, keep=(pod,)), large=GroupChange(1))
    rig.operator.resume()
    await wait_for_phase(provider, pod, Phase.UP)
    assert workers(await settled(provider, large=1), SMALL) == {pod}
    wait_until(lambda: rig.running(pod), "the pod to run")
    assert (rig.kubelet.starts[pod], rig.operator.deletions) == ([IMAGE], [])


async def test_each_restart_is_made_once_and_under_a_new_name_for_the_same_image(start):
    """A kubelet backs off from a name that it has restarted before, which fails the pod."""
    rig, provider = await start()
    host, sibling = await launch(rig, provider, "slice", hosts=2)
    rig.operator.resume()
    (status,) = wait_until(lambda: rig.running(host), "it to run")["status"]["containerStatuses"]
    await wait_for_phase(provider, host, Phase.UP)

    def has_restarted(times):
        return rig.running(host)["status"]["containerStatuses"][0]["restartCount"] == times

    for number, dead_node in enumerate((letter * 56 for letter in "abcd"), 1):
        for _ in range(2):
            await change(provider, rig.spec, slice=GroupChange(1, restart={host: dead_node}))
            wait_until(lambda times=number: has_restarted(times), "the restart")
    images = rig.kubelet.starts[host]
    assert len(set(images)) == len(images) == 5
    assert {each.partition("@")[2] for each in images[1:]} == {status["imageID"].partition("@")[2]}
    assert (rig.kubelet.starts[sibling], rig.operator.deletions) == ([IMAGE], [])


def role_without_patch(rig):
    return without_verb(rig.api, rig.namespace, NAME, "patch", "pods")


def role_without_get(rig):
    return without_verb(rig.api, rig.namespace, NAME, "get", "pods")


@contextlib.contextmanager
def policy_against_new_images(rig):
    folder, named = "/apis/admissionregistration.k8s.io/v1", {"metadata": {"name": rig.namespace}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    unchanged = "object.spec.containers[0].image == oldObject.spec.containers[0].image"
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods"]}]},
        "validations": [{"expression": unchanged, "message": "images are fixed"}],
    }
    here = {"matchLabels": {"kubernetes.io/metadata.name": rig.namespace}}
    binding = {
        "policyName": rig.namespace,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": here},
    }

    def refuses():
        trial = [{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]
        path = core_path(rig.namespace, "pods", min(rig.operator.pods()))
        try:
            rig.api.request("PATCH", f"{path}?dryRun=All", trial)
        except ApiError as error:
            return "images are fixed" in error.message
        return False

    rig.api.request("POST", f"{folder}/validatingadmissionpolicies", named | {"spec": policy})
    bindings = f"{folder}/validatingadmissionpolicybindings"
    rig.api.request("POST", bindings, named | {"spec": binding})
    wait_until(refuses, "the policy to be in force")
    yield
    rig.api.request("DELETE", f"{bindings}/{rig.namespace}")
    wait_until(lambda: not refuses(), "the policy to be withdrawn")


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (role_without_patch, 'cannot patch resource "pods"'),
        (role_without_get, 'cannot get resource "pods"'),
        (policy_against_new_images, "images are fixed"),
    ],
)
async def test_refused_patch_gives_a_warning_and_scaling_goes_on(start, refusal, words):
    rig, provider = await start()
    pod = await launch_unschedulable(rig, provider)
    with refusal(rig):
        await change(provider, rig.spec, small=cancellation(pod), large=GroupChange(1))
        assert (image_of(rig, pod), rig.doomed(SMALL)) == (IMAGE, [pod])
        rig.operator.resume()
        await gone(provider, pod)
        (warning,) = (await settled(provider, large=1)).warnings
    assert "allow Heliostat to get and patch pods" in warning
    assert words in warning

    second = await launch_unschedulable(rig, provider)
    await change(provider, rig.spec, small=cancellation(second))
    assert (image_of(rig, second), (await provider.observe()).warnings) == (CANCELLED, ())


async def test_warning_stays_when_a_name_is_taken_back_without_a_patch(start):
    rig, provider = await start()
    pod = await launch_unschedulable(rig, provider)
    with role_without_patch(rig):
        await change(provider, rig.spec, small=cancellation(pod))
        await change(provider, rig.spec, small=GroupChange(1, keep=(pod,)))
        assert (rig.doomed(SMALL), len((await provider.observe()).warnings)) == ([], 1)
