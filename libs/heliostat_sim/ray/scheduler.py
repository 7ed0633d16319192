"""Ray's queues: work waits until a node has room, runs, and waits again if the node is lost."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from random import Random

from heliostat.model.demand import Bundle, PlacementGroup, Request
from heliostat_sim.ray.fit_index import FitIndex
from heliostat_sim.ray.jobs import Job, JobKind
from heliostat_sim.ray.placement import Layout, choose_node, lay_out
from heliostat_sim.ray.raylet import Raylet
from heliostat_sim.virtual_time import Timeline

MAX_REPORTED_SHAPES = 100
MAX_REPORTED_GANGS = 1000
# A driver keeps a worker for further tasks of the same shape for this long.
LEASE_S = 0.5
# While Serve moves a replica, the old and the new one both hold their resources for this long.
HANDOVER_S = 10.0
# Serve keeps its proxy on a draining node for this long, so that load balancers can take it out.
PROXY_DRAIN_S = 30.0


class Scheduler:
    def __init__(
        self,
        timeline: Timeline,
        random: Random,
        nodes: Mapping[str, Raylet],
        node_changed: Callable[[Raylet], None],
        queue_changed: Callable[[Job], None],
    ) -> None:
        """`nodes` are the live ones by instance id. The caller keeps them and `head` current."""
        self.vacancies = FitIndex()
        self.head: Raylet | None = None
        self.waiting = 0
        self._timeline = timeline
        self._random = random
        self._nodes = nodes
        self._node_changed = node_changed
        self._queue_changed = queue_changed
        self._queues: dict[Bundle, OrderedDict[Job, None]] = {}
        self._groups: dict[Job, int] = {}
        """Those that wait, each with the `Vacancy.news` at which it last failed to fit."""
        self.successors: dict[Job, Job] = {}
        """For each Serve replica that is being moved."""

    def requests(self) -> tuple[Request, ...]:
        queues = islice(self._queues.items(), MAX_REPORTED_SHAPES)
        return tuple(Request(bundle, len(queue)) for bundle, queue in queues)

    def gangs(self) -> tuple[PlacementGroup, ...]:
        return tuple(
            PlacementGroup(
                job.group_id,
                job.work.strategy,
                tuple(b for index, b in enumerate(job.work.bundles) if index not in job.instances),
                job.work.locality,
            )
            for job in islice(self._groups, MAX_REPORTED_GANGS)
        )

    def submit(self, job: Job, node: Raylet | None) -> None:
        work = job.work
        if work.kind is JobKind.GROUP:
            self._enqueue(job)
            self._try_group(job)
        elif node is not None:
            self._start(job, {0: node})
        elif work.bundles[0] in self._queues or not self._try_single(job):
            self._enqueue(job)

    def end(self, jobs: Iterable[Job]) -> None:
        ended = [job for job in jobs if job.end_s is None]
        for job in ended:
            self._close(job)
        self.fill()
        for job in ended:
            if job.on_end is not None:
                job.on_end(job)

    def move_replicas(self, node: Raylet) -> None:
        """Start a successor for each Serve replica on a node that has just begun to drain."""
        replicas = [job for job, _ in node.grants if job.work.kind is JobKind.REPLICA]
        if replicas:
            node.has_proxy = True
            self._timeline.after(PROXY_DRAIN_S, self._stop_proxy, node)
        for job in (each.succeeds or each for each in replicas):
            # A successor that is still starting on this node is stopped at once.
            self._call_off_move(job)
            now_s = self._timeline.now_s
            self.successors[job] = Job(job.number, job.work, now_s, HANDOVER_S, succeeds=job)
            self.submit(self.successors[job], None)

    def can_move(self, job: Job) -> bool:
        """Whether it is a Serve replica that has started, of a kind of which none waits."""
        is_replica = job.work.kind is JobKind.REPLICA and job.succeeds is None
        return is_replica and job.work.bundles[0] not in self._queues

    def evict(self, node: Raylet) -> None:
        """Put the work of a node that has died back in the queue, at its front."""
        now_s = self._timeline.now_s
        for job, _ in list(node.grants):
            self._call_off_move(job)
        for job, index in reversed(list(node.grants)):
            del node.grants[job, index], job.instances[index]
            if job.running_since_s is not None:
                ran_s, job.running_since_s = now_s - job.running_since_s, None
                job.interruptions += 1
                if job.work.kind is JobKind.TASK:
                    job.lost_s += ran_s
                else:
                    job.left_s = max(job.left_s - ran_s, 0.0)
                self._enqueue(job)
            if job.work.kind is JobKind.GROUP:
                self._groups.pop(job)
                self._groups = {job: -1} | self._groups
                self._queue_changed(job)
            else:
                self._queues[job.work.bundles[0]].move_to_end(job, last=False)

    def fill(self, groups_first: bool = False) -> None:
        """Start whatever now has room.

        The GCS hears of a new node before the raylets do, and of freed room after them.
        """
        for job in list(self._groups) if groups_first else ():
            self._try_group(job)
        fronts = [
            (next(iter(queue)).number, bundle)
            for bundle, queue in self._queues.items()
            if self.vacancies.for_bundle(bundle).nodes
        ]
        heapq.heapify(fronts)
        while fronts:
            _, bundle = heapq.heappop(fronts)
            queue = self._queues[bundle]
            if self._try_single(next(iter(queue))) and queue:
                heapq.heappush(fronts, (next(iter(queue)).number, bundle))
        for job in () if groups_first else list(self._groups):
            self._try_group(job)

    def hold_objects(self, node: Raylet, change: int) -> None:
        if not node.stopped:
            node.objects = max(node.objects + change, 0)
            self._node_changed(node)

    def _try_single(self, job: Job) -> bool:
        vacancy = self.vacancies.for_bundle(job.work.bundles[0])
        if vacancy.nodes:
            node = choose_node(job.work, vacancy, self.head, len(self._nodes), self._random)
            self._start(job, {0: node})
            return True
        return False

    def _try_group(self, job: Job) -> None:
        news = sum(
            self.vacancies.find(bundle.shape, selector).news
            for bundle in set(job.work.bundles)
            for selector in bundle.selectors
        )
        if news != self._groups[job]:
            self._groups[job] = news
            placed = {index: self._nodes[name] for index, name in job.instances.items()}
            if layout := lay_out(self.vacancies, job.work, placed):
                self._start(job, layout)

    def _start(self, job: Job, layout: Layout, lease_s: float | None = None) -> None:
        now_s = self._timeline.now_s
        self._dequeue(job)
        for index, node in layout.items():
            node.grants[job, index] = node.room.take(job.work.bundles[index].shape)
            job.instances[index] = node.instance_id
            self._node_changed(node)
        job.running_since_s = now_s
        if job.start_s is None:
            job.start_s = now_s
        lease_s = now_s if lease_s is None else lease_s
        self._timeline.after(job.left_s, self._finish, job, job.interruptions, lease_s)

    def _finish(self, job: Job, interruptions: int, lease_s: float) -> None:
        nodes = [self._nodes[name] for name in dict.fromkeys(job.instances.values())]
        if job.end_s is not None or job.interruptions != interruptions:
            return
        if any(node.stopped for node in nodes):
            return
        if job.succeeds is not None:
            self._hand_over(job.succeeds, nodes[0])
            return
        work = job.work
        for node in nodes if work.objects_s else ():
            self.hold_objects(node, 1)
            self._timeline.after(work.objects_s, self.hold_objects, node, -1)
        self._close(job)
        if work.kind is JobKind.TASK and self._timeline.now_s < lease_s + LEASE_S:
            successor = next(iter(self._queues.get(work.bundles[0], ())), None)
            if (
                successor is not None
                and successor.work.kind is JobKind.TASK
                and nodes[0].takes_work
            ):
                self._start(successor, {0: nodes[0]}, lease_s)
        self.fill()
        if job.on_end is not None:
            job.on_end(job)

    def _hand_over(self, job: Job, new: Raylet) -> None:
        successor, old = self.successors.pop(job), self._nodes[job.instances[0]]
        if old.stopped:
            # Its death is yet to be noticed, and `evict` will then put it in the queue.
            self._close(successor)
            return
        successor.end_s = self._timeline.now_s
        new.grants[job, 0], job.instances[0] = new.grants.pop((successor, 0)), new.instance_id
        old.room.give_back(old.grants.pop((job, 0)))
        self._node_changed(old)

    def _stop_proxy(self, node: Raylet) -> None:
        node.has_proxy = False
        if not node.stopped:
            self._node_changed(node)

    def _call_off_move(self, job: Job) -> None:
        if (successor := self.successors.pop(job, None)) is not None:
            self._close(successor)

    def _close(self, job: Job) -> None:
        self._call_off_move(job)
        self._dequeue(job)
        job.end_s, job.running_since_s = self._timeline.now_s, None
        while job.instances:
            index, name = job.instances.popitem()
            node = self._nodes[name]
            node.room.give_back(node.grants.pop((job, index)))
            self._node_changed(node)

    def _enqueue(self, job: Job) -> None:
        job.waiting_since_s = self._timeline.now_s
        if job.work.kind is JobKind.GROUP:
            self._groups[job] = -1
        else:
            self._queues.setdefault(job.work.bundles[0], OrderedDict())[job] = None
        self.waiting += job.succeeds is None
        self._queue_changed(job)

    def _dequeue(self, job: Job) -> None:
        if job.waiting_since_s is None:
            return
        job.earlier_waits_s, job.waiting_since_s = job.waited_s(self._timeline.now_s), None
        if job.work.kind is JobKind.GROUP:
            del self._groups[job]
        else:
            queue = self._queues[job.work.bundles[0]]
            del queue[job]
            if not queue:
                del self._queues[job.work.bundles[0]]
        self.waiting -= job.succeeds is None
        self._queue_changed(job)
