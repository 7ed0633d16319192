"""Shadow mode's totals and differences outlast a restart, and a standby goes on from them."""

import asyncio
import json

import pytest

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.write_status import Mode
from heliostat.shadow.compare import Comparison, Totals
from heliostat_autoscaler import stored_comparison
from heliostat_autoscaler.leader_election import LeaderElection
from heliostat_autoscaler.stored_comparison import read_comparison, write_comparison
from heliostat_instances.autoscaler_files import SHADOW_COMPARISON
from tests.state.stand_in import want_cpus


@pytest.fixture
def file(stack):
    (stack.folder / "state").mkdir(exist_ok=True)
    return stack.folder / "state" / SHADOW_COMPARISON


async def report(stack):
    await stack.until(stack.status, lambda status: status.HasField("plan"), "a plan")
    request = autoscaler_pb2.GetShadowReportRequest()
    return (await stack.peer.call(stack.autoscaler.GetShadowReport, request)).report


async def test_totals_go_on_and_a_difference_that_lasts_is_counted_once(gcs, stack, monkeypatch):
    # Only the store at the stop can then have the time since the difference.
    monkeypatch.setattr(stored_comparison, "STORE_EVERY_S", 10_000)
    want_cpus(gcs, 1)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await asyncio.sleep(100)
        first = await report(stack)
    await asyncio.sleep(1000)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        restored = await report(stack)
        await asyncio.sleep(100)
        later = await report(stack)
    assert [each.reason.code for each in first.differences] == ["WOULD_LAUNCH"]
    assert restored.totals.heliostat_cost >= first.totals.heliostat_cost > 0
    assert (later.differences, later.totals.differences) == (first.differences, 1)
    assert later.totals.start_time == first.totals.start_time
    assert later.totals.observed.seconds == pytest.approx(200, abs=12)
    assert later.totals.heliostat_cost == pytest.approx(200 / 3600, rel=0.1)


async def test_a_crash_loses_no_difference(gcs, stack, file, monkeypatch):
    monkeypatch.setattr(stored_comparison, "STORE_EVERY_S", 10_000)
    want_cpus(gcs, 1)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await asyncio.sleep(60)
        assert read_comparison(file.read_text()).totals.differences == 1


async def test_standby_shows_the_leaders_totals_and_adds_to_them(gcs, stack, file, monkeypatch):
    async def leader_stores(agreements):
        text = write_comparison(Comparison(Totals(observed_s=500, agreements=agreements)))
        request = instances_pb2.SetShadowComparisonRequest(comparison=text)
        await stack.peer.call(stack.instances.SetShadowComparison, request)
        return text

    monkeypatch.setattr(LeaderElection, "leads", False)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await stack.fleet()
        text = await leader_stores(3)
        await asyncio.sleep(60)
        totals = (await report(stack)).totals
        assert (totals.agreements, totals.observed.seconds, file.read_text()) == (3, 500, text)
        await leader_stores(4)
        monkeypatch.setattr(LeaderElection, "leads", True)
        await asyncio.sleep(60)
        stored = read_comparison(file.read_text()).totals
    assert (stored.agreements, stored.observed_s > 530) == (4, True)


@pytest.mark.parametrize(
    ("text", "cause", "is_replaced"),
    [("{\x00", "damaged", True), (json.dumps({"version": 99}), "version 99", False)],
)
async def test_comparison_goes_on_without_a_file_that_cannot_be_read(
    gcs, stack, file, text, cause, is_replaced
):
    file.write_text(text)
    async with stack.running(mirror=gcs.address, mode=Mode.SHADOW):
        await asyncio.sleep(30)
        assert any(cause in each for each in (await stack.status()).warnings)
        assert (await report(stack)).totals.observed.seconds > 0
    assert (file.read_text() != text) == is_replaced


async def test_active_mode_leaves_the_file_alone(gcs, stack, file):
    file.write_text(text := write_comparison(Comparison(Totals(agreements=3))))
    async with stack.running(mirror=gcs.address):
        await asyncio.sleep(30)
    assert file.read_text() == text
