"""Silence, drains and limits of nodes that send heartbeats, with time as an argument."""

import pytest

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import LimitExceededError
from heliostat.model.snapshot import NodeStatus
from heliostat_state.heartbeats import node_table as limits
from heliostat_state.heartbeats.node_table import DrainRequest, NodeTable
from heliostat_state.heartbeats.report import read_report

IDLE_DRAIN, PREEMPTION = DrainRequest(is_preemption=False), DrainRequest(is_preemption=True)


def report(name="a", idle_s=0, free=1, **fields):
    request = state_pb.HeartbeatRequest(
        node_id=name,
        total_resources={"CPU": 1},
        available_resources={"CPU": free},
        idle_duration={"seconds": idle_s},
        **fields,
    )
    return read_report(request)


A = report().node_id


@pytest.fixture
def roster():
    """Node `a` was heard at time 0, having been idle for a minute."""
    roster = NodeTable(timeout_s=30)
    roster.hear(report(idle_s=60), 0)
    return roster


def test_only_the_silent_node_is_pruned_and_it_is_not_dead(roster):
    roster.hear(report("b"), 1)
    roster.hear(report(), 20)
    assert roster.prune(30.9) == []
    roster.prune(31)
    assert (list(roster.live), list(roster.dead)) == ([A], [])
    assert roster.next_prune_s(31) == 50


@pytest.mark.parametrize("drain", [IDLE_DRAIN, PREEMPTION])
@pytest.mark.parametrize("delivered", [False, True])
def test_silent_node_is_dead_only_if_it_was_told_to_leave(roster, drain, delivered):
    assert roster.drain(A, drain) == ""
    if delivered:
        assert roster.hear(report(idle_s=61), 1) == drain
    roster.prune(100)
    assert (A in roster.live, A in roster.dead) == (False, delivered)


@pytest.mark.parametrize("busy", [report(idle_s=0), report(idle_s=61, free=0.5)])
def test_idle_drain_is_withdrawn_by_a_busy_heartbeat_and_then_refused(roster, busy):
    roster.drain(A, IDLE_DRAIN)
    assert roster.hear(busy, 1) is None
    assert roster.live[A].status is NodeStatus.RUNNING
    assert "not idle" in roster.drain(A, IDLE_DRAIN)
    assert roster.hear(report(idle_s=1), 3) is None


def test_delivered_drain_is_repeated_in_case_the_reply_was_lost(roster):
    roster.drain(A, IDLE_DRAIN)
    roster.hear(report(idle_s=61), 1)
    assert roster.hear(report(), 2) == IDLE_DRAIN
    roster.prune(100)
    assert roster.hear(report(), 101) == IDLE_DRAIN
    assert A not in roster.dead


def test_idle_drain_does_not_weaken_a_preemption(roster):
    for drain in (IDLE_DRAIN, PREEMPTION, IDLE_DRAIN):
        roster.drain(A, drain)
    assert roster.hear(report(), 1) == PREEMPTION


@pytest.mark.parametrize("fields", [{"is_head": True}, {"instance_id": "another"}])
def test_drain_is_not_delivered_to_a_head_or_to_another_machine(roster, fields):
    roster.drain(A, PREEMPTION)
    assert roster.hear(report(**fields), 1) is None


def test_node_that_stopped_can_start_afresh(roster):
    roster.drain(A, PREEMPTION)
    roster.hear(report(stopped=True), 1)
    assert roster.hear(report(), 2) is None
    assert (A in roster.live, A in roster.dead) == (True, False)


def test_idle_time_is_a_change_only_when_it_restarts(roster):
    changes = roster.changes
    roster.hear(report(idle_s=70), 10.2)
    assert roster.changes == changes
    assert roster.live[A].idle_s(12.2) == pytest.approx(72)
    roster.hear(report(idle_s=1), 20)
    assert roster.changes > changes


def test_full_roster_refuses_new_nodes_but_hears_its_own(roster, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LIVE_NODES", 1)
    with pytest.raises(LimitExceededError):
        roster.hear(report("b"), 1)
    roster.hear(report(), 2)
    assert roster.live[A].heard_s == 2


def test_only_the_newest_dead_nodes_are_kept(roster):
    stopped = [report(str(index), stopped=True) for index in range(limits.MAX_DEAD_NODES + 5)]
    for each in stopped:
        roster.hear(each, 1)
    assert list(roster.dead) == [each.node_id for each in stopped[5:]]


def test_room_for_groups_is_shared_and_comes_back_when_their_last_reporter_goes(roster):
    def large(name, group_id):
        bundle = {"resources": {"x" * 1000: 1}, "count": 10_000}
        return report(name, pending_placement_groups=[{"id": group_id, "bundles": [bundle]}])

    roster.hear(large("a", "first"), 1)
    roster.hear(large("b", "first"), 1)
    roster.hear(report("a"), 20)
    with pytest.raises(LimitExceededError):
        roster.hear(large("c", "second"), 20)
    roster.prune(31)
    roster.hear(large("c", "second"), 32)
    assert len(roster.live) == 2
