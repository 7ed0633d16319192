"""Keeps explanations the same while only time passes, and brings them to the time of reading.

Their sentences have marks in place of ages and costs so far (see `MarkingTime`), and each
`cost_so_far` grows at a known rate. So a cluster sends them to its hub only when something else
has changed.
"""

import hashlib
import re
import zlib
from collections.abc import Iterator, MutableSequence
from typing import TypeAlias

from google.protobuf.message import Message

from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.explanation_pb2 import LeftOverNode, PricedHolder
from heliostat.api.autoscaler.v1.listings_pb2 import NodeSummary
from heliostat.api.hub.v1.report_pb2 import Explanations, PackedExplanations
from heliostat.planner.explain.holders import elapsed, money
from heliostat.wire.times import seconds

_NUMBER = r"([0-9]{1,15}\.[0-9]{1,12})"
_MARK = re.compile(rf"([0-9a-f]{{16}})\((since|until|cost|estimate) {_NUMBER}(?: {_NUMBER})?\)")
# Whatever rate a report gives, the sum stays a finite number.
_MAX_RATE = 1e12

_Accruing: TypeAlias = NodeSummary | PricedHolder | LeftOverNode


def pack(explanations: Explanations) -> PackedExplanations:
    content = zlib.compress(explanations.SerializeToString())
    return PackedExplanations(
        content=content, digest=hashlib.sha256(content).digest(), check_time=explanations.time
    )


def fingerprint(explanations: Explanations) -> bytes:
    """It is the same for two that differ only in their time."""
    timeless = Explanations()
    timeless.CopyFrom(explanations)
    timeless.ClearField("time")
    answers = (*timeless.of_jobs.values(), *timeless.of_nodes.values())
    for each in (*timeless.nodes.nodes, *(x for answer in answers for x in _accruing(answer))):
        each.ClearField("cost_so_far")
    return hashlib.sha256(timeless.SerializeToString(deterministic=True)).digest()


def bring_to(now_s: float, part: Message, whole: Explanations) -> None:
    """Fill in the marks of one part of `whole`, and add to its costs so far."""
    hours = max(now_s - seconds(whole.time), 0) / 3600

    def words(found: re.Match[str]) -> str:
        if found[1] != whole.mark:
            return found[0]
        kind, passed_s = found[2], now_s - float(found[3])
        if kind in ("since", "until"):
            return elapsed(passed_s if kind == "since" else -passed_s)
        return money(float(found[4] or 0) * max(passed_s, 0) / 3600, estimated=kind == "estimate")

    def visit(message: Message) -> None:
        if isinstance(message, _Accruing) and _has_cost(message):
            rate = (
                message.cost_per_hour
                if isinstance(message, NodeSummary)
                else message.accrual_per_hour
            )
            message.cost_so_far += min(max(rate, 0), _MAX_RATE) * hours
        for field, value in message.ListFields():
            if isinstance(value, str):
                if whole.mark in value:
                    setattr(message, field.name, _MARK.sub(words, value))
            elif isinstance(value, Message):
                visit(value)
            elif field.message_type and isinstance(value, MutableSequence):
                for each in value:
                    visit(each)

    visit(part)


def _has_cost(message: _Accruing) -> bool:
    return isinstance(message, LeftOverNode) or message.HasField("cost_so_far")


def _accruing(answer: ExplainResponse) -> Iterator[_Accruing]:
    yield from answer.holders
    yield from answer.left_over_nodes
    for work in answer.work:
        yield from work.holders
