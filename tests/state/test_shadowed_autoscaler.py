"""Telling, in shadow mode, whether anything scales the cluster."""

import pytest

from heliostat_state.gcs.detect_ray_autoscaler import Traces
from heliostat_state.gcs.shadowed_autoscaler import ShadowedAutoscaler
from tests.state.stand_in import v1_status


def alarms(traces_at, claim_at=lambda now_s: None, **head):
    """What it says at each second of the first 300 in which nothing seems to scale."""
    watch = ShadowedAutoscaler()
    said = {t: watch.absence(traces_at(t), claim_at(t), t, **head) for t in range(300)}
    return {now_s: why for now_s, why in said.items() if why}


def v1(turn, node_type="head"):
    return Traces(v1_status=v1_status(node_type, turn))


def v2(turn, **more):
    return Traces(v2_mark=f"{turn + 1}/2", v2_started=True, stored_version=2, **more)


def test_cluster_with_no_autoscaler_is_noticed_after_30_s():
    assert list(alarms(lambda now_s: Traces())) == list(range(30, 300))


@pytest.mark.parametrize("trace", [v1, v2])
@pytest.mark.parametrize("turn_s", [5, 28])
def test_rays_autoscaler_raises_no_alarm(trace, turn_s):
    assert alarms(lambda now_s: trace(now_s // turn_s)) == {}


@pytest.mark.parametrize("trace", [v1, v2])
def test_rays_autoscaler_that_stops_is_noticed_until_it_is_back(trace):
    found = alarms(lambda now_s: trace((now_s if now_s >= 200 else min(now_s, 100)) // 5))
    assert list(found) == list(range(129, 200))


@pytest.mark.parametrize("dashboard_reads_per_s", [0, 0.2])
def test_restarted_v2_whose_reports_are_discarded_counts_while_it_reads(dashboard_reads_per_s):
    def traces(now_s):
        reads = min(now_s, 200) // 5 + int(dashboard_reads_per_s * now_s)
        return v2(min(now_s, 100) // 5, others_reads=reads)

    found = list(alarms(traces))
    assert found == list(range(found[0], 300))
    assert 200 < found[0] <= 230


def test_active_heliostat_counts_as_an_autoscaler():
    found = alarms(lambda now_s: Traces(), lambda now_s: b"%d" % (min(now_s, 100) // 2))
    assert list(found) == list(range(130, 300))


def test_time_in_which_the_gcs_was_away_does_not_count():
    watch = ShadowedAutoscaler()
    assert not watch.absence(Traces(), None, 0)
    assert not watch.absence(Traces(epoch=1), None, 100)
    assert watch.absence(Traces(epoch=1), None, 130)


@pytest.mark.parametrize("trace", [lambda turn: v1(turn, "node_" + "ab" * 28), v2])
def test_monitor_with_no_config_reports_but_scales_nothing(trace):
    found = alarms(lambda now_s: trace(now_s // 5), head_has_instance_id=False)
    assert list(found) == list(range(30, 300))
    assert "without an autoscaling config" in found[299]
