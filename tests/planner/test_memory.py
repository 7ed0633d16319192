"""Ray's reports of load and of queues lag each other."""

from heliostat.planner.rounds import Memory, plan_round
from tests.planner.planning import launched, world_of
from tests.support.values import NOW, instance, node, node_type, spec_of, tasks

CPU = node_type("cpu", {"CPU": 8}, max_workers=2000, price=0.4)


class Rounds:
    def __init__(self, spec):
        self.spec, self.memory, self.now_s = spec, Memory(), NOW

    def plan(self, *things, after_s=0):
        self.now_s += after_s
        fleet, snapshot = world_of(*things)
        plan, self.memory = plan_round(self.memory, self.spec, fleet, snapshot, self.now_s)
        return plan


def test_work_that_has_landed_but_is_still_listed_is_not_bought_for_again():
    rounds = Rounds(spec_of(CPU, load_lag_s=2))
    starting = [instance(f"n{n}", CPU, "STARTING") for n in range(64)]
    assert launched(rounds.plan(*starting, tasks(64, {"CPU": 8}))) == {}
    cluster = [*(node(f"n{n}", CPU) for n in range(30)), *starting[30:]]
    lagging = rounds.plan(*cluster, tasks(37, {"CPU": 8}), after_s=1)
    assert (launched(lagging), lagging.due_s) == ({}, rounds.now_s + 2)
    assert launched(rounds.plan(*cluster, tasks(37, {"CPU": 8}), after_s=2)) == {"cpu": 3}


def test_demand_beyond_the_room_just_taken_is_bought_for_at_once():
    rounds = Rounds(spec_of(CPU))
    rounds.plan(node("n", CPU, idle_s=5))
    assert launched(rounds.plan(node("n", CPU), tasks(24, {"CPU": 1}), after_s=9)) == {"cpu": 2}


def test_node_that_has_long_been_full_earns_no_benefit_of_the_doubt():
    rounds = Rounds(spec_of(CPU))
    rounds.plan(node("n", CPU))
    assert launched(rounds.plan(node("n", CPU), tasks(1, {"CPU": 1}), after_s=9)) == {"cpu": 1}
