"""Which waiting work the live nodes could run, once other work has left them."""

import pytest

from heliostat.model.cluster_view import ClusterView
from heliostat.planner.plan import make_plan
from heliostat.wire.plan import write_plan
from heliostat_autoscaler.reporting.queued_work import mark_queued
from tests.planner.planning import world_of
from tests.support.values import NOW, gang, label, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 4}, max_workers=2)


@pytest.mark.parametrize(
    ("work", "fits"),
    [
        (tasks(100, {"CPU": 4}), True),
        (tasks(1, {"CPU": 5}), False),
        (tasks(1, {"CPU": 1}, label("zone", "b")), True),
        (tasks(1, {"CPU": 1}, label("zone", "c")), False),
        (gang("PACK", *[{"CPU": 2}] * 4), True),
        (gang("PACK", *[{"CPU": 3}] * 3), False),
        (gang("PACK", {"CPU": 4}, {"CPU": 3}, {"CPU": 2}), False),
        (gang("STRICT_PACK", {"CPU": 3}, {"CPU": 2}), False),
        (gang("STRICT_SPREAD", {"CPU": 1}, {"CPU": 2}), True),
        (gang("STRICT_SPREAD", {"CPU": 1}, {"CPU": 1}, {"CPU": 2}), False),
    ],
)
def test_work_fits_two_full_nodes(work, fits):
    spec = spec_of(CPU)
    fleet, snapshot = world_of(*(node(x, CPU, labels={"zone": x}) for x in "ab"), work)
    plan = write_plan(make_plan(spec, fleet, snapshot, NOW), NOW, 0)
    mark_queued(plan.unmet, snapshot.demand, ClusterView(spec, fleet, snapshot))
    assert [each.fits_live_nodes for each in plan.unmet] == [fits]
