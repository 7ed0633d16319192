"""A model cluster under the real planner and lifecycle, with the rules that hold in every scene."""

import math
from collections import Counter

import yaml

from heliostat.config.parsing.document import Document
from heliostat.config.policy import with_policy
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Strategy
from heliostat.model.provider import Phase
from heliostat.planner.memory import Memory
from heliostat.planner.plan import plan_round
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.controller import HeliostatController
from heliostat_sim.engine import DEFAULT_START_S, Simulation
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.jobs import JobKind, Work
from tests.support.values import GIB, bundle, node_type, spec_of

BOOT_S = 30
ROUND_S = 5
GPU = {"CPU": 8, "GPU": 1}
ONE_GPU = {"GPU": 1}


def kind(name, resources, memory=None, **fields):
    return node_type(name, resources | ({"memory": memory * GIB} if memory else {}), **fields)


def configured(*node_types, max_workers=10_000, **policy):
    """The policy goes through the reader that users' files do."""
    prices = {each.name: each.price_per_hour for each in node_types if each.price_per_hour}
    document = Document.parse(yaml.safe_dump({"prices": prices, **policy}), "the policy")
    return with_policy(spec_of(*node_types, max_workers=max_workers), document)[0]


class Scene(Simulation):
    def __init__(self, *node_types, boot=BOOT_S, start_s=DEFAULT_START_S, **settings):
        self.heliostat = HeliostatController()
        supply = Supply(boot=boot if isinstance(boot, Span) else Span(boot))
        spec = configured(*node_types, **settings)
        super().__init__(spec, self.heliostat, default_supply=supply, start_s=start_s)
        self.may_interrupt = False
        self._made = 0
        self.after_step.append(self._check)

    def actors(self, count, resources, on=None):
        return [
            self.ray.submit(Work((bundle(resources),), kind=JobKind.ACTOR), on=on)
            for _ in range(count)
        ]

    def tasks(self, count, resources, runs_s):
        return [self.ray.submit(Work((bundle(resources),), runs_s)) for _ in range(count)]

    def replicas(self, count, resources, on=None):
        work = Work((bundle(resources),), kind=JobKind.REPLICA)
        return [self.ray.submit(work, on=on) for _ in range(count)]

    def stream(self, resources, runs_s):
        """One task after another, for ever."""
        work = Work((bundle(resources),), runs_s)
        self.ray.submit(work, on_end=lambda _: self.stream(resources, runs_s))

    def group(self, count, resources, strategy="PACK"):
        bundles = (bundle(resources),) * count
        return self.ray.submit(Work(bundles, kind=JobKind.GROUP, strategy=Strategy[strategy]))

    def busy_nodes(self, node_type, count, resources):
        """Returns the actor on each, by machine."""
        machines = self.provider.add(node_type, count)
        return {machine: self.actors(1, resources, on=machine)[0] for machine in machines}

    def restart(self, journal=True):
        self.heliostat = HeliostatController(self.heliostat.fleet if journal else None)
        self.set_controller(self.heliostat)

    def until(self, condition, within_s):
        assert self.wait_for(condition, within_s), self.plan

    def settle(self, seconds=ROUND_S):
        """Run, and check that a round on unchanged input then asks for nothing new."""
        self.run_for(seconds)
        view = ClusterView(self.spec, self.heliostat.fleet, self.ray.snapshot())
        assert not plan_round(Memory(), view, self.now_s)[0].launches

    @property
    def plan(self):
        return self.heliostat.plan

    @property
    def targets(self):
        return {name: count for name, count in self.provider.targets.items() if count}

    @property
    def workers(self):
        """The machines that exist, by id."""
        machines = self.provider.machines.values()
        return {m.id: m for m in machines if not m.is_head and m.phase is not Phase.DELETING}

    @property
    def made(self):
        """Every worker that was ever made, by type."""
        return Counter(each.node_type for each in self.provider.history if not each.is_head)

    @property
    def kept(self):
        return Counter(each.reason.code for each in self.plan.kept if each.instance_id != "head")

    @property
    def launched(self):
        """The hosts that were ever launched, by the code of the reason."""
        plans = (each.plan for each in self.heliostat.decisions)
        return Counter(
            x.reason.code for plan in plans for x in plan.launches for _ in range(x.hosts)
        )

    @property
    def removed(self):
        plans = (each.plan for each in self.heliostat.decisions)
        return Counter(each.reason.code for plan in plans for each in plan.removals)

    @property
    def unmet(self):
        return {each.reason.code: each for each in self.plan.unmet}

    @property
    def notes(self):
        return {each.code: each.message for each in self.plan.notes}

    def _check(self):
        if self.plan and self.plan.removals:
            hosts = Counter(each.reason.code for each in self.plan.kept)
            assert {each.code: each.hosts for each in self.plan.kept_totals} == hosts
        assert "head" in self.provider.machines
        assert all(call.instance_id != "head" for call in self.ray.drains)
        assert [text for _, text in self.heliostat.errors if "cannot be reached" not in text] == []
        new, self._made = self.provider.history[self._made :], len(self.provider.history)
        present = Counter(each.node_type for each in self.workers.values()) if new else {}
        for name in {each.node_type for each in new if not each.is_head}:
            assert present[name] <= self.spec.node_types[name].max_workers
        assert self.may_interrupt or not any(job.interruptions for job in self.ray.jobs)


def long_scene(*node_types, **settings):
    """For hours of virtual time. Rounds run only on news, or when a plan says that one is due."""
    scene = Scene(*node_types, **settings)
    scene.heliostat.quiet_interval_s = math.inf
    return scene


def running(jobs):
    return all(job.is_running for job in jobs)
