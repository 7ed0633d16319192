import pytest

from heliostat.errors import InvalidInputError, NotFoundError, RefusedError, StaleError
from heliostat.lifecycle.rollback import resume
from heliostat.model.provider import Capabilities, Phase
from tests.lifecycle.world import GPU, World
from tests.support.values import instance, node, node_type, spec_of


def test_launch_goes_from_record_to_machine_to_node_under_one_decision():
    world = World()
    world.admit({"gpu": 1})
    assert world.reconcile() == {"gpu": (1, [])}
    world.owed["gpu"] = 1
    assert (world.reconcile(), world.states()) == ({}, {"REQUESTED": 1})
    world.owed.clear()
    world.machine("m1", "gpu")
    assert (world.reconcile(), world.states()) == ({}, {"STARTING": 1})
    world.nodes = [node("m1", GPU)]
    assert (world.reconcile(), world.states()) == ({}, {"RUNNING": 1})
    assert world.fleet.instances["m1"].decision_id == "plan-1"


def test_write_whose_reply_was_lost_is_not_made_again():
    world = World()
    world.admit({"gpu": 2})
    world.machine("m1", "gpu")
    world.owed["gpu"] = 1
    assert (world.reconcile(), world.states()) == ({}, {"STARTING": 1, "REQUESTED": 1})


def test_machines_and_launches_are_adopted_without_a_journal():
    world = World()
    world.machine("busy", "gpu")
    world.machine("booting", "gpu")
    world.machine("stray", "retired")
    world.owed["gpu"] = 2
    world.nodes = [node("busy", GPU)]
    assert world.reconcile() == {}
    assert world.states() == {"RUNNING": 1, "STARTING": 2, "REQUESTED": 2}
    assert any(move.adds_capacity for move in world.step.moves)


def test_progress_alone_does_not_make_plans_stale():
    world = World()
    world.admit({"gpu": 1})
    world.machine("m1", "gpu")
    world.nodes = [node("m1", GPU)]
    world.reconcile()
    assert world.state("m1") == "RUNNING"
    assert not any(move.adds_capacity for move in world.step.moves)


def test_restart_drops_only_what_the_provider_never_accepted():
    world = World(instance("old", GPU, "DRAIN_REQUESTED"))
    world.nodes = [node("old", GPU, idle_s=100)]
    world.admit({"gpu": 3})
    world.owed["gpu"] = 1
    world.reconcile()
    world.fleet = resume(world.fleet, world.now_s).fleet
    assert (world.reconcile(), world.states()) == ({}, {"RUNNING": 1, "REQUESTED": 1})


def test_partly_refused_launch_keeps_what_was_granted_and_rests_the_type():
    world = World()
    world.admit({"gpu": 3})
    world.machine("m1", "gpu")
    assert world.reconcile(refusals={"gpu": "quota"}) == {}
    backoff = world.fleet.backoffs["gpu"]
    assert (world.states(), backoff.hosts, backoff.attempts) == ({"STARTING": 1}, 2, 1)
    with pytest.raises(RefusedError, match="gpu is not launched for another 5 s: quota"):
        world.admit({"gpu": 1})


def test_retries_get_further_apart_until_a_later_node_has_lived_a_minute():
    world, waits = World(), []
    for _ in range(8):
        world.admit({"gpu": 1})
        world.reconcile(after_s=1, refusals={"gpu": "quota"})
        waits.append(world.fleet.backoffs["gpu"].retry_time_s - world.now_s)
        world.now_s += waits[-1]
    assert waits == [5, 10, 20, 40, 80, 160, 300, 300]
    world.admit({"gpu": 1})
    world.machine("m1", "gpu")
    world.nodes = [node("m1", GPU)]
    world.reconcile()
    assert list(world.fleet.backoffs) == ["gpu"]
    world.reconcile(after_s=60)
    assert world.fleet.backoffs == {}


def test_machine_that_exits_before_joining_is_a_failed_launch_and_is_released():
    world = World()
    world.admit({"gpu": 1})
    world.machine("m1", "gpu", Phase.EXITED, detail="exit code 3")
    assert world.reconcile() == {"gpu": (0, ["m1"])}
    assert "exit code 3" in world.fleet.backoffs["gpu"].message


def test_start_timeout_releases_our_own_launch_but_keeps_an_adopted_machine():
    world = World(spec=spec_of(GPU, start_timeout_s=100))
    world.machine("adopted", "gpu")
    world.reconcile()
    world.admit({"gpu": 2})
    world.machine("ours", "gpu")
    world.owed["gpu"] = 1
    assert world.reconcile() == world.reconcile(after_s=99) == {}
    assert world.reconcile(after_s=2) == {"gpu": (1, ["ours"])}
    assert world.state("adopted") == "LOST"


def test_target_that_someone_reset_is_repaired_without_deleting():
    world = World(instance("m1", GPU), instance("m2", GPU))
    world.nodes = [node("m1", GPU), node("m2", GPU)]
    world.owed["gpu"] = -2
    assert world.reconcile() == {"gpu": (2, [])}


def test_launch_in_place_of_a_draining_node_waits_until_that_node_is_dead():
    other = node_type("other", {"CPU": 1})
    world = World(instance("m1", GPU), spec=spec_of(GPU, other, max_workers=1))
    world.nodes = [node("m1", GPU, idle_s=100)]
    world.admit({"other": 1}, remove=["m1"])
    assert world.reconcile() == {}
    world.nodes = []
    world.machine("m1", "gpu", Phase.EXITED)
    assert world.reconcile() == {"gpu": (0, ["m1"]), "other": (1, [])}


def test_queued_launch_is_dropped_when_the_maximum_is_lowered():
    world = World()
    world.admit({"gpu": 3})
    world.spec = spec_of(node_type("gpu", {"GPU": 1}, max_workers=1))
    assert (world.reconcile(), world.states()) == ({"gpu": (1, [])}, {"QUEUED": 1})


def test_multi_host_type_is_asked_for_in_replicas():
    world = World()
    world.admit({"slice": 4})
    assert world.reconcile() == {"slice": (2, [])}


def test_cancelled_launch_lowers_the_target_and_is_not_adopted_back():
    world = World()
    world.owed["gpu"] = 2
    world.reconcile()
    world.admit(remove=list(world.fleet.instances)[:1])
    assert world.reconcile() == world.reconcile() == {"gpu": (1, [])}
    world.owed["gpu"] = 1
    assert (world.reconcile(), world.states()) == ({}, {"REQUESTED": 1})


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        ({"gpu": 5}, RefusedError, "gpu to 5, above its maximum of 4"),
        ({"gpu": 2, "slice": 4}, RefusedError, "6 workers, above its maximum of 5"),
        ({"gpu": 1, "tpu": 1}, NotFoundError, "no node type 'tpu'"),
        ({"gpu": 0}, InvalidInputError, "positive multiple of 1"),
        ({"gpu": -1}, InvalidInputError, "positive multiple of 1"),
        ({"slice": 3}, InvalidInputError, "positive multiple of 2"),
    ],
)
def test_bad_launch_is_refused_whole(launch, error, message):
    world = World()
    world.spec = spec_of(*list(world.spec.node_types.values())[1:], max_workers=5)
    with pytest.raises(error, match=message):
        world.admit(launch)
    assert world.fleet.instances == {}


def test_provider_is_never_asked_for_what_it_cannot_do():
    world = World()
    world.capabilities = Capabilities(launch=False)
    with pytest.raises(RefusedError, match="cannot make this change"):
        world.admit({"gpu": 1})
    world.capabilities = Capabilities(multi_host=False)
    with pytest.raises(RefusedError, match="cannot launch slice"):
        world.admit({"slice": 2})


def test_cancelling_a_launch_that_has_since_got_its_machine_is_stale():
    world = World()
    world.admit({"gpu": 1})
    (stand_in,) = world.fleet.instances
    world.machine("m1", "gpu")
    world.reconcile()
    with pytest.raises(StaleError):
        world.admit(remove=[stand_in])


def test_spending_cap_is_checked_again_and_spares_only_minimums():
    priced = node_type("gpu", {"GPU": 1}, min_workers=2, price=3)
    world = World(spec=spec_of(priced, max_price_per_hour=5))
    with pytest.raises(RefusedError, match=r"9\.00 an hour, above max_price_per_hour of 5\.00"):
        world.admit({"gpu": 3})
    world.admit({"gpu": 2})
    assert world.states() == {"QUEUED": 2}
