"""When the autoscaler reads the list of actors, and which readings it believes."""

import asyncio
import time

import pytest

from heliostat.model.actor_list import ActorList
from heliostat.model.snapshot import NodeStatus
from heliostat_autoscaler.actor_cache import LONGEST_PAUSE_S, LONGEST_WAIT_S, MAX_AGE_S, ActorCache
from tests.support.values import fixed, fleet_of, instance, node, node_type, snapshot_of

KIND = node_type("cpu", {"CPU": 8})
NODE = node("m1", KIND, status=NodeStatus.DRAINING)


class Rig:
    def __init__(self):
        self.answer, self.readings, self.woken = ActorList(frozenset()), 0, asyncio.Event()
        self.cache = ActorCache(self._read, self.woken.set)
        self.takes_s, self.hurried = 0, []

    async def _read(self, unhurried, timeout_s):
        self.readings += 1
        self.hurried.append(not unhurried)
        await asyncio.sleep(self.takes_s)
        return self.answer

    async def quiet(self, is_wanted):
        return await self.cache.add_to(snapshot_of(), fleet_of(), is_wanted=is_wanted)

    async def draining(self, cpus=None):
        """What counts as other work, when the state service would answer with this many CPUs."""
        if cpus is not None:
            self.answer = ActorList(frozenset(), {}, {NODE.id: fixed({"CPU": cpus})})
        fleet = fleet_of(instance("m1", KIND, "DRAINING", node_id=NODE.id))
        snapshot = await self.cache.add_to(snapshot_of(NODE), fleet, is_wanted=False)
        return snapshot.use_besides_serve.get(NODE.id)


@pytest.fixture
def rig():
    return Rig()


async def test_list_is_read_only_when_it_is_wanted_and_old(rig):
    assert (await rig.quiet(False)).nodes_with_actors is None
    for _ in range(3):
        assert (await rig.quiet(True)).nodes_with_actors == frozenset()
    await asyncio.sleep(MAX_AGE_S)
    assert ((await rig.quiet(False)).nodes_with_actors, rig.readings) == (None, 1)


async def test_list_is_read_again_after_a_node_was_to_be_closed(rig):
    await rig.quiet(True)
    rig.cache.expire()
    await rig.quiet(True)
    assert rig.readings == 2


async def test_new_drain_is_not_judged_by_an_earlier_list(rig):
    await rig.quiet(True)
    assert (await rig.draining(cpus=0), rig.readings) == ({}, 2)


async def test_replica_that_has_just_ended_is_never_taken_for_other_work(rig):
    assert await rig.draining(cpus=6) == {}
    await rig.woken.wait()
    assert await rig.draining(cpus=2) == fixed({"CPU": 2})
    await asyncio.sleep(MAX_AGE_S)
    assert await rig.draining(cpus=6) == fixed({"CPU": 2})
    await asyncio.sleep(MAX_AGE_S)
    assert await rig.draining(cpus=1) == fixed({"CPU": 1})


@pytest.mark.parametrize("answer", [ActorList(frozenset()), ActorList()], ids=["no Serve", "error"])
async def test_drain_without_news_of_serve_costs_one_reading_and_no_wait(rig, answer):
    rig.answer = answer
    assert await rig.draining() is None
    await asyncio.sleep(MAX_AGE_S)
    assert (await rig.draining(), rig.readings) == (None, 1)


async def test_rounds_go_on_while_a_slow_list_is_read(rig):
    rig.takes_s = 2 * MAX_AGE_S
    for longest_wait_s in (LONGEST_WAIT_S, 0):
        began_s = time.monotonic()
        for _ in range(3):
            snapshot = await rig.quiet(True)
            assert (snapshot.nodes_with_actors, snapshot.actor_list_is_late) == (None, True)
        assert time.monotonic() - began_s == pytest.approx(longest_wait_s, abs=0.01)
        await rig.woken.wait()
        snapshot = await rig.quiet(True)
        assert (snapshot.nodes_with_actors, snapshot.actor_list_is_late) == (frozenset(), False)
        rig.woken.clear()
        readings = rig.readings
        await asyncio.sleep(MAX_AGE_S)
        assert ((await rig.quiet(True)).actor_list_is_late, rig.readings) == (True, readings)
        await asyncio.sleep(LONGEST_PAUSE_S)
    assert rig.hurried == [False, False]


async def test_new_drain_does_not_wait_behind_an_unhurried_list(rig):
    rig.takes_s = 20
    await rig.quiet(True)
    rig.takes_s, rig.answer = 1, ActorList(frozenset())
    assert await rig.draining() == {}
    await asyncio.sleep(1)
    assert (await rig.draining(), rig.hurried) == (None, [False, True])


async def test_list_that_was_begun_before_a_node_was_to_be_closed_is_not_used(rig):
    rig.takes_s = 5
    await rig.quiet(True)
    rig.cache.expire()
    await asyncio.sleep(5)
    assert (await rig.quiet(False)).nodes_with_actors is None
