"""The jobs, actors, placement groups and tasks that hold a cluster's nodes.

`holders.proto` describes each field.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from heliostat.model.resources import Resources, Shape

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
