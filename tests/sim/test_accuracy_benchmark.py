"""The parts of the check against real Ray that need no cluster."""

import pytest

from benchmarks.rig.contenders import ONE_PROCESS, STOCK_FASTEST, Scenario
from benchmarks.simulator_accuracy import cases
from benchmarks.simulator_accuracy.comparison import Comparison, judge
from benchmarks.simulator_accuracy.run import Instance, Job, Run
from benchmarks.simulator_accuracy.simulated import simulate
from heliostat.errors import InvalidInputError


def run_of(node_s):
    return Run(1000, [Instance("cpu-4", 3.6, 0, 9, node_s)], [Job(0, 10, 20)])


def test_what_is_left_at_the_end_counts_until_the_end():
    run = Run(100, [Instance("cpu", 36, 60)], [Job(0, 10, 20), Job(70, None, None)])
    assert (run.node_s, run.bill, run.mean_wait_s) == (40, pytest.approx(0.4), 20)


def test_the_error_counts_either_way_and_the_saving_is_the_real_one():
    rays = Comparison("w", STOCK_FASTEST, run_of(100), [run_of(100), run_of(110)], 0)
    ours = Comparison("w", ONE_PROCESS, run_of(100), [run_of(80)], 0)
    verdicts = [(round(each.value), each.met) for each in judge([rays, ours])]
    assert verdicts == [(5, True), (20, False), (0, False)]
    assert len(list(judge([ours]))) == 1


@pytest.mark.parametrize("contender", [STOCK_FASTEST, ONE_PROCESS], ids=lambda each: each.key)
def test_the_simulator_finishes_the_job_list_with_the_real_boot_times(contender):
    case = cases.batch_inference()
    scenario = Scenario(cases.MAX_WORKERS, cases.RAY_IDLE_TIMEOUT_S, True, case.worker_types)
    run = simulate(case, contender, scenario, run_of(100), seed=0)
    assert sum(job.end_s is not None for job in run.jobs) == len(case.jobs)
    assert {round(boot_s) for boot_s in run.boots_s("cpu-4")} == {9}


def test_without_the_traces_genai_says_how_to_go_on(tmp_path):
    with pytest.raises(InvalidInputError, match="--traces"):
        cases.genai(tmp_path)
