"""The order in which the hub's queues give turns."""

import asyncio
import time
from collections import Counter

import pytest

from heliostat.errors import LimitExceededError
from heliostat_telemetry.hub.fair_queue import FairQueue

pytestmark = pytest.mark.virtual_time


async def shares(callers, for_s=100):
    """Each caller is a path and the length of its turns, and asks again as soon as it is done."""
    queue, used_s, until_s = FairQueue(1), Counter(), time.monotonic() + for_s

    async def call(path, length_s):
        while time.monotonic() < until_s:
            async with queue.turn(*path):
                await asyncio.sleep(length_s)
                for name in path:
                    used_s[name] += length_s / for_s

    await asyncio.gather(*(call(*each) for each in callers))
    return used_s


async def test_neither_longer_turns_nor_more_calls_earn_more_time():
    used = await shares([(["slow"], 1)] * 2 + [(["many"], 0.1)] * 30 + [(["modest"], 0.05)] * 2)
    assert used == pytest.approx(dict.fromkeys(used, 1 / 3), abs=0.04)


async def test_inventing_clusters_earns_a_namespace_nothing():
    invented = [(["noisy", f"uid-{n}"], 0.05) for n in range(50)]
    used = await shares([*invented, (["calm", "a"], 0.05), (["calm", "b"], 0.05)])
    assert (used["noisy"], used["a"], used["b"]) == pytest.approx((0.5, 0.25, 0.25), abs=0.04)


async def hold(queue, *path, holding, release):
    async with queue.turn(*path):
        holding.append(path)
        await release.wait()


async def test_greedy_callers_always_leave_a_slot_and_a_place_to_wait():
    queue, holding, release = FairQueue(32, most_waiting=100), [], asyncio.Event()
    paths = [(ns, f"{ns}-{n % 2}") for ns in "ab" for n in range(200)]
    paths += [("a", "neighbour"), ("c", "newcomer")]
    calls = [
        asyncio.create_task(hold(queue, *path, holding=holding, release=release)) for path in paths
    ]
    await asyncio.sleep(1)
    assert ("c", "newcomer") in holding
    assert len(holding) <= 32

    release.set()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert ("a", "neighbour") in holding
    refused = [each for each in outcomes if isinstance(each, LimitExceededError)]
    assert len(refused) == len(paths) - len(holding) > 200
    assert "a-1 has more than its share" in str(refused[0]) + str(refused[1])


@pytest.mark.parametrize("loop_turns", range(4))
async def test_a_caller_that_gives_up_as_its_turn_comes_keeps_no_slot(loop_turns):
    queue, holding, release = FairQueue(1), [], asyncio.Event()
    first, second = (
        asyncio.create_task(hold(queue, name, holding=holding, release=wait))
        for name, wait in (("first", release), ("second", asyncio.Event()))
    )
    await asyncio.sleep(1)
    release.set()
    for _ in range(loop_turns):
        await asyncio.sleep(0)
    second.cancel()
    await asyncio.gather(first, second, return_exceptions=True)

    await asyncio.wait_for(hold(queue, "third", holding=holding, release=release), 1)
    assert holding[-1] == ("third",)
