"""Savings for a cluster that a test writes out, or for a scene that has run in virtual time."""

import math
from collections import defaultdict

from heliostat.cost.accounts import Amount, each_second
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Holder, HolderKind, Job
from heliostat.planner.plan import make_plan
from heliostat.savings.advise import advise
from heliostat.savings.inputs import LASTING_S, SavingsInputs
from heliostat.savings.lasting_use import note_use
from heliostat.savings.ledger import Hour, Ledger
from tests.planner.planning import world_of
from tests.scenarios.scene import Scene
from tests.support.values import NOW, fixed

HOUR_S = 3600
ENDED = Job("07000000", "train-7", NOW - 5 * HOUR_S, NOW - 3 * HOUR_S)
RUNNING = Job("08000000", "live", NOW - HOUR_S)


def actor(on, resources, name="embedder", job=ENDED, **fields):
    """It is left over if its job has ended."""
    is_left = job.end_s is not None
    defaults = {"detached": is_left, "left_over": is_left, "ray_namespace": "search"}
    if fields.get("detached", is_left):
        defaults["id"] = f"{name}{job.id}".encode().hex()
    kind = fields.pop("kind", HolderKind.ACTOR)
    return Holder(kind, on.id, job, name=name, resources=fixed(resources), **defaults | fields)


def with_holders(holders):
    by_node = defaultdict(list)
    for each in holders:
        by_node[each.node_id].append(each)
    return {"left_over": [each for each in holders if each.left_over], "holders": by_node}


def inputs_for(spec, *things, lasted_s=LASTING_S, floor=(), unmanaged=(), **fields):
    fleet, snapshot = world_of(*things, floor=floor, unmanaged=unmanaged)
    mode = {"mode": fields["standing"].mode} if "standing" in fields else {}
    return SavingsInputs(
        ClusterView(spec, fleet, snapshot),
        make_plan(spec, fleet, snapshot, NOW, **mode),
        NOW,
        note_use({}, snapshot.nodes, NOW - lasted_s),
        **with_holders([each for each in things if isinstance(each, Holder)]),
        **fields,
    )


def savings_for(spec, *things, **options):
    return advise(inputs_for(spec, *things, **options))


def amounts(savings):
    return [(each.kind, round(each.money.per_hour, 6)) for each in savings]


class Advised(Scene):
    """Keeps a ledger and looks at the nodes, as the autoscaler service does."""

    def __init__(self, *node_types, **settings):
        super().__init__(*node_types, **settings)
        self.heliostat.quiet_interval_s = math.inf
        self._hours = defaultdict(lambda: defaultdict(Amount))
        self._use, self._rate, self._priced, self._read_s = {}, {}, None, self.now_s
        self.spent = 0.0
        self.after_step.append(self._meter)

    def _meter(self):
        while self._read_s < self.now_s:
            hour = (self._read_s - self.start_s) // HOUR_S
            until_s = min(self.now_s, self.start_s + (hour + 1) * HOUR_S)
            for account, second in self._rate.items():
                booked = self._hours[hour]
                booked[account] = booked[account].plus(second, until_s - self._read_s)
                self.spent += second.money * (until_s - self._read_s)
            self._read_s = until_s
        if self.plan is not self._priced:
            self._priced, view = self.plan, self.heliostat.view
            self._rate = each_second(view, self.plan)
            self._use = note_use(self._use, view.snapshot.nodes, self.now_s)

    def savings(self, *holders):
        self._meter()
        passed_s, memory = self.now_s - self.start_s, self.heliostat.memory
        hours = [Hour(min(passed_s - n * HOUR_S, HOUR_S), x) for n, x in self._hours.items()]
        view = self.heliostat.view
        inputs = SavingsInputs(
            view,
            self.plan,
            self.now_s,
            self._use,
            **with_holders(holders),
            ledger=Ledger(hours),
            history=memory.history,
            moves=memory.consolidation.moves,
        )
        return advise(inputs)

    def cost_per_hour(self, hours=1):
        """Runs for that long."""
        self._meter()
        before = self.spent
        self.run_for(hours * HOUR_S)
        self._meter()
        return (self.spent - before) / hours

    def node_of(self, machine):
        return self.ray.snapshot().nodes.by_instance[machine]
