"""Reasons as messages."""

from heliostat.api.reason.v1 import reason_pb2
from heliostat.model.reason import Reason


def write_reason(reason: Reason) -> reason_pb2.Reason:
    return reason_pb2.Reason(code=str(reason.code), message=reason.message)


def read_reason(message: reason_pb2.Reason) -> Reason:
    return Reason(message.code, message.message)
