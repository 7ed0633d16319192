"""Ray's own autoscaler in the model cluster."""

import pytest

from heliostat.model.demand import Strategy
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.ray_autoscaler.controller import RayController
from tests.support.values import bundle, node_type, spec_of

GPU = bundle({"GPU": 1})
# A node that joined just as a round began would be bought again, as its work is still listed.
BOOT = Span(22)


def started(controller, supplies, **settings):
    types = [node_type(name, {"CPU": 8, "GPU": 1}, 30) for name in supplies]
    spec = spec_of(*types, **settings)
    return Simulation(spec, controller, supplies=supplies)


def test_ray_launches_ten_a_round_and_removes_them_after_the_idle_timeout():
    simulation = started(RayController(), {"gpu": Supply(boot=BOOT)}, idle_timeout_s=30)
    jobs = [simulation.ray.submit(Work((GPU,), 60)) for _ in range(22)]
    simulation.run_for(200)
    calls, (_, *workers) = simulation.provider.calls, simulation.provider.history
    assert [call.change.groups["gpu"].target for call in calls[:3]] == [10, 20, 22]
    assert calls[2].time_s - calls[0].time_s == pytest.approx(10)
    assert all(job.end_s and not job.interruptions for job in jobs)
    assert len(workers) == 22
    # One round sends the drain, and the next sees the node dead.
    assert all(each.gone_s - each.create_s == pytest.approx(120) for each in workers)


def test_ray_tries_another_type_once_a_launch_has_waited_an_hour():
    supplies = {"spot": Supply(capacity=0), "on-demand": Supply(boot=BOOT)}
    simulation = started(RayController(), supplies)
    job = simulation.ray.submit(Work((GPU,), 60))
    simulation.run_for(4000)
    assert [each.node_type for each in simulation.provider.history] == ["head", *supplies]
    assert job.waited_s(simulation.now_s) == pytest.approx(3635, abs=10)


def test_the_shortcuts_change_none_of_rays_decisions():
    def run(controller):
        supplies = {
            "spot": Supply(boot=Span(20, 40), capacity=3, preemptions_per_hour=15, notice_s=10),
            "on-demand": Supply(boot=Span(20, 40), capacity=3, refuses=True),
        }
        simulation = started(controller, supplies, idle_timeout_s=20)
        gang = Work((GPU,) * 3, 40, JobKind.GROUP, Strategy.STRICT_SPREAD)
        for after_s, work in [*((n * 7, Work((GPU,), 50)) for n in range(9)), (260, gang)]:
            simulation.timeline.after(after_s, simulation.ray.submit, work)
        simulation.run_for(600)
        assert all(job.end_s for job in simulation.ray.jobs)
        return simulation.provider.calls, simulation.ray.drains

    quick, literal = RayController(), RayController(literal=True)
    assert run(quick) == run(literal)
    assert quick.rounds < literal.rounds


@pytest.mark.parametrize(
    ("controller", "pair_price", "priority", "expected"),
    [
        (RayController, 2.002, 0, ["pair"]),
        (HeliostatController, 2.002, 0, ["pair"]),
        (HeliostatController, 2.02, 0, ["single", "single"]),
        (HeliostatController, 2.0, 1, ["single", "single"]),
    ],
)
def test_a_pack_group_boots_one_node_as_under_ray_unless_price_or_priority_says_otherwise(
    controller, pair_price, priority, expected
):
    single = node_type("single", {"GPU": 1}, price=1.0, priority=priority)
    pair = node_type("pair", {"GPU": 2}, price=pair_price)
    simulation = Simulation(spec_of(single, pair), controller())
    simulation.ray.submit(Work((GPU, GPU), 60, JobKind.GROUP, Strategy.PACK))
    simulation.run_for(20)
    assert [each.node_type for each in simulation.provider.history[1:]] == expected


@pytest.mark.parametrize("controller", [RayController, HeliostatController])
@pytest.mark.parametrize("names", [("spot", "on-demand"), ("on-demand", "spot")])
def test_of_two_equal_types_the_first_in_the_config_is_launched(controller, names):
    simulation = started(controller(), dict.fromkeys(names, Supply()))
    simulation.ray.submit(Work((GPU,), 60))
    simulation.run_for(20)
    assert simulation.provider.targets == {names[0]: 1}
