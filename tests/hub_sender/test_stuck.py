"""Whether a hub calls a real Heliostat's cluster stuck, once that is at its maximum."""

import asyncio

import pytest

from heliostat_telemetry.hub import report_store
from tests.hub_sender.rig import condition
from tests.hub_sender.test_beside_scaling import Cluster

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(
    ("also_waiting", "expected"),
    [(None, "HEALTHY"), ({"GPU": 1}, "STUCK"), ({"CPU": 64}, "STUCK")],
)
async def test_a_queue_is_stuck_only_if_no_live_node_could_run_it(
    site, tmp_path, monkeypatch, also_waiting, expected
):
    monkeypatch.setattr(report_store, "STUCK_AFTER_S", 60)
    cluster = Cluster(tmp_path / "cluster", monkeypatch)
    cluster.config["max_workers"] = 2
    cluster.write_config()
    # Ray caps the backlog that it reports, so the count stays the same while the queue drains.
    waiting = [(5000, {"CPU": 4})]
    async with site.hub() as hub, cluster.run(site.connection):
        for beat in range(20):
            if beat == 6 and also_waiting:
                waiting.append((1, also_waiting))
            await cluster.beat("head", waiting=waiting)
            for name in cluster.cloud.of_type("cpu"):
                await cluster.beat(name)
            await asyncio.sleep(10)
        assert await condition(hub) == expected
        found = (await hub.cluster("train")).cluster
        assert (found.nodes, found.unmet) == (3, sum(count for count, _ in waiting))
        assert found.problem.startswith("1 x {") == bool(also_waiting)
