"""Why something was done, or was not. `docs/reasons.md` describes each code."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple


class Code(StrEnum):
    """Programs match on these, so a released code keeps its name and its meaning."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    # A plan as a whole.
    SCALING = auto()
    WAITING_FOR_NODES = auto()
    DEMAND_UNMET = auto()
    STEADY = auto()
    NO_DATA = auto()

    # Launches, and nodes that are kept for the same cause.
    DEMAND = auto()
    MINIMUM = auto()
    REQUESTED_RESOURCES = auto()
    SPARE = auto()
    REPLACEMENT = auto()
    REQUESTED_BY_CALLER = auto()
    FORECAST = auto()
    HEADROOM = auto()
    CHEAPER_NODE = auto()

    # Removals.
    IDLE_TIMEOUT = auto()
    OVER_MAXIMUM = auto()
    NOT_NEEDED = auto()
    STALLED = auto()
    GANG_DEADLINE = auto()
    NOT_READY = auto()
    EVICTED = auto()
    OUTDATED = auto()
    IN_THE_WAY = auto()
    ACCELERATORS_UNUSED = auto()
    CONSOLIDATED = auto()

    # Nodes that are kept.
    HEAD = auto()
    BUSY = auto()
    BUSY_OVER_MAXIMUM = auto()
    HOLDING_OBJECTS = auto()
    NEEDED_BY_JOB = auto()
    MAY_BE_NEEDED_BY_JOB = auto()
    WAITING_FOR_GANG = auto()
    KEEPS_ITS_PLACE = auto()
    WITHIN_GRACE = auto()
    IDLE_WITHIN_TIMEOUT = auto()
    REPLICA_IN_USE = auto()
    SHRINK_NOT_ALLOWED = auto()
    DRAIN_BUDGET = auto()
    UNMANAGED = auto()

    # Demand that is left waiting.
    NO_TYPE_FITS = auto()
    NO_LABEL_MATCH = auto()
    GANG_TOO_LARGE = auto()
    TYPE_MAXIMUM = auto()
    CLUSTER_MAXIMUM = auto()
    SPENDING_CAP = auto()
    NO_LOCALITY = auto()
    UPSCALING_SPEED = auto()
    LAUNCH_STAGED = auto()
    SHORT_BACKLOG = auto()
    BACKING_OFF = auto()
    NOT_SCHEDULED = auto()
    NODES_FULL = auto()
    READ_ONLY = auto()

    # Notes on a plan.
    ORPHANED = auto()
    UNDERSIZED = auto()
    UNDERUSED = auto()

    # Growing a node in place.
    RESIZING = auto()
    RESIZED = auto()
    CANNOT_RESIZE = auto()

    # Idle termination of the whole cluster.
    CLUSTER_IN_USE = auto()
    CLUSTER_IDLE = auto()
    CLUSTER_SUSPENDED = auto()
    CLUSTER_DELETED = auto()
    IDLE_TERMINATION_HELD = auto()
    IDLE_TERMINATION_FAILED = auto()

    # An instance's changes of state.
    ACCEPTED = auto()
    ALLOCATED = auto()
    ADOPTED = auto()
    JOINED = auto()
    LAUNCH_FAILED = auto()
    LAUNCH_DROPPED = auto()
    NODE_MISSING = auto()
    NODE_DEAD = auto()
    RESTARTING = auto()
    DRAINED_BY_OTHERS = auto()
    DRAIN_FAILED = auto()
    DELETED_BY_OTHERS = auto()
    WITHDRAWN = auto()

    # What Heliostat may do.
    ACTING = auto()
    SCALE_UP_ONLY = auto()
    SHADOW_MODE = auto()
    PAUSED = auto()
    OTHER_WRITER = auto()
    UNCONFIRMED = auto()

    # How Heliostat would have differed from Ray's autoscaler.
    WOULD_LAUNCH_OTHERS = auto()
    WOULD_LAUNCH = auto()
    WOULD_NOT_LAUNCH = auto()
    WOULD_REMOVE = auto()
    WOULD_KEEP = auto()

    # The config and the history.
    CONFIG_LOADED = auto()
    CONFIG_INVALID = auto()
    EVENTS_DROPPED = auto()


class Reason(NamedTuple):
    code: str
    """A `Code`, or a caller's own."""
    message: str


ONLY_OBSERVES = Reason(Code.READ_ONLY, "with no config to act on, Heliostat only observes")


def counted(number: int, noun: str) -> str:
    """For example `1 node` or `1,200 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def type_named(name: str) -> str:
    """Types have names such as `cpu` and `gpu`, which would otherwise read as resources."""
    return f'node type "{name}"'


def types_named(names: Sequence[str]) -> str:
    """For example `node types "a", "b" and "c"`."""
    *others, last = names
    listed = ", ".join(f'"{each}"' for each in others)
    return f'node types {listed} and "{last}"' if others else type_named(last)


def nodes_of(number: int, node_type: str) -> str:
    """For example `3 nodes of type "cpu"`."""
    return f'{counted(number, "node")} of type "{node_type}"'


def for_minimum(node_type: str, min_workers: int) -> Reason:
    message = f"{type_named(node_type)} has a minimum of {counted(min_workers, 'node')}"
    return Reason(Code.MINIMUM, message)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
