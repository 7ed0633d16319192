"""Reads jobs, actors, placement groups and tasks once, and sums them up by node."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.errors import HeliostatError
from heliostat.model.holders import Holder, HolderKind
from heliostat.model.resources import MAX_AMOUNT, UNIT
from heliostat.pacing import Pacer
from heliostat_state.gcs.holders.actors import read_actors
from heliostat_state.gcs.holders.ancestry import Ancestry
from heliostat_state.gcs.holders.deployers import Deployers
from heliostat_state.gcs.holders.groups import Groups
from heliostat_state.gcs.holders.jobs import Jobs, KnownJob
from heliostat_state.gcs.holders.tasks import RunningTasks, read_running_tasks
from heliostat_state.gcs.holders.work import Traits, Work
from heliostat_state.gcs.listing import ListSize
from heliostat_state.gcs.mirror import Mirror
from heliostat_state.gcs.tables import Tables

# A driver reports itself as a task within a second or two, unless task events are off.
FIRST_EVENT_WITHIN_S = 15.0

MAX_UNITS = int(MAX_AMOUNT) * UNIT


class Row(Struct, gc=False):
    """The equal things on one node."""

    traits: Traits
    count: int = 0
    since_s: float | None = None
    actor_ids: list[bytes] | None = None
    """Only of actors that wait, are detached or are left over, about which more is looked up."""
    parent_tasks: int = 0
    """How many of them may be blocked in `ray.get`."""

    def add(self, since_s: float | None) -> None:
        self.count += 1
        if since_s is not None and (self.since_s is None or since_s < self.since_s):
            self.since_s = since_s


@dataclass
class Reading:
    time_s: float
    team_keys: frozenset[str]
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """By node id. Those that wait have an empty one."""
    node_ids_of: dict[str, list[str]] = field(default_factory=dict)
    """By a job's name or id, or a Serve application's name: the keys of `rows` that have it."""
    left_over_node_ids: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Of the actors and placement groups."""
    jobs: Mapping[bytes, KnownJob] = field(default_factory=dict)
    submitted: Mapping[str, KnownJob] = field(default_factory=dict)
    """The submitted jobs that run, by their submission ids."""
    group_used_s: dict[str, float] = field(default_factory=dict)
    """By a group's id: when a reading last found another job's work in it."""
    has_tasks: bool = False
    warnings: list[str] = field(default_factory=list)

    def job_of(self, traits: Traits) -> KnownJob | None:
        if traits.submission_id:
            return self.submitted[traits.submission_id]
        return self.jobs.get(traits.job_id)

    def put(self, node_id: str, rows: list[Row]) -> None:
        self.rows[node_id] = rows
        if any(row.traits.left_over for row in rows):
            self.left_over_node_ids.append(node_id)
        owners = set()
        for row in rows:
            self.names.add(row.traits.name)
            owners.add(row.traits.app)
            if known := self.job_of(row.traits):
                owners.update((known.job.name, known.job.id))
        for each in owners - {""}:
            self.node_ids_of.setdefault(each, []).append(node_id)

    def holder(self, node_id: str, row: Row) -> Holder:
        traits, known = row.traits, self.job_of(row.traits)
        return Holder(
            kind=traits.kind,
            node_id=node_id,
            job=known.job if known else None,
            app=traits.app,
            name=traits.name,
            class_name=traits.class_name,
            ray_namespace=traits.ray_namespace,
            id=traits.id,
            count=row.count,
            resources={name: min(units * row.count, MAX_UNITS) for name, units in traits.shape},
            placement_group_id=traits.group_id,
            detached=traits.detached,
            left_over=traits.left_over,
            since_s=row.since_s,
            internal=traits.internal,
            queued=traits.queued,
        )


class ClusterReader:
    """Makes the readings of one cluster, and keeps what one of them saves the next."""

    def __init__(self, tables: Tables, mirror: Mirror) -> None:
        self.tables = tables
        self._mirror = mirror
        self._jobs = Jobs(tables, ())
        self._groups = Groups(tables.client)
        self._group_used_s: dict[str, float] = {}
        self._deployers = Deployers(tables.client)
        self._tasks_size = ListSize()

    async def read(self, team_keys: Collection[str], pacer: Pacer) -> Reading:
        reading = Reading(time.time(), frozenset(team_keys))
        if self._jobs.team_keys != reading.team_keys:
            self._jobs = Jobs(self.tables, team_keys)
        running = await self._running_tasks(pacer, reading.warnings)
        await self._jobs.refresh(pacer, running.driver_job_ids)
        actors = await read_actors(self.tables, pacer, reading.warnings)
        groups = await self._groups.read(self._mirror, pacer, reading.warnings)
        await self._deployers.refresh(actors.values(), self._jobs.only_id, pacer, reading.warnings)

        job_ids, submission_ids, creators = set(running.driver_job_ids), set(), {}
        job_ids.update(self._deployers.job_ids.values())
        parent_ids = set(running.parent_ids)
        async for work in pacer.each(chain(running.tasks, actors.values(), groups)):
            job_ids.add(work.traits.job_id)
            submission_ids.add(work.traits.submission_id)
            parent_ids.add(work.parent_id)
        async for work in pacer.each(chain(running.tasks, actors.values())):
            if work.worker_id in parent_ids:
                creators[work.worker_id] = work
            if work.id in parent_ids:
                creators[work.id] = work
        await self._add_jobs(reading, job_ids, submission_ids - {""}, pacer)
        ended = {job_id for job_id, known in reading.jobs.items() if known.job.end_s is not None}
        ancestry = Ancestry(actors, creators, ended)

        tasks = [x async for x in pacer.each(running.tasks) if _still_runs(x, reading, ancestry)]
        async for task in pacer.each(tasks):
            task.is_parent_task = task.id in parent_ids or task.worker_id in parent_ids
        reading.has_tasks = bool(tasks)
        if not running.has_records and _has_old_driver(reading):
            reading.warnings.append(
                "Ray records no tasks, so what tasks hold is not known; "
                "RAY_task_events_report_interval_ms=0 turns those records off"
            )
        queued = await self._queued_on_idle_nodes(actors.values(), pacer)
        everything = chain(actors.values(), queued, tasks, _drivers(reading), groups)
        await self._add_rows(reading, everything, ancestry, pacer)
        # Freeing them all at once would hold the GIL.
        async for _ in pacer.each(range(len(actors))):
            actors.popitem()
        return reading

    async def _running_tasks(self, pacer: Pacer, warnings: list[str]) -> RunningTasks:
        try:
            return await read_running_tasks(self.tables.client, self._tasks_size, pacer, warnings)
        except HeliostatError as error:
            warnings.append(f"the running tasks could not be read: {error}")
            return RunningTasks([], set(), has_records=True)

    async def _add_jobs(
        self, reading: Reading, job_ids: set[bytes], submission_ids: set[str], pacer: Pacer
    ) -> None:
        await self._jobs.keep(pacer, job_ids, reading.warnings)
        reading.submitted = await self._jobs.submitted(pacer, submission_ids)
        # A submitted job's command may run one driver after another. It ends with the command.
        reading.jobs = {
            job_id: known._replace(job=known.job._replace(end_s=None), driver_node_id="")
            if known.job.end_s is not None and known.job.name in submission_ids
            else known
            for job_id, known in self._jobs.by_id.items()
        }

    async def _queued_on_idle_nodes(self, actors: Iterable[Work], pacer: Pacer) -> list[Work]:
        """Such an actor keeps its node, so it is listed there as well as among those that wait."""
        found = []
        async for work in pacer.each(actors):
            node = self._mirror.node(work.queue_node_id) if work.queue_node_id else None
            if node is not None and node.status == ray_pb.IDLE:
                traits = replace(work.traits, shape=(), group_id="", queued=True)
                found.append(replace(work, traits=traits, node_id=work.queue_node_id))
        return found

    async def _add_rows(
        self, reading: Reading, everything: Iterator[Work], ancestry: Ancestry, pacer: Pacer
    ) -> None:
        """Groups must come last, since what runs in a group says whose it is."""
        nodes = pacer.each(self._mirror.nodes())
        live = {"", *[each.node_id.hex() async for each in nodes if each.status != ray_pb.DEAD]}
        rows: defaultdict[str, dict[Traits, Row]] = defaultdict(dict)
        members: dict[str, Traits] = {}
        async for work in pacer.each(everything):
            if work.node_id not in live:
                continue
            traits = ancestry.traits_of(work)
            if traits.group_id and not traits.left_over:
                members[traits.group_id] = traits
                if not traits.group_id.endswith(traits.job_id.hex()):
                    self._group_used_s[traits.group_id] = reading.time_s
            elif traits.kind is HolderKind.PLACEMENT_GROUP and (member := members.get(traits.id)):
                traits = replace(
                    traits,
                    left_over=False,
                    app=traits.app or (member.app if traits.of_serve else ""),
                )
            if traits.id in self._group_used_s:
                reading.group_used_s[traits.id] = self._group_used_s[traits.id]
            if traits.of_serve:
                # Ray gives it the job that started Serve, which may be another team's.
                traits = replace(traits, job_id=self._deployers.job_ids.get(traits.app, b""))
            on_node = rows[work.node_id]
            row = on_node.get(traits) or on_node.setdefault(traits, Row(traits))
            row.add(work.since_s)
            row.parent_tasks += work.is_parent_task
            if traits.kind is HolderKind.ACTOR and (
                traits.left_over or traits.id or not work.node_id
            ):
                row.actor_ids = row.actor_ids or []
                row.actor_ids.append(work.id)
        self._group_used_s = dict(reading.group_used_s)
        async for node_id in pacer.each(sorted(rows)):
            reading.put(node_id, list(rows.pop(node_id).values()))


def _still_runs(task: Work, reading: Reading, ancestry: Ancestry) -> bool:
    """A job's tasks die with it, but the GCS takes a quarter of a minute to mark them so."""
    known = reading.job_of(task.traits)
    if known is None or known.job.end_s is None:
        return True
    return (task.since_s or 0) > known.job.end_s or ancestry.creator_of(task) is not None


def _drivers(reading: Reading) -> Iterator[Work]:
    for job_id, known in reading.jobs.items():
        if known.job.end_s is None and known.driver_node_id:
            traits = Traits(HolderKind.DRIVER, job_id, internal=known.is_internal)
            yield Work(traits, known.driver_node_id, known.job.start_s)


def _has_old_driver(reading: Reading) -> bool:
    starts_s = (each.since_s for each in _drivers(reading) if each.since_s)
    return any(each < reading.time_s - FIRST_EVENT_WITHIN_S for each in starts_s)
