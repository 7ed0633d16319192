"""A provider that acts some time after it is told to, and has rules of its own."""

from dataclasses import replace

import pytest

from heliostat.errors import RefusedError
from heliostat.model.provider import Phase
from heliostat.model.snapshot import NodeStatus
from tests.lifecycle.world import GPU, SLICE, World
from tests.support.values import head, instance, node, on_provider, spec_of


def cancelled(*hosts, kind=GPU, **fields):
    """Pending machines that we have named, and that the provider has not yet begun to delete."""
    world = World(*(instance(h, kind, "STARTING", waiting_for_host=True, **fields) for h in hosts))
    world.admit(remove=hosts)
    for host in hosts:
        world.machine(host, kind.name, Phase.DELETING, revocable=True, **fields)
    assert world.reconcile() == {}
    return world


def test_cancelled_machine_whose_node_joins_is_taken_back():
    world = cancelled("a")
    world.nodes = [node("a", GPU)]
    assert world.reconcile() == {"gpu": (1, [])}
    assert world.change.groups["gpu"].keep == ("a",)
    world.machine("a", "gpu")
    assert (world.reconcile(), world.state("a")) == ({}, "RUNNING")


def test_no_host_of_a_replica_is_deleted_once_one_has_joined():
    world = cancelled("a", "b", kind=SLICE, replica_id="r")
    world.nodes = [node("a", SLICE)]
    world.reconcile()
    assert world.change.groups["slice"].keep == ("a", "b")
    for host in "ab":
        world.machine(host, "slice", replica_id="r")
    assert world.reconcile() == {}


def test_deletion_that_someone_else_ordered_is_not_taken_back():
    world = World(instance("a", GPU))
    world.nodes = [node("a", GPU)]
    world.machine("a", "gpu", Phase.DELETING, revocable=True)
    assert world.reconcile() == {}


def test_group_with_names_to_clear_is_written_with_its_target_unchanged():
    world = World(instance("a", GPU))
    world.nodes = [node("a", GPU)]
    assert world.reconcile(needs_apply=frozenset({"gpu"})) == {"gpu": (1, [])}


def test_launch_that_is_refused_later_is_taken_back():
    world = World()
    world.admit({"gpu": 2})
    world.owed["gpu"] = 2
    refusal = {"refused": frozenset({"gpu"}), "delays": {"gpu": "exceeded quota"}}
    assert world.reconcile(**refusal) == {}
    assert world.reconcile(after_s=3, **refusal) == {"gpu": (0, [])}
    assert world.fleet.backoffs["gpu"].message == "exceeded quota"


def test_launch_for_the_providers_own_minimum_is_awaited_with_its_cause():
    world = World()
    world.owed["gpu"] = 1
    facts = {"refused": frozenset({"gpu"}), "delays": {"gpu": "quota"}, "minimums": {"gpu": 1}}
    world.reconcile(**facts)
    assert world.reconcile(after_s=10_000, **facts) == {}
    assert [each.provider_detail for each in world.fleet.instances.values()] == ["quota"]


def test_machine_that_the_target_leaves_out_does_not_raise_it():
    world = World()
    for host in "abc":
        world.machine(host, "slice", replica_id="r", in_target=host != "c")
    assert world.reconcile() == {}


def test_launch_whose_node_does_not_name_its_instance_is_never_deleted():
    world = World(instance("a", GPU, "STARTING", decision_id="ours", ip="10.0.0.7"))
    world.nodes = [replace(node("0f3c", GPU), ip="10.0.0.7")]
    assert (world.reconcile(after_s=10_000), world.state("a")) == ({}, "LOST")


def test_faulty_kuberay_group_is_left_alone_and_uses_up_no_limit():
    spec = replace(on_provider(spec_of(GPU, max_workers=1), "kuberay"), set_aside=("bad",))
    world = World(instance("idle", "bad"), instance("dead", "bad", "STOPPED"), spec=spec)
    world.nodes = [node("idle", replace(GPU, name="bad"), idle_s=999)]
    world.owed["bad"] = 3
    with pytest.raises(RefusedError, match="left alone"):
        world.admit(remove=["idle"])
    world.admit({"gpu": 1})
    assert world.reconcile() == {"gpu": (1, [])}


def test_cancellation_of_a_replica_is_dropped_whole_once_one_host_has_started():
    hosts = [
        instance(each, SLICE, "STARTING", replica_id="r", waiting_for_host=True) for each in "ab"
    ]
    world = World(*hosts)
    world.admit(remove="ab")
    world.machine("b", "slice", Phase.PENDING, replica_id="r")
    assert (world.reconcile(), world.states()) == ({}, {"STARTING": 2})


def test_dead_node_of_an_earlier_start_says_nothing_about_a_node_that_is_not_listed():
    world = World(instance("a", GPU))
    world.nodes = [replace(node("a", GPU, status=NodeStatus.DEAD), id="0f3c")]
    for _ in range(2):
        assert world.reconcile(after_s=100) == {}
    assert world.state("a") == "LOST"


def test_cancelled_host_that_ran_and_exited_unseen_marks_its_replica_as_broken():
    cancelled_host = instance("b", SLICE, "DELETING", replica_id="r", waiting_for_host=True)
    world = World(instance("a", SLICE, replica_id="r"), cancelled_host)
    world.nodes = [node("a", SLICE)]
    world.machine("b", "slice", Phase.EXITED, replica_id="r")
    assert world.reconcile() == world.reconcile() == {}
    assert world.fleet.broken_replicas(world.now_s) == {("slice", "r")}


@pytest.mark.parametrize(("head_restarts", "state"), [(False, "DELETING"), (True, "STOPPED")])
def test_stopped_machine_is_kept_longer_while_a_new_head_may_not_list_its_successor(
    head_restarts, state
):
    world = World(instance("head", "head", is_head=True), instance("a", GPU))
    world.machine("head", "head", is_head=True)
    first_head = head()
    head_node = replace(first_head, id="0f3c") if head_restarts else first_head
    world.nodes = [head_node, node("a", GPU, status=NodeStatus.DEAD)]
    world.reconcile()
    world.reconcile(after_s=world.spec.policy.node_grace_s + 1)
    assert world.state("a") == state
    assert world.reconcile(after_s=world.spec.policy.start_timeout_s) == {"gpu": (0, ["a"])}
