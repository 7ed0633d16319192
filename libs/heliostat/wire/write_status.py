"""The standing as a message. The journal stores a pause as the same message."""

from typing import cast

from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.write_status import Mode, Pause, WriteStatus
from heliostat.wire.reason import read_reason, write_reason
from heliostat.wire.times import seconds, timestamp


def write_pause(pause: Pause) -> instances_pb2.Pause:
    return instances_pb2.Pause(
        reason=pause.note,
        start_time=timestamp(pause.start_s),
        end_time=timestamp(pause.end_s),
        requested_by=pause.requested_by,
    )


def read_pause(message: instances_pb2.Pause) -> Pause:
    end_s = seconds(message.end_time) if message.HasField("end_time") else None
    return Pause(message.reason, seconds(message.start_time), end_s, message.requested_by)


def write_standing(standing: WriteStatus) -> instances_pb2.Standing:
    return instances_pb2.Standing(
        mode=cast("instances_pb2.Mode.ValueType", standing.mode.value),
        pause=write_pause(standing.pause) if standing.pause else None,
        exclusion=write_reason(standing.exclusion) if standing.exclusion else None,
        hold=write_reason(hold) if (hold := standing.hold) else None,
    )


def read_standing(message: instances_pb2.Standing) -> WriteStatus:
    return WriteStatus(
        Mode(message.mode or Mode.ACTIVE),
        read_pause(message.pause) if message.HasField("pause") else None,
        read_reason(message.exclusion) if message.HasField("exclusion") else None,
    )
