"""The reaction and idle benchmarks can still start Heliostat and see it act. Nothing is timed."""

import pytest

from benchmarks.rig.cluster import connect
from benchmarks.rig.contenders import FOUR_PROCESSES, ONE_PROCESS, Scenario

pytestmark = pytest.mark.ray


@pytest.mark.parametrize("contender", [ONE_PROCESS, FOUR_PROCESSES], ids=lambda each: each.key)
def test_one_task_brings_one_provider_call(contender):
    scenario = Scenario(max_workers=1, idle_timeout_s=600, nodes_join=False)
    with contender.start(scenario) as autoscaler, connect(autoscaler) as cluster:
        cluster.scale_up()
        assert [call.workers for call in autoscaler.calls()] == [1]
