"""One Heliostat at a time, with two state services that share a store."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import InvalidInputError
from heliostat_state import writer_lease
from heliostat_state.keys import term_key
from heliostat_state.writer_lease import HOLD_S, LAPSE_S, MemoryStore, WriterLease


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(s=0.0)
    monkeypatch.setattr(writer_lease, "time", SimpleNamespace(monotonic=lambda: now.s))
    return now


async def claim(at, name, **fields):
    request = state_pb.ClaimClusterRequest(claimant_id=name, description=f"host {name}", **fields)
    return await at.claim(request)


async def granted(at, name, **fields):
    return (await claim(at, name, **fields)).HasField("hold")


async def test_second_claimant_waits_while_the_first_renews_and_then_takes_over(clock):
    store = MemoryStore()
    one, other = WriterLease(store), WriterLease(store)
    for _ in range(10):
        assert await granted(one, "a")
        assert "host a" in (await claim(other, "b")).detail
        clock.s += LAPSE_S - 1
    assert not await granted(other, "b")
    clock.s += 1
    assert await granted(other, "b")
    assert "host b" in (await claim(one, "a")).detail


async def test_successor_and_released_claim_need_no_wait(clock):
    store = MemoryStore()
    assert await granted(WriterLease(store), "a")
    assert await granted(WriterLease(store), "a2", predecessor_ids=["a"])
    # As when the folder was copied, and the original still runs.
    assert not await granted(WriterLease(store), "a")
    await claim(WriterLease(store), "b", release=True)
    assert not await granted(WriterLease(store), "b")
    await claim(WriterLease(store), "a2", release=True)
    assert await granted(WriterLease(store), "b")


async def test_outage_does_not_count_towards_a_lapse(clock):
    store, epochs = MemoryStore(), [0]
    other = WriterLease(store, lambda: epochs[-1])
    assert await granted(WriterLease(store), "a")
    assert not await granted(other, "b")
    clock.s += 100
    epochs.append(1)
    assert not await granted(other, "b")


async def test_standby_gives_the_holder_time_when_the_store_has_been_lost(clock):
    other = WriterLease(MemoryStore())
    assert not await granted(other, "b", saw_holder=True)
    clock.s += LAPSE_S
    assert await granted(other, "b", saw_holder=True)


@pytest.mark.parametrize("value", [b"", b"\xff", b"[]", b"{}", b"[" * 100_000], ids=len)
async def test_record_that_cannot_be_read_lapses(clock, value):
    store = MemoryStore()
    await store.put(term_key(0), value)
    one = WriterLease(store)
    assert not await granted(one, "a")
    clock.s += LAPSE_S
    assert await granted(one, "a")


class SteppedStore:
    """Each call waits for a turn, so that a test decides how two claims interleave."""

    def __init__(self, store):
        self._store = store
        self.turns = asyncio.Semaphore(0)

    async def get(self, key):
        await self.turns.acquire()
        return await self._store.get(key)

    async def put(self, key, value, **options):
        await self.turns.acquire()
        return await self._store.put(key, value, **options)


async def interleave(clock, chance):
    """Three claimants take random turns. Returns those that ever held the claim."""
    store, holds_until = MemoryStore(), {}
    links = {name: SteppedStore(store) for name in "abc"}

    async def keep_claiming(name):
        own = WriterLease(links[name])
        while True:
            asked_s = clock.s
            if await granted(own, name):
                holds_until[name] = asked_s + HOLD_S

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(keep_claiming(name)) for name in links]
        for _ in range(300):
            links[chance.choice("abc")].turns.release()
            await asyncio.sleep(0)
            assert sum(clock.s < each for each in holds_until.values()) <= 1
            clock.s += LAPSE_S * (chance.random() < 0.07)
        for task in tasks:
            task.cancel()
    return set(holds_until)


async def test_no_interleaving_lets_two_hold_at_once(clock):
    holders = [await interleave(clock, random.Random(seed)) for seed in range(100)]
    assert sum(len(each) > 1 for each in holders) > 50


async def test_holder_that_renews_just_as_it_is_replaced_is_waited_for(clock):
    class LateRenewal(MemoryStore):
        async def put(self, key, value, **options):
            if key == term_key(1) and not options.get("overwrite", True):
                assert await granted(one, "a")
            return await super().put(key, value, **options)

    store = LateRenewal()
    one, other = WriterLease(store), WriterLease(store)
    await claim(one, "a")
    await claim(other, "b")
    clock.s += LAPSE_S
    assert not await granted(other, "b")
    assert not await granted(other, "b")
    assert not await granted(one, "a")
    clock.s += LAPSE_S
    assert await granted(other, "b")


@pytest.mark.parametrize(
    "fields",
    [{"claimant_id": ""}, {"description": "x" * 257}, {"predecessor_ids": ["a"] * 17}],
)
async def test_malformed_claim_is_refused(fed, fields):
    request = state_pb.ClaimClusterRequest(**{"claimant_id": "a"} | fields)
    with pytest.raises(InvalidInputError, match=next(iter(fields))):
        await fed.call(fed.ours.ClaimCluster, request)
