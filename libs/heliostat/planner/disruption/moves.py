"""What consolidation remembers from one round to the next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from heliostat.model.demand import Bundle
from heliostat.model.resources import Shape

SHORTEST_WAIT_S = 60.0
# Ray shows no change on a node whose tasks follow each other without a pause. A node on which no
# task is seen to start is replaced only after this long, and only by one that is as large.
WAIT_FOR_TASKS_S = 1800.0


class Move(NamedTuple):
    """A way to do without one busy node."""

    since_s: float
    """Since when every search has found one for this node."""
    wait_s: float
    """For how long that must last. By then, not moving has cost more than a move does."""
    saving: float
    """For each hour."""
    replicas: tuple[Bundle, ...]
    """The node's Serve replicas. With none, it runs tasks."""
    node_type: str = ""
    hosts: int = 0
    """The new nodes that it takes. With none, the replicas fit on nodes that are there."""
    used: Shape = ()
    """What its tasks had in use."""
    gets_tasks: bool = False
    """More tasks have started on it since `since_s`."""
    is_smaller: bool = False

    @property
    def due_s(self) -> float:
        if self.replicas or self.gets_tasks:
            return self.since_s + max(self.wait_s, SHORTEST_WAIT_S)
        return math.inf if self.is_smaller else self.since_s + max(self.wait_s, WAIT_FOR_TASKS_S)

    def following(self, earlier: "Move") -> "Move":
        before = dict(earlier.used)
        has_grown = any(units > before.get(name, 0) for name, units in self.used)
        return self._replace(since_s=earlier.since_s, gets_tasks=earlier.gets_tasks or has_grown)


@dataclass(frozen=True, slots=True)
class Consolidation:
    moves: Mapping[str, Move] = field(default_factory=dict)
    """By the instance that is to go."""
    search_s: float = 0.0
    """When to look for moves again."""
