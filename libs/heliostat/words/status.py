"""A cluster's status: what Heliostat is doing, its nodes by type and their use."""

from collections import Counter
from collections.abc import Iterator, Mapping

from heliostat.api.autoscaler.v1 import autoscaler_pb2, shadow_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.state.v1 import state_pb2
from heliostat.model.reason import counted, duration
from heliostat.model.resources import BYTE_RESOURCES, UNIT, describe_amount
from heliostat.model.write_status import IN_SHADOW, NEVER_DRAINS, Mode
from heliostat.wire.times import seconds
from heliostat.wire.write_status import read_standing
from heliostat.words.causes import without
from heliostat.words.remark import Remark

NODE_STATES = ("busy", "idle", "pending", "starting", "leaving", "lost")
# The default of a worker group's `maxReplicas`.
_NO_MAXIMUM = 2**31 - 1
_FIRST_RESOURCES = ("CPU", "GPU", "TPU", "memory")


def outlook(status: autoscaler_pb2.Status, *, is_past: bool) -> Iterator[Remark]:
    """What Heliostat is doing. A status `is_past` if its cluster has ended or is silent."""
    yield from restraints(status.standing, status.problem)
    if status.HasField("plan"):
        label = "If it acted: " if status.standing.HasField("hold") else "Now: "
        label = label if status.healthy and not is_past else "Last plan: "
        said_below = (each.reason.message for each in status.plan.unmet)
        yield Remark(label, "plain", without(said_below, status.plan.summary.message))
    if status.HasField("shadow"):
        yield from shadow_totals(status.shadow)


def restraints(message: instances_pb2.Standing, said: str = "") -> Iterator[Remark]:
    """The mode, a pause or another writer, unless that would repeat a part of `said`."""
    if message.mode not in instances_pb2.Mode.values():
        yield Remark("Mode: ", "warning", "one that only a later release of Heliostat knows")
        return
    standing = read_standing(message)
    if standing.mode is not Mode.ACTIVE:
        reason = IN_SHADOW if standing.mode is Mode.SHADOW else NEVER_DRAINS
        yield Remark("Mode: ", "warning", reason.message)
    for hold in (standing.exclusion, standing.pause.reason if standing.pause else None):
        if hold is not None and hold.message not in said:
            yield Remark("Not acting: ", "warning", hold.message)


def shadow_totals(totals: shadow_pb2.ShadowTotals) -> Iterator[Remark]:
    yield Remark(
        f"In {duration(seconds(totals.observed))} beside Ray's autoscaler: ",
        "strong",
        f"{counted(totals.agreements, 'agreement')}, {counted(totals.differences, 'difference')}",
    )
    if totals.ray_cost or totals.heliostat_cost:
        theirs, ours = totals.ray_cost, totals.heliostat_cost
        change = f" ({ours / theirs - 1:+.0%})" if theirs else ""
        basis = ", at estimated prices" if totals.prices_estimated else ""
        yield Remark(
            f"Ray's workers cost {_money(theirs)}. Heliostat's would have cost about "
            f"{_money(ours)}{change}{basis}.",
            "plain",
        )


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.4f}"


def limits(node_type: autoscaler_pb2.NodeTypeStatus) -> str:
    most = "+" if node_type.max_workers >= _NO_MAXIMUM else f"-{node_type.max_workers}"
    return f"{node_type.min_workers}{most}" if node_type.configured else "-"


def price(node_type: autoscaler_pb2.NodeTypeStatus) -> str:
    if node_type.HasField("price_per_hour"):
        return f"{node_type.price_per_hour:,.2f}"
    if node_type.HasField("estimated_price_per_hour"):
        return f"*{node_type.estimated_price_per_hour:,.2f}"
    return "-"


def hosts(node_type: autoscaler_pb2.NodeTypeStatus) -> Counter[str]:
    counts = Counter({name: getattr(node_type, name) for name in NODE_STATES})
    # In the API, `starting` includes them.
    counts["starting"] -= node_type.pending
    return counts


def total_hosts(status: autoscaler_pb2.Status) -> dict[str, int]:
    by_type = list(map(hosts, status.node_types))
    return {name: sum(each[name] for each in by_type) for name in NODE_STATES}


def usage(by_resource: Mapping[str, state_pb2.Usage]) -> Iterator[str]:
    """For example `3/8 CPU`."""
    return (
        f"{used_of(name, by_resource[name])} {name}" for name in resources_in_order(by_resource)
    )


def held(amounts: Mapping[str, float]) -> str:
    """For example `3 CPU, 1 GPU`."""
    names = amounts_in_order(amounts)
    return ", ".join(describe_amount(name, round(amounts[name] * UNIT)) for name in names)


def amounts_in_order(by_resource: Mapping[str, object]) -> list[str]:
    """Without `accelerator_type:T4` and the like, which Ray uses as labels."""
    return [x for x in resources_in_order(by_resource) if not x.startswith("accelerator_type:")]


def resources_in_order(by_resource: Mapping[str, object]) -> list[str]:
    first = [name for name in _FIRST_RESOURCES if name in by_resource]
    return [*first, *sorted(set(by_resource) - set(first))]


def used_of(name: str, amounts: state_pb2.Usage) -> str:
    if name in BYTE_RESOURCES:
        return f"{amounts.used / 2**30:.1f}/{amounts.total / 2**30:.1f} GiB"
    return f"{amounts.used:.12g}/{amounts.total:.12g}"
