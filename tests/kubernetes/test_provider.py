"""What the KubeRay provider does beyond the contract, against the real API server."""

import pytest
import structlog

from heliostat.errors import StaleError, UnavailableError
from heliostat.model.provider import Change, GroupChange, Phase, WaitReason
from heliostat_instances.providers.kuberay import optional_read, pod_informer, provisioning_events
from tests.kubernetes.api_server import core_path
from tests.kubernetes.kubelets import PendingKubelet
from tests.kubernetes.provider_rig import NAME
from tests.kubernetes.role_rules import allow_the_optional_role
from tests.providers.contract import (
    LARGE,
    SMALL,
    change,
    gone,
    observe_until,
    populate,
    settled,
    targets,
    workers,
)
from tests.support.waiting import eventually, wait_until


def by_id(observation):
    return {each.id: each for each in observation.instances}


async def test_write_on_reordered_groups_is_refused_and_then_reaches_its_group(start):
    rig, provider = await start(poll_s=3600)
    purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(2)})
    rig.edit(list.reverse)
    with pytest.raises(StaleError):
        await provider.apply(purchase, rig.spec)
    assert not any(each["replicas"] for each in rig.groups().values())
    await change(provider, rig.spec, small=GroupChange(2))
    assert {name: each["replicas"] for name, each in rig.groups().items() if each["replicas"]} == {
        SMALL: 2
    }


async def test_write_does_not_reach_a_new_cluster_of_the_same_name(start):
    rig, provider = await start(poll_s=3600)
    purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(2)})
    rig.api.request("DELETE", rig.path)
    rig.create()
    with pytest.raises(StaleError):
        await provider.apply(purchase, rig.spec)
    assert rig.groups()[SMALL]["replicas"] == 0


async def test_status_and_annotation_writes_do_not_make_a_change_stale(start):
    rig, provider = await start(poll_s=3600)
    purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(1)})
    rig.api.request("PATCH", rig.path, {"metadata": {"annotations": {"note": "x"}}})
    rig.api.request("PATCH", f"{rig.path}/status", {"status": {"readyWorkerReplicas": 7}})
    assert await provider.apply(purchase, rig.spec) == {}


async def test_name_is_cleared_once_its_pod_has_gone_and_not_before(start):
    rig, provider = await start()
    stuck, other = sorted(workers(await populate(rig, provider, small=2)))
    wait_until(lambda: rig.running(stuck), "the pod to run")
    rig.kubelet.stuck.add(stuck)
    await change(provider, rig.spec, small=GroupChange(1, (stuck,)))
    await change(provider, rig.spec, small=GroupChange(1))
    assert (rig.doomed(SMALL), (await provider.observe()).needs_apply) == ([stuck], frozenset())
    rig.kubelet.stuck.clear()
    assert (await gone(provider, stuck)).needs_apply == {SMALL}
    await change(provider, rig.spec, small=GroupChange(1))
    seen = await provider.observe()
    assert (rig.doomed(SMALL), seen.needs_apply, workers(seen)) == ([], frozenset(), {other})


async def test_stuck_pod_blocks_no_other_group_and_is_named_as_the_cause(start):
    rig, provider = await start()
    (stuck,) = workers(await populate(rig, provider, small=1))
    wait_until(lambda: rig.running(stuck), "the pod to run")
    rig.kubelet.stuck.add(stuck)
    await change(provider, rig.spec, small=GroupChange(1, (stuck,)))
    await change(provider, rig.spec, large=GroupChange(2))
    leaving = min(workers(await settled(provider, large=2), LARGE))
    await change(provider, rig.spec, large=GroupChange(1, (leaving,)))
    seen = await gone(provider, leaving)
    assert by_id(seen)[stuck].phase is Phase.DELETING
    assert stuck in seen.delays[SMALL]


async def test_deletion_that_the_operator_has_not_begun_can_be_taken_back(start):
    rig, provider = await start()
    (pod,) = workers(await populate(rig, provider, small=1))
    rig.operator.pause()
    await change(provider, rig.spec, small=GroupChange(0, (pod,)))
    assert by_id(await provider.observe())[pod].revocable
    await change(provider, rig.spec, small=GroupChange(1, keep=(pod,)), large=GroupChange(1))
    rig.operator.resume()
    assert workers(await settled(provider, large=1), SMALL) == {pod}
    assert rig.operator.deletions == []


async def test_head_and_pods_of_another_group_are_never_named(start):
    rig, provider = await start()
    seen = await populate(rig, provider, large=1)
    await change(provider, rig.spec, small=GroupChange(1, tuple(by_id(seen))))
    assert rig.doomed(SMALL) == []


@pytest.mark.parametrize("indexing", [True, False])
async def test_multi_host_replica_comes_and_goes_whole(start, indexing):
    rig, provider = await start(indexing=indexing)
    await change(provider, rig.spec, slice=GroupChange(2))
    replicas = {}
    for each in (await settled(provider, slice=4)).instances:
        replicas.setdefault(each.replica_id, set()).add(each.id)
    first, second = (hosts for replica, hosts in replicas.items() if replica)
    assert len(first) == len(second) == 2
    await change(provider, rig.spec, slice=GroupChange(1, tuple(first)))
    for host in first:
        seen = await gone(provider, host)
    assert (workers(seen), targets(seen)) == (second, {"slice": 1})


async def test_host_that_someone_names_takes_its_siblings_out_of_the_count(start):
    rig, provider = await start()
    await change(provider, rig.spec, slice=GroupChange(1))
    one = min(workers(await settled(provider, slice=2)))
    rig.operator.pause()
    rig.edit(lambda groups: groups[2].update(scaleStrategy={"workersToDelete": [one]}))
    assert workers(await provider.observe()) == set()


@pytest.mark.parametrize(("before", "after"), [(4, 2), (1, 2)])
async def test_pods_of_an_earlier_replica_size_do_not_raise_the_target(start, before, after):
    rig, provider = await start()
    rig.edit(lambda groups: groups[2].update(numOfHosts=before, replicas=1))
    await settled(provider, slice=before)
    rig.edit(lambda groups: groups[2].update(numOfHosts=after))
    # The operator cannot see single-host pods any more, and makes a replica in their place.
    seen = await settled(provider, slice=before + after * (before == 1))
    counted = [each for each in seen.instances if each.in_target and not each.is_head]
    assert (len(counted), targets(seen)) == (after, {"slice": 1})
    assert ["kubectl" in each for each in seen.warnings] == [True] * (before == 1)


async def test_pod_that_lingers_after_an_eviction_does_not_hold_up_its_replacement(
    start, monkeypatch
):
    monkeypatch.setattr("heliostat_instances.providers.kuberay.observation.LINGERS_AFTER_S", -60)
    rig, provider = await start()
    (evicted,) = workers(await populate(rig, provider, small=1))
    wait_until(lambda: rig.running(evicted), "the pod to run")
    rig.kubelet.stuck.add(evicted)
    rig.api.request("DELETE", core_path(rig.namespace, "pods", evicted))
    assert targets(await settled(provider, small=0)) == {}
    await change(provider, rig.spec, small=GroupChange(1))
    assert targets(await settled(provider, small=1)) == {SMALL: 1}


async def test_role_without_watch_still_works_and_is_named(start):
    rig, provider = await start()
    rules = rig.api.request("GET", rig.role)["rules"]
    for rule in rules:
        rule["verbs"] = [verb for verb in rule["verbs"] if verb != "watch"]
    rig.api.request("PATCH", rig.role, {"rules": rules})
    wait_until(lambda: not rig.may_read("watch"), "the Role to change")
    assert "403" in (await populate(rig, provider, small=1)).warnings[0]


async def test_target_is_what_the_operator_makes_of_the_count(start):
    rig, provider = await start()
    await populate(rig, provider, small=3)
    rig.edit(lambda g: (g[0].update(maxReplicas=1), g[1].update(replicas=-1, minReplicas=2)))
    seen = await provider.observe()
    assert (targets(seen), seen.minimums[LARGE]) == ({SMALL: 3, LARGE: 2}, 2)
    assert "at most 3" in (await change(provider, rig.spec, slice=GroupChange(9)))["slice"]
    assert rig.groups()["slice"]["replicas"] == 3


async def test_pending_pod_is_cancelled_by_name_and_says_why_it_waited(start):
    rig, provider = await start(kubelet=PendingKubelet())
    rig.kubelet.unschedulable[SMALL] = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."
    (pod,) = workers(await populate(rig, provider, small=1))
    seen = await observe_until(provider, lambda o: "Insufficient" in by_id(o)[pod].detail, "why")
    assert (by_id(seen)[pod].phase, by_id(seen)[pod].hindrance) == (
        Phase.PENDING,
        WaitReason.UNSCHEDULABLE,
    )
    await change(provider, rig.spec, small=GroupChange(0, (pod,)))
    await gone(provider, pod)


async def test_event_shows_that_a_host_is_coming_if_the_role_allows(start, monkeypatch):
    monkeypatch.setattr(provisioning_events, "READ_EVERY_S", 0)
    monkeypatch.setattr(optional_read, "ASK_AGAIN_AFTER_REFUSAL_S", 0)
    rig, provider = await start(kubelet=PendingKubelet())
    (pod,) = workers(await populate(rig, provider, small=1))
    event = {
        "metadata": {"name": "scale-up"},
        "involvedObject": {"kind": "Pod", "name": pod, "namespace": rig.namespace},
        "reason": "TriggeredScaleUp",
        "message": "pod triggered scale-up: [{gpu-pool 0->1 (max: 4)}]",
    }
    rig.api.request("POST", core_path(rig.namespace, "events"), event)
    assert by_id(await provider.observe())[pod].hindrance is WaitReason.UNSCHEDULABLE
    rules = rig.api.request("GET", rig.role)["rules"]
    rules.append({"apiGroups": [""], "resources": ["events"], "verbs": ["list"]})
    rig.api.request("PATCH", rig.role, {"rules": rules})
    seen = await observe_until(provider, lambda o: "gpu-pool" in by_id(o)[pod].detail, "the event")
    assert by_id(seen)[pod].hindrance is WaitReason.PROVISIONING
    refusal = event | {
        "metadata": {"name": "no-scale-up"},
        "reason": "NotTriggerScaleUp",
        "message": "pod didn't trigger scale-up: 1 in backoff after failed scale-up",
        "lastTimestamp": "2100-01-01T00:00:00Z",
    }
    rig.api.request("POST", core_path(rig.namespace, "events"), refusal)
    seen = await observe_until(provider, lambda o: "backoff" in by_id(o)[pod].detail, "the event")
    assert by_id(seen)[pod].hindrance is WaitReason.NO_CAPACITY


async def test_only_karpenters_own_failed_scheduling_is_a_shortage(start, monkeypatch):
    monkeypatch.setattr(provisioning_events, "READ_EVERY_S", 0)
    monkeypatch.setattr(optional_read, "ASK_AGAIN_AFTER_REFUSAL_S", 0)
    rig, provider = await start(kubelet=PendingKubelet())
    allow_the_optional_role(rig.api, rig.namespace, NAME)
    pods = sorted(workers(await populate(rig, provider, small=2)))
    for pod, writer in zip(pods, ("default-scheduler", "karpenter"), strict=True):
        event = {
            "metadata": {"name": writer},
            "involvedObject": {"kind": "Pod", "name": pod, "namespace": rig.namespace},
            "source": {"component": writer},
            "reason": "FailedScheduling",
            "message": "Failed to schedule pod, no instance type has enough resources",
        }
        rig.api.request("POST", core_path(rig.namespace, "events"), event)
    seen = await observe_until(provider, lambda o: "Failed" in by_id(o)[pods[1]].detail, "it")
    hindrances = [by_id(seen)[pod].hindrance for pod in pods]
    assert hindrances == [WaitReason.UNSCHEDULABLE, WaitReason.NO_CAPACITY]


async def test_pod_that_a_quota_refuses_is_reported_for_its_group_alone(start):
    rig, provider = await start()
    quotas, hard = core_path(rig.namespace, "resourcequotas"), {"pods": "1"}
    rig.api.request("POST", quotas, {"metadata": {"name": "q"}, "spec": {"hard": hard}})
    # There is no controller here to count what is used.
    rig.api.request("PATCH", f"{quotas}/q/status", {"status": {"hard": hard, "used": hard}})
    await change(provider, rig.spec, large=GroupChange(2))
    seen = await observe_until(provider, lambda o: o.refused, "the refusal")
    assert seen.refused == {LARGE}
    assert "exceeded quota" in seen.delays[LARGE]


async def test_tool_that_keeps_resetting_a_count_is_named(start):
    rig, provider = await start()
    await populate(rig, provider, small=1)
    for resets in (1, 2):
        rig.edit(lambda groups: groups[0].update(replicas=0), manager="argocd-controller")
        await change(provider, rig.spec, small=GroupChange(1))
        warnings = (await provider.observe()).warnings
        assert len(warnings) == resets - 1
    assert warnings[0].startswith("argocd-controller competes for the replicas of small")


async def test_cluster_without_in_tree_autoscaling_is_refused(start):
    rig, provider = await start()
    rig.api.request("PATCH", rig.path, {"spec": {"enableInTreeAutoscaling": False}})
    with pytest.raises(UnavailableError, match="enableInTreeAutoscaling"):
        await provider.observe()


async def test_listing_is_paged(start, monkeypatch):
    monkeypatch.setattr(pod_informer, "PAGE_SIZE", 2)
    rig, provider = await start()
    pods = workers(await populate(rig, provider, small=4, large=1))
    second = await rig.connect()
    try:
        assert workers(await second.observe()) == pods
    finally:
        await second.close()


async def test_expired_watch_is_listed_again_and_misses_no_deletion(start, monkeypatch):
    monkeypatch.setattr(pod_informer, "WATCH_S", 1)
    rig, provider = await start()
    (pod,) = workers(await populate(rig, provider, small=1))
    rig.operator.pause()
    await observe_until(provider, lambda o: by_id(o)[pod].phase is Phase.UP, "the pod to run")
    # The next watch has to begin at a version that no longer exists.
    with structlog.testing.capture_logs() as logs:
        rig.api.compact()
        await eventually(lambda: any("too old" in str(each) for each in logs), "a 410")
    rig.api.request("DELETE", core_path(rig.namespace, "pods", pod), {"gracePeriodSeconds": 0})
    await gone(provider, pod)


async def test_outage_and_a_new_token_are_survived(start):
    rig, provider = await start()
    (pod,) = workers(await populate(rig, provider, small=1))
    rig.operator.pause()
    # The token in use dies with its account, and a restart ends the server's memory of it.
    accounts = core_path(rig.namespace, "serviceaccounts")
    rig.api.request("DELETE", f"{accounts}/{NAME}")
    rig.api.stop()
    try:
        with pytest.raises(UnavailableError, match="Kubernetes API"):
            await provider.observe()
    finally:
        rig.api.start()
    with pytest.raises(UnavailableError, match="Unauthorized"):
        await provider.observe()
    rig.api.request("DELETE", core_path(rig.namespace, "pods", pod), {"gracePeriodSeconds": 0})
    rig.api.request("POST", accounts, {"metadata": {"name": NAME}})
    rig.token_file.write_text(rig.api.token(rig.namespace, NAME))
    wait_until(rig.may_read, "the Role to be loaded")
    assert workers(await provider.observe()) == set()
