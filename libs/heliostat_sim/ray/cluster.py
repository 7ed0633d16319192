"""A model of Ray, as its users and an autoscaler see it. Nodes are named by their instance's id."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.model.demand import Bundle, Demand, Request
from heliostat.model.resources import HEAD_RESOURCE, Resources, total
from heliostat.model.snapshot import Node, NodeList, Snapshot
from heliostat_sim.random_streams import stream
from heliostat_sim.ray.jobs import Job, JobKind, Work
from heliostat_sim.ray.raylet import Raylet
from heliostat_sim.ray.scheduler import Scheduler
from heliostat_sim.virtual_time import Timeline

LOAD_LAG_S = 1.0
# How long Ray takes to notice a node that went without a word.
HEALTH_CHECK_S = 15.0
MAX_DEAD_NODES = 1000


class DrainCall(NamedTuple):
    time_s: float
    instance_id: str
    preemption: bool
    accepted: bool


def _use_besides_serve(node: Raylet) -> Resources:
    held = ((job.work, index) for job, index in node.grants)
    return total(dict(x.bundles[index].shape) for x, index in held if x.kind is not JobKind.REPLICA)


class ModelRay:
    def __init__(self, timeline: Timeline, seed: int) -> None:
        self.cluster_id = "simulated"
        self.load_lag_s = LOAD_LAG_S
        """The GCS asks for waiting tasks and actors this often, and knows of none in between."""
        self.nodes: dict[str, Raylet] = {}
        """Those that Ray takes to be alive, by instance id."""
        self.jobs: list[Job] = []
        self.drains: list[DrainCall] = []
        self.queue_lengths: list[tuple[float, int]] = []
        """Each time at which the number of waiting jobs changed, and the new number."""
        self.version = 0
        """Rises whenever a snapshot may differ from the last."""
        self.roll_version = 0
        """Rises when a node joins, drains, dies or is hidden, but not with its load."""
        self.on_exit: Callable[[str], object] = lambda instance_id: None
        """Called when a node's process ends. The provider sets it."""
        self._timeline = timeline
        self._seed = seed
        self._scheduler = Scheduler(
            timeline, stream(seed, "placement"), self.nodes, self._node_changed, self._queue_changed
        )
        self._joined = 0
        self._listed = NodeList()
        self._unreported: dict[Raylet, None] = {}
        self._draining: dict[Raylet, None] = {}
        self._dead: deque[str] = deque()
        self._demand = Demand()
        self._gangs_changed = False
        self._report_due = False
        self._misreported: tuple[Request, ...] | None = None
        self._frozen: Snapshot | None = None

    # What users do.

    def submit(
        self, work: Work, *, on: str | None = None, on_end: Callable[[Job], object] | None = None
    ) -> Job:
        """`on` starts a task or an actor on that instance, which must have room for it."""
        if not work.bundles or (work.kind is not JobKind.GROUP and len(work.bundles) > 1):
            raise InvalidInputError("a task or an actor has one bundle, and a group at least one")
        node = None if on is None else self.nodes[on]
        if node is not None and not (node.takes_work and node.room.fits(work.bundles[0].shape)):
            raise InvalidInputError(f"{on} has no room for {work.bundles[0]}")
        job = Job(len(self.jobs), work, self._timeline.now_s, work.duration_s, on_end)
        self.jobs.append(job)
        self._scheduler.submit(job, node)
        return job

    def end(self, *jobs: Job) -> None:
        """End these together, whether they run or wait."""
        self._scheduler.end(jobs)

    def request_resources(self, floor: Iterable[Request]) -> None:
        """Replace the floor on the cluster's capacity."""
        self._demand = replace(self._demand, floor=tuple(floor))
        self.version += 1

    def hold_objects(self, instance_id: str, held: bool = True) -> None:
        """Put an object that is in use on a node, or release one."""
        self._scheduler.hold_objects(self.nodes[instance_id], 1 if held else -1)

    # What an autoscaler does.

    def snapshot(self) -> Snapshot:
        """While the GCS cannot be reached, this is the last one before, marked as stale."""
        if self._frozen is not None:
            return self._frozen
        changes: dict[str, Node | None] = {}
        for node in self._unreported:
            groups = (job for job, _ in node.grants if job.work.kind is JobKind.GROUP)
            is_listed = node.dead or not node.hidden
            changes[node.id] = (
                node.report({f"_PG_{j.group_id}": "" for j in groups}) if is_listed else None
            )
        self._unreported.clear()
        while len(self._dead) > MAX_DEAD_NODES:
            changes[self._dead.popleft()] = None
        self._listed = self._listed.updated(changes)
        return Snapshot(
            self.cluster_id,
            self._timeline.now_s,
            self._listed,
            self.demand(),
            use_besides_serve={node.id: _use_besides_serve(node) for node in self._draining},
        )

    def nodes_with_actors(self) -> frozenset[str]:
        """By node id. A placement group's bundles are taken to hold actors."""
        return frozenset(
            node.id
            for node in self.nodes.values()
            if any(job.work.kind is not JobKind.TASK for job, _ in node.grants)
        )

    def serve_replicas(self) -> dict[str, tuple[Bundle, ...]]:
        """As `Snapshot.serve_replicas`."""
        found = {}
        for node in self.nodes.values():
            held = [job for job, _ in node.grants if job.work.kind is not JobKind.TASK]
            if held and all(map(self._scheduler.can_move, held)):
                found[node.id] = tuple(each.work.bundles[0] for each in held)
        return found

    def successors(self) -> list[Job]:
        """The replicas that Serve has asked for in the place of others. They are not in `jobs`."""
        return list(self._scheduler.successors.values())

    def demand(self) -> Demand:
        """The demand that a snapshot would have."""
        if self._gangs_changed:
            self._demand = replace(self._demand, gangs=self._scheduler.gangs())
            self._gangs_changed = False
        if self._misreported is None:
            return self._demand
        return replace(self._demand, requests=self._misreported)

    def drain(self, instance_id: str, *, preemption: bool = False) -> str | None:
        """Return why the node refuses, or None. Raises `UnavailableError` without a GCS.

        A busy node refuses an idle drain. It accepts one for pre-emption, takes no new work, and
        exits when its work has ended.
        """
        if self._frozen is not None:
            raise UnavailableError("the GCS cannot be reached")
        node = self.nodes.get(instance_id)
        refused = node is not None and node.is_busy and not (preemption or node.draining)
        self.drains.append(DrainCall(self._timeline.now_s, instance_id, preemption, not refused))
        if refused:
            return "the node is not idle"
        self.give_notice(instance_id)
        return None

    # What happens to machines.

    def join(
        self, instance_id: str, node_type: str, ip: str, total: Resources, labels: Mapping[str, str]
    ) -> Raylet:
        """Start a node with a new id. One that the instance had before dies."""
        if (earlier := self.nodes.get(instance_id)) is not None:
            earlier.stopped = True
            self._bury(earlier)
        self._joined += 1
        node_id = hashlib.sha224(f"{self._seed} {self._joined}".encode()).hexdigest()
        node = Raylet(node_id, instance_id, node_type, ip, total, labels, self._timeline.now_s)
        self.nodes[instance_id] = node
        if HEAD_RESOURCE in total:
            self._scheduler.head = node
        self.roll_version += 1
        self._node_changed(node)
        self._scheduler.fill(groups_first=True)
        return node

    def give_notice(self, instance_id: str) -> None:
        """A pre-emption drain by someone other than the autoscaler. It is not in `drains`."""
        node = self.nodes.get(instance_id)
        if node is not None and not node.draining:
            node.draining = True
            self._draining[node] = None
            self.roll_version += 1
            self._node_changed(node)
            self._scheduler.move_replicas(node)

    def kill(self, instance_id: str, noticed_after_s: float = 0.0) -> None:
        """End a node's process. Its work is retried once Ray has noticed."""
        if (node := self.nodes.get(instance_id)) is not None:
            self._stop(node, noticed_after_s)

    # Faults.

    def set_reachable(self, reachable: bool) -> None:
        """Cut the autoscaler off from the GCS, or end that. Work goes on meanwhile."""
        self._frozen = None if reachable else replace(self.snapshot(), stale=True)
        self.version += 1
        self.roll_version += 1

    def set_listed(self, instance_id: str, listed: bool) -> None:
        """Leave a node out of snapshots, as before it reconnects to a GCS. Its work goes on."""
        node = self.nodes[instance_id]
        node.hidden = not listed
        self.roll_version += 1
        self._node_changed(node)
        self._scheduler.fill()

    def misreport(self, requests: Iterable[Request] | None) -> None:
        """Report these as the waiting tasks and actors, until None is given."""
        self._misreported = None if requests is None else tuple(requests)
        self.version += 1

    def _stop(self, node: Raylet, noticed_after_s: float = 0.0) -> None:
        if node.stopped:
            return
        node.stopped = True
        self._node_changed(node)
        if noticed_after_s:
            self._timeline.after(noticed_after_s, self._bury, node)
        else:
            self._bury(node)
        self.on_exit(node.instance_id)

    def _bury(self, node: Raylet) -> None:
        if node.dead:
            return
        node.dead = True
        del self.nodes[node.instance_id]
        self._draining.pop(node, None)
        self._dead.append(node.id)
        self.roll_version += 1
        self._node_changed(node)
        self._scheduler.evict(node)
        self._scheduler.fill()

    def _node_changed(self, node: Raylet) -> None:
        node.note_change(self._timeline.now_s)
        self._scheduler.vacancies.note_change(node)
        self._unreported[node] = None
        self.version += 1
        if node.draining and not (node.is_busy or node.stopped):
            self._timeline.after(0.0, self._stop, node)

    def _queue_changed(self, job: Job) -> None:
        now_s, lengths = self._timeline.now_s, self.queue_lengths
        if lengths and lengths[-1][0] == now_s:
            lengths.pop()
        lengths.append((now_s, self._scheduler.waiting))
        if job.work.kind is JobKind.GROUP:
            # The GCS holds these itself, so they show at once.
            self._gangs_changed = True
            self.version += 1
        elif not self._report_due:
            self._report_due = True
            self._timeline.at(self._next_pull_s(), self._report_load)

    def _next_pull_s(self) -> float:
        start_s, now_s, period_s = self._timeline.start_s, self._timeline.now_s, self.load_lag_s
        return start_s + ((now_s - start_s) // period_s + 1) * period_s if period_s else now_s

    def _report_load(self) -> None:
        self._report_due = False
        if (requests := self._scheduler.requests()) != self._demand.requests:
            self._demand = replace(self._demand, requests=requests)
            self.version += 1
