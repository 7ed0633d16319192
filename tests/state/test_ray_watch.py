"""Telling whether Ray's own autoscaler runs."""

import pytest

from heliostat_state.gcs.detect_ray_autoscaler import MIN_SILENCE_S, RayAutoscalerDetector, Traces
from heliostat_state.gcs.ray_reports import read_v1
from tests.state.stand_in import v1_status


def held(traces_at, until_s):
    """The seconds at which Ray was found to be a rival."""
    watch = RayAutoscalerDetector()
    return [now_s for now_s in range(until_s) if watch.look(traces_at(now_s), now_s).rival]


def test_cluster_without_traces_is_free_at_once():
    assert held(lambda now_s: Traces(others_reads=now_s), 100) == []


@pytest.mark.parametrize(
    "trace",
    [lambda turn: Traces(v2_mark=f"{turn}/2"), lambda turn: Traces(v1_status=v1_status("a", turn))],
    ids=["v2", "v1"],
)
def test_ray_is_a_rival_until_it_has_been_silent_for_several_turns(trace):
    assert held(lambda now_s: trace(min(now_s, 60) // 5), 200) == list(range(80))


def test_slow_loop_is_waited_for_once_its_pace_is_known():
    seconds = held(lambda now_s: Traces(v2_mark=f"{now_s // 50}/2"), 300)
    assert seconds == [*range(int(MIN_SILENCE_S)), *range(50, 300)]


def test_silence_during_an_outage_does_not_count():
    watch = RayAutoscalerDetector()
    assert watch.look(Traces(v2_mark="1/2"), 0).rival
    assert watch.look(Traces(v2_mark="1/2", epoch=1), 100).rival
    assert not watch.look(Traces(v2_mark="1/2", epoch=1), 100 + MIN_SILENCE_S).rival


def test_read_only_v1_monitor_is_only_a_warning():
    finding = RayAutoscalerDetector().look(Traces(v1_status=v1_status("node_" + "ab" * 28, 1)), 0)
    assert (finding.rival, "--no-monitor" in finding.warning) == ("", True)


@pytest.mark.parametrize("usual_rate", [0, 0.2, 10])
def test_v2_whose_reports_are_discarded_is_a_rival_while_it_reads_the_state(usual_rate):
    def traces(now_s):
        reads = int(usual_rate * now_s) + (min(max(now_s, 100), 400) - 100) // 5
        return Traces(v2_started=now_s >= 100, stored_version=57, others_reads=reads)

    seconds = held(traces, 600)
    assert seconds == list(range(100, seconds[-1] + 1))
    assert 400 < seconds[-1] <= 460


def test_v1_launches_count_pending_nodes_and_requests():
    status = v1_status("a", 1, pending_nodes=[["ip", "a", "setup"]], pending_launches={"a": 2})
    assert dict(read_v1(status).launches.hosts) == {"a": 3}


@pytest.mark.parametrize(
    "status",
    [b"\xff", b"[]", b'{"autoscaler_report": 1}', v1_status("a", 1, pending_launches={"a": "x"})],
)
def test_v1_status_that_cannot_be_read_counts_as_a_rival(status):
    assert RayAutoscalerDetector().look(Traces(v1_status=status), 0).rival
