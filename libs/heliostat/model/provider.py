"""What a provider reports and what it is asked to do.

A provider holds one *group* per node type. A group has a *target*: the number of replicas that
should exist, leaving out those that are being deleted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto


@dataclass(frozen=True, slots=True)
class Capabilities:
    """A provider declares here what it cannot do, and is then never asked to."""

    launch: bool = True
    remove: bool = True
    multi_host: bool = False
    remove_unseen: bool = True
    """It may delete a machine that is up, although no node on it has been seen to end."""
    shrink: bool = False
    """In place of `remove`: it can lower the target of an idle group, and picks what goes."""
    restart: bool = True
    """It may start Ray again on the machines that it lists as `restartable`."""


class Phase(Enum):
    PENDING = auto()
    """It exists, but nothing runs on it yet."""
    UP = auto()
    """Ray is starting or running on it."""
    EXITED = auto()
    """Ray has ended there and will not come back. It is listed until it is removed."""
    DELETING = auto()
    """It is on its way out and no longer counts towards the target."""


class WaitReason(IntEnum):
    """What keeps an instance from being a sound node. The numbers are those of the API."""

    NONE = 0
    """It is making progress, such as pulling an image, or the provider does not say."""
    NOT_CREATED = 1
    UNSCHEDULABLE = 2
    GATED = 3
    PROVISIONING = 4
    IMAGE_PULL = 5
    CANNOT_START = 6
    CRASH_LOOP = 7
    NOT_READY = 8
    NO_CAPACITY = 9
    """As UNSCHEDULABLE, but it is known to be in no queue, and no host is being added."""
    UNDELETABLE = 10
    """It runs, but the provider has no way to delete it. Its detail says how the user can."""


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
    hindrance: WaitReason = WaitReason.NONE
    in_target: bool = True
    """False if its group's target leaves it out, as when it was made for another replica size."""
    revocable: bool = False
    """It is DELETING, but the deletion has not begun and `GroupChange.keep` can take it back."""
    setting_up: bool = False
    """Ray is yet to be started on it, or again. A dead node with its id is from an earlier use."""
    outdated: bool = False
    """It was launched from a config that has since changed."""
    restartable: bool = False
    """The provider would end its whole replica some time after its node has died, unless
    `GroupChange.restart` starts Ray on it again."""
    restarted_after: str = ""
    """The id of the dead node for which it was last restarted."""
    gives_way: str = ""
    """Why it must be cancelled, although it only waits: another group needs what it holds."""


@dataclass(frozen=True, slots=True)
class Observation:
    revision: str
    """The precondition for a change. It differs after every change that took effect."""
    instances: tuple[ObservedInstance, ...] = ()
    targets: Mapping[str, int] = field(default_factory=dict)
    """Replicas by node type. A type that is left out has a target of 0."""
    minimums: Mapping[str, int] = field(default_factory=dict)
    """Replicas by node type that the provider keeps, whatever target it is given."""
    delays: Mapping[str, str] = field(default_factory=dict)
    """By node type: why part of the target has no instances."""
    refused: frozenset[str] = frozenset()
    """Node types whose delay is a refusal, as for a quota, that came after `apply` had returned."""
    needs_apply: frozenset[str] = frozenset()
    """Groups to include in the next change, since the provider has work of its own on them."""
    group_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """As the provider was last told them, for the groups whose requests depend on them."""
    altered: frozenset[str] = frozenset()
    """Groups with a setting of the user's that the provider has changed for a moment."""
    warnings: tuple[str, ...] = ()
    impairment: str = ""
    """Why a change would be accepted and then not carried out."""
    busy: bool = False
    """It takes no change until the one that is under way has ended."""


@dataclass(frozen=True, slots=True)
class GroupChange:
    target: int
    """Absolute, in replicas, once `remove` is gone. Lowering it alone deletes no instance."""
    remove: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Revocable instances that are not to be deleted after all. `target` includes them."""
    release: tuple[str, ...] = ()
    """For `Capabilities.shrink`: this many go, and these count as them until it is known which."""
    unjoined: Mapping[str, Phase] = field(default_factory=dict)
    """Those of `remove` on which Ray may yet start or join, each with its observed phase.

    If a PENDING one has started since, the change is stale. Otherwise Ray never starts on it once
    `apply` has returned, however long the deletion itself then takes."""
    restart: Mapping[str, str] = field(default_factory=dict)
    """Restartable instances on which Ray is to start again, each with the id of its dead node."""
    group_sizes: tuple[int, ...] = ()
    """The placement groups that its waiting launches are for. See `model/group_sizes.py`."""


@dataclass(frozen=True, slots=True)
class Change:
    revision: str
    """The revision of the observation that this was worked out from."""
    groups: Mapping[str, GroupChange]
    """By node type. Groups that are left out stay as they are."""
    is_paused: bool = False
    """The provider is to put back what it has `altered`, and to start nothing of its own."""


@dataclass(frozen=True, slots=True)
class ResizeProgress:
    """The provider's record of growing one instance in place."""

    is_under_way: bool = False
    target: Mapping[str, int] = field(default_factory=dict)
    """The CPU and memory that can be counted on once it is over, or that it has ended with."""
    obstacle: str = ""
    """Why the instance cannot have its type's largest size."""
