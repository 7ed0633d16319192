"""Makes a status and savings small enough for a hub. Rows are merged, so the counts stay right."""

import copy
from collections.abc import Callable, Hashable, MutableSequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsResponse
from heliostat.wire.report_limits import MAX_SAVINGS_BYTES, MAX_STATUS_BYTES

# Tried in turn until the status fits: the rows of each list, and the characters of each text.
_CUTS = ((200, 4000), (100, 1000), (50, 1000), (20, 500), (5, 300), (1, 100))
_HOSTS = ("busy", "idle", "starting", "leaving", "lost", "pending", "min_workers", "max_workers")
_INSTANCES_NAMED = 10
# The telemetry service adds one to the last status if no newer one comes.
_ROOM_FOR_A_PROBLEM = 512

RowT = TypeVar("RowT", bound=Message)


def truncated_status(whole: Status) -> Status:
    status = whole
    for rows, chars in _CUTS:
        if status.ByteSize() <= MAX_STATUS_BYTES - _ROOM_FOR_A_PROBLEM:
            break
        status = copy.deepcopy(whole)
        _cut(status, rows)
        _shorten_texts(status, chars)
    return status


def truncated_savings(whole: ListSavingsResponse) -> ListSavingsResponse:
    """No text of a saving is shortened, since half a command must never be shown."""
    if whole.ByteSize() <= MAX_SAVINGS_BYTES:
        return whole
    savings = copy.deepcopy(whole)
    del savings.savings[:], savings.warnings[_INSTANCES_NAMED:]
    _shorten_texts(savings, 1000)
    for each in whole.savings:
        savings.savings.append(each)
        del savings.savings[-1].instance_ids[_INSTANCES_NAMED:]
        savings.omitted = whole.omitted + len(whole.savings) - len(savings.savings)
        if savings.ByteSize() > MAX_SAVINGS_BYTES:
            del savings.savings[-1]
    savings.omitted = whole.omitted + len(whole.savings) - len(savings.savings)
    return savings


def _cut(status: Status, rows: int) -> None:
    plan = status.plan
    status.node_types.sort(key=lambda each: (-each.cost_per_hour, -each.busy - each.idle))
    plan.unmet.sort(key=lambda each: -each.count)
    _merge(status.node_types, rows, "name", (*_HOSTS, "cost_per_hour"))
    _merge(status.demand, rows, "description", ("count",), lambda each: each.kind)
    _merge(status.waiting, rows, "node_type", ("hosts",), lambda each: each.hindrance)
    _merge(plan.launches, rows, "node_type", ("hosts",))
    _merge(
        plan.unmet,
        rows,
        "description",
        ("count",),
        lambda x: (x.kind, x.infeasible, x.fits_live_nodes, x.reason.code),
    )
    lists: dict[str, MutableSequence[Any]] = {
        "warnings": status.warnings,
        "back-offs": status.backoffs,
        "idle pools": status.idle_pools,
        "settings": status.settings,
        "removals": plan.removals,
        "resizes": plan.resizes,
        "notes": plan.notes,
    }
    left_out = {name: len(each) - rows for name, each in lists.items()}
    left_out["resources"] = len(status.usage) - rows
    for each in lists.values():
        if each[rows:]:
            del each[rows:]
    for name in sorted(status.usage, key=lambda x: (x not in ("CPU", "GPU"), x))[rows:]:
        del status.usage[name]
    if counts := [f"{name}: {count:,}" for name, count in left_out.items() if count > 0]:
        status.warnings.append(f"left out, to keep this status short: {', '.join(counts)}")


def _merge(
    rows: MutableSequence[RowT],
    kept: int,
    name: str,
    sums: tuple[str, ...],
    key: Callable[[RowT], Hashable] = lambda row: None,
) -> None:
    """Beyond the first rows, those with the same key become one, such as `(12 others)`."""
    alike: dict[Hashable, list[RowT]] = {}
    for row in rows[kept:]:
        alike.setdefault(key(row), []).append(row)
    if not alike:
        return
    merged = []
    for group in alike.values():
        merged.append(row := copy.deepcopy(group[0]))
        if group[1:]:
            setattr(row, name, f"({len(group):,} others)")
            for field, _ in row.ListFields():
                if field.name.endswith("price_per_hour"):
                    row.ClearField(field.name)
        for summed in sums:
            setattr(row, summed, sum(getattr(each, summed) for each in group))
    del rows[kept:]
    rows.extend(merged)


def _shorten_texts(message: Message, chars: int) -> None:
    def shortened(text: str) -> str:
        return text if len(text) <= chars else f"{text[: chars - 3]}..."

    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, shortened(value))
        elif isinstance(value, Message):
            _shorten_texts(value, chars)
        elif isinstance(value, MutableSequence):
            for index, each in enumerate(value):
                if isinstance(each, str):
                    value[index] = shortened(each)
                elif isinstance(each, Message):
                    _shorten_texts(each, chars)
