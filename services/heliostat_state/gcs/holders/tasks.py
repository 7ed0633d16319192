"""Reads the tasks that run, from Ray's task events.

A task's owner tells the GCS when it hands the task to a worker and when the task has ended, and the
worker tells it when the task begins. Each of them reports about once a second. So with tasks of a
few milliseconds, the GCS has for each busy worker the one task that the owner had just handed over,
which is a fair sample. It may also have many that have begun, but whose worker it does not know
yet. Those are left out.

A task that is blocked in `ray.get` has given its CPUs back, but its events do not show that. The
best sign is that work which it submitted has not finished.
"""

import sys
from typing import NamedTuple

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from heliostat.model.holders import HolderKind
from heliostat.pacing import Pacer
from heliostat_state.gcs import listing
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.work import Traits, Work, clip, group_id_of, plain_shape
from heliostat_state.gcs.listing import TASKS, ListSize, read_bounded_list

ACTOR_ID_BYTES = 16
NO_ACTOR = b"\xff" * ACTOR_ID_BYTES
MAX_CHILDREN_BYTES = 4 * 2**20

_NOT_ON_A_WORKER = ("NIL", "PENDING_ARGS_AVAIL", "PENDING_NODE_ASSIGNMENT", "FINISHED", "FAILED")


class RunningTasks(NamedTuple):
    tasks: list[Work]
    driver_job_ids: set[bytes]
    """Ray also keeps a record of each driver, as if it were a task."""
    has_records: bool
    """Whether the GCS has a record of any task, in any state."""
    parent_ids: frozenset[bytes] = frozenset()
    """Some of the tasks that have submitted work which is not among `tasks`."""


async def read_running_tasks(
    client: GcsClient, size: ListSize, pacer: Pacer, warnings: list[str]
) -> RunningTasks:
    """Calls of actors' methods are left out, since the actor holds the resources."""
    request = gcs_pb2.GetTaskEventsRequest()
    request.filters.actor_filters.add(predicate=gcs_pb2.EQUAL, actor_id=NO_ACTOR)
    for name in _NOT_ON_A_WORKER:
        request.filters.state_filters.add(predicate=gcs_pb2.NOT_EQUAL, state=name)
    reply = await read_bounded_list(client, TASKS, request, pacer, size, listing.MAX_REPLY_BYTES)
    if reply.is_cut_off:
        warnings.append(f"too many tasks run to list them all, so {reply.count:,} were read")
    by_worker: dict[bytes, Work] = {}
    known: dict[Traits, Traits] = {}
    drivers = set()
    async for event in reply:
        info, state = event.task_info, event.state_updates
        if info.type == gcs_pb2.DRIVER_TASK:
            drivers.add(info.job_id)
        elif (worker_id := state.worker_id) and state.node_id:
            since_s = state.state_ts_ns.get(TaskStateUpdate.SUBMITTED_TO_WORKER, 0) / 1e9
            if worker_id not in by_worker or since_s > (by_worker[worker_id].since_s or 0):
                traits = task_traits(info, is_placed=True)
                by_worker[worker_id] = Work(
                    known.setdefault(traits, traits),
                    sys.intern(state.node_id.hex()),
                    since_s or None,
                    event.task_id,
                    worker_id,
                    info.parent_task_id,
                )
    tasks = list(by_worker.values())
    parent_ids = await _read_parent_ids(client, tasks, pacer)
    return RunningTasks(tasks, drivers, reply.header.num_total_stored > 0, parent_ids)


async def _read_parent_ids(client: GcsClient, tasks: list[Work], pacer: Pacer) -> frozenset[bytes]:
    """Of the newest unfinished tasks of any kind, so also of those that wait or call an actor.

    Which task is blocked matters most where jobs share a node. If none do, the GCS is not asked.
    """
    jobs: dict[str, bytes] = {}
    async for task in pacer.each(tasks):
        if jobs.setdefault(task.node_id, task.traits.job_id) != task.traits.job_id:
            break
    else:
        return frozenset()
    request = gcs_pb2.GetTaskEventsRequest()
    for name in ("FINISHED", "FAILED"):
        request.filters.state_filters.add(predicate=gcs_pb2.NOT_EQUAL, state=name)
    reply = await read_bounded_list(client, TASKS, request, pacer, ListSize(), MAX_CHILDREN_BYTES)
    return frozenset({event.task_info.parent_task_id async for event in reply})


def task_traits(info: gcs_pb2.TaskInfoEntry, *, is_placed: bool) -> Traits:
    return Traits(
        HolderKind.TASK,
        info.job_id,
        plain_shape(info.required_resources, is_placed=is_placed),
        class_name=clip(info.func_or_class_name),
        group_id=group_id_of(info.placement_group_id),
    )
