"""One seed: a cluster, its work, its faults, the services, and the invariants that watch them."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from heliostat.model.provider import Phase
from heliostat.model.spec import ClusterSpec
from heliostat_sim.cloud.supply import Supply
from heliostat_sim.engine import Simulation
from heliostat_sim.random_streams import Span, stream
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_state.gcs.credentials import TokenSearch
from tests.faults import clusters, gcs
from tests.faults.check_consolidation import Consolidations
from tests.faults.check_convergence import Ending
from tests.faults.check_double_launch import Purchases
from tests.faults.check_maximums import Maximums
from tests.faults.check_rounds import Rounds
from tests.faults.check_single_writer import Restraint
from tests.faults.check_work_safety import WorkSafety
from tests.faults.cloud import PROBE_FAILS_AFTER_S, Cloud
from tests.faults.crashes import Crashes
from tests.faults.deployment import SERVICES, ConfigFile, Deployment
from tests.faults.faults import FAULTS
from tests.faults.levers import Levers, has_levers, shrunk_constants
from tests.faults.network import Network, Process
from tests.faults.random_streams import Chance
from tests.faults.staleness import Knowledge
from tests.faults.trace import Trace
from tests.faults.virtual_time import SpinningError, VirtualLoop, repeatable
from tests.support.values import bundle

FAULTS_END_S = 28
# The state service's pause between polls. A real one is from 0.1 s to 2 s, by the cluster's size.
POLL_PAUSES_S = (0.3, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0)

_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Scene(NamedTuple):
    spec: ClusterSpec
    play: Callable[["World"], Awaitable[None]]


def run_seed(seed, keep_lines=False, scene=None):
    """Returns the run's `Trace`. It ends at the first violation.

    A `Scene` takes the place of the seed's config, work and faults.
    """
    with tempfile.TemporaryDirectory(prefix="heliostat-faults-", dir=_MEMORY) as folder:
        world = World(seed, Path(folder), keep_lines, scene)
        with (
            contextlib.closing(world.loop),
            repeatable(world.loop, seed),
            world.trace.taking_logs(),
            shrunk_constants() if world.has_levers else contextlib.nullcontext(),
            mock.patch("heliostat_autoscaler.loop.plan_round", Rounds(world).plan_round),
            mock.patch("grpc.aio.insecure_channel", world.network.channel),
            mock.patch.multiple(
                "heliostat_state.gcs.client",
                find_token=lambda: TokenSearch(None, ""),
                find_tls=lambda: None,
            ),
            mock.patch("heliostat_state.gcs.poller.MIN_PAUSE_S", world.poll_pause_s),
            # The model has no drivers to tell.
            mock.patch("heliostat_autoscaler.reporting.driver_log.DriverLines.round_ended"),
        ):
            world.run()
    return world.trace


class World:
    def __init__(self, seed, folder, keep_lines, scene):
        self.folder = folder
        self._scene = scene
        self.random = stream(seed, "faults")
        self.struck = set()
        """Replicas that a fault has hit."""
        self.undersized = set()
        self.on_change, self.on_observed, self.on_write_sent = [], [], []
        self._draw = draw = stream(seed, "script")
        self.poll_pause_s = draw.choice(POLL_PAUSES_S)
        # The longest outlasts a restart without a journal, which waits for the old claim to lapse.
        boot = draw.choice((Span(6, 10), Span(7, 9), Span(8, 10), Span(20, 22)))
        supply = Supply(boot=boot, delete_s=draw.choice((0, 0, 2)))
        spec = clusters.draw_spec(draw)
        self.has_levers, self.levers = has_levers(seed) and not scene, Levers(seed)
        if self.has_levers:
            spec = self.levers.turned_on(spec)
        elif scene:
            spec, supply, self.poll_pause_s = scene.spec, Supply(Span(8)), max(POLL_PAUSES_S)
        self.simulation = Simulation(spec, None, default_supply=supply, seed=seed)
        timeline = self.simulation.timeline
        self.loop = VirtualLoop(self.simulation)
        self.trace = Trace(timeline, keep_lines)
        self.chance = Chance(seed, self.trace, timeline)
        self.network = Network(self.chance, self.trace)
        self.knowledge = Knowledge(self)
        self.gcs = gcs.Gcs(self.simulation, self.trace)
        self.cloud = Cloud(self.simulation, self.trace)
        self.config = ConfigFile(self.simulation)
        self.provider_news = asyncio.Event()
        self.crashes = Crashes(self)
        self.operator = Process("world")
        self.deployments = [Deployment(self, "a")]
        self.gcs.before_drain.append(self._race_the_drain)
        self.on_write_sent.append(self._race_the_cancellation)
        self.consolidations = Consolidations(self)
        for invariant in (WorkSafety, Maximums, Purchases, Restraint):
            invariant(self)
        self._ending = Ending(self)
        self._cures = {}
        self._versions = None
        self._said = {}
        self.loop.between_turns.append(self._notice_changes)
        self.loop.set_exception_handler(self._failed)

    @property
    def now_s(self):
        return self.simulation.timeline.now_s

    def configure(self, spec):
        self.trace.say("config:", clusters.describe(spec), spec.policy)
        self.config.write(spec)

    def run(self):
        script = self.operator.spawn(self._script(), self.loop)
        self.trace.on_violation = script.cancel
        try:
            self.loop.run_until_complete(script)
        except asyncio.CancelledError:
            assert self.trace.violations
        except SpinningError:
            self.trace.violate("quiet", "the services spin without waiting")
        finally:
            self._tear_down()

    def _tear_down(self):
        self.trace.close()
        self.loop.between_turns.clear()
        for deployment in self.deployments:
            deployment.kill(*deployment.processes)
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())

    async def _script(self):
        draw, spec, later = self._draw, self.simulation.spec, self.loop.call_later
        self.configure(spec)
        self.gcs.register(self.network.listening.setdefault(gcs.ADDRESS, Process("gcs")))
        self.network.nearby.add(gcs.ADDRESS)
        if self._scene:
            self.chance.active = False
            self.deployments[0].start(*SERVICES)
            await self._scene.play(self)
            await self._ending.check()
            return
        if self.has_levers:
            self.levers.begin(self, self.deployments[0].state_dir)
        for name, kind in () if self.has_levers else clusters.worker_types(spec).items():
            if draw.random() < 0.4:
                self._start_with(name, draw.randint(1, kind.max_workers // clusters.HOSTS[name]))
        self.deployments[0].start(*SERVICES)
        times_s = [draw.uniform(0, FAULTS_END_S - 10) for _ in range(draw.randint(1, 2))]
        # The levers have brought work of their own.
        for time_s in times_s[:1] if self.has_levers else (0, *times_s):
            later(time_s, self.submit, clusters.draw_work(draw, spec))
        # Every so many seeds have each of them, which a quick set could otherwise miss.
        names = list(FAULTS)
        for name in (
            names[self.simulation.seed % len(names)],
            *draw.choices(names, k=draw.randint(0, 6)),
        ):
            later(draw.uniform(0, FAULTS_END_S - 5), self._befall, name, draw.choice((3, 12, 40)))
        await asyncio.sleep(FAULTS_END_S)
        self.trace.say("the faults stop")
        self.chance.active = False
        for cure in list(self._cures):
            self._cure(cure)
        # A gang deadline that is shorter than a boot could never be met.
        for name in clusters.HOSTS:
            self.cloud.model.set_supply(name, boot=Span(6))
        await self._ending.check()

    def _start_with(self, name, replicas):
        for machine in self.cloud.model.add(name, replicas):
            if self._draw.random() < 0.5:
                shape = bundle({clusters.RESOURCE[name]: clusters.UNITS})
                self.simulation.ray.submit(Work((shape,), FAULTS_END_S, JobKind.ACTOR), on=machine)

    def submit(self, works, on=None):
        for work in works:
            job = self.simulation.ray.submit(work, on=on)
            self.trace.say(f"job {job.number}: {work.kind.name}", *work.bundles, work.duration_s)

    def _befall(self, name, length_s):
        self.trace.say(name)
        if cure := FAULTS[name](self):
            self.trace.counts[name] += 1
            self._cures[key := object()] = name, cure
            self.loop.call_later(length_s, self._cure, key)

    def _cure(self, key):
        if key in self._cures:
            name, cure = self._cures.pop(key)
            self.trace.say("ends:", name)
            cure()

    def _race_the_drain(self, node, may_refuse, deadline_s):
        if node.takes_work and not node.is_busy and self.chance.strikes("drain: work lands first"):
            # Only work that outlasts a drained host's probe shows whether its replica is spared.
            is_at_risk = self.cloud.model.machines[node.instance_id].restartable
            self._land_work(node, PROBE_FAILS_AFTER_S + 10 if is_at_risk else 5)

    def _race_the_cancellation(self, write):
        """Ray starts, joins and takes work just before or after the write takes effect."""
        model = self.cloud.model

        def start(machine):
            if machine.phase is Phase.PENDING and machine.host_s is not None:
                model.hold(machine.id, None)
                model.restart_ray(machine.id)
                if not (node := self.simulation.ray.nodes[machine.id]).is_busy:
                    self._land_work(node, 5)

        removed = (each for group in write.change.groups.values() for each in group.remove)
        for machine in filter(None, map(model.machines.get, removed)):
            if machine.phase is Phase.PENDING and self.chance.strikes(
                "cancellation: the machine starts first"
            ):
                self.simulation.timeline.after(self.random.choice((0.001, 0.1)), start, machine)

    def _land_work(self, node, duration_s):
        if node.takes_work:
            work = Work((bundle({clusters.RESOURCE[node.node_type]: 1}),), duration_s)
            self.simulation.ray.submit(work, on=node.instance_id)

    def _notice_changes(self):
        ray = self.simulation.ray
        # Work that begins to wait changes no snapshot yet.
        versions = ray.version, len(ray.jobs), self.cloud.version, id(self.simulation.spec)
        if versions != self._versions:
            self._versions = versions
            self.provider_news.set()
            self.provider_news.clear()
            for call in self.on_change:
                call()
            if self.trace.lines is not None:
                self._narrate()

    def _narrate(self):
        now = {}
        for name, machine in self.cloud.model.machines.items():
            words = [machine.phase.name, machine.hindrance.name if machine.hindrance else ""]
            if node := self.simulation.ray.nodes.get(name):
                words += [each for each in ("draining", "stopped", "hidden") if getattr(node, each)]
                words += [f"job {job.number}" for job, _ in node.grants]
                words += ["busy" if node.is_busy else "idle"]
            now[name] = " ".join(filter(None, words))
        for name in self._said | now:
            if self._said.get(name) != now.get(name):
                self.trace.say("truth:", name, now.get(name, "is gone"))
        self._said = now

    def _failed(self, loop, context):
        if "never retrieved" not in context["message"]:
            self.trace.violate("error", f"{context['message']}: {context.get('exception')!r}")
