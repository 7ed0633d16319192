"""A heartbeat as checked values. Errors name the field that is wrong."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.duration_pb2 import Duration

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.model.demand import Bundle, Request, Strategy
from heliostat.model.resources import (
    HEAD_RESOURCE,
    UNIT,
    Resources,
    belongs_to_group,
    to_fixed,
    to_shape,
)
from heliostat.rpc.counts import check_count
from heliostat.wire.ray_state import MAX_COUNT, read_selector
from heliostat.wire.times import seconds
from heliostat_state.validation import NODE_ID_BYTES

MAX_HEARTBEAT_BYTES = 2**20
# Ray's form lists a group's bundles one by one, so a few bytes here become many there.
MAX_GROUP_BUNDLES = 10_000
# Each placement group that a node holds gives it a few resources.
MAX_ENTRIES = 10_000
MAX_NAME_CHARS = 512
MAX_IDLE_S = 100 * 365 * 86_400

_GROUP_ID_BYTES = 18
# What Ray's form adds to each bundle, at most: the constraint of a strict strategy.
_CONSTRAINT_BYTES = 48


class CountedGroup(NamedTuple):
    """A pending placement group whose bundles are still counted, not listed."""

    id: str
    strategy: Strategy
    bundles: tuple[Request, ...]
    listed_bytes: int
    """About how large the list of its bundles is."""


@dataclass(frozen=True, slots=True)
class Report:
    """Two reports are equal when they differ in nothing but how long the node has been idle."""

    node_id: bytes
    ip: str
    instance_id: str
    node_type: str
    labels: Mapping[str, str]
    total: Resources
    available: Resources
    demand: Mapping[Bundle, int]
    groups: tuple[CountedGroup, ...]
    stopped: bool
    idle_s: float = field(compare=False)
    size_bytes: int = field(default=0, compare=False)

    @property
    def is_head(self) -> bool:
        return HEAD_RESOURCE in self.total

    @property
    def activity(self) -> str:
        """Why the node is not idle. Empty if it is."""
        used = (name for name, units in self.total.items() if self.available.get(name, 0) < units)
        named = {"a placement group's" if belongs_to_group(each) else each for each in used}
        if names := ", ".join(sorted(named)):
            return f"resources are in use: {names}"
        return "" if self.idle_s else "its last heartbeat gave no idle time"


def read_report(request: state_pb.HeartbeatRequest) -> Report:
    if (size := request.ByteSize()) > MAX_HEARTBEAT_BYTES:
        raise LimitExceededError(
            f"the heartbeat is {size:,} bytes and the limit is {MAX_HEARTBEAT_BYTES:,}; "
            "give equal bundles once, with a count"
        )
    # A small heartbeat, as nearly all are, can pass neither limit.
    if size > MAX_NAME_CHARS:
        _check_lengths(request)
    if not request.node_id.strip():
        raise InvalidInputError("node_id is empty; give any text that identifies the node")
    node_id = _derive_id(request.node_id, NODE_ID_BYTES)
    total = _read_amounts(request.total_resources, "total_resources")
    available = _read_amounts(request.available_resources, "available_resources")
    for name, units in available.items():
        if units > total.get(name, 0):
            raise InvalidInputError(
                f"available_resources: {name!r} is {units / UNIT}, which is more than the "
                f"{total.get(name, 0) / UNIT} in total_resources"
            )
    if request.is_head and HEAD_RESOURCE not in total:
        total[HEAD_RESOURCE] = available[HEAD_RESOURCE] = UNIT
    demand: Counter[Bundle] = Counter()
    for bundle, copies in (
        *_read_bundles(request.waiting_bundles, "waiting_bundles"),
        *_read_bundles(request.infeasible_bundles, "infeasible_bundles"),
    ):
        demand[bundle] += copies
    return Report(
        node_id=node_id,
        ip=request.ip,
        instance_id=request.instance_id,
        node_type=request.node_type,
        labels=dict(request.labels),
        total=total,
        available=available,
        demand=demand,
        groups=_read_groups(request.pending_placement_groups, node_id),
        stopped=request.stopped,
        idle_s=_read_idle_s(request.idle_duration),
        size_bytes=size,
    )


def _check_lengths(request: state_pb.HeartbeatRequest) -> None:
    for described, value in request.ListFields():
        if isinstance(value, str):
            check_count(len(value), MAX_NAME_CHARS, f"characters in {described.name}")
        elif isinstance(value, Sized):
            check_count(len(value), MAX_ENTRIES, f"entries in {described.name}")


def _derive_id(text: str, size: int) -> bytes:
    if re.fullmatch(f"[0-9a-fA-F]{{{2 * size}}}", text):
        return bytes.fromhex(text)
    return hashlib.sha256(text.encode()).digest()[:size]


def _read_amounts(amounts: Mapping[str, float], where: str) -> dict[str, int]:
    if "" in amounts:
        raise InvalidInputError(f"{where}: a resource has no name")
    return to_fixed(amounts, where)


def _read_idle_s(duration: Duration) -> float:
    idle_s = seconds(duration)
    if not 0 <= idle_s <= MAX_IDLE_S:
        raise InvalidInputError(f"idle_duration is {idle_s:g} s; it must be from 0 to 100 years")
    return idle_s


def _read_bundles(entries: Iterable[state_pb.BundleCount], where: str) -> tuple[Request, ...]:
    requests = []
    for index, entry in enumerate(entries):
        at = f"{where}[{index}]"
        if not 0 <= (copies := _copies(entry)) <= MAX_COUNT:
            raise InvalidInputError(f"{at}.count is {copies}; it must be from 0 to {MAX_COUNT:,}")
        shape = to_shape(_read_amounts(entry.resources, f"{at}.resources"))
        selectors = [read_selector(each, f"{at}.label_selectors") for each in entry.label_selectors]
        if copies:
            requests.append(Request(Bundle(shape, tuple(selectors or [()])), copies))
    return tuple(requests)


def _copies(entry: state_pb.BundleCount) -> int:
    return entry.count if entry.HasField("count") else 1


def _read_groups(
    entries: Iterable[state_pb.PlacementGroup], node_id: bytes
) -> tuple[CountedGroup, ...]:
    groups: dict[str, CountedGroup] = {}
    unnamed: Counter[str] = Counter()
    for index, entry in enumerate(entries):
        at = f"pending_placement_groups[{index}]"
        try:
            strategy = Strategy(entry.strategy)
        except ValueError:
            names = ", ".join(Strategy.__members__)
            raise InvalidInputError(f"{at}.strategy is {entry.strategy}; use {names}") from None
        bundles = _read_bundles(entry.bundles, f"{at}.bundles")
        if not 1 <= (count := sum(copies for _, copies in bundles)) <= MAX_GROUP_BUNDLES:
            raise InvalidInputError(
                f"{at}.bundles come to {count:,}; a group has from 1 to {MAX_GROUP_BUNDLES:,}"
            )
        name = entry.id
        if not name:
            # By content, so that the id outlasts the groups that are listed before this one.
            content = f"{node_id.hex()} {strategy.name} {bundles}"
            unnamed[content] += 1
            name = f"{content} {unnamed[content]}"
        group_id = _derive_id(name, _GROUP_ID_BYTES).hex()
        size = sum(_copies(each) * (each.ByteSize() + _CONSTRAINT_BYTES) for each in entry.bundles)
        groups.setdefault(group_id, CountedGroup(group_id, strategy, bundles, size))
    return tuple(groups[group_id] for group_id in sorted(groups))
