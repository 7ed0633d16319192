"""The timeline that a hub makes of each cluster's reports."""

import asyncio
import itertools
import time

import pytest

from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.wire.times import timestamp
from heliostat_telemetry.hub.service import PRUNE_INTERVAL_S
from tests.hub.rig import DAY_S, report, running_hub, status

pytestmark = pytest.mark.virtual_time


async def keep_reporting(hub, times, **parts):
    for _ in range(times):
        await asyncio.sleep(31)
        await hub.report(report(**parts))


def gaps_s(timeline):
    starts = [each.start_time.seconds for each in timeline.points]
    lengths = (b - a - timeline.step.seconds for a, b in itertools.pairwise(starts))
    return [each for each in lengths if each]


async def test_reports_fill_short_steps_and_only_silence_leaves_a_gap(tmp_path):
    waiting = {"demand": [{"kind": "DEMAND_KIND_REQUEST", "count": 9}]}
    async with running_hub(tmp_path) as hub:
        await hub.report(report("other", status=status(50, nodes=70)))
        await keep_reporting(hub, 3, status=status(4, nodes=2, **waiting))
        # A sender leaves out a status that has not changed.
        await keep_reporting(hub, 2)
        await asyncio.sleep(300)
        await keep_reporting(hub, 3, status=status(8, nodes=5))
    async with running_hub(tmp_path) as hub:
        timeline = await hub.timeline("train", start_time=timestamp(time.time() - 900))
    assert (timeline.step.seconds, gaps_s(timeline)) == (5, [pytest.approx(330, abs=10)])
    figures = [(x.busy_nodes, x.pending, x.cost_per_hour, x.idle_per_hour) for x in timeline.points]
    assert [each for each, _ in itertools.groupby(figures)] == [(2, 9, 4, 1), (5, 0, 8, 2)]
    assert figures.count((2, 9, 4, 1)) >= 4 * 31 // 5


async def test_old_counts_of_a_failing_or_ended_cluster_are_not_put_on_record(tmp_path):
    async with running_hub(tmp_path) as hub:
        failing = status(problem="the GCS is down", last_good_round_time=timestamp(time.time()))
        await keep_reporting(hub, 10, status=failing)
        await hub.report(report("ended", status=status(), goodbye=True))
        await keep_reporting(hub, 3, cluster="ended", goodbye=True)
        assert [len((await hub.timeline(each)).points) for each in ("train", "ended")] == [1, 1]


async def test_a_timeline_is_kept_as_long_as_events_are(tmp_path):
    async with running_hub(tmp_path, history_days=300 / DAY_S) as hub:
        await keep_reporting(hub, 2, status=status(nodes=1))
        await keep_reporting(hub, int(PRUNE_INTERVAL_S // 31), status=status(nodes=2))
        assert {each.busy_nodes for each in (await hub.timeline("train")).points} == {2}


async def test_a_timeline_needs_a_known_cluster(tmp_path):
    async with running_hub(tmp_path) as hub:
        await hub.report(report())
        assert not (await hub.timeline("train")).points
        with pytest.raises(InvalidInputError, match="cluster is required"):
            await hub.timeline("")
        with pytest.raises(NotFoundError, match="'nightly'"):
            await hub.timeline("nightly")
