"""Suspending and deleting a RayCluster, on the real API server."""

import pytest

from heliostat.errors import RefusedError, StaleError, UnavailableError
from heliostat.model.spec import IdleTermination
from heliostat_instances.providers.kuberay import idle_termination
from tests.kubernetes.api_server import DEFAULT_ROLE, ApiError, cluster_path
from tests.kubernetes.operator import IDLE_FINALIZER
from tests.support.waiting import eventually

SUSPEND, DELETE = IdleTermination(60), IdleTermination(60, deletes=True)
MAY_DELETE = {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["delete"]}


@pytest.fixture
def idle(start):
    async def started(policy, *, may_delete=False):
        rig, provider = await start()
        options = {"timeoutSeconds": 60, "policy": policy}
        rig.api.request("PATCH", rig.path, {"spec": {"idleTerminationOptions": options}})
        if may_delete:
            rig.api.request("PATCH", rig.role, {"rules": [*DEFAULT_ROLE, MAY_DELETE]})
            await eventually(lambda: can_delete(rig), "the Role to allow the delete")
        await provider.observe()
        return rig, provider

    return started


def can_delete(rig):
    try:
        return rig.api.request("DELETE", f"{rig.path}?dryRun=All", token=rig.token_file.read_text())
    except ApiError:
        return False


def stored(rig):
    return rig.api.request("GET", rig.path)


async def test_default_role_suspends_the_cluster_and_its_user_can_start_it_again(idle):
    rig, provider = await idle("Suspend")
    rig.edit(lambda groups: groups[0].update(minReplicas=1))
    await provider.end_cluster(SUSPEND, dry_run=True)
    assert "idleSuspend" not in stored(rig)["spec"]

    await provider.end_cluster(SUSPEND, dry_run=False)
    assert stored(rig)["spec"]["idleSuspend"] is True
    await eventually(lambda: not rig.operator.pods(), "all pods to go")
    assert not any((await provider.observe()).targets.values())
    with pytest.raises(StaleError, match="already"):
        await provider.end_cluster(SUSPEND, dry_run=False)

    rig.api.request("PATCH", rig.path, {"spec": {"idleSuspend": False}})
    await eventually(lambda: len(rig.operator.pods()) == 2, "the head and the minimum")


async def test_delete_adds_rays_finalizer_beside_the_others(idle):
    rig, provider = await idle("Delete", may_delete=True)
    rig.operator.pause()
    rig.api.request("PATCH", rig.path, {"metadata": {"finalizers": ["example.com/backup"]}})
    await provider.end_cluster(DELETE, dry_run=True)
    assert "deletionTimestamp" not in stored(rig)["metadata"]

    await provider.end_cluster(DELETE, dry_run=False)
    metadata = stored(rig)["metadata"]
    assert metadata["finalizers"] == ["example.com/backup", IDLE_FINALIZER]
    assert "deletionTimestamp" in metadata

    rig.api.request("PATCH", rig.path, [{"op": "remove", "path": "/metadata/finalizers/0"}])
    rig.operator.resume()
    listed = cluster_path(rig.namespace)
    await eventually(lambda: not rig.api.request("GET", listed)["items"], "the cluster to go")


@pytest.mark.parametrize("dry_run", [True, False])
async def test_default_role_cannot_delete_and_no_finalizer_is_left(idle, dry_run):
    rig, provider = await idle("Delete")
    with pytest.raises(RefusedError, match=r"Role needs the verb `delete`.*forbidden"):
        await provider.end_cluster(DELETE, dry_run=dry_run)
    assert not {"finalizers", "deletionTimestamp"} & stored(rig)["metadata"].keys()


async def test_finalizer_is_taken_back_if_the_delete_fails(idle, monkeypatch):
    rig, provider = await idle("Delete", may_delete=True)
    rig.operator.pause()
    seen = []

    async def fails_for_real(client, cluster, *, dry_run):
        if not dry_run:
            seen.extend(stored(rig)["metadata"]["finalizers"])
            raise UnavailableError("the API server is down")

    monkeypatch.setattr(idle_termination, "_delete", fails_for_real)
    with pytest.raises(UnavailableError):
        await provider.end_cluster(DELETE, dry_run=False)
    assert seen == [IDLE_FINALIZER]
    assert not stored(rig)["metadata"].get("finalizers")


@pytest.mark.parametrize("change", [None, {"timeoutSeconds": 3600}, {"policy": "Suspend"}, "new"])
async def test_cluster_that_has_changed_since_the_decision_stays(idle, change):
    rig, provider = await idle("Delete", may_delete=True)
    if change == "new":
        change = stored(rig)["spec"]["idleTerminationOptions"]
        rig.api.request("DELETE", rig.path)
        rig.create()
    rig.api.request("PATCH", rig.path, {"spec": {"idleTerminationOptions": change}})
    with pytest.raises(StaleError, match="has changed"):
        await provider.end_cluster(DELETE, dry_run=False)
    assert "deletionTimestamp" not in stored(rig)["metadata"]
