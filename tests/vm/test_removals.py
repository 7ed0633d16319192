"""Deletion calls that are slow, hung or refused."""

from heliostat.model.provider import GroupChange, Phase
from heliostat_instances.providers.ray_plugin import removals
from tests.providers.contract import Harness, change, gone, observe_until, settled, targets
from tests.support.waiting import eventually
from tests.vm.site import polls


async def remove(provider, *machines, target=0):
    return await change(provider, Harness.spec, small=GroupChange(target, machines))


async def warning(provider):
    return (await observe_until(provider, lambda seen: seen.warnings, "a warning")).warnings[0]


async def test_failed_deletion_is_retried_alone_so_that_the_others_go(fake, vm_provider):
    stuck, other = fake.add("small"), fake.add("small")
    fake.undeletable.add(stuck)
    await remove(vm_provider, stuck, other)
    assert "deletion protection is on" in await warning(vm_provider)
    assert "deletion protection is on" in (await remove(vm_provider, stuck, other))["small"]
    await gone(vm_provider, other)
    await settled(vm_provider, small=1)
    assert sorted(fake.deletions[1:]) == [[stuck], [other]]
    fake.undeletable.clear()
    await remove(vm_provider, stuck)
    assert not (await gone(vm_provider, stuck)).warnings


async def test_replacement_waits_for_the_machine_whose_place_it_takes(fake, vm_provider):
    old = fake.add("small")
    fake.held.add("delete")
    await remove(vm_provider, old, target=1)
    seen = await polls(vm_provider, fake)
    assert (seen.instances[-1].phase, targets(seen)) == (Phase.DELETING, {"small": 1})
    assert not fake.launches
    fake.release()
    await gone(vm_provider, old)
    # Sooner than LAUNCH_WAITS_S, after which it would be sent in any case.
    await eventually(lambda: fake.launches, "the replacement", timeout_s=5)


async def test_hung_deletion_is_a_failure(fake, vm_provider, monkeypatch):
    monkeypatch.setattr(removals, "CALL_TIMEOUT_S", 0.1)
    fake.held.add("delete")
    await remove(vm_provider, fake.add("small"))
    assert "the call has not returned" in await warning(vm_provider)


async def test_machine_that_stays_listed_after_its_deletion_is_a_failure(
    fake, vm_provider, monkeypatch
):
    monkeypatch.setattr(removals, "UNLISTED_WITHIN_S", 0.1)
    monkeypatch.setattr("tests.vm.plugin.Plugin.terminate_nodes", lambda *_: None)
    await remove(vm_provider, fake.add("small"))
    assert "still listed after its deletion" in await warning(vm_provider)


async def test_head_and_unmanaged_machines_are_never_deleted(fake, vm_provider):
    (head,) = fake.machines
    unmanaged = fake.add("small", {"ray-node-type": "unmanaged", "ray-user-node-type": "small"})
    await remove(vm_provider, head, unmanaged, worker := fake.add("small"))
    await gone(vm_provider, worker)
    assert fake.deletions == [[worker]]
