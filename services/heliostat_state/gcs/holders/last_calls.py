"""Remembers when left-over actors were last called, and when other jobs last used a detached group.

The GCS keeps a fixed number of task records, which on a busy cluster is a few minutes' worth. So
"no call on record" says little by itself. We look again and again, keep what we saw, and note the
time up to which a call may have been dropped before we could see it.

The GCS drops finished tasks first, in the order in which they finished. So while it has one
finished task of an actor, it has all later ones. And all that finished after some moment are there
until it has dropped more records than had finished or been dropped at that moment.
"""

import math
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import RayErrorInfo, TaskStateUpdate
from heliostat.model.holders import CALLED_LATELY_S
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.work import Traits, group_id_of
from heliostat_state.gcs.listing import TASKS, ListSize, Reply, read_list

MAX_CALLS = 20
MAX_REMEMBERED = 20_000
MAX_COUNTS = 4096
MAX_SEARCH_BYTES = 8 * 2**20
FEW_TASKS = 100
# What was looked up is not looked up again for the first time, and is in doubt after the second.
FRESH_S, STALE_S = 2.0, 300.0
# One reading can miss an actor that lives.
FORGET_AFTER_S = 3600.0

NOT_LOOKED_UP = "Heliostat has not been able to read Ray's task records for it lately"
NOT_RECORDED = "Ray has no task record of it, as with enable_task_events=False"
DROPPED = "Ray dropped task records before Heliostat could read them"
TOO_MANY = "more tasks have run than Heliostat could search, or Ray dropped their records"
MAY_STILL_RUN = "one of its methods was running when Ray lost track of it, and may still run"

_Tasks = Reply[gcs_pb2.TaskEvents]


class LastCall(NamedTuple):
    time_s: float | None = None
    doubt: str = ""
    """Why there may have been a later one."""


class _Seen(NamedTuple):
    """Of one actor, or of all groups."""

    looked_up_s: float = -math.inf
    missed_until_s: float = math.inf
    """A call up to this time may have gone unseen."""
    called_s: float = 0.0
    is_recorded: bool = False
    is_running: bool = False
    lost_s: float = 0.0
    """When a method was last known to run whose end will never be recorded."""


class LastCalls:
    """Of one cluster."""

    def __init__(self, client: GcsClient) -> None:
        self._client = client
        self._actors: dict[bytes, _Seen] = {}
        self._groups = _Seen()
        self._group_used_s: dict[bytes, float] = {}
        self._missing_since_s: dict[bytes, float] = {}
        self._counts: deque[tuple[float, int]] = deque(maxlen=MAX_COUNTS)
        """Times, each with how many tasks had finished or been dropped by then."""
        self._counted_s = -math.inf
        self._searched: int | None = None
        """That count at the last search for the groups' tasks."""
        self._size = ListSize()

    def of_actor(self, actor_id: bytes, started_s: float | None, job_end_s: float) -> LastCall:
        seen = self._actors.get(actor_id, _Seen())
        doubt = _doubt(seen, job_end_s, DROPPED)
        if seen.lost_s > (started_s or 0):
            doubt = MAY_STILL_RUN
        return LastCall(seen.looked_up_s if seen.is_running else seen.called_s or None, doubt)

    def of_group(self, group_id: str, job_end_s: float) -> LastCall:
        used_s = self._group_used_s.get(bytes.fromhex(group_id))
        return LastCall(used_s, _doubt(self._groups, job_end_s, TOO_MANY))

    def looked_up_s(self, actor_id: bytes) -> float:
        return self._actors[actor_id].looked_up_s if actor_id in self._actors else -math.inf

    def forget_all_but(self, live_ids: Collection[bytes]) -> None:
        now_s, before = time.time(), self._missing_since_s
        missing = (x for x in (*self._actors, *self._group_used_s) if x not in live_ids)
        self._missing_since_s = {each: before.get(each, now_s) for each in missing}
        for each, since_s in self._missing_since_s.items():
            if now_s > since_s + FORGET_AFTER_S:
                self._actors.pop(each, None)
                self._group_used_s.pop(each, None)

    async def count_records(self) -> None:
        """Comes before each round of lookups."""
        if (now_s := time.time()) < self._counted_s + FRESH_S:
            return
        count = _finished_or_dropped(await self._newest("FINISHED", FEW_TASKS, self._size))
        if self._counts and count < self._counts[-1][1]:
            # The GCS has restarted, and its task records do not survive that.
            self._counts.clear()
            self._searched = None
        if not self._counts or count > self._counts[-1][1]:
            self._counts.append((now_s, count))
        self._counted_s = now_s

    async def look_up_actor(self, actor_id: bytes, traits: Traits) -> None:
        now_s, before = time.time(), self._actors.get(actor_id, _Seen())
        if actor_id not in self._actors and len(self._actors) >= MAX_REMEMBERED:
            return
        request = gcs_pb2.GetTaskEventsRequest(limit=MAX_CALLS)
        request.filters.actor_filters.add(predicate=gcs_pb2.EQUAL, actor_id=actor_id)
        replies = [await read_list(self._client, TASKS, request, Pacer())]
        if replies[0].is_cut_off:
            # Finished calls come first, and may have crowded out one that runs or has failed.
            request.filters.state_filters.add(predicate=gcs_pb2.NOT_EQUAL, state="FINISHED")
            replies.append(await read_list(self._client, TASKS, request, Pacer()))
        events = [event for reply in replies async for event in reply]
        calls = [x.state_updates for x in events if x.task_info.type == gcs_pb2.ACTOR_TASK]
        is_running = any(map(_is_running, calls))
        lost_s = max([before.lost_s, *map(_lost_s, calls)])
        dropped = _dropped(replies[0])
        whole_since_s = next((at_s for at_s, count in self._counts if count >= dropped), now_s)
        missed_until_s = before.missed_until_s
        if whole_since_s > before.looked_up_s:
            missed_until_s = whole_since_s
            if before.is_running and not is_running:
                lost_s = max(lost_s, before.looked_up_s)
        if any(TaskStateUpdate.FINISHED in x.state_updates.state_ts_ns for x in events):
            missed_until_s = 0.0
        elif not dropped and any(x.task_info.type == gcs_pb2.ACTOR_CREATION_TASK for x in events):
            # It has not started yet, and this GCS has all records since it was asked for.
            missed_until_s = 0.0
        is_recorded = bool(events) or before.is_recorded
        if not is_recorded and replies[0].header.num_total_stored:
            is_recorded = await self._has_task_events_on(traits)
        called_s = max([before.called_s, *map(_last_reported_s, calls)])
        self._actors[actor_id] = _Seen(
            now_s, missed_until_s, called_s, is_recorded, is_running, lost_s
        )

    async def look_up_groups(self) -> None:
        """The GCS cannot list the tasks of a group, so we search those that have ended since."""
        now_s, searched = time.time(), self._searched
        if now_s < self._groups.looked_up_s + FRESH_S:
            return
        limit = self._size.limit_for(MAX_SEARCH_BYTES)
        if searched is not None:
            limit = min(limit, max(self._counts[-1][1] - searched, 0) + FEW_TASKS)
        finished = await self._newest("FINISHED", limit)
        failed = await self._newest("FAILED", FEW_TASKS)
        count, oldest_s = _finished_or_dropped(finished), await self._note_uses(finished)
        oldest_failed_s = await self._note_uses(failed)
        if searched is not None and 0 <= count - searched <= finished.count:
            missed_until_s = self._groups.missed_until_s
        elif count == finished.count:
            # We have read all that this GCS has recorded, but there may have been a GCS before it.
            missed_until_s = min(oldest_s, oldest_failed_s)
        else:
            missed_until_s = oldest_s
        is_recorded = finished.header.num_total_stored > 0
        self._searched, self._groups = count, _Seen(now_s, missed_until_s, is_recorded=is_recorded)

    async def _note_uses(self, tasks: _Tasks) -> float:
        """Returns when the oldest of the tasks ended."""
        used_s, event = self._group_used_s, None
        async for event in tasks:
            group_id = event.task_info.placement_group_id
            # A group's id ends with that of its job.
            is_use = group_id_of(group_id) and not group_id.endswith(event.task_info.job_id)
            if is_use and (group_id in used_s or len(used_s) < MAX_REMEMBERED):
                ended_s = _last_reported_s(event.state_updates)
                used_s[group_id] = max(used_s.get(group_id, 0.0), ended_s)
        return time.time() if event is None else _last_reported_s(event.state_updates)

    async def _newest(self, state: str, limit: int, size: ListSize | None = None) -> _Tasks:
        request = gcs_pb2.GetTaskEventsRequest(limit=limit)
        request.filters.state_filters.add(predicate=gcs_pb2.EQUAL, state=state)
        return await read_list(self._client, TASKS, request, Pacer(), size)

    async def _has_task_events_on(self, traits: Traits) -> bool:
        """The GCS gives an actor's options only by its name."""
        if not traits.name:
            return False
        client = self._client
        ask = gcs_pb2.GetNamedActorInfoRequest(name=traits.name, ray_namespace=traits.ray_namespace)
        reply = await client.send(client.actors.GetNamedActorInfo, ask)
        return bool(reply.task_spec.enable_task_events)


def _doubt(seen: _Seen, job_end_s: float, if_missed: str) -> str:
    now_s = time.time()
    if now_s > seen.looked_up_s + STALE_S:
        return NOT_LOOKED_UP
    if not seen.is_recorded:
        return NOT_RECORDED
    return if_missed if seen.missed_until_s > max(job_end_s, now_s - CALLED_LATELY_S) else ""


def _dropped(reply: _Tasks) -> int:
    """The GCS also counts as dropped what the request's limit has left out."""
    return int(reply.header.num_status_task_events_dropped - reply.header.num_truncated)


def _finished_or_dropped(finished: _Tasks) -> int:
    return int(finished.count + finished.header.num_status_task_events_dropped)


def _is_running(task: TaskStateUpdate) -> bool:
    reached = task.state_ts_ns
    has_ended = TaskStateUpdate.FINISHED in reached or TaskStateUpdate.FAILED in reached
    return TaskStateUpdate.RUNNING in reached and not has_ended


def _is_given_up(task: TaskStateUpdate) -> bool:
    """When a caller or its job ends, the GCS marks its calls as failed, although they run on."""
    causes = RayErrorInfo.WORKER_DIED, RayErrorInfo.OWNER_DIED
    has_cause = task.HasField("error_info") and task.error_info.error_type in causes
    return has_cause and TaskStateUpdate.FINISHED not in task.state_ts_ns


def _lost_s(task: TaskStateUpdate) -> float:
    is_lost = _is_given_up(task) and TaskStateUpdate.RUNNING in task.state_ts_ns
    return task.state_ts_ns.get(TaskStateUpdate.FAILED, 0) / 10**9 if is_lost else 0.0


def _last_reported_s(task: TaskStateUpdate) -> float:
    skipped = TaskStateUpdate.FAILED if _is_given_up(task) else None
    return max((ns for state, ns in task.state_ts_ns.items() if state != skipped), default=0) / 1e9
