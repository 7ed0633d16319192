import math
import os
import subprocess
import sys
from collections import Counter

import pytest

from heliostat.lifecycle import provider_diff, sync_ray
from heliostat.model.fleet import InstanceState
from heliostat.model.snapshot import Snapshot
from heliostat.planner.disruption import consolidation
from heliostat.planner.disruption.warm_pool import WarmPool
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.supply import capacity
from heliostat_instances import drainer, servicer
from heliostat_instances.write_guard import WriteGuard
from heliostat_state.writer_lease import WriterLease
from tests.faults.coverage import ENOUGH_SEEDS, above_ceiling, never_happened
from tests.faults.faults import FAULTS
from tests.faults.world import run_seed
from tests.support.programs import ROOT

MOST_SEEDS_TO_FIND_A_BUG = 100


def test_invariants_hold_and_every_fault_and_path_is_met():
    counts = Counter()
    for seed in range(ENOUGH_SEEDS):
        trace = run_seed(seed)
        assert trace.violations == [], f'see it with: make faults ARGS="--replay {seed}"'
        counts += trace.counts
        if not (missing := never_happened(counts, ENOUGH_SEEDS)):
            break
    assert missing == []
    assert above_ceiling(counts, seed + 1) == []


@pytest.mark.slow
def test_replay_in_another_process_gives_the_same_trace():
    replay = subprocess.run(
        [sys.executable, "-m", "tests.faults", "--replay", "6"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout == "\n".join(run_seed(6, keep_lines=True).lines) + "\n"
    assert "provider write takes effect" in replay.stdout


def refused_drain_is_taken_for_a_dead_node(patch):
    answered = drainer.drain_answered
    patch.setattr(
        drainer, "drain_answered", lambda fleet, name, _, now_s: answered(fleet, name, None, now_s)
    )
    with_live_node = sync_ray._with_live_node

    def trusting(transaction, instance, *rest):
        if instance.state is InstanceState.DRAINING:
            transaction.move(instance, InstanceState.STOPPED, instance.reason)
            transaction.move(
                transaction.instances[instance.id], InstanceState.DELETING, instance.reason
            )
        elif instance.state is not InstanceState.DELETING:
            with_live_node(transaction, instance, *rest)

    patch.setattr(sync_ray, "_with_live_node", trusting)
    patch.setattr(provider_diff, "_replicas_in_use", lambda fleet, snapshot: set())


def launch_does_not_wait_for_the_node_that_it_replaces(patch):
    def every_launch(counted, settled, spec):
        return [each for each in counted if each.state is InstanceState.QUEUED]

    patch.setattr(provider_diff, "queued_within_limits", every_launch)


def plans_are_applied_whatever_their_version(patch):
    patch.setattr(servicer.InstancesServicer, "_require_current", lambda self, request: None)


def adopted_machines_are_not_counted_on(patch):
    expected = capacity.Capacity._expected

    def only_ours(self, instances):
        return expected(self, [each for each in instances if each.decision_id])

    patch.setattr(capacity.Capacity, "_expected", only_ours)


def dead_machines_are_never_released(patch):
    patch.setattr(sync_ray, "_release_stopped", lambda *_: None)


def backoff_never_ends(patch):
    patch.setattr("heliostat.lifecycle.transaction.FIRST_BACKOFF_S", 1e6)
    patch.setattr("heliostat.lifecycle.transaction.MAX_BACKOFF_S", 1e6)


def pause_is_forgotten(patch):
    patch.setattr(WriteGuard, "set_pause", lambda self, pause: None)


def claim_lapses_at_once(patch):
    patch.setattr(WriterLease, "_has_lapsed", lambda self, value: True)


def node_is_closed_before_the_cheaper_one_joins(patch):
    def the_old_node(allocation, key, move):
        return list(filter(None, [allocation.inputs.view.steady_node(key)]))

    patch.setattr(consolidation, "_reserve", the_old_node)


def actors_are_taken_for_tasks(patch):
    patch.setattr(Snapshot, "can_be_closed", lambda self, node: True)


def nodes_launched_ahead_are_not_counted_on(patch):
    patch.setattr(Allocation, "unclaimed_empty", lambda self, name: [])


def learnt_timeout_never_ends(patch):
    patch.setattr(WarmPool, "kept_until_s", lambda self, hosts: math.inf)


def every_round_is_due_at_once(patch):
    patch.setattr("heliostat.planner.plan._earliest", lambda times_s: 0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "invariant", "likely_seed"),
    [
        (refused_drain_is_taken_for_a_dead_node, "busy node", 266),
        (launch_does_not_wait_for_the_node_that_it_replaces, "maximum", 709),
        (plans_are_applied_whatever_their_version, "bought twice", 687),
        (adopted_machines_are_not_counted_on, "bought twice", 349),
        (dead_machines_are_never_released, "leak", 51),
        (backoff_never_ends, "demand", 477),
        (pause_is_forgotten, "pause", 162),
        (claim_lapses_at_once, "one writer", 6),
        (node_is_closed_before_the_cheaper_one_joins, "consolidation", 20),
        (actors_are_taken_for_tasks, "consolidation", 18),
        (nodes_launched_ahead_are_not_counted_on, "bought twice", 50),
        (learnt_timeout_never_ends, "leak", 0),
        (every_round_is_due_at_once, "quiet", 0),
    ],
)
def test_planted_bug_is_caught(monkeypatch, plant, invariant, likely_seed):
    """The likely seed saves time. After it come the others that are sure of the same mishap."""
    seeds = (likely_seed + tries * len(FAULTS) for tries in range(MOST_SEEDS_TO_FIND_A_BUG))
    with monkeypatch.context() as patch:
        patch.setattr("tests.faults.check_convergence.SETTLES_WITHIN_S", 200)
        plant(patch)
        caught = (seed for seed in seeds if invariant in dict(run_seed(seed).violations))
        seed = next(caught, None)
    assert seed is not None
    assert run_seed(seed).violations == []
