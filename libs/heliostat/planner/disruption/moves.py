"""What consolidation remembers from one round to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from heliostat.model.demand import Bundle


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


@dataclass(frozen=True, slots=True)
class Consolidation:
    moves: Mapping[str, Move] = field(default_factory=dict)
    """By the instance that is to go."""
    search_s: float = 0.0
    """When to look for moves again."""
