"""When the metric behind the alert `HeliostatLoopStalled` is served."""

import pytest

from heliostat.api.instances.v1 import instances_pb2
from heliostat.feeds.fleet import FleetReading
from heliostat.model.fleet import Fleet
from heliostat.providers import KUBERAY_PROVIDER, empty_spec
from heliostat.wire.write_status import read_standing
from heliostat_autoscaler.latest_round import STALLED_AFTER_S, LatestRound
from heliostat_autoscaler.reporting.metrics import Metrics

NOW = 1000.0


@pytest.mark.parametrize(
    ("fleet", "age_s", "is_served"),
    [
        pytest.param({}, 0, True, id="running"),
        pytest.param({"cluster_stopped": True}, 0, False, id="suspended"),
        pytest.param({"cluster_stopped": True}, STALLED_AFTER_S, True, id="perhaps resumed"),
        pytest.param({"cluster_stopped": True, "problem": "not found"}, 0, True, id="missing"),
    ],
)
def test_only_a_raycluster_that_is_known_to_be_suspended_lacks_it(fleet, age_s, is_served):
    message, spec = instances_pb2.Fleet(**fleet), empty_spec("demo", KUBERAY_PROVIDER)
    view = FleetReading(message, spec, Fleet(), read_standing(message.standing))
    metrics = Metrics(LatestRound(0, view=view, view_time_s=NOW - age_s), lambda: NOW)
    names = {each.name for each in metrics.collect()}
    assert ("heliostat_seconds_since_good_round" in names) == is_served
