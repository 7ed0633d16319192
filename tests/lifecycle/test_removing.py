import cProfile
import pstats
from dataclasses import replace

import pytest

from heliostat.errors import NotFoundError, RefusedError, StaleError
from heliostat.lifecycle.drains import drain_answered, drains_due
from heliostat.model.actor_list import ActorList
from heliostat.model.fleet import Drain
from heliostat.model.provider import Phase
from heliostat.model.resources import IMPLICIT_PREFIX, OBJECT_STORE
from heliostat.model.snapshot import NodeStatus
from tests.lifecycle.world import GPU, SLICE, World
from tests.support.values import NOW, bundle, head, instance, node, node_type, spec_of


def idle_world(*names, kind=GPU, spec=None, **fields):
    world = World(*(instance(name, kind, **fields) for name in names), spec=spec)
    world.nodes = [node(name, kind, idle_s=100) for name in names]
    return world


def answer(world, name, refusal=None):
    world.fleet = drain_answered(world.fleet, name, refusal, world.now_s).fleet


def dead(name, kind=GPU):
    return node(name, kind, status=NodeStatus.DEAD)


def test_machine_is_deleted_only_after_its_node_is_seen_dead():
    world = idle_world("m1")
    world.admit(remove=["m1"])
    assert (world.reconcile(), world.state("m1")) == ({}, "DRAIN_REQUESTED")
    answer(world, "m1")
    assert (world.reconcile(after_s=1), world.state("m1")) == ({}, "DRAINING")
    world.nodes = [dead("m1")]
    assert world.reconcile() == {"gpu": (0, ["m1"])}
    del world.machines["m1"]
    assert (world.reconcile(), world.fleet.instances) == ({}, {})


def test_refused_drain_keeps_the_node_and_is_not_repeated_at_once():
    world = idle_world("m1")
    world.admit(remove=["m1"])
    answer(world, "m1", "it is busy")
    assert (world.reconcile(), world.state("m1")) == ({}, "RUNNING")
    with pytest.raises(RefusedError, match="it is busy"):
        world.admit(remove=["m1"])
    world.now_s += 11
    world.admit(remove=["m1"])
    assert world.state("m1") == "DRAIN_REQUESTED"


def test_node_that_accepts_a_drain_but_goes_on_working_is_running_again():
    world = idle_world("m1")
    world.admit(remove=["m1"])
    answer(world, "m1")
    world.nodes = [node("m1", GPU)]
    assert (world.reconcile(after_s=11), world.state("m1")) == ({}, "RUNNING")


def serving_world(free=(), total=(), is_movable=True):
    """As on real Serve: two replicas, each with an object and a share of an implicit resource."""
    world, share = World(instance("m1", GPU)), f"{IMPLICIT_PREFIX}app:Model"
    free = {"CPU": 6, share: 0.5, OBJECT_STORE: 2**30 - 232_684, **dict(free)}
    total = {"CPU": 8, OBJECT_STORE: 2**30, **dict(total)}
    world.nodes = [serving := node("m1", GPU, free=free, total=total)]
    replicas = {serving.id: (bundle({"CPU": 1, share: 0.25}),) * 2}
    world.actors = ActorList(frozenset([serving.id]), replicas if is_movable else {})
    return world


def test_node_of_serve_replicas_may_be_closed():
    world = serving_world()
    world.admit(remove=["m1"], drain=Drain.CLOSE)
    assert world.fleet.instances["m1"].is_closed


@pytest.mark.parametrize(
    "facts",
    [
        {"is_movable": False},
        {"free": {"CPU": 5}},
        {"free": {OBJECT_STORE: 2**29}},
        {"free": {f"bundle_group_{'0' * 36}": 1}, "total": {f"bundle_group_{'0' * 36}": 1}},
    ],
    ids=["other actors", "a task", "large objects", "a placement group"],
)
def test_node_with_more_than_serve_replicas_is_not_closed(facts):
    with pytest.raises(RefusedError, match="may hold more than"):
        serving_world(**facts).admit(remove=["m1"], drain=Drain.CLOSE)


def test_nothing_is_deleted_on_a_stale_snapshot():
    world = World(instance("m1", GPU, "DRAINING"), instance("m2", GPU, "DELETING"))
    world.machine("m1", "gpu", Phase.EXITED)
    world.nodes, world.stale = [dead("m1"), dead("m2")], True
    assert world.reconcile(after_s=10_000) == {}
    world.stale = False
    assert world.reconcile() == {"gpu": (0, ["m1", "m2"])}


def test_machine_whose_node_ray_forgets_is_never_deleted():
    world = idle_world("m1")
    world.nodes = []
    assert (world.reconcile(), world.state("m1")) == ({}, "MISSING")
    assert (world.reconcile(after_s=1_000_000), world.state("m1")) == ({}, "LOST")
    world.nodes = [node("m1", GPU)]
    assert (world.reconcile(), world.state("m1")) == ({}, "RUNNING")


def test_node_that_dies_unasked_gets_a_grace_period_to_come_back():
    world = idle_world("back", "gone")
    world.nodes = [dead("back"), dead("gone")]
    assert world.reconcile() == world.reconcile(after_s=59) == {}
    world.nodes.append(node("back", GPU))
    assert world.reconcile(after_s=2) == {"gpu": (1, ["gone"])}


def test_exited_machine_waits_until_ray_agrees_that_its_node_is_dead():
    world = idle_world("m1")
    world.machine("m1", "gpu", Phase.EXITED)
    assert world.reconcile() == {}
    world.nodes = [dead("m1")]
    assert world.reconcile() == {"gpu": (0, ["m1"])}


def test_deletion_is_called_off_when_a_node_turns_up_on_the_machine():
    world = World(instance("m1", GPU, "DELETING"))
    world.nodes = [node("m1", GPU)]
    assert (world.reconcile(), world.state("m1")) == ({}, "RUNNING")


def test_cancellation_is_called_off_when_the_machine_starts_first():
    world = World()
    world.machine("m1", "gpu", Phase.PENDING)
    world.reconcile()
    world.admit(remove=["m1"])
    assert world.reconcile() == {"gpu": (0, ["m1"])}
    world.machine("m1", "gpu", Phase.UP)
    assert (world.reconcile(), world.state("m1")) == ({}, "STARTING")


def test_delete_that_keeps_failing_backs_off_and_blocks_no_launch():
    world = World(instance("m1", GPU, "DELETING"))
    world.nodes = [dead("m1")]
    assert world.reconcile(refusals={"gpu": "cannot delete"}) == {}
    world.admit({"gpu": 1})
    assert world.reconcile() == {"gpu": (2, [])}
    assert world.reconcile(after_s=11) == {"gpu": (1, ["m1"])}


def test_replica_is_not_deleted_while_one_of_its_hosts_holds_work():
    world = idle_world("a", "b", kind=SLICE, replica_id="r")
    world.admit(remove=["a", "b"])
    assert [[each.id for each in hosts] for hosts in drains_due(world.fleet)] == [["a", "b"]]
    answer(world, "a")
    answer(world, "b", "it is busy")
    world.nodes = [dead("a", SLICE), node("b", SLICE)]
    assert world.reconcile(after_s=1000) == {}
    world.nodes[1] = node("b", SLICE, idle_s=100)
    world.admit(remove=["b"])
    world.nodes[1] = dead("b", SLICE)
    assert world.reconcile() == {"slice": (0, ["a", "b"])}


def test_refusal_by_one_host_spares_those_not_yet_asked():
    world = idle_world("a", "b", kind=SLICE, replica_id="r")
    world.admit(remove=["a", "b"])
    answer(world, "a", "it is busy")
    assert world.states() == {"RUNNING": 2}


def test_head_is_never_removed_even_when_it_is_dead():
    world = World(instance("head", "head"))
    world.machine("head", "head", is_head=True)
    world.nodes = [head()]
    with pytest.raises(RefusedError, match="is the head"):
        world.admit(remove=["head"])
    world.reconcile()
    world.nodes = [dead("head")]
    assert world.reconcile() == world.reconcile(after_s=1000) == {}


def test_unsafe_removals_are_refused_whoever_asks():
    least = node_type("least", {"CPU": 1}, min_workers=1)
    world = World(
        *(instance(name, GPU) for name in ("busy", "idle1", "idle2")),
        instance("booting", GPU, "STARTING"),
        instance("last", least),
        *(instance(name, SLICE, replica_id="r") for name in "ab"),
        spec=spec_of(GPU, SLICE, least, max_concurrent_drains=1),
    )
    world.nodes = [node("busy", GPU)]
    world.nodes += [node(name, GPU, idle_s=1) for name in ("idle1", "idle2", "last", "a", "b")]
    before = world.fleet
    for names, error, message in [
        (["idle1", "busy"], RefusedError, "busy is not idle"),
        (["booting"], RefusedError, "no node that could be drained"),
        (["last"], RefusedError, "below its minimum of 1"),
        (["a"], RefusedError, "leaves out b"),
        (["idle1", "idle2"], RefusedError, "allow 1 more"),
        (["nobody"], NotFoundError, "no instance 'nobody'"),
    ]:
        with pytest.raises(error, match=message):
            world.admit(remove=names)
    with pytest.raises(StaleError, match="another cluster"):
        world.admit(remove=["idle1"], cluster_id="replaced")
    world.stale = True
    with pytest.raises(RefusedError, match="no fresh snapshot"):
        world.admit(remove=["idle1"])
    assert world.fleet is before


def test_multi_host_type_that_left_the_config_is_still_counted_in_replicas():
    states = {"r1": "RUNNING", "r2": "STOPPED"}
    hosts = [instance(r + h, SLICE, states[r], replica_id=r) for r in states for h in "ab"]
    world = World(*hosts, spec=spec_of(GPU))
    world.nodes = [node("r1a", SLICE), node("r1b", SLICE)]
    assert world.reconcile() == {"slice": (1, ["r2a", "r2b"])}


def evicting(*node_types):
    return spec_of(*node_types, over_maximum_deadline_s=60)


def test_evicting_the_last_host_of_a_replica_lowers_the_target():
    evicted = instance("a", SLICE, "DELETING", replica_id="r", drain=Drain.EVICT)
    stopped = instance("b", SLICE, "STOPPED", replica_id="r", keep_until_s=NOW + 9)
    world = World(evicted, stopped, spec=evicting(replace(SLICE, max_workers=0)))
    world.nodes = [node("a", SLICE, status=NodeStatus.DRAINING)]
    assert world.reconcile() == {"slice": (0, ["a"])}


@pytest.mark.parametrize("spec", [evicting(GPU), spec_of(replace(GPU, max_workers=0))])
def test_deletion_that_the_provider_has_not_taken_ends_with_the_cause_of_the_eviction(spec):
    world = World(instance("a", GPU, "DELETING", drain=Drain.EVICT), spec=spec)
    world.nodes = [node("a", GPU, status=NodeStatus.DRAINING)]
    assert (world.reconcile(), world.reconcile(600), world.state("a")) == ({}, {}, "DRAINING")


def test_eviction_takes_steps_in_proportion_to_the_nodes():
    def calls_for(count):
        names = [str(number) for number in range(count)]
        doomed = (instance(x, GPU, "DRAINING", drain=Drain.EVICT, evict_time_s=NOW) for x in names)
        world = World(*doomed, spec=evicting(replace(GPU, max_workers=0)))
        world.nodes = [node(name, GPU, status=NodeStatus.DRAINING) for name in names]
        with cProfile.Profile() as profile:
            assert world.reconcile(1) == {"gpu": (0, sorted(names))}
        return pstats.Stats(profile).total_calls

    assert calls_for(1000) < 11 * calls_for(100)


def test_restart_that_the_provider_has_not_taken_is_not_given_up():
    world = idle_world("a", "b", kind=SLICE, replica_id="r")
    world.capabilities = replace(world.capabilities, restart=True)
    world.machine("a", "slice", replica_id="r", restartable=True)
    world.nodes = [node("a", SLICE, status=NodeStatus.DEAD), node("b", SLICE)]
    for after_s in (0, 2 * world.spec.policy.start_timeout_s):
        world.reconcile(after_s)
        assert list(world.change.groups["slice"].restart) == ["a"]
