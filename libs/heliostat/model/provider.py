"""What a provider reports and what it is asked to do.

A provider holds one *group* per node type. A group has a *target*: the number of replicas that
should exist, leaving out those that are being deleted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


@dataclass(frozen=True, slots=True)
class Capabilities:
    """A provider declares here what it cannot do, and is then never asked to."""

    launch: bool = True
    remove: bool = True
    multi_host: bool = False


class Phase(Enum):
    PENDING = auto()
    """It exists, but nothing runs on it yet."""
    UP = auto()
    """Ray is starting or running on it."""
    EXITED = auto()
    """Ray has ended there and will not come back. It is listed until it is removed."""
    DELETING = auto()
    """It is on its way out and no longer counts towards the target."""


@dataclass(frozen=True, slots=True)
class ObservedInstance:
    id: str
    """The same text that its Ray node gets as `RAY_CLOUD_INSTANCE_ID`."""
    node_type: str
    phase: Phase
    create_time_s: float
    replica_id: str = ""
    """Shared by the hosts of a multi-host replica, otherwise empty."""
    ip: str = ""
    detail: str = ""
    """The provider's own words on why it waits or why it exited."""
    is_head: bool = False


@dataclass(frozen=True, slots=True)
class Observation:
    revision: str
    """The precondition for a change. It differs after every change that took effect."""
    instances: tuple[ObservedInstance, ...] = ()
    targets: Mapping[str, int] = field(default_factory=dict)
    """Replicas by node type. A type that is left out has a target of 0."""


@dataclass(frozen=True, slots=True)
class GroupChange:
    target: int
    """Absolute, in replicas, once `remove` is gone. Lowering it alone deletes no instance."""
    remove: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Change:
    revision: str
    """The revision of the observation that this was worked out from."""
    groups: Mapping[str, GroupChange]
    """By node type. Groups that are left out stay as they are."""
