"""Seeds in which the planner learns, launches ahead and consolidates, and work that makes it do so.

Every lever is on in each of these seeds. They take turns at the work that one lever needs.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from heliostat.model.demand import Strategy
from heliostat.model.optimize_for import TRADE_OFFS
from heliostat.planner.history.forecast import Rise
from heliostat.planner.history.headroom import Need
from heliostat.planner.history.node_type import TypeHistory
from heliostat_autoscaler.stored_history import write_history
from heliostat_instances.autoscaler_files import SCALING_HISTORY, AutoscalerFile
from heliostat_sim.random_streams import stream
from heliostat_sim.ray.jobs import JobKind, Work
from tests.faults import clusters
from tests.faults.clusters import HOSTS, RESOURCE, TIMERS, UNITS
from tests.support.values import bundle

SHORTAGE_DEADLINE_S = 3
LONGEST_GAP_S = 30
# Each is longer than any run, so only the stored history can cause a forecast.
PERIODS_S = {"hour": 1200, "day": 2400}
# Work that is to be moved outlasts the faults.
LONG_WORK_S = 42

# The constants shrunk, as `TIMERS` shrinks the policy.
_CONSTANTS = {
    "heliostat.model.fleet": {
        "CAPACITY_DEADLINE_S": TIMERS["capacity_deadline_s"],
        "SHORTAGE_DEADLINE_S": SHORTAGE_DEADLINE_S,
    },
    "heliostat.lifecycle.admit": {"CAPACITY_RETRY_S": 6, "SHORTAGE_RETRY_S": 4},
    "heliostat.planner.scale_up.placement_group_deadline": {"CAPACITY_RETRY_S": 6},
    "heliostat.planner.history.node_type": {"SHORTEST_BOOT_S": 5},
    "heliostat.planner.history.gaps": {"LONGEST_GAP_S": LONGEST_GAP_S},
    "heliostat.planner.history.idle_timeout": {"LONGEST_GAP_S": LONGEST_GAP_S},
    "heliostat.planner.history.forecast": {"PERIODS_S": PERIODS_S},
    "heliostat.planner.disruption.unneeded_launch": {"DEFAULT_GRACE_S": 4},
    "heliostat.planner.disruption.consolidation": {"SEARCH_EVERY_S": 3, "SEARCH_RARELY_S": 6},
    "heliostat.planner.disruption.cheaper_layout": {"CLOSED_NODE_PATIENCE_S": 2},
    "heliostat.planner.disruption.moves": {"SHORTEST_WAIT_S": 3, "WAIT_FOR_TASKS_S": 6},
    "heliostat_autoscaler.actor_cache": {"MAX_AGE_S": 2.5},
    "heliostat_autoscaler.stored_history": {"STORE_EVERY_S": 4},
    "heliostat_sim.ray.scheduler": {"HANDOVER_S": 3, "PROXY_DRAIN_S": 6},
}
_TRADE_OFFS = {
    name: each._replace(gang_deadline_s=each.gang_deadline_s / 200)
    for name, each in TRADE_OFFS.items()
}


def has_levers(seed):
    return seed % 5 in (0, 3)


@contextlib.contextmanager
def shrunk_constants():
    with contextlib.ExitStack() as stack:
        for module, values in _CONSTANTS.items():
            stack.enter_context(mock.patch.multiple(module, **values))
        stack.enter_context(mock.patch.dict(TRADE_OFFS, _TRADE_OFFS))
        yield


class Expected(NamedTuple):
    """The load that the stored history foretells."""

    node_type: str
    hosts: int
    until_s: float


class Levers:
    def __init__(self, seed):
        self.expected = None
        self.stored = {}
        """The history that is in the state folder at the start."""
        self._random = stream(seed, "levers")
        self._work = _WORK[seed // 5 % len(_WORK)]

    def turned_on(self, spec):
        random = self._random
        if random.random() < 0.7 or self._work is _group_in_a_shortage:
            roomy = replace(spec.node_types["cheap"], max_workers=random.choice((4, 6)))
            spec = replace(clusters.with_type(spec, roomy), max_workers=random.choice((5, 20)))
        if self._work in (_replicas_on_a_fallback, _tasks_on_a_fallback):
            # The larger the saving, the sooner a move is made.
            dear = replace(clusters.draw_type(random, "dear"), price_per_hour=5.0)
            spec = clusters.with_type(spec, dear)
        optimize_for = random.choice([None, *TRADE_OFFS, *_ACTS_SOONEST.get(self._work, ())])
        policy = replace(
            spec.policy,
            optimize_for=optimize_for,
            capacity_deadline_s=None,
            capacity_retry_s=None,
            unneeded_launch_grace_s=None,
            gang_deadline_s=None,
        )
        return replace(
            spec,
            policy=policy,
            idle_timeout_s=random.choice((4, 12)),
            idle_timeout_is_default=optimize_for is None or random.random() < 0.5,
        )

    def begin(self, world, state_dir):
        """Call it before the services start, and before any other worker is made."""
        random = self._random
        if random.random() < 0.7:
            self.stored = dict.fromkeys(HOSTS, TypeHistory(boots_s=(7.0, 8.0)))
        self._work(self, world, random)
        if self.stored:
            state_dir.mkdir()
            AutoscalerFile(state_dir / SCALING_HISTORY).store(write_history(self.stored))
        if random.random() < 0.4:
            world.loop.call_later(random.uniform(0, 25), self._change_optimize_for, world)

    def _change_optimize_for(self, world):
        spec = world.simulation.spec
        others = [each for each in (None, *TRADE_OFFS) if each != spec.policy.optimize_for]
        policy = replace(spec.policy, optimize_for=self._random.choice(others))
        world.trace.note("config: optimize_for changes")
        world.configure(replace(spec, policy=policy))


def _work(units, duration_s, kind=JobKind.TASK):
    return Work((bundle({"CPU": units}),), duration_s, kind)


def _add(world, name, count):
    return world.cloud.model.add(
        name, min(count, world.simulation.spec.node_types[name].max_workers)
    )


def _runs_out(world, name, capacity, for_s):
    model = world.cloud.model
    model.set_supply(name, capacity=capacity)
    world.loop.call_later(for_s, lambda: model.set_supply(name, capacity=None))


def _short_tasks(levers, world, random):
    _add(world, "cheap", 1)
    for time_s in (0, random.uniform(8, 20)):
        world.loop.call_later(time_s, world.submit, [_work(1, 0.5)] * random.choice((12, 24)))


def _growing_load(levers, world, random):
    """It has also grown now and then in the minutes before."""
    needs = tuple(Need(world.now_s - 10 * n, n % 2) for n in range(random.choice((4, 16)), 0, -1))
    levers.stored = {**levers.stored, "cheap": TypeHistory(boots_s=(7.0, 8.0), needs=needs)}
    _add(world, "cheap", 1)
    for time_s in (2, 14):
        world.loop.call_later(time_s, world.submit, [_work(UNITS, 18, JobKind.ACTOR)])


def _repeating_load(levers, world, random):
    """The load came in each of the last three periods. Half the time, it does not come again."""
    name = random.choice([x for x in ("cheap", "slice") if x in world.simulation.spec.node_types])
    hosts, in_s = random.choice((2, 4)), random.uniform(10, 24)
    period_s = random.choice(list(PERIODS_S.values()))
    rises = tuple(Rise(world.now_s + in_s - n * period_s, 0, hosts) for n in (3, 2, 1))
    levers.stored = {**levers.stored, name: TypeHistory(boots_s=(8.0,) * 8, rises=rises)}
    # A forecast holds for a while after its time.
    ends_in_s = in_s + period_s / 240 + 1
    levers.expected = Expected(name, hosts, world.now_s + ends_in_s)
    world.chance.expect(ends_in_s)
    if random.random() < 0.5:
        work = Work((bundle({RESOURCE[name]: UNITS}),), 3)
        world.loop.call_later(in_s, world.submit, [work] * hosts)


def _on_a_fallback(world, random, kind):
    """The cheap type runs out and comes back. Some nodes also hold work that cannot be moved."""
    _runs_out(world, "cheap", 0, random.uniform(0, 10))
    for machine in _add(world, "dear", random.randint(1, 3)):
        world.submit([_work(1, LONG_WORK_S, kind)], on=machine)
        if other := random.choice((None, None, None, JobKind.TASK, JobKind.ACTOR)):
            world.submit([_work(1, random.choice((6, LONG_WORK_S)), other)], on=machine)
    world.loop.call_later(random.uniform(0, 20), world.submit, [_work(1, 14, kind)])


def _replicas_on_a_fallback(levers, world, random):
    _on_a_fallback(world, random, JobKind.REPLICA)


def _tasks_on_a_fallback(levers, world, random):
    _on_a_fallback(world, random, JobKind.TASK)


def _scattered_replicas(levers, world, random):
    for machine in _add(world, "cheap", random.randint(2, 4)):
        kind = random.choice((JobKind.REPLICA, JobKind.REPLICA, JobKind.REPLICA, JobKind.ACTOR))
        world.submit([_work(1, LONG_WORK_S, kind)], on=machine)


def _group_in_a_shortage(levers, world, random):
    _add(world, "cheap", 1)
    for name in ("cheap", "dear"):
        _runs_out(world, name, 0, random.uniform(20, 27))
    bundles = (bundle({"CPU": UNITS}),) * random.randint(2, 3)
    world.submit([Work(bundles, 3, JobKind.GROUP, Strategy.STRICT_SPREAD)])


_WORK = (
    _short_tasks,
    _growing_load,
    _repeating_load,
    _replicas_on_a_fallback,
    _tasks_on_a_fallback,
    _scattered_replicas,
    _group_in_a_shortage,
)
# These are drawn more often, since with the others the lever seldom acts within a run.
_ACTS_SOONEST = {
    _short_tasks: ("cost",) * 2,
    _growing_load: ("speed",) * 2,
    _group_in_a_shortage: ("cost",) * 2,
    _scattered_replicas: ("cost",) * 8,
}
