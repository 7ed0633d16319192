"""Holders and jobs as messages."""

from typing import cast

from google.protobuf.message import Message

from heliostat.api.state.v1 import holders_pb2
from heliostat.model.holders import Holder, HolderKind, HolderList, Job
from heliostat.model.resources import to_fixed, to_floats
from heliostat.wire.times import seconds, timestamp


def write_job(job: Job) -> holders_pb2.Job:
    return holders_pb2.Job(
        id=job.id, name=job.name, start_time=timestamp(job.start_s), end_time=timestamp(job.end_s)
    )


def read_job(message: holders_pb2.Job) -> Job:
    return Job(message.id, message.name, _time(message, "start_time"), _time(message, "end_time"))


def write_holder(holder: Holder) -> holders_pb2.Holder:
    return holders_pb2.Holder(
        kind=cast("holders_pb2.HolderKind.ValueType", holder.kind.value),
        node_id=holder.node_id,
        job=write_job(holder.job) if holder.job else None,
        app=holder.app,
        name=holder.name,
        class_name=holder.class_name,
        ray_namespace=holder.ray_namespace,
        id=holder.id,
        count=holder.count,
        resources=to_floats(holder.resources),
        placement_group_id=holder.placement_group_id,
        detached=holder.detached,
        left_over=holder.left_over,
        since_time=timestamp(holder.since_s),
        last_call_time=timestamp(holder.last_call_s),
        internal=holder.internal,
        last_call_doubt=holder.last_call_doubt,
        queued=holder.queued,
    )


def read_holder(message: holders_pb2.Holder) -> Holder:
    return Holder(
        kind=HolderKind(message.kind),
        node_id=message.node_id,
        job=read_job(message.job) if message.HasField("job") else None,
        app=message.app,
        name=message.name,
        class_name=message.class_name,
        ray_namespace=message.ray_namespace,
        id=message.id,
        count=message.count,
        resources=to_fixed(message.resources, "holders.resources"),
        placement_group_id=message.placement_group_id,
        detached=message.detached,
        left_over=message.left_over,
        since_s=_time(message, "since_time"),
        last_call_s=_time(message, "last_call_time"),
        internal=message.internal,
        last_call_doubt=message.last_call_doubt,
        queued=message.queued,
    )


def read_holder_list(answer: holders_pb2.ListHoldersResponse) -> HolderList:
    return HolderList(
        tuple(map(read_holder, answer.holders)),
        answer.omitted,
        tuple(map(read_job, answer.jobs)),
        _time(answer, "read_time"),
        tuple(answer.warnings),
    )


def _time(message: Message, name: str) -> float | None:
    return seconds(getattr(message, name)) if message.HasField(name) else None
