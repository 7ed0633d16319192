"""The behaviour that every provider must show, whatever supplies its machines.

Subclass `ProviderContract` as `TestSomething`, and give it a `harness` fixture that yields a
`Harness` on a cluster with no workers and clears that cluster away afterwards. Instances may
appear and go some time after `apply`; only the targets have to follow at once.
"""

import asyncio
import contextlib
import time

import pytest

from heliostat.errors import StaleError, UnavailableError, UnsupportedError
from heliostat.model.provider import Change, GroupChange, Phase
from heliostat.model.resources import UNIT
from heliostat.model.spec import ClusterSpec, NodeType
from tests.support.waiting import eventually

SMALL, LARGE = "small", "large"
QUIET_S = 0.3
WAKE_TIMEOUT_S = 30


class Harness:
    """One cluster. A test that needs a hook which is not overridden is skipped."""

    spec = ClusterSpec(
        name="contract",
        provider_type="contract",
        node_types={
            SMALL: NodeType(SMALL, {"CPU": UNIT}, max_workers=4),
            LARGE: NodeType(LARGE, {"CPU": 2 * UNIT}, max_workers=4),
        },
        max_workers=8,
    )
    """A replacement must keep these two single-host types."""

    async def connect(self):
        """Return a new provider for this cluster, as a restarted Heliostat would make."""
        raise NotImplementedError

    async def add_instance(self, node_type):
        """Start an instance from outside. Only used when the provider cannot launch."""
        pytest.skip("this harness cannot add an instance from outside")

    async def crash(self, instance_id):
        """End Ray on an instance, without the provider's help."""
        pytest.skip("this harness cannot crash an instance")

    def broken_listing(self):
        """Return a context manager within which instances cannot be listed."""
        pytest.skip("this harness cannot make a listing fail")


def workers(observation, node_type=None):
    """The ids of the instances that count towards a target."""
    return {
        instance.id
        for instance in observation.instances
        if not instance.is_head
        and instance.phase is not Phase.DELETING
        and node_type in (None, instance.node_type)
    }


def targets(observation):
    return {name: count for name, count in observation.targets.items() if count}


async def observe_until(provider, holds, what):
    async def probe():
        observation = await provider.observe()
        return holds(observation) and observation

    return await eventually(probe, what, timeout_s=60)


async def settled(provider, **counts):
    """Wait until each named type has exactly that many instances."""
    return await observe_until(
        provider,
        lambda seen: all(len(workers(seen, name)) == count for name, count in counts.items()),
        f"the instances {counts}",
    )


async def gone(provider, instance_id):
    return await observe_until(
        provider,
        lambda seen: all(instance.id != instance_id for instance in seen.instances),
        f"{instance_id} to go",
    )


async def change(provider, spec, **groups):
    """Apply a change on the current revision, which moves by itself with some providers."""

    async def attempt():
        with contextlib.suppress(StaleError):
            revision = (await provider.observe()).revision
            return [await provider.apply(Change(revision, groups), spec)]

    (failures,) = await eventually(attempt, "a change to be accepted")
    return failures


def needs(provider, *capabilities):
    for name in capabilities:
        if not getattr(provider.capabilities, name):
            pytest.skip(f"the provider declares that it cannot {name}")


async def populate(harness, provider, **counts):
    """Fill an empty cluster, through the provider if it can launch."""
    if provider.capabilities.launch:
        groups = {name: GroupChange(count) for name, count in counts.items()}
        assert await change(provider, harness.spec, **groups) == {}
    else:
        for name, count in counts.items():
            for _ in range(count):
                await harness.add_instance(name)
    return await settled(provider, **counts)


class ProviderContract:
    @pytest.fixture
    async def provider(self, harness):
        async with contextlib.AsyncExitStack() as stack:
            yield await self.connected(stack, harness)

    @pytest.fixture
    async def rival(self, harness):
        """A second provider on the same cluster."""
        async with contextlib.AsyncExitStack() as stack:
            yield await self.connected(stack, harness)

    @staticmethod
    async def connected(stack, harness):
        provider = await harness.connect()
        stack.push_async_callback(provider.close)
        return provider

    async def test_empty_cluster_has_no_workers_and_a_steady_revision(self, provider):
        first, second = await provider.observe(), await provider.observe()
        assert (workers(first), targets(first)) == (set(), {})
        assert first.revision == second.revision

    async def test_targets_and_revision_follow_an_apply_at_once(self, harness, provider):
        needs(provider, "launch")
        before = await provider.observe()
        groups = {SMALL: GroupChange(2), LARGE: GroupChange(1)}
        assert await provider.apply(Change(before.revision, groups), harness.spec) == {}
        after = await provider.observe()
        assert targets(after) == {SMALL: 2, LARGE: 1}
        assert after.revision != before.revision
        assert len(workers(await settled(provider, small=2, large=1))) == 3

    async def test_new_instance_is_described(self, harness, provider):
        seen = await populate(harness, provider, small=1)
        (instance,) = [instance for instance in seen.instances if not instance.is_head]
        assert instance.id
        assert (instance.node_type, instance.replica_id) == (SMALL, "")
        assert instance.phase in (Phase.PENDING, Phase.UP)

    async def test_target_is_absolute(self, harness, provider):
        needs(provider, "launch")
        first = workers(await populate(harness, provider, small=1))
        for _ in range(2):
            await change(provider, harness.spec, small=GroupChange(2))
            assert targets(await provider.observe()) == {SMALL: 2}
        assert first < workers(await settled(provider, small=2))

    async def test_group_left_out_stays_as_it_is(self, harness, provider):
        needs(provider, "launch")
        small = workers(await populate(harness, provider, small=1))
        await change(provider, harness.spec, large=GroupChange(1))
        seen = await settled(provider, large=1)
        assert (workers(seen, SMALL), targets(seen)) == (small, {SMALL: 1, LARGE: 1})

    async def test_stale_change_neither_launches_nor_removes(self, harness, provider):
        needs(provider, "launch", "remove")
        old = (await provider.observe()).revision
        before = await populate(harness, provider, small=1)
        groups = {SMALL: GroupChange(0, tuple(workers(before))), LARGE: GroupChange(1)}
        with pytest.raises(StaleError):
            await provider.apply(Change(old, groups), harness.spec)
        after = await provider.observe()
        assert (workers(after), targets(after)) == (workers(before), {SMALL: 1})

    async def test_replay_never_buys_twice(self, harness, provider):
        needs(provider, "launch")
        purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(1)})
        await provider.apply(purchase, harness.spec)
        with pytest.raises(StaleError):
            await provider.apply(purchase, harness.spec)
        assert targets(await settled(provider, small=1)) == {SMALL: 1}

    async def test_replay_buys_nothing_after_the_purchase_has_gone(self, harness, provider):
        needs(provider, "launch", "remove")
        purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(1)})
        await provider.apply(purchase, harness.spec)
        (bought,) = workers(await settled(provider, small=1))
        await change(provider, harness.spec, small=GroupChange(0, (bought,)))
        await gone(provider, bought)
        with pytest.raises(StaleError):
            await provider.apply(purchase, harness.spec)
        assert targets(await provider.observe()) == {}

    async def test_two_providers_with_one_change_buy_once(self, harness, provider, rival):
        needs(provider, "launch")
        both = [provider, rival]
        changes = [Change((await p.observe()).revision, {SMALL: GroupChange(1)}) for p in both]
        results = await asyncio.gather(
            *(p.apply(c, harness.spec) for p, c in zip(both, changes, strict=True)),
            return_exceptions=True,
        )
        assert results.count({}) == 1
        assert any(isinstance(result, StaleError) for result in results)
        assert workers(await settled(provider, small=1)) == workers(await settled(rival, small=1))

    async def test_cancelled_apply_and_its_retry_buy_once(self, harness, provider):
        needs(provider, "launch")
        purchase = Change((await provider.observe()).revision, {SMALL: GroupChange(1)})
        call = asyncio.create_task(provider.apply(purchase, harness.spec))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        await change(provider, harness.spec, small=GroupChange(1))
        assert targets(await settled(provider, small=1)) == {SMALL: 1}

    @pytest.mark.parametrize("which", [0, 1])
    async def test_only_the_named_instance_is_removed(self, harness, provider, which):
        needs(provider, "remove")
        before = await populate(harness, provider, small=2)
        doomed = sorted(workers(before))[which]
        assert await change(provider, harness.spec, small=GroupChange(1, (doomed,))) == {}
        after = await provider.observe()
        assert targets(after) == {SMALL: 1}
        assert after.revision != before.revision
        assert workers(await gone(provider, doomed)) == workers(before) - {doomed}

    async def test_removal_under_an_unchanged_target_replaces(self, harness, provider):
        needs(provider, "launch", "remove")
        (old,) = workers(await populate(harness, provider, small=1))
        await change(provider, harness.spec, small=GroupChange(1, (old,)))
        await gone(provider, old)
        assert targets(await settled(provider, small=1)) == {SMALL: 1}

    async def test_lowering_a_target_alone_deletes_nothing(self, harness, provider):
        needs(provider, "remove")
        before = await populate(harness, provider, small=2, large=1)
        (large,) = workers(before, LARGE)
        # Once the named instance has gone, the provider has acted on the whole change.
        await change(provider, harness.spec, small=GroupChange(0), large=GroupChange(0, (large,)))
        assert workers(await gone(provider, large)) == workers(before, SMALL)

    async def test_id_that_does_not_exist_is_ignored(self, harness, provider):
        needs(provider, "remove")
        before = await populate(harness, provider, small=1)
        assert await change(provider, harness.spec, small=GroupChange(1, ("no-such-id",))) == {}
        after = await provider.observe()
        assert (workers(after), targets(after)) == (workers(before), {SMALL: 1})

    async def test_bad_group_does_not_stop_the_others(self, harness, provider):
        needs(provider, "launch")
        one = GroupChange(1)
        failures = await change(provider, harness.spec, large=one, nonesuch=one, small=one)
        assert list(failures) == ["nonesuch"]
        assert failures["nonesuch"].strip()
        assert targets(await settled(provider, small=1, large=1)) == {SMALL: 1, LARGE: 1}

    async def test_instances_outlive_close_and_are_adopted(self, harness):
        async with contextlib.AsyncExitStack() as stack:
            before = await populate(harness, await self.connected(stack, harness), small=1, large=1)
        async with contextlib.AsyncExitStack() as stack:
            after = await (await self.connected(stack, harness)).observe()
        assert targets(after) == targets(before)
        for name in (SMALL, LARGE):
            assert workers(after, name) == workers(before, name)
        assert all(instance.phase is not Phase.EXITED for instance in after.instances)

    async def test_instance_that_another_started_can_be_removed(self, harness, provider, rival):
        needs(provider, "remove")
        (adopted,) = workers(await populate(harness, rival, small=1))
        await settled(provider, small=1)
        await change(provider, harness.spec, small=GroupChange(0, (adopted,)))
        for each in (rival, provider):
            assert targets(await gone(each, adopted)) == {}

    async def test_crashed_instance_is_listed_until_it_is_removed(self, harness, provider):
        (crashed,) = workers(await populate(harness, provider, small=1))
        await harness.crash(crashed)
        await observe_until(
            provider,
            lambda seen: any(i.id == crashed and i.phase is Phase.EXITED for i in seen.instances),
            "the crash to show",
        )
        assert workers(await provider.observe()) == {crashed}
        if provider.capabilities.remove:
            await change(provider, harness.spec, small=GroupChange(0, (crashed,)))
            await gone(provider, crashed)

    async def test_failed_listing_is_not_an_empty_one(self, harness, provider):
        await provider.observe()
        with harness.broken_listing(), pytest.raises(UnavailableError):
            await provider.observe()
        assert workers(await provider.observe()) == set()

    async def test_waiter_wakes_for_a_change_by_another(self, harness, provider, rival):
        await provider.observe()
        waiting = asyncio.create_task(provider.wait_for_change())
        try:
            await populate(harness, rival, small=1)
            await asyncio.wait_for(waiting, WAKE_TIMEOUT_S)
        finally:
            waiting.cancel()

    async def test_change_just_before_the_wait_is_not_missed(self, harness, provider, rival):
        await provider.observe()
        await populate(harness, rival, small=1)
        await asyncio.wait_for(provider.wait_for_change(), WAKE_TIMEOUT_S)

    async def test_waiter_does_not_spin_on_a_quiet_cluster(self, provider):
        wakes = 0
        deadline = time.monotonic() + QUIET_S
        with contextlib.suppress(TimeoutError):
            while (left_s := deadline - time.monotonic()) > 0:
                await provider.observe()
                await asyncio.wait_for(provider.wait_for_change(), left_s)
                wakes += 1
        assert wakes <= 3

    async def test_launch_is_refused_unless_declared(self, harness, provider):
        if provider.capabilities.launch:
            pytest.skip("the provider can launch")
        with pytest.raises(UnsupportedError):
            await change(provider, harness.spec, small=GroupChange(1))
        assert targets(await provider.observe()) == {}

    async def test_removal_is_refused_unless_declared(self, harness, provider):
        if provider.capabilities.remove:
            pytest.skip("the provider can remove")
        # A provider that can do neither may have no instance to name.
        if provider.capabilities.launch:
            await populate(harness, provider, small=1)
        before = workers(await provider.observe())
        with pytest.raises(UnsupportedError):
            await change(provider, harness.spec, small=GroupChange(0, tuple(before) or ("any",)))
        assert workers(await provider.observe()) == before
