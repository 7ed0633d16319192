"""Heliostat, run against the model cluster."""

from dataclasses import replace

import pytest

from heliostat.model.demand import Strategy
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.results import measure
from tests.support.values import bundle, node_type, spec_of

GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, price=3.6)
TASK = Work((bundle({"GPU": 1}),), 600)


def started(spec=None, seed=0, **supply):
    controller = HeliostatController()
    supply = Supply(**{"boot": Span(30)} | supply)
    return Simulation(
        spec or spec_of(GPU), controller, default_supply=supply, seed=seed
    ), controller


def test_one_task_costs_its_boot_its_run_and_the_idle_timeout():
    simulation, controller = started()
    job = simulation.ray.submit(TASK)
    simulation.run_for(3600)
    outcome = measure(simulation)
    assert job.waited_s(simulation.now_s) == pytest.approx(31, abs=0.5)
    assert outcome.cost == pytest.approx((0.030, 0.600, 0.060), abs=0.001)
    assert outcome.peak_nodes == 1
    assert list(simulation.provider.machines) == list(controller.fleet.instances) == ["head"]
    assert controller.errors == []


def test_the_series_adds_up_to_the_cost():
    simulation, _ = started(boot=Span(30, 90), preemptions_per_hour=4)
    for _ in range(20):
        simulation.ray.submit(TASK)
    simulation.run_for(1500)
    outcome = measure(simulation)
    hours = 1500 / 3600 / len(outcome.series)
    assert sum(p.cost_per_hour for p in outcome.series) * hours == pytest.approx(outcome.cost.total)
    waited_s = sum(p.waiting for p in outcome.series) * hours * 3600
    assert waited_s == pytest.approx(outcome.waits.mean_s * 20)


def test_work_that_never_ran_counts_with_its_whole_wait():
    simulation, _ = started()
    simulation.ray.submit(Work((bundle({"GPU": 2}),), 10))
    simulation.run_for(500)
    waits = measure(simulation).waits
    assert (waits.never_ran, waits.p95_s) == (1, 500)


@pytest.mark.slow
def test_a_seed_decides_the_whole_run():
    def run(seed):
        simulation, _ = started(seed=seed, boot=Span(30, 90), preemptions_per_hour=3)
        for _ in range(10):
            simulation.ray.submit(TASK)
        simulation.run_for(1200)
        return measure(simulation)

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("keeps_fleet", [True, False])
def test_a_restarted_controller_buys_nothing_twice(keeps_fleet):
    simulation, controller = started()
    job = simulation.ray.submit(TASK)
    assert simulation.wait_for(lambda: simulation.provider.calls, 10)
    simulation.set_controller(HeliostatController(controller.fleet if keeps_fleet else None))
    assert simulation.wait_for(lambda: job.end_s, 1000)
    assert measure(simulation).by_type["gpu"].launched == 1


def test_a_new_spec_is_acted_on_at_once():
    simulation, _ = started()
    simulation.run_for(1)
    simulation.set_spec(spec_of(replace(GPU, min_workers=2)))
    simulation.run_for(1)
    assert simulation.provider.targets == {"gpu": 2}


def test_a_group_gets_whole_replicas_and_gives_them_back():
    tpu = node_type("slice", {"TPU": 4}, 12, hosts_per_replica=4)
    simulation, _ = started(spec_of(tpu))
    job = simulation.ray.submit(
        Work((bundle({"TPU": 4}),) * 6, 100, JobKind.GROUP, Strategy.SPREAD)
    )
    simulation.run_for(600)
    assert job.end_s is not None
    assert measure(simulation).peak_nodes == 8
    assert list(simulation.provider.machines) == ["head"]


def test_a_controller_that_does_not_react_runs_only_on_its_timer():
    class Timed:
        reaction_s = float("inf")

        def turn(self, simulation):
            turns.append(simulation.now_s - simulation.start_s)
            return simulation.now_s + 5

    turns = []
    simulation = Simulation(spec_of(GPU), Timed())
    simulation.ray.submit(TASK)
    simulation.run_for(12)
    assert turns == [0, 5, 10]
