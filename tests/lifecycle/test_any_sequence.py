"""Whatever the provider, Ray and callers do, every move is legal and no live node is deleted."""

import contextlib
import random

import pytest

from heliostat.errors import HeliostatError
from heliostat.lifecycle.drains import drain_answered
from heliostat.lifecycle.rollback import resume
from heliostat.model.provider import Phase
from heliostat.model.snapshot import NodeStatus
from tests.lifecycle.world import GPU, World
from tests.support.values import node

NAMES = ["m0", "m1", "m2", "m3"]


def disturb(world, rng):
    name, roll = rng.choice(NAMES), rng.randrange(9)
    if roll == 0:
        world.machine(name, "gpu", rng.choice([Phase.UP, *Phase]))
    elif roll == 1:
        world.machines.pop(name, None)
    elif roll in (2, 3):
        world.nodes = [each for each in world.nodes if each.instance_id != name]
        if status := rng.choice([None, NodeStatus.IDLE, *NodeStatus]):
            idle_s = 100 if status is NodeStatus.IDLE else None
            world.nodes.append(node(name, GPU, status=status, idle_s=idle_s))
    elif roll == 4:
        world.owed["gpu"], world.stale = rng.randint(-1, 2), rng.random() < 0.2
    elif roll == 5:
        refusal = rng.choice([None, None, "busy"])
        world.fleet = drain_answered(world.fleet, name, refusal, world.now_s).fleet
    elif roll == 6:
        world.fleet = resume(world.fleet, world.now_s).fleet
    else:
        with contextlib.suppress(HeliostatError):
            if roll == 7:
                world.admit({"gpu": 1})
            else:
                world.admit(remove=[rng.choice([name, *world.fleet.instances])])


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_events_deletes_a_machine_with_a_live_node(seed):
    rng, world, deletions = random.Random(seed), World(), 0
    for _ in range(5000):
        disturb(world, rng)
        refusals = {"gpu": "no"} if rng.random() < 0.05 else {}
        change = world.reconcile(rng.choice([0, 0, 1, 20, 4000]), refusals)
        removed = change.get("gpu", (0, []))[1]
        alive = {each.instance_id for each in world.nodes if each.status is not NodeStatus.DEAD}
        assert not alive.intersection(removed)
        assert not (removed and world.stale)
        deletions += len(removed)
    assert deletions > 50
