"""Puts into words an actor, a placement group, a task or a driver that holds a node.

For example: "detached actor embedder, from job train-7, which ended 3 h ago; 10% of the GPU; 36.00
so far".
"""

from heliostat.model.holders import Holder, HolderKind, Job, counted_from_s
from heliostat.model.reason import counted
from heliostat.model.resources import (
    ACCELERATOR_PREFIX,
    BYTE_RESOURCES,
    DEVICE_RESOURCES,
    UNIT,
    Resources,
    size_of,
)

MAX_NAME_CHARS = 80
MAX_RESOURCES = 4
ID_DIGITS = 12


class MarkingTime(float):
    """Give it as `now_s`, and a sentence gets a mark in place of each age and each cost so far.

    The sentence then stays the same as time passes. `heliostat.explain.clock_marks` fills it in.
    """

    mark: str
    """Each mark begins with it. It is random, so that no user's text can pass for one."""


def describe_holder(
    holder: Holder,
    now_s: float,
    total: Resources | None = None,
    cost_so_far: float | None = None,
    *,
    accrual_per_hour: float = 0.0,
    estimated: bool = False,
    with_job: bool = True,
) -> str:
    """`total` is what its node has. `estimated` says that the node's price is an estimate."""
    parts = [name_holder(holder) + (_origin(holder, now_s) if with_job or holder.app else "")]
    if not (holder.left_over or holder.internal) and holder.since_s is not None:
        first = "" if holder.count == 1 else "the first "
        parts.append(f"{first}started {age(holder.since_s, now_s)} ago")
    if holder.left_over and holder.last_call_s is not None and not holder.last_call_doubt:
        verb = "called" if holder.kind is HolderKind.ACTOR else "used"
        parts.append(f"last {verb} {age(holder.last_call_s, now_s)} ago")
    if holder.queued:
        parts.append("not started yet, and waiting in the queue of the node")
    elif holder.kind is not HolderKind.DRIVER:
        parts.append(describe_held(holder.resources, total) or "no resources reserved")
    if cost_so_far is not None and isinstance(now_s, MarkingTime):
        kind, since_s = "estimate" if estimated else "cost", counted_from_s(holder)
        parts.append(f"{now_s.mark}({kind} {since_s:.6f} {accrual_per_hour:.12f}) so far")
    elif cost_so_far is not None:
        parts.append(f"{money(cost_so_far, estimated=estimated)} so far")
    return "; ".join(parts)


def describe_waiting(holder: Holder, now_s: float) -> str:
    """For example `14 tasks of function train (1 GPU each) have been waiting for 5 min`."""
    count = max(holder.count, 1)
    each = {name: round(units / count) for name, units in holder.resources.items()}
    if needs := describe_held(each):
        needs = f" ({needs}{'' if count == 1 else ' each'})"
    if holder.since_s is None:
        return f"{name_holder(holder)}{needs} {'is' if count == 1 else 'are'} waiting"
    verb = "has been waiting for" if count == 1 else "have been waiting for up to"
    return f"{name_holder(holder)}{needs} {verb} {age(holder.since_s, now_s)}"


def name_holder(holder: Holder) -> str:
    """For example `detached actor embedder` or `12 tasks of function train`."""
    name, class_name, count = short(holder.name), short(holder.class_name), holder.count
    if holder.kind is HolderKind.DRIVER:
        return "the driver" if count == 1 else counted(count, "driver")
    if holder.kind is HolderKind.TASK:
        return counted(count, "task") + (f" of function {class_name}" if class_name else "")
    if _is_entry_point(holder):
        return "the entry point"
    if is_replica(holder):
        return f"{counted(count, 'replica')} of deployment {name}"
    noun = "actor" if holder.kind is HolderKind.ACTOR else "placement group"
    if holder.internal:
        # These have long, generated names, so the class says more.
        what = noun if count == 1 else counted(count, noun)
        return f"Ray's own {what} {class_name or name}".rstrip()
    noun = f"detached {noun}" if holder.detached else noun
    if count == 1 and (label := name or ("" if class_name else holder.id[:ID_DIGITS])):
        return f"{noun} {label}"
    if name:
        return f"{counted(count, noun)} named {name}"
    return counted(count, noun) + (f" of class {class_name}" if class_name else "")


def is_replica(holder: Holder) -> bool:
    """What a replica creates belongs to its Serve app too, but is no replica."""
    return bool(holder.app) and holder.class_name.startswith("ServeReplica")


def describe_job(job: Job, now_s: float) -> str:
    """For example `job train-7, which ended 3 h ago`."""
    ended = "" if job.end_s is None else f", which ended {age(job.end_s, now_s)} ago"
    return f"job {short(job.name or job.id)}{ended}"


def describe_held(held: Resources, total: Resources | None = None) -> str:
    """For example `10% of the GPU and 2 of 8 CPUs`. Without `total`, `0.1 GPU and 2 CPUs`."""
    amounts = [each for each in size_of(held) if not each[0].startswith(ACCELERATOR_PREFIX)]
    amounts.sort(key=lambda each: (each[0] not in DEVICE_RESOURCES, each[0] != "CPU"))
    parts = [_amount(name, units, (total or {}).get(name, 0)) for name, units in amounts]
    if len(parts) > MAX_RESOURCES:
        parts[MAX_RESOURCES - 1 :] = [counted(len(parts) - MAX_RESOURCES + 1, "other resource")]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def money(amount: float, *, estimated: bool = False) -> str:
    if 0 < amount < 0.005:
        return "less than 0.01"
    return f"{'an estimated ' if estimated else ''}{amount:,.2f}"


def hourly(price: float, *, estimated: bool = False) -> str:
    return f"{money(price, estimated=estimated)} an hour"


def age(since_s: float, now_s: float) -> str:
    if isinstance(now_s, MarkingTime):
        return f"{now_s.mark}(since {since_s:.6f})"
    return elapsed(now_s - since_s)


def time_left(until_s: float, now_s: float) -> str:
    if isinstance(now_s, MarkingTime):
        return f"{now_s.mark}(until {until_s:.6f})"
    return elapsed(until_s - now_s)


def elapsed(seconds: float) -> str:
    """For example `40 s`, `3 h` or `2.5 days`. Ray's clock may be a little ahead of ours."""
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    number, unit = (seconds / 3600, "h") if seconds < 48 * 3600 else (seconds / 86_400, "days")
    return f"{_number(number, 1)} {unit}"


def byte_size(count: float) -> str:
    """For example `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{_number(count / 2**power, 1)} {unit}"
    return counted(round(count), "byte")


def short(name: str) -> str:
    """A user can give a name of any length."""
    return name if len(name) <= MAX_NAME_CHARS else f"{name[: MAX_NAME_CHARS - 3]}..."


def _is_entry_point(holder: Holder) -> bool:
    """Ray runs a submitted job's command in an actor, which holds the entry point's resources."""
    return holder.class_name == "JobSupervisor" and not (holder.name or holder.internal)


def _origin(holder: Holder, now_s: float) -> str:
    # A Serve app is meant to outlive the job that deployed it.
    if holder.app:
        return f", in Serve app {short(holder.app)}"
    if holder.internal:
        return ""
    if holder.job is None:
        return ", from a job that Ray no longer lists"
    link = " of" if holder.kind is HolderKind.DRIVER or _is_entry_point(holder) else ", from"
    return f"{link} {describe_job(holder.job, now_s)}"


def _amount(name: str, units: int, total_units: int) -> str:
    if name in BYTE_RESOURCES:
        return f"{byte_size(units / UNIT)} of {name}"
    number, is_hardware = _number(units / UNIT, 4), name in ("CPU", "GPU", "TPU")
    noun = f"{name}s" if is_hardware and max(units, total_units) > UNIT else short(name)
    if not is_hardware and name not in DEVICE_RESOURCES:
        # A custom resource may be called anything, such as `d`.
        noun = f'"{noun}"'
    if not 0 < units <= total_units:
        return f"{number} {noun}"
    if is_hardware and total_units == UNIT:
        share = f"{_number(100 * units / UNIT, 2)}% of " if units < UNIT else ""
        return f"{share}the {noun}"
    return f"{number} of {_number(total_units / UNIT, 4)} {noun}"


def _number(value: float, digits: int) -> str:
    return f"{value:,.{digits}f}".rstrip("0").rstrip(".")
