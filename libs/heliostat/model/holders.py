"""The jobs, actors, placement groups and tasks that hold a cluster's nodes.

`holders.proto` describes each field.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from heliostat.model.resources import Resources, Shape, total

# What was called or used within this time is in use, so that a nightly job counts.
CALLED_LATELY_S = 25 * 3600.0
# The most nodes that one call can ask about.
MAX_HOLDER_NODES = 10_000
# The longest key of a Kubernetes label.
MAX_TEAM_KEY_CHARS = 317


class Job(NamedTuple):
    id: str
    name: str
    start_s: float | None = None
    end_s: float | None = None


class HolderKind(Enum):
    ACTOR = 1
    PLACEMENT_GROUP = 2
    TASK = 3
    DRIVER = 4


@dataclass(frozen=True, slots=True)
class Holder:
    kind: HolderKind
    node_id: str
    """Empty while it waits."""
    job: Job | None = None
    app: str = ""
    name: str = ""
    class_name: str = ""
    ray_namespace: str = ""
    id: str = ""
    count: int = 1
    resources: Resources = field(default_factory=dict)
    """Of all `count` together."""
    placement_group_id: str = ""
    detached: bool = False
    left_over: bool = False
    since_s: float | None = None
    last_call_s: float | None = None
    internal: bool = False
    last_call_doubt: str = ""
    queued: bool = False


class HolderList(NamedTuple):
    holders: tuple[Holder, ...] = ()
    omitted: int = 0
    jobs: tuple[Job, ...] = ()
    read_s: float | None = None
    warnings: tuple[str, ...] = ()


class Owner(NamedTuple):
    job: str = ""
    team: str = ""
    app: str = ""


class OwnerUsage(NamedTuple):
    """What one owner holds on one node."""

    owner: Owner
    reserved: Shape = ()
    """By actors and placement groups."""
    tasks: Shape = ()
    parent_task_cpus: int = 0
    """The part of the CPUs in `tasks` that may have been given back in `ray.get`."""


UsageByNode = Mapping[str, tuple[OwnerUsage, ...]]
"""By Ray's node id."""


def groups_among(holders: Iterable[Holder]) -> set[tuple[str, str]]:
    """The node id and the id of each placement group."""
    return {(x.node_id, x.id) for x in holders if x.kind is HolderKind.PLACEMENT_GROUP and x.id}


def is_inside(holder: Holder, groups: set[tuple[str, str]]) -> bool:
    is_group = holder.kind is HolderKind.PLACEMENT_GROUP
    return not is_group and (holder.node_id, holder.placement_group_id) in groups


def outermost(holders: Sequence[Holder]) -> list[Holder]:
    """Without what runs in one of these placement groups, which holds its resources."""
    groups = groups_among(holders)
    return [each for each in holders if not is_inside(each, groups)]


def only_left_overs_hold(used: Shape, holders: Sequence[Holder]) -> bool:
    """`used` is a node's own count of what is in use, and `holders` are all that it has."""
    if not holders or not all(each.left_over for each in holders):
        return False
    outer = outermost(holders)
    held = total(each.resources for each in outer)
    # A task that Ray's record lacks still shows in the node's resources. Amounts are rounded.
    return all(units <= held.get(name, 0) + len(outer) for name, units in used)


def counted_from_s(holder: Holder) -> float | None:
    """When its cost so far begins."""
    end_s = holder.job.end_s if holder.job and holder.left_over else None
    # An actor that was restarted on this node after its job ended has not held it for that long.
    return max((each for each in (end_s, holder.since_s) if each is not None), default=None)
