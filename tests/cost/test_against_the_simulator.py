"""The ledger, fed only with what Heliostat sees, against the model provider's own bill."""

from collections import Counter

import pytest

from heliostat.cost.accounts import each_second
from heliostat.cost.meter import Meter
from heliostat.model.cluster_view import ClusterView
from heliostat.model.provider import WaitReason
from heliostat.storage import open_database
from heliostat_autoscaler.reporting.cost_meter import READ_EVERY_S
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import Work
from heliostat_sim.results import measure
from heliostat_telemetry.cost_store import MIGRATIONS, CostStore
from tests.scenarios.scene import GPU, ONE_GPU, Scene, kind
from tests.support.values import bundle


def booked(scene, seconds, folder, script=()):
    """Run while reading the meter as the autoscaler does, and return the ledger's sums."""
    meter, end_s, priced, rate = Meter(), scene.now_s + seconds, None, None
    for after_s, action in script:
        scene.timeline.after(after_s, action)
    while scene.now_s <= end_s:
        scene.run_for(0)
        if scene.plan is not priced:
            priced = scene.plan
            rate = each_second(
                ClusterView(scene.spec, scene.heliostat.fleet, scene.ray.snapshot()), priced
            )
        meter.read(scene.now_s, rate)
        if scene.now_s == end_s:
            break
        scene.run_for(READ_EVERY_S)
    with open_database(folder / "ledger.sqlite", MIGRATIONS) as database:
        ledger = CostStore(database)
        ledger.add(meter.take())
        sums = ledger.sums(scene.start_s, end_s)
    assert sums.gaps == []
    return sums.amounts


def test_total_and_split_agree_through_shortage_preemption_and_slow_deletion(tmp_path):
    scene = Scene(
        kind("spot", GPU, price=1.0, max_workers=8),
        kind("ondemand", GPU, price=3.0, max_workers=8),
        kind("cpu", {"CPU": 16}, price=0.5, min_workers=1),
        boot=Span(70, 140),
        capacity_deadline_s=120,
    )
    scene.may_interrupt = True
    scene.provider.set_supply("spot", capacity=3, preemptions_per_hour=12, delete_s=20)

    def wave(count, resources, duration_s):
        work = Work((bundle(resources),), duration_s, objects_s=40)
        return lambda: [scene.ray.submit(work) for _ in range(count)]

    script = [
        (10, wave(6, ONE_GPU, 400)),
        (300, wave(40, {"CPU": 2}, 150)),
        (900, wave(2, ONE_GPU, 99)),
    ]
    amounts, bill = booked(scene, 1500, tmp_path, script), measure(scene)
    money = Counter()
    for (name, activity, _), amount in amounts.items():
        # The simulator calls a node busy while it holds anything.
        state = "busy" if activity.cause in ("objects", "unused") else activity.state
        money.update({state: amount.money, name: amount.money * (state != "head")})
    assert sum(each.preempted for each in bill.by_type.values())
    assert sum(map(money.get, bill.cost._fields)) == pytest.approx(bill.cost.total, rel=0.005)
    for state, expected in bill.cost._asdict().items():
        assert money[state] == pytest.approx(expected, rel=0.02)
    for name in ("spot", "ondemand", "cpu"):
        assert money[name] == pytest.approx(bill.by_type[name].cost.total, rel=0.005)


def test_idle_time_goes_to_its_cause(tmp_path):
    scene = Scene(
        *(kind(name, {name: 1}, price=1.0) for name in ("spare", "gang", "objects", "timeout")),
        kind("minimum", {"CPU": 1}, min_workers=1),
        spare=[{"resources": {"spare": 1}}],
    )
    for name in ("spare", "gang", "objects", "timeout", "minimum"):
        scene.provider.add(name)
    scene.ray.hold_objects("objects-1")
    scene.provider.set_supply("gang", hold=WaitReason.UNSCHEDULABLE)
    scene.group(2, {"gang": 1})
    seconds = {
        (name, activity.cause, estimated): round(amount.host_seconds, -1)
        for (name, activity, estimated), amount in booked(scene, 200, tmp_path).items()
        if amount.host_seconds > 2 and name != "head"
    }
    assert seconds == {
        ("spare", "spare", False): 200,
        ("gang", "gang", False): 200,
        ("objects", "objects", False): 200,
        ("timeout", "timeout", False): 60,
        ("minimum", "timeout", True): 60,
        ("minimum", "minimum", True): 140,
    }
