"""What a report must be. Each error begins with the path of the field that is wrong."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import DecodeError, Message
from google.protobuf.timestamp_pb2 import Timestamp

from heliostat.api.hub.v1.report_pb2 import Explanations, PackedExplanations, ReportRequest
from heliostat.api.telemetry.v1.cluster_info_pb2 import ClusterInfo
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.rpc.request_size import check_fields
from heliostat.wire.cost import MAX_NAME_CHARS
from heliostat.wire.report_limits import (
    MAX_EXPLANATIONS_BYTES,
    MAX_MODELS_BYTES,
    MAX_REPORT_STEPS,
    MAX_SAVINGS_BYTES,
    MAX_STATUS_BYTES,
)
from heliostat.wire.times import checked_seconds
from heliostat_telemetry.event_store import MAX_ID_CHARS, check_events

MAX_REPORT_BYTES = 2 * 2**20
# A field of two bytes can take 300 in memory once it is parsed.
MAX_REPORT_FIELDS = 200_000
MAX_PART_BYTES = {
    "status": MAX_STATUS_BYTES,
    "savings": MAX_SAVINGS_BYTES,
    "models": MAX_MODELS_BYTES,
}
MAX_MODELS = 1000
# The hub adds these up over all clusters, so one absurd figure would spoil everybody's total.
_MAX_AMOUNT = 1e12
# Of any other, so that a reader can scale it and add it up.
_MAX_FIGURE = 1e30
_MAX_DURATION_S = 315_576_000_000
_ALWAYS_SOUND = frozenset({str, int, bool, bytes})


def check_cluster(cluster: ClusterInfo) -> None:
    for field in ClusterInfo.DESCRIPTOR.fields:
        required = field.name in ("uid", "name")
        _check_text(getattr(cluster, field.name), f"cluster.{field.name}", required=required)


def read_report(raw: bytes) -> ReportRequest:
    """It checks all but `cluster`, `explanations` and what is inside the cost steps."""
    try:
        if len(raw) > 2 * MAX_REPORT_FIELDS:
            check_fields(raw, ReportRequest.DESCRIPTOR, MAX_REPORT_FIELDS)
        report = ReportRequest.FromString(raw)
    except LimitExceededError as error:
        # Waiting would not help. A sender that hears this sends fewer parts at a time.
        raise InvalidInputError(str(error)) from None
    except (DecodeError, IndexError):
        raise InvalidInputError(
            "the request is not a ReportRequest in protobuf's binary form"
        ) from None
    _check_text(report.ledger_id, "ledger_id", required=True)
    _check_text(report.version, "version")
    _check_text(report.currency, "currency")
    checked_seconds(report.send_time, "send_time")
    checked_seconds(report.continues_from.cost_end_time, "continues_from.cost_end_time")
    if len(report.continues_from.last_event_id) > MAX_ID_CHARS:
        raise InvalidInputError(
            f"continues_from.last_event_id can have at most {MAX_ID_CHARS} characters"
        )
    if len(report.cost_steps) > MAX_REPORT_STEPS:
        raise InvalidInputError(f"cost_steps: one report can have at most {MAX_REPORT_STEPS}")
    if len(report.models.records) > MAX_MODELS:
        raise InvalidInputError(f"models: one report can have at most {MAX_MODELS:,}")
    for name, most in MAX_PART_BYTES.items():
        if getattr(report, name).ByteSize() > most:
            raise InvalidInputError(f"{name} is larger than {most // 2**10} KiB")
        _check_values(getattr(report, name), name)
    for where, amount in _summed_amounts(report):
        if not 0 <= amount <= _MAX_AMOUNT:
            raise InvalidInputError(f"{where} must be from 0 to {_MAX_AMOUNT:g}")
    check_events(report.events)
    return report


def read_explanations(packed: PackedExplanations) -> Explanations:
    content, most, unpacker = packed.content, MAX_EXPLANATIONS_BYTES, zlib.decompressobj()
    try:
        if len(content) > most or len(raw := unpacker.decompress(content, most + 1)) > most:
            raise InvalidInputError(f"explanations.content is larger than {most // 2**10} KiB")
        if not unpacker.eof:
            raise zlib.error
        found = Explanations.FromString(raw)
    except (zlib.error, DecodeError):
        raise InvalidInputError("explanations.content is not compressed Explanations") from None
    if packed.digest != hashlib.sha256(content).digest():
        raise InvalidInputError("explanations.digest is not the SHA-256 of the content")
    if not re.fullmatch("[0-9a-f]{16}", found.mark):
        raise InvalidInputError("explanations.mark must be 16 hex digits")
    _check_values(found, "explanations")
    counts = {"jobs.omitted": found.jobs.omitted, "nodes.total": found.nodes.total}
    for where, count in counts.items():
        if not 0 <= count <= _MAX_AMOUNT:
            raise InvalidInputError(f"explanations.{where} must be from 0 to {_MAX_AMOUNT:g}")
    return found


def _check_text(text: str, where: str, *, required: bool = False) -> None:
    if required and not text:
        raise InvalidInputError(f"{where} is required")
    if len(text) > MAX_NAME_CHARS:
        raise InvalidInputError(f"{where} can have at most {MAX_NAME_CHARS} characters")
    # SQLite's JSON functions end a text there, so it could pass for another namespace.
    if "\0" in text:
        raise InvalidInputError(f"{where} must not have a NUL character")


def _check_values(message: Message, where: str) -> None:
    """Whoever reads the hub must be able to show each number and time, also as JSON."""
    if fault := _fault_in(message):
        raise InvalidInputError(where + fault)


def _fault_in(value: Any) -> str:
    """The rest of the path, and what is wrong there. It meets thousands of values in a report."""
    kind = type(value)
    if kind is float:
        if not math.isfinite(value):
            return " must be a finite number"
        return "" if abs(value) <= _MAX_FIGURE else f" must be within {_MAX_FIGURE:g} of 0"
    if kind is Timestamp:
        try:
            checked_seconds(value, "")
        except InvalidInputError as error:
            return str(error)
    elif kind is Duration:
        is_sound = abs(value.nanos) < 10**9 and value.seconds * value.nanos >= 0
        if not is_sound or abs(value.seconds) > _MAX_DURATION_S:
            return " is not a valid duration"
    elif isinstance(value, Message):
        for field, inner in value.ListFields():
            if type(inner) not in _ALWAYS_SOUND and (fault := _fault_in(inner)):
                return f".{field.name}{fault}"
    else:
        for index, inner in enumerate(value.values() if isinstance(value, Mapping) else value):
            if type(inner) not in _ALWAYS_SOUND and (fault := _fault_in(inner)):
                return f"[{index}]{fault}"
    return ""


def _summed_amounts(report: ReportRequest) -> Iterator[tuple[str, float]]:
    status, savings = report.status, report.savings
    for name in ("per_hour", "idle_per_hour", "estimated_per_hour"):
        yield f"status.cost.{name}", getattr(status.cost, name)
    for index, each in enumerate(status.node_types):
        for name in ("busy", "idle", "starting", "leaving", "pending"):
            yield f"status.node_types[{index}].{name}", getattr(each, name)
    for index, demand in enumerate(status.demand):
        yield f"status.demand[{index}].count", demand.count
    for index, unmet in enumerate(status.plan.unmet):
        yield f"status.plan.unmet[{index}].count", unmet.count
    yield "savings.per_month", savings.per_month
    yield "savings.omitted", savings.omitted
    for index, saving in enumerate(savings.savings):
        yield f"savings.savings[{index}].per_month", saving.per_month
