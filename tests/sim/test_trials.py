"""The short cuts that make a run quick."""

import pytest

from heliostat.config.loading import load_config
from heliostat_sim.controller import HeliostatController
from heliostat_sim.results import measure
from heliostat_sim.runner import fitting_interval_s, run_trial
from heliostat_sim.workloads.file import load_workload, parse_workload
from tests.support.programs import ROOT
from tests.support.values import node_type, spec_of

EXAMPLES = ROOT / "examples" / "workloads"
SPEC = spec_of(node_type("spot", {"CPU": 4}, price=1), node_type("dear", {"CPU": 4}, price=3))
WORKLOAD = parse_workload(
    """
    version: 1
    duration: 40m
    provider:
      boot: {median: 40s, p95: 80s}
      node_types: {spot: {capacity: 3, preemptions_per_hour: 2, notice: 30s}}
    work:
      - {name: a, resources: {CPU: 2}, every: 15m, count: 12, runs: {median: 5m, p95: 8m}}
    """,
    "w",
)


@pytest.fixture(scope="module")
def exact():
    return run_trial(WORKLOAD, SPEC, 0, 0)


def test_leaving_out_rounds_on_unchanged_input_changes_nothing(exact):
    controller = HeliostatController()
    simulation, _ = WORKLOAD.begin(SPEC, controller)
    simulation.run_for(WORKLOAD.duration_s)
    outcome = measure(simulation)
    assert exact.rounds < controller.rounds
    assert exact.outcome.cost == pytest.approx(outcome.cost, rel=1e-3)
    assert exact.outcome.waits == pytest.approx(outcome.waits, abs=0.2)


@pytest.mark.parametrize("interval_s", [2, 10])
def test_a_paced_run_is_close_to_the_exact_one(exact, interval_s):
    paced = run_trial(WORKLOAD, SPEC, 0, interval_s)
    assert paced.rounds == WORKLOAD.duration_s / interval_s + 1
    assert paced.outcome.cost.total == pytest.approx(exact.outcome.cost.total, rel=0.15)
    assert paced.outcome.waits.never_ran == exact.outcome.waits.never_ran


def test_only_a_large_workload_is_paced():
    large = load_config(EXAMPLES / "configs" / "thousand-nodes.yaml").spec
    assert fitting_interval_s(WORKLOAD, [SPEC]) == 0
    assert fitting_interval_s(load_workload(EXAMPLES / "thousand-nodes.yaml"), [large]) >= 30
