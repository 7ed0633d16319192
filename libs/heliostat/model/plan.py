"""What the planner decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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


class KeptTotal(NamedTuple):
    code: str
    hosts: int
    price_per_hour: float


class DemandKind(Enum):
    REQUEST = 1
    GANG = 2
    FLOOR = 3
    SPARE = 4
    REPLACEMENT = 5


class Unmet(NamedTuple):
    kind: DemandKind
    position: int
    """Its index in the snapshot's list of that kind, or in the policy's `spare`. Otherwise 0."""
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


class PartialGroup(NamedTuple):
    """A placement group for which idle nodes are held, while others have yet to come."""

    gang_id: str
    idle_ids: frozenset[str]
    ready: int
    needed: int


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
    notes: tuple[Reason, ...] = ()
    """What an operator should know, beyond the decisions."""
    kept_totals: tuple[KeptTotal, ...] = ()
    partial_gangs: tuple[PartialGroup, ...] = ()
    unneeded: Mapping[str, int] = field(default_factory=dict)
    """By node type: the replicas on their way that nothing needs, and that could be cancelled."""
    due_s: float | None = None
    """When the plan would change with no change of input, because a timeout runs out."""
