"""No drain but an eviction ends a driver or the owner of an actor."""

import math
from dataclasses import replace

import pytest

from heliostat.model.actor_list import ActorList
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Drain
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason
from heliostat.model.write_status import Mode
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.memory import Memory
from heliostat.planner.plan import plan_round
from tests.planner.planning import kept, launched, removed, world_of
from tests.support.values import NOW, instance, node, node_type, spec_of, tasks

GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, max_workers=6, idle_timeout_s=60)
UNREADY = instance(
    "n", GPU, hindrance=WaitReason.NOT_READY, hindrance_time_s=NOW - 900, join_time_s=NOW - 999
)
NODE_ID = UNREADY.node_id
NOBODY = ActorList(frozenset())
ACTOR = ActorList(frozenset([NODE_ID]))
OWNER = replace(ACTOR, nodes_with_owners=frozenset([NODE_ID]))

# By the reason for which the node would go: its type, and what the cluster has.
CASES = {
    "IDLE_TIMEOUT": (GPU, node("n", GPU, idle_s=70)),
    "OVER_MAXIMUM": (replace(GPU, max_workers=0), node("n", GPU, idle_s=1)),
    "OUTDATED": (GPU, instance("n", GPU, outdated=True), node("n", GPU, idle_s=30)),
    "UNDERSIZED": (replace(GPU, min_workers=1), node("n", GPU, idle_s=70, total={"CPU": 8})),
    "NOT_READY": (GPU, UNREADY, node("n", GPU, idle_s=1)),
}


def plan_with(actors, kind, *things, asked=True, mode=Mode.ACTIVE):
    fleet, snapshot = world_of(*things)
    view = ClusterView(spec_of(kind), fleet, actors.added_to(snapshot))
    return plan_round(Memory(asked_for_actors=asked), view, NOW, mode)[0]


@pytest.mark.parametrize("code", CASES)
def test_idle_node_goes_only_if_the_list_shows_nothing_on_it(code):
    assert removed(plan_with(NOBODY, *CASES[code])) == {"n": code}
    plan = plan_with(OWNER, *CASES[code])
    assert (removed(plan), launched(plan)) == ({}, {})
    assert kept(plan) == {"n": "NEEDED_BY_JOB"}


@pytest.mark.parametrize("code", CASES)
def test_drain_waits_for_the_list(code):
    first = plan_with(ActorList(), *CASES[code], asked=False)
    assert (removed(first), first.needs_actor_list, first.due_s) == ({}, True, NOW)
    late = plan_with(ActorList(is_late=True), *CASES[code])
    assert removed(late) == {}
    assert kept(late) == {"n": "MAY_BE_NEEDED_BY_JOB"}


@pytest.mark.parametrize("code", CASES)
def test_node_goes_unchecked_if_there_is_no_list_to_be_had(code):
    assert removed(plan_with(ActorList(), *CASES[code])) == {"n": code}


@pytest.mark.parametrize("code", CASES)
def test_list_from_before_the_nodes_last_task_is_not_believed(code):
    plan = plan_with(replace(NOBODY, time_s=NOW - 80), *CASES[code])
    assert (removed(plan), plan.needs_newer_actor_list, plan.due_s) == ({}, True, NOW)
    plan = plan_with(replace(NOBODY, time_s=NOW - 1), *CASES[code])
    assert (removed(plan), plan.needs_newer_actor_list) == ({"n": code}, False)


def test_another_node_goes_in_its_place_at_a_maximum():
    nodes = node("n", GPU, idle_s=30), node("other", GPU, idle_s=1)
    assert removed(plan_with(NOBODY, replace(GPU, max_workers=1), *nodes)).keys() == {"n"}
    assert removed(plan_with(OWNER, replace(GPU, max_workers=1), *nodes)).keys() == {"other"}


def test_busy_unready_node_is_drained_under_an_actor_but_not_under_an_owner():
    assert removed(plan_with(ACTOR, GPU, UNREADY, node("n", GPU))) == {"n": "NOT_READY"}
    for actors in (OWNER, replace(ACTOR, time_s=-math.inf)):
        assert removed(plan_with(actors, GPU, UNREADY, node("n", GPU))) == {}
    (stays,) = (
        x for x in plan_with(OWNER, GPU, UNREADY, node("n", GPU)).kept if x.node_type == "gpu"
    )
    assert "is not drained while a driver or an actor's owner runs on it" in stays.reason.message


def test_node_that_stays_anyway_has_the_same_reason_before_the_list_has_come():
    for actors, asked in ((ActorList(), False), (NOBODY, True)):
        plan = plan_with(actors, *CASES["IDLE_TIMEOUT"], asked=asked, mode=Mode.SCALE_UP_ONLY)
        assert kept(plan) == {"n": "SCALE_UP_ONLY"}


def test_only_as_many_nodes_wait_for_the_list_as_are_over_the_maximum():
    nodes = [node(name, GPU, idle_s=idle_s) for name, idle_s in (("n", 30), ("b", 2), ("c", 1))]
    plan = plan_with(ActorList(is_late=True), replace(GPU, max_workers=2), *nodes)
    assert [x for x, code in kept(plan).items() if code == "MAY_BE_NEEDED_BY_JOB"] == ["n"]


def test_no_busy_node_is_closed_while_an_idle_one_waits_for_a_newer_list():
    def removable(actors):
        fleet, snapshot = world_of(node("n", GPU, idle_s=70), node("busy", GPU))
        view = ClusterView(spec_of(GPU), fleet, actors.added_to(snapshot))
        inputs = PlanInputs(view, NOW, Mode.ACTIVE, Memory(asked_for_actors=True), False)
        reason = Reason(Code.IN_THE_WAY, "other work waits")
        drains = {"n": Drain.IDLE, "busy": Drain.CLOSE}
        candidates = [Candidate([inputs.capacity.get(x)], reason, drains[x]) for x in drains]
        return [each.hosts[0].id for each in Removals(inputs).removable(candidates)]

    assert removable(NOBODY) == ["n", "busy"]
    assert removable(replace(NOBODY, time_s=NOW - 80)) == []


def test_costly_node_is_not_launched_while_an_idle_one_may_make_way_for_cheaper_ones():
    cpu, large = node_type("cpu", {"CPU": 8}), node_type("large", {"GPU": 4}, price=6)
    spec = spec_of(cpu, node_type("gpu", {"GPU": 1}, price=1), large, max_workers=2)

    def plan_by(actors):
        fleet, snapshot = world_of(node("idle", cpu, idle_s=900), tasks(2, {"GPU": 1}))
        view = ClusterView(spec, fleet, actors.added_to(snapshot))
        return plan_round(Memory(asked_for_actors=True), view, NOW)[0]

    assert launched(plan_by(NOBODY)) == {"gpu": 2}
    plan = plan_by(replace(NOBODY, time_s=-math.inf))
    assert (launched(plan), plan.needs_newer_actor_list, plan.due_s) == ({}, True, NOW)


def test_node_that_request_resources_keeps_is_no_cause_to_read_the_list():
    fleet, snapshot = world_of(node("n", GPU, idle_s=900), floor=[tasks(1, {"GPU": 1})])
    plan, _ = plan_round(Memory(), ClusterView(spec_of(GPU), fleet, snapshot), NOW)
    assert (kept(plan), plan.needs_actor_list) == ({"n": "REQUESTED_RESOURCES"}, False)
