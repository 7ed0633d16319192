"""Invariant: nothing is bought twice. A purchase is a write that makes the provider owe more.

1. Each host that is bought uses up one host of a launch in a plan, counted once for its id.
2. Each replica that is bought was needed: without it, the hosts that can be counted on would have
   been short of a minimum, or too few for the work at some moment since the plan's snapshot.
3. Or it was bought ahead of the work, and without it its own type would have been short of the
   forecast, of its headroom, or of one empty host for each busy host that costs more.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from heliostat.model.provider import GroupChange, Phase
from heliostat.model.reason import Code
from heliostat_sim.ray.cluster import LOAD_LAG_S
from tests.faults.capacity_oracle import Shortage
from tests.faults.check_maximums import purchase, tally
from tests.faults.clusters import HOSTS, RESOURCE, UNITS

NAME = "bought twice"
UNDONE = "allowed: a purchase was undone before it was seen"
# The time that the services take to pass on what they have been told.
SLACK_S = 0.1


class Warrant(NamedTuple):
    """For one host."""

    ray_s: float
    machines_s: float
    sent_s: float
    least: int
    code: str


class Purchases:
    def __init__(self, world):
        self._world = world
        self._shortage = Shortage(world)
        self._plans = {}
        self._admitted = set()
        self._warrants = defaultdict(list)
        self._unseen = defaultdict(list)
        world.on_observed.append(self._observed)
        world.network.on_sent.append(self._sent)
        world.network.on_served.append(self._served)
        world.cloud.before_write.append(self._check)
        world.cloud.after_write.append(self._spend)

    def _sent(self, call):
        if call.method == "ApplyPlan":
            told = self._world.knowledge.of[call.caller]
            times_s = told.ray_s, told.machines_s, self._world.now_s
            self._plans.setdefault(call.request.request_id, times_s)

    def _served(self, call):
        if call.method != "ApplyPlan":
            return
        plan, world = call.request, self._world
        if plan.request_id in self._admitted:
            world.trace.note("a repeated plan is answered")
            return
        self._admitted.add(plan.request_id)
        for removal in plan.removals:
            self._shortage.give_up(removal.instance_id)
        for launch in plan.launches:
            least = world.simulation.spec.node_types[launch.node_type].min_workers
            warrant = Warrant(*self._plans[plan.request_id], least, launch.reason.code)
            world.trace.counts["a gang is bought"] += " placement group (" in launch.reason.message
            world.trace.counts["a multi-host replica is bought"] += HOSTS[launch.node_type] > 1
            self._warrants[call.server, launch.node_type] += [warrant] * launch.hosts

    def _spend(self, write, before):
        """What the provider did not grant may be asked for again."""
        after = self._world.cloud.truth()
        granted, going = after.targets, {m.id for m in after.instances if m.phase is Phase.DELETING}
        groups = {
            name: GroupChange(granted[name], tuple(going & {*group.remove}), group.keep)
            for name, group in write.change.groups.items()
            if name in granted
        }
        for name, hosts in purchase(write, before, groups).items():
            warrants = self._warrants[write.sender, name]
            self._unseen[write.sender] += [
                (self._world.now_s, name, granted[name], warrants[-hosts:])
            ]
            del warrants[-hosts:]

    def _observed(self, process, observation, read_s):
        """A purchase that someone undid before its buyer could see it may be made again."""
        for entry in [each for each in self._unseen[process] if each[0] <= read_s]:
            self._unseen[process].remove(entry)
            _, name, target, warrants = entry
            if (undone := target - observation.targets.get(name, 0)) > 0:
                self._world.trace.note(UNDONE)
                self._warrants[process, name] += warrants[: undone * HOSTS[name]]

    def _check(self, write, _):
        trace, truth = self._world.trace, self._world.cloud.truth()
        bought = purchase(write, truth, write.change.groups)
        for name, hosts in bought.items():
            if hosts > (planned := len(self._warrants[write.sender, name])):
                trace.violate(NAME, f"{hosts} {name} were bought where plans had left {planned}")
                return
        for name in sorted(bought):
            if self._is_surplus(write, truth, name, bought):
                trace.violate(NAME, f"{name} was bought for work that had room already")
            else:
                trace.note("a purchase is needed")

    def _is_surplus(self, write, truth, name, bought):
        pool = [each for each in HOSTS if RESOURCE[each] == RESOURCE[name]]
        warrants = [
            w for each in pool if each in bought for w in self._warrants[write.sender, each]
        ]
        ray_s = min(each.ray_s for each in warrants) - LOAD_LAG_S - SLACK_S
        machines_s = min(ray_s, min(each.machines_s for each in warrants) - SLACK_S)
        sound, still_owed = self._shortage.sound_hosts(machines_s)
        groups = write.change.groups
        removed = {each for group in groups.values() for each in group.remove}
        hosts = {m.id: m.node_type for m in sound if m.node_type in pool and m.id not in removed}
        staying = Counter(
            each.node_type
            for each in truth.instances
            if each.phase is not Phase.DELETING and each.id not in removed
        )
        for each, count in tally(truth, groups)[0].items():
            coming = count - staying[each] if each in still_owed else bought.get(each, 0)
            coming -= HOSTS[name] * (each == name)
            hosts |= {f"{each} {n}": each for n in range(coming if each in pool else 0)}
        own = self._warrants[write.sender, name]
        if Counter(hosts.values())[name] < max(max(x.least, self._forecast(name, x)) for x in own):
            return False
        small = self._world.undersized
        sizes = {host: 1 if kind in small else UNITS for host, kind in hosts.items()}
        if not (codes := {each.code for each in own} & {Code.HEADROOM, Code.CHEAPER_NODE}):
            return self._shortage.is_enough(RESOURCE[name], sizes, ray_s)
        sizes = {host: size * (hosts[host] == name) for host, size in sizes.items()}
        return self._shortage.is_enough(
            RESOURCE[name], sizes, ray_s, lambda moment: self._spare(name, codes, moment)
        )

    def _forecast(self, name, warrant):
        expected = self._world.levers.expected
        if warrant.code != Code.FORECAST or expected is None or expected.node_type != name:
            return 0
        return expected.hosts if warrant.sent_s <= expected.until_s else 0

    def _spare(self, name, codes, moment):
        """The most empty hosts of a type that launches with these codes may provide."""
        types = {each.id: each.node_type for each in self._world.cloud.model.history}
        busy = Counter(types[host] for host in moment.used)
        needed = busy[name] + sum(resource == RESOURCE[name] for resource, _ in moment.waiting)
        headroom = math.ceil(math.sqrt(needed) / 2) if Code.HEADROOM in codes else 0
        return headroom + (busy["dear"] if Code.CHEAPER_NODE in codes and name == "cheap" else 0)
