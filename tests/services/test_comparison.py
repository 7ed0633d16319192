"""The pure comparison of shadow mode, beside a scripted Ray."""

import pytest

from heliostat.model.spec import Spare
from heliostat.planner.plan import make_plan
from heliostat.shadow.compare import Comparison, compare
from heliostat.shadow.values import Round
from tests.support.values import (
    NOW,
    fleet_of,
    head,
    instance,
    node,
    node_type,
    snapshot_of,
    spec_of,
    tasks,
)

SMALL = node_type("small", {"CPU": 2}, price=1)
LARGE = node_type("large", {"CPU": 4}, price=5)


class Beside:
    """Tests play Ray and its autoscaler. Each second is one round of ours."""

    def __init__(self, **settings):
        self.spec = spec_of(SMALL, LARGE, **settings)
        self.state, self.told = Comparison(), []
        self.now_s, self.cpus = NOW, 0
        self.instances, self.nodes = {}, {}
        self.wait(1)

    def wait(self, seconds, step_s=1):
        for _ in range(seconds // step_s):
            demand = [tasks(self.cpus, {"CPU": 1})] if self.cpus else []
            snapshot = snapshot_of(head(), *self.nodes.values(), *demand, time_s=self.now_s)
            fleet = fleet_of(*self.instances.values())
            plan = make_plan(self.spec, fleet, snapshot, self.now_s)
            self.state, told = compare(
                self.state, Round(self.spec, fleet, snapshot, plan, self.now_s)
            )
            self.told += told
            self.now_s += step_s

    def launch(self, kind, *names):
        for name in names:
            self.instances[f"launch-{name}"] = instance(
                f"launch-{name}", kind, "REQUESTED", create_time_s=self.now_s
            )

    def join(self, kind, *names, idle=False):
        for name in names:
            self.instances.pop(f"launch-{name}", None)
            self.instances[name] = instance(name, kind)
            self.nodes[name] = node(name, kind, idle_s=NOW - self.now_s if idle else None)

    def remove(self, name):
        del self.instances[name], self.nodes[name]

    def summary(self):
        return [(each.reason.code, each.ours, each.theirs) for each in self.told]


def test_same_launch_a_little_later_is_one_agreement_with_a_lead():
    ray = Beside()
    ray.cpus = 4
    ray.wait(4)
    ray.launch(SMALL, "a", "b")
    ray.wait(60)
    totals = ray.state.totals
    assert (totals.agreements, totals.differences, totals.launch_lead_s.value) == (1, 0, 4)


def test_dearer_choice_is_one_difference_that_costs_for_as_long_as_its_node_lives():
    ray = Beside()
    ray.cpus = 4
    ray.wait(3)
    ray.launch(LARGE, "a")
    ray.wait(2)
    assert ray.state.open_difference().ours == {"small": 2}
    ray.join(LARGE, "a")
    ray.cpus = 0
    ray.wait(3600, step_s=20)
    ray.remove("a")
    ray.wait(600, step_s=20)
    assert ray.summary() == [("WOULD_LAUNCH_OTHERS", {"small": 2}, {"large": 1})]
    assert "for 4 pending tasks or actors (1 CPU each)" in ray.told[0].reason.message
    assert (ray.told[0].price_per_hour, ray.told[0].lead_s) == (-3, 3)
    assert (ray.state.totals.their_cost, ray.state.totals.our_cost) == pytest.approx((5, 2))


def test_launches_in_waves_are_compared_as_one_whatever_the_upscaling_speed():
    ray = Beside(upscaling_speed=1)
    ray.cpus = 40
    for wave in range(5):
        ray.wait(5)
        ray.launch(LARGE, f"a{wave}", f"b{wave}")
    ray.wait(60)
    assert ray.summary() == [("WOULD_LAUNCH_OTHERS", {"small": 20}, {"large": 10})]


@pytest.mark.parametrize("case", ["Ray is first", "it joins at once", "the demand goes first"])
def test_close_timing_is_no_difference(case):
    ray = Beside()
    ray.cpus = 2
    if case != "Ray is first":
        ray.wait(2)
        ray.cpus = 0
    if case == "the demand goes first":
        ray.wait(2)
    (ray.join if case == "it joins at once" else ray.launch)(SMALL, "a")
    ray.wait(20)
    assert (ray.state.totals.agreements, ray.told) == (1, [])


def test_launch_that_fails_and_is_retried_counts_once():
    ray = Beside()
    ray.cpus = 4
    for attempt in range(4):
        ray.instances.clear()
        ray.wait(4)
        ray.launch(LARGE, attempt)
        ray.wait(1)
    ray.wait(60)
    assert ray.summary() == [("WOULD_LAUNCH_OTHERS", {"small": 2}, {"large": 1})]


def test_launch_for_demand_that_ends_before_ray_acts_is_charged_to_us():
    ray = Beside(idle_timeout_s=3598)
    ray.cpus = 2
    ray.wait(3)
    ray.cpus = 0
    ray.wait(20)
    assert ray.summary() == [("WOULD_LAUNCH", {"small": 1}, {})]
    assert (ray.state.totals.their_cost, ray.state.totals.our_cost) == pytest.approx((0, 1))


def test_lasting_wish_is_told_once_through_other_purchases_and_a_gap():
    ray = Beside(spare=(Spare(tasks(1, {"CPU": 2})),))
    ray.wait(100)
    ray.cpus = 2
    ray.wait(3)
    ray.launch(SMALL, "a")
    ray.wait(100)
    ray.now_s += 1000
    ray.wait(100)
    assert ray.summary() == [("WOULD_LAUNCH", {"small": 1}, {})]
    assert ray.state.totals.agreements == 1
    assert ray.state.totals.our_cost == pytest.approx(300 / 3600, rel=0.03)


def test_launch_that_nothing_needs_is_a_difference():
    ray = Beside()
    ray.launch(LARGE, "a")
    ray.wait(20)
    assert ray.summary() == [("WOULD_NOT_LAUNCH", {}, {"large": 1})]


def test_saving_that_leaves_work_waiting_says_so():
    ray = Beside(max_price_per_hour=1)
    ray.cpus = 4
    ray.launch(LARGE, "a")
    ray.wait(20)
    assert "2 more would wait" in ray.told[0].reason.message


@pytest.mark.parametrize(("removed_after_s", "lead_s"), [(65, 4), (58, -2)])
def test_removal_at_about_the_same_time_is_an_agreement(removed_after_s, lead_s):
    ray = Beside()
    ray.join(SMALL, "a", idle=True)
    ray.state = Comparison()
    ray.wait(removed_after_s)
    ray.remove("a")
    ray.wait(5)
    assert (ray.told, ray.state.totals.removal_lead_s.value) == ([], lead_s)


def test_node_that_ray_keeps_is_one_difference_and_a_saving():
    ray = Beside()
    ray.join(LARGE, "a", idle=True)
    ray.state = Comparison()
    ray.wait(100)
    ray.wait(3600, step_s=20)
    ray.remove("a")
    ray.wait(5)
    totals = ray.state.totals
    assert ray.summary() == [("WOULD_REMOVE", {"large": -1}, {})]
    assert totals.their_cost - totals.our_cost == pytest.approx(5, rel=0.01)


def test_node_that_gets_work_just_after_we_would_have_removed_it_is_told():
    ray = Beside()
    ray.join(SMALL, "a", idle=True)
    ray.state = Comparison()
    ray.wait(63)
    ray.join(SMALL, "a")
    ray.wait(5)
    assert "later it was needed" in ray.told[0].reason.message
    assert ray.state.totals.our_cost == ray.state.totals.their_cost


@pytest.mark.parametrize(("idle", "told"), [(True, ["WOULD_KEEP"]), (False, [])])
def test_early_end_of_a_node_is_rays_doing_only_if_it_was_idle(idle, told):
    ray = Beside(idle_timeout_s=600)
    ray.join(SMALL, "a", idle=idle)
    ray.state = Comparison()
    ray.wait(10)
    ray.remove("a")
    ray.wait(5)
    assert [each.reason.code for each in ray.told] == told


def test_what_happened_unseen_is_not_compared():
    ray = Beside()
    ray.now_s += 100
    ray.join(LARGE, "a")
    ray.wait(30)
    assert (ray.told, ray.state.totals.observed_s) == ([], 29)
