"""Instances and back-offs as messages. The journal stores the same messages."""

from typing import Literal, cast

from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.fleet import Backoff, Drain, Instance, InstanceState, UndersizedType
from heliostat.model.provider import WaitReason
from heliostat.model.resize import ResizeState
from heliostat.model.resources import to_fixed, to_floats
from heliostat.wire.reason import read_reason, write_reason
from heliostat.wire.times import seconds, timestamp

_OptionalTime = Literal[
    "allocate_time",
    "join_time",
    "keep_until_time",
    "hindrance_time",
    "surplus_time",
    "evict_time",
    "host_time",
]


def write_state(state: InstanceState) -> instances_pb2.InstanceState.ValueType:
    return cast("instances_pb2.InstanceState.ValueType", state.value)


def write_hindrance(hindrance: WaitReason) -> instances_pb2.Hindrance.ValueType:
    return cast("instances_pb2.Hindrance.ValueType", hindrance.value)


def write_drain(drain: Drain) -> instances_pb2.Drain.ValueType:
    return cast("instances_pb2.Drain.ValueType", drain.value)


def write_instance(instance: Instance) -> instances_pb2.Instance:
    return instances_pb2.Instance(
        id=instance.id,
        node_type=instance.node_type,
        state=write_state(instance.state),
        reason=write_reason(instance.reason),
        node_id=instance.node_id,
        ip=instance.ip,
        replica_id=instance.replica_id,
        is_head=instance.is_head,
        decision_id=instance.decision_id,
        traceparent=instance.traceparent,
        create_time=timestamp(instance.create_time_s),
        allocate_time=timestamp(instance.allocate_time_s),
        join_time=timestamp(instance.join_time_s),
        state_time=timestamp(instance.state_time_s),
        keep_until_time=timestamp(instance.keep_until_s),
        waiting_for_host=instance.waiting_for_host,
        provider_detail=instance.provider_detail,
        hindrance=write_hindrance(instance.hindrance),
        hindrance_time=timestamp(instance.hindrance_time_s),
        drain=write_drain(instance.drain),
        surplus_time=timestamp(instance.surplus_time_s),
        evict_time=timestamp(instance.evict_time_s),
        resources=to_floats(instance.resources),
        labels=instance.labels,
        outdated=instance.outdated,
        group_size=instance.group_size,
        host_time=timestamp(instance.host_time_s),
    )


def read_instance(message: instances_pb2.Instance) -> Instance:
    def if_set(field: _OptionalTime) -> float | None:
        return seconds(getattr(message, field)) if message.HasField(field) else None

    return Instance(
        id=message.id,
        node_type=message.node_type,
        state=InstanceState(message.state),
        reason=read_reason(message.reason),
        node_id=message.node_id,
        ip=message.ip,
        replica_id=message.replica_id,
        is_head=message.is_head,
        decision_id=message.decision_id,
        traceparent=message.traceparent,
        create_time_s=seconds(message.create_time),
        allocate_time_s=if_set("allocate_time"),
        join_time_s=if_set("join_time"),
        state_time_s=seconds(message.state_time),
        keep_until_s=if_set("keep_until_time"),
        waiting_for_host=message.waiting_for_host,
        provider_detail=message.provider_detail,
        hindrance=WaitReason(message.hindrance),
        hindrance_time_s=if_set("hindrance_time"),
        drain=Drain(message.drain),
        surplus_time_s=if_set("surplus_time"),
        evict_time_s=if_set("evict_time"),
        resources=to_fixed(message.resources, message.id),
        labels=dict(message.labels),
        outdated=message.outdated,
        group_size=message.group_size,
        host_time_s=if_set("host_time"),
    )


def write_backoff(backoff: Backoff) -> instances_pb2.Backoff:
    return instances_pb2.Backoff(
        node_type=backoff.node_type,
        attempts=backoff.attempts,
        hosts=backoff.hosts,
        message=backoff.message,
        request_time=timestamp(backoff.request_time_s),
        fail_time=timestamp(backoff.fail_time_s),
        retry_time=timestamp(backoff.retry_time_s),
        last_resort=backoff.last_resort,
    )


def read_backoff(message: instances_pb2.Backoff) -> Backoff:
    return Backoff(
        node_type=message.node_type,
        attempts=message.attempts,
        hosts=message.hosts,
        message=message.message,
        request_time_s=seconds(message.request_time),
        fail_time_s=seconds(message.fail_time),
        retry_time_s=seconds(message.retry_time),
        last_resort=message.last_resort,
    )


def write_shortfall(shortfall: UndersizedType) -> instances_pb2.Shortfall:
    return instances_pb2.Shortfall(
        node_type=shortfall.node_type,
        declared=to_floats(shortfall.declared),
        observed=to_floats(shortfall.observed),
        attempts=shortfall.attempts,
        seen_time=timestamp(shortfall.seen_time_s),
        retry_time=timestamp(shortfall.retry_time_s),
    )


def read_shortfall(message: instances_pb2.Shortfall) -> UndersizedType:
    return UndersizedType(
        node_type=message.node_type,
        declared=to_fixed(message.declared, message.node_type),
        observed=to_fixed(message.observed, message.node_type),
        attempts=message.attempts,
        seen_time_s=seconds(message.seen_time),
        retry_time_s=seconds(message.retry_time),
    )


def write_resize_state(instance_id: str, state: ResizeState) -> instances_pb2.ResizeState:
    return instances_pb2.ResizeState(
        instance_id=instance_id,
        node_type=state.node_type,
        target=to_floats(state.target),
        obstacle=state.obstacle,
        obstacle_time=timestamp(state.obstacle_time_s if state.obstacle else None),
    )


def read_resize_state(message: instances_pb2.ResizeState) -> ResizeState:
    target = to_fixed(message.target, message.instance_id)
    return ResizeState(message.node_type, target, message.obstacle, seconds(message.obstacle_time))
