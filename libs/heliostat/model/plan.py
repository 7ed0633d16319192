"""What the planner decides."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from heliostat.model.reason import Reason


class Launch(NamedTuple):
    node_type: str
    hosts: int
    reason: Reason


class Verdict(NamedTuple):
    """Why one instance goes or stays."""

    instance_id: str
    node_type: str
    reason: Reason


class DemandKind(Enum):
    REQUEST = 1
    GANG = 2
    FLOOR = 3


class Unmet(NamedTuple):
    kind: DemandKind
    position: int
    """Its index in the snapshot's list of that kind."""
    copies: int
    description: str
    reason: Reason
    infeasible: bool
    """It can never be placed under this config. Ray may fail such work."""


class Placement(NamedTuple):
    """Proof that demand fits: what one node, or each of several equal new ones, would hold."""

    instance_id: str | None
    """None for new nodes."""
    node_type: str
    copies: int
    requests: tuple[tuple[int, int], ...]
    """Pairs of a request's index and a count."""
    gang_bundles: tuple[tuple[int, int], ...]
    """Pairs of a gang's index and the index of its bundle."""


@dataclass(frozen=True, slots=True)
class Plan:
    summary: Reason
    launches: tuple[Launch, ...] = ()
    removals: tuple[Verdict, ...] = ()
    kept: tuple[Verdict, ...] = ()
    unmet: tuple[Unmet, ...] = ()
    placements: tuple[Placement, ...] = ()
    price_per_hour: float = 0.0
    prices_estimated: bool = False
    due_s: float | None = None
    """When the plan would change with no change of input, because a timeout runs out."""
