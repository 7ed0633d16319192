"""What earlier rounds have taught. A plan made from files has none of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from heliostat.model.resources import Resources
from heliostat.planner.demand.items import Avoided


@dataclass(frozen=True, slots=True)
class Hindsight:
    free: Mapping[str, Resources] = field(default_factory=dict)
    """By node id: the room to count on, where that is more than the node reports."""
    doubts: Avoided = field(default_factory=dict)
    overdue: Mapping[str, int] = field(default_factory=dict)
    """By node type: how many replicas on their way have been unneeded for the whole grace."""
    released: frozenset[str] = frozenset()
    """Idle members that were held for a placement group whose deadline has passed."""
