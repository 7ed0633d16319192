"""One piece of advice. `savings.proto` describes each field."""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.reason import counted
from heliostat.planner.explain.holders import short

HOURS_PER_MONTH = 730
MAX_EVIDENCE = 5


class Kind(StrEnum):
    """Programs match on these, so a released kind keeps its name and its meaning."""

    LEFT_OVER = auto()
    MAY_NOT_REMOVE = auto()
    ONLY_OBJECTS = auto()
    UNUSED_SPARE = auto()
    UNUSED_MINIMUM = auto()
    FEWER_NODES = auto()
    NODE_SHAPE = auto()
    IDLE_TIMEOUT = auto()


class Step(NamedTuple):
    text: str
    command: str = ""
    config: str = ""


class Money(NamedTuple):
    per_hour: float = 0.0
    estimated: bool = False
    node_types: frozenset[str] = frozenset()
    instance_ids: tuple[str, ...] = ()

    @property
    def per_month(self) -> float:
        return self.per_hour * HOURS_PER_MONTH

    def plus(self, other: "Money") -> "Money":
        return Money(
            self.per_hour + other.per_hour,
            self.estimated or other.estimated,
            self.node_types | other.node_types,
            self.instance_ids + other.instance_ids,
        )


class Saving(NamedTuple):
    kind: Kind
    summary: str
    money: Money
    evidence: tuple[str, ...]
    steps: tuple[Step, ...]
    in_doubt: bool = False
    """What it would end may be in use."""


def nodes_in_words(nodes: Sequence[ClusterNode]) -> str:
    """For example `3 nodes of type "gpu"`."""
    return f"{counted(len(nodes), 'node')} of {types_in_words(x.node_type for x in nodes)}"


def types_in_words(names: Iterable[str]) -> str:
    unique = sorted({f'"{short(name)}"' for name in names})
    return f"type{'s' if unique[1:] else ''} {listed(unique)}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """For example `a, b, c and 7 more`."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def first_few(lines: Iterable[str], count: int) -> tuple[str, ...]:
    """The first of `count` lines of evidence. The others are never worded."""
    shown = tuple(line for _, line in zip(range(MAX_EVIDENCE), lines, strict=False))
    return (*shown, f"and {count - len(shown):,} more") if count > len(shown) else shown
