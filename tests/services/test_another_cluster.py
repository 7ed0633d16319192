"""What was learned in one Ray cluster does not hold up the next one at the same address."""

import pytest

from tests.state.stand_in import stand_in_gcs, want_cpus


async def back_off(stack, gcs):
    stack.cloud.quotas = {"cpu": 0, "gpu": 0}
    want_cpus(gcs, 1)
    await stack.until(stack.fleet, lambda fleet: fleet.backoffs, "a back-off")
    await stack.pause_instances()


@pytest.mark.parametrize("is_new", [True, False], ids=["a new cluster", "the same cluster"])
async def test_stored_back_offs_hold_only_for_the_cluster_that_met_them(stack, is_new):
    async with stand_in_gcs() as gcs:
        async with stack.running(mirror=gcs.address):
            await back_off(stack, gcs)
        gcs.restart(keeping_storage=not is_new)
        async with stack.running(mirror=gcs.address):
            await stack.until(stack.status, lambda s: s.last_good_round_time.seconds, "a round")
            await stack.until(stack.fleet, lambda f: bool(f.backoffs) != is_new, "the back-offs")


async def test_back_offs_end_when_the_cluster_is_replaced_under_a_running_heliostat(stack):
    async with stand_in_gcs() as gcs, stack.running(mirror=gcs.address):
        await back_off(stack, gcs)
        gcs.restart(keeping_storage=False)
        await stack.until(stack.fleet, lambda fleet: not fleet.backoffs, "no back-off")
