"""The jobs, actors and running tasks of the simulated cluster, as a GCS lists them."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import ActorTableData, TaskStateUpdate

RUNNING_JOBS, ENDED_JOBS = 50, 200
JOBS_PER_NODE = 2
WAITING_TASKS_PER_JOB = 100
RUNTIME_ENV_BYTES = 1500
# Each reading finds another number of a job's actors alive, so that the usage always changes.
CHANGING_ACTORS = 7


class Actors:
    """Each actor holds one CPU, and one task holds the rest of each node.

    The records are serialized ahead, so that the simulated GCS takes no core from Heliostat.
    """

    def __init__(self, node_ids: Sequence[bytes], actors: int, node_cpus: int) -> None:
        self.calls: Counter[str] = Counter()
        self.passes = 0
        """Over all live actors, for the holders or for `ListNodesWithActors`."""
        self._node_ids = node_ids
        self._jobs: list[bytes] = []
        self._tasks: list[bytes] = []
        self._waiting: dict[bytes, list[bytes]] = {}
        self._actors: dict[bytes, list[bytes]] = {}
        if not actors:
            return
        self._now_ms = round(time.time() * 1000)
        jobs = [
            self._add_job(n, node_ids[0], is_running=n < RUNNING_JOBS)
            for n in range(RUNNING_JOBS + ENDED_JOBS)
        ]
        for job in jobs[:RUNNING_JOBS]:
            self._waiting[job.job_id] = [self._waiting_task(job)] * WAITING_TASKS_PER_JOB
        for position, node_id in enumerate(node_ids):
            first = position * RUNNING_JOBS // len(node_ids)
            numbers = range(position, actors, len(node_ids))
            for turn, number in enumerate(numbers):
                self._add_actor(
                    jobs[(first + turn % JOBS_PER_NODE) % RUNNING_JOBS], node_id, number
                )
            self._add_task(jobs[first], node_id, max(node_cpus - len(numbers), 0))

    def add_job_on_every_node(self) -> str:
        """Returns its name. It has one more actor on each."""
        job = self._add_job(RUNNING_JOBS + ENDED_JOBS, self._node_ids[0], is_running=True)
        for node_id in self._node_ids:
            self._add_actor(job, node_id, 1)
        return job.config.metadata["job_submission_id"]

    def answer(self, method: str, request: bytes) -> bytes | None:
        """None if the method is none of the three lists."""
        header: Message
        if method == "GetTaskEvents" and b"PENDING_NODE_ASSIGNMENT" in request:
            query = gcs_pb2.GetTaskEventsRequest.FromString(request)
            if len(query.filters.state_filters) == 1:
                return self._list_waiting(query)
        self.calls[method] += 1
        match method:
            case "GetAllJobInfo":
                of_jobs = gcs_pb2.GetAllJobInfoRequest.FromString(request)
                limit, name = of_jobs.limit, of_jobs.job_or_submission_id.encode()
                header, records = gcs_pb2.GetAllJobInfoReply(), [x for x in self._jobs if name in x]
            case "GetTaskEvents":
                limit = gcs_pb2.GetTaskEventsRequest.FromString(request).limit
                header = gcs_pb2.GetTaskEventsReply(num_total_stored=len(self._tasks))
                records = self._tasks
            case "GetAllActorInfo":
                asked = gcs_pb2.GetAllActorInfoRequest.FromString(request)
                limit, records = asked.limit, self._listed(asked.filters)
                header = gcs_pb2.GetAllActorInfoReply(total=len(records))
            case _:
                return None
        return b"".join([*records[: limit or None], header.SerializeToString()])

    def _list_waiting(self, query: gcs_pb2.GetTaskEventsRequest) -> bytes:
        filters = query.filters.job_filters
        records = [
            record
            for job_id, queue in self._waiting.items()
            if all((x.job_id == job_id) == (x.predicate == gcs_pb2.EQUAL) for x in filters)
            for record in queue
        ]
        header = gcs_pb2.GetTaskEventsReply(num_truncated=len(records[query.limit :]))
        return b"".join([*records[: query.limit], header.SerializeToString()])

    def _waiting_task(self, job: gcs_pb2.JobTableData) -> bytes:
        info = gcs_pb2.TaskInfoEntry(
            func_or_class_name="_map_task",
            job_id=job.job_id,
            required_resources={"CPU": 1, "memory": 2**28},
        )
        times_ns: dict[int, int] = {TaskStateUpdate.PENDING_NODE_ASSIGNMENT: self._now_ms * 10**6}
        state = TaskStateUpdate(state_ts_ns=times_ns)
        return _record(gcs_pb2.TaskEvents(task_info=info, state_updates=state))

    def _listed(self, wanted: gcs_pb2.GetAllActorInfoRequest.Filters) -> list[bytes]:
        self.passes += wanted.state == ActorTableData.DEPENDENCIES_UNREADY
        if wanted.state != ActorTableData.ALIVE:
            return []
        dead = self.calls["GetTaskEvents"] % CHANGING_ACTORS
        if wanted.job_id:
            return self._actors.get(wanted.job_id, [])[dead:]
        return list(chain.from_iterable(each[dead:] for each in self._actors.values()))

    def _add_job(self, number: int, node_id: bytes, *, is_running: bool) -> gcs_pb2.JobTableData:
        metadata = {"job_submission_id": f"raysubmit_{number:016}", "team": f"team-{number % 8}"}
        job = gcs_pb2.JobTableData(
            job_id=(number + 1).to_bytes(4, "little"),
            is_dead=not is_running,
            start_time=self._now_ms,
            end_time=self._now_ms * (not is_running),
            config=gcs_pb2.JobConfig(ray_namespace=os.urandom(18).hex(), metadata=metadata),
            driver_address=gcs_pb2.Address(node_id=node_id, worker_id=os.urandom(28)),
        )
        self._jobs.append(_record(job))
        return job

    def _add_actor(self, job: gcs_pb2.JobTableData, node_id: bytes, number: int) -> None:
        actor = ActorTableData(
            actor_id=os.urandom(12) + job.job_id,
            job_id=job.job_id,
            state=ActorTableData.ALIVE,
            address=gcs_pb2.Address(node_id=node_id, worker_id=os.urandom(28)),
            owner_address=job.driver_address,
            name="" if number % 100 else f"shard-{number}",
            ray_namespace=job.config.ray_namespace,
            start_time=self._now_ms - number,
            class_name=f"MapWorker(MapBatches(Stage{number % 3}))",
            required_resources={"CPU": 1, "memory": 2**26},
        )
        self._actors.setdefault(job.job_id, []).append(_record(actor))

    def _add_task(self, job: gcs_pb2.JobTableData, node_id: bytes, cpus: int) -> None:
        info = gcs_pb2.TaskInfoEntry(
            func_or_class_name="_map_task",
            job_id=job.job_id,
            parent_task_id=b"\xff" * 20 + job.job_id,
            required_resources={"CPU": cpus},
        )
        times_ns: dict[int, int] = {TaskStateUpdate.SUBMITTED_TO_WORKER: self._now_ms * 10**6}
        state = TaskStateUpdate(node_id=node_id, worker_id=os.urandom(28), state_ts_ns=times_ns)
        task_id = os.urandom(8) + b"\xff" * 12 + job.job_id
        self._tasks.append(
            _record(gcs_pb2.TaskEvents(task_id=task_id, task_info=info, state_updates=state))
        )


def _record(message: Message) -> bytes:
    """As an entry of a reply, with a runtime environment in a field that we do not declare."""
    return _field(b"\x12", message.SerializeToString() + _RUNTIME_ENV)


def _field(tag: bytes, value: bytes) -> bytes:
    return tag + BytesValue(value=value).SerializeToString()[1:]


_RUNTIME_ENV = _field(b"\xb2\x01", b"x" * RUNTIME_ENV_BYTES)
