"""`ListDrains`: the deadlines of draining nodes, and why dead ones died."""

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import drains_pb2
from tests.state.caller import PREEMPTION, state_service
from tests.state.stand_in import HEAD, WORKER

DEADLINE_MS = 1_900_000_000_000


async def drains(caller, *node_ids):
    request = drains_pb2.ListDrainsRequest(node_ids=[*(x.hex() for x in node_ids), "no hex"])
    return list((await caller.call(caller.ours.ListDrains, request)).drains)


async def test_gcs_tells_the_deadline_first_and_the_reason_after_the_death(gcs, mirror):
    assert await drains(mirror, HEAD, WORKER) == []
    words = "spot" + "!" * 1000
    await mirror.drain(WORKER, PREEMPTION, reason_message=words, deadline_timestamp_ms=DEADLINE_MS)
    (drain,) = await drains(mirror, HEAD, WORKER)
    assert (drain.deadline_time.ToMilliseconds(), drain.message) == (DEADLINE_MS, "")
    assert gcs.node_table_reads == 0
    gcs.state.node_states[1].status = ray_pb.DEAD
    await gcs.polled()
    (death,) = await drains(mirror, WORKER)
    assert (death.death_cause, death.message) == (drains_pb2.DEATH_CAUSE_PREEMPTED, words[:500])
    assert await drains(mirror, WORKER) == [death]
    assert gcs.node_table_reads == 1


@pytest.mark.parametrize("deadline_ms", [0, 2**62])
async def test_shadow_reads_a_drain_whose_deadline_is_none_or_never(gcs, deadline_ms):
    gcs.drains[WORKER] = ray_pb.DrainNodeRequest(deadline_timestamp_ms=deadline_ms)
    gcs.state.node_states[1].status = ray_pb.DRAINING
    async with state_service(gcs.address, read_only=True) as caller:
        await caller.fresh()
        assert await drains(caller, WORKER) == [drains_pb2.NodeDrain(node_id=WORKER.hex())]


async def test_without_a_gcs_the_drain_is_told_as_it_was_asked_for(fed):
    node_id = (await fed.heartbeat("a", total_resources={"CPU": 1})).node_id
    await fed.drain(node_id, PREEMPTION, reason_message="spot", deadline_timestamp_ms=DEADLINE_MS)
    (drain,) = await drains(fed, node_id)
    assert (drain.deadline_time.ToMilliseconds(), drain.message) == (DEADLINE_MS, "spot")


async def test_refusal_of_a_drain_has_no_generated_resource_name(fed):
    node_id = (await fed.heartbeat("a", total_resources={f"bundle_group_{'ab' * 18}": 1})).node_id
    refusal = (await fed.drain(node_id)).rejection_reason_message
    assert refusal.endswith("resources are in use: a placement group's")
