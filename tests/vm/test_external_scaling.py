"""All four services on an `external` plugin: changes to the file, and nodes without an id."""

import pytest

from heliostat.lifecycle import sync_launches
from heliostat.planner.disruption import outdated
from heliostat_instances.providers.ray_plugin import launches as plugin_launches
from tests.support.waiting import eventually
from tests.vm.plugin import Plugin

NEW = {"node_config": {"image": "new"}}


@pytest.fixture
def cloud(fake, monkeypatch):
    monkeypatch.setattr(outdated, "OUTDATED_IDLE_S", 0.1)
    monkeypatch.setattr(sync_launches, "REFUSAL_IS_CURRENT_AFTER_S", 0)
    return fake


async def outdate(site, count, busy=0, **settings):
    """Returns the machines of the old config. Their replacements do not join."""
    site.nodes.boot = False
    await site.start(small={"min_workers": count}, **settings)
    old = sorted(await site.has("STARTING", small=count))
    # These are busy from their first heartbeat, so no snapshot that comes late shows them idle.
    site.nodes.busy.update(old[:busy])
    site.nodes.boot = True
    await site.has(small=count)
    site.nodes.boot = False
    site.configure(small={"min_workers": count} | NEW, **settings)
    return old


async def test_outdated_machine_is_replaced_only_once_it_is_idle(vm_site, fake):
    busy, idle = await outdate(vm_site, 2, busy=1)
    vm_site.nodes.boot = True
    await eventually(lambda: idle not in fake.machines, "the idle one to go")
    await vm_site.has(small=2)
    await vm_site.polls()
    assert vm_site.nodes.drained == [idle]
    vm_site.nodes.busy.clear()
    await eventually(lambda: busy not in fake.machines, "the other to go")
    await vm_site.has(small=2)
    await vm_site.polls()
    assert vm_site.nodes.drained == [idle, busy]


async def test_a_fifth_of_a_type_is_replaced_at_a_time(vm_site, fake):
    old = await outdate(vm_site, 10, policy={"max_concurrent_drains": 10})
    await eventually(lambda: len(fake.ips) >= 13, "two replacements")
    await vm_site.polls()
    assert len(vm_site.nodes.drained) == 2
    vm_site.nodes.boot = True
    await eventually(lambda: not fake.machines.keys() & old, "all to be replaced")
    await vm_site.has(small=10)
    assert sum(count for _, count in fake.launches) == 20


async def test_replacement_keeps_within_the_removal_budget(vm_site):
    vm_site.nodes.leave = False
    await outdate(vm_site, 10, policy={"max_concurrent_drains": 1})
    await eventually(lambda: vm_site.nodes.drained, "a drain")
    await vm_site.polls()
    assert len(set(vm_site.nodes.drained)) == 1


async def test_nothing_more_is_replaced_while_launches_fail(vm_site, fake):
    await outdate(vm_site, 6, busy=5)
    fake.refusal = RuntimeError("no capacity for that image")
    await vm_site.status_says("no capacity for that image")
    await eventually(lambda: vm_site.is_backing_off("small"), "the type to rest")
    # A second one would be within the fifth.
    vm_site.nodes.busy.clear()
    await vm_site.polls()
    assert len(vm_site.nodes.drained) == 1


async def test_launch_config_check_can_be_turned_off(vm_site):
    provider = {"disable_launch_config_check": True}
    await vm_site.start(provider=provider, small={"min_workers": 1})
    old = await vm_site.has(small=1)
    vm_site.configure(provider=provider, small={"min_workers": 2} | NEW)
    assert old < await vm_site.has(small=2)
    await vm_site.polls()
    assert not vm_site.nodes.drained


async def test_node_without_an_instance_id_goes_when_idle_and_never_when_busy(vm_site, fake):
    busy, idle = fake.add("small"), fake.add("small")
    vm_site.nodes.are_named, vm_site.nodes.busy = False, {busy}
    await vm_site.start(policy={"node_grace_s": 0}, small={"idle_timeout_s": 0.1})
    assert await vm_site.has(small=1) == {busy}
    await vm_site.polls()
    assert (vm_site.nodes.drained, fake.deletions) == ([idle], [[idle]])
    vm_site.nodes.busy.clear()
    await vm_site.has()
    assert not fake.launches


async def test_machines_that_share_an_address_with_a_nameless_node_stay(vm_site, fake):
    busy, idle = fake.add("small"), fake.add("small")
    fake.ips[idle] = fake.ips[busy]
    vm_site.nodes.are_named, vm_site.nodes.busy = False, {busy}
    policy = {"node_grace_s": 0, "start_timeout_s": 0.1}
    await vm_site.start(policy=policy, small={"idle_timeout_s": 0.1})
    await vm_site.has("LOST", small=2)
    assert (vm_site.nodes.drained, fake.deletions) == ([], [])


async def test_machine_that_cannot_be_deleted_is_named_and_not_hammered(vm_site, fake):
    fake.undeletable.add(stuck := fake.add("small"))
    await vm_site.start(small={"idle_timeout_s": 0.1})
    await vm_site.status_says(f"cannot delete {stuck}: deletion protection is on")
    await vm_site.polls()
    assert len(fake.deletions) <= 2
    assert not fake.launches


async def test_reload_adds_a_type_although_ray_up_names_another_cache(vm_site):
    await vm_site.start(provider={"_config_cache_path": "/tmp/ray-config-1"}, small={})
    vm_site.configure(
        provider={"_config_cache_path": "/tmp/ray-config-2"}, small={}, large={"min_workers": 1}
    )
    await vm_site.has(large=1)


async def test_change_of_provider_is_refused_and_the_next_good_file_is_taken(vm_site, fake):
    await vm_site.start(small={})
    vm_site.configure(provider={"region": "another"}, small={"min_workers": 2})
    await vm_site.status_says("needs a restart")
    vm_site.configure(small={"min_workers": 1})
    await vm_site.has(small=1)
    assert fake.launches == [("small", 1)]


async def test_machine_that_is_listed_for_a_refused_launch_is_released(vm_site, fake, monkeypatch):
    monkeypatch.setattr(plugin_launches, "LISTED_WITHIN_S", 0.2)
    vm_site.nodes.boot, fake.lost_answer = False, RuntimeError("(AllocationFailed) no capacity")
    await vm_site.start(small={})
    vm_site.nodes.want(1, CPU=1)
    await vm_site.status_says("AllocationFailed")
    await eventually(lambda: vm_site.is_backing_off("small"), "the backoff")
    await eventually(lambda: fake.deletions, "the release")


async def test_plugin_that_holds_all_scaling_shows_in_the_status(vm_site, monkeypatch):
    monkeypatch.setattr(Plugin, "safe_to_scale", lambda _: False)
    await vm_site.start(small={"min_workers": 1})
    await vm_site.status_says("not safe to scale")
