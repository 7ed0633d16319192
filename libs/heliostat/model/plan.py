"""What the planner decides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from heliostat.model.fleet import Drain
from heliostat.model.reason import Reason

T = TypeVar("T")


class Lazy(Sequence[T]):
    """A list that is worked out when it is first read."""

    def __init__(self, work_out: Callable[[], Iterable[T]]) -> None:
        self._work_out = work_out

    @cached_property
    def _items(self) -> tuple[T, ...]:
        return tuple(self._work_out())

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == tuple(other)


class Launch(NamedTuple):
    node_type: str
    hosts: int
    reason: Reason


class Removal(NamedTuple):
    instance_id: str
    node_type: str
    reason: Reason
    drain: Drain = Drain.IDLE


class Resize(NamedTuple):
    """A running instance is to grow in place, to the largest size that its type allows."""

    instance_id: str
    node_type: str
    reason: Reason


class Kept(NamedTuple):
    """Why one instance stays."""

    instance_id: str
    node_type: str
    reason: Reason
    until_s: float | None = None
    """For a node within its idle timeout: when that ends."""


def none_kept(instance_ids: Iterable[str]) -> Iterable[Kept]:
    return ()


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


@dataclass(frozen=True, slots=True)
class Plan:
    summary: Reason
    launches: tuple[Launch, ...] = ()
    removals: tuple[Removal, ...] = ()
    kept: Sequence[Kept] = ()
    """It has an entry for every node, so the planner works it out only when someone reads it."""
    unmet: tuple[Unmet, ...] = ()
    placements: tuple[Placement, ...] = ()
    price_per_hour: float = 0.0
    prices_estimated: bool = False
    notes: tuple[Reason, ...] = ()
    """What an operator should know, beyond the decisions."""
    kept_totals: Sequence[KeptTotal] = ()
    kept_in_brief: Sequence[Kept] = ()
    """Only the machines of `ClusterView.machines`, where one stands for all equal busy ones."""
    kept_among: Callable[[Iterable[str]], Iterable[Kept]] = field(
        default=none_kept, compare=False, repr=False
    )
    """The entries of `kept` for some instance ids, without the cost of all the others."""
    needs_actor_list: bool = False
    """The next plan might drain a node, if its snapshot had `nodes_with_actors`."""
    needs_newer_actor_list: bool = False
    """That list is too old to show that no job needs a node that is due to go."""
    due_s: float | None = None
    """When the plan would change with no change of input, because a timeout runs out."""
    resizes: tuple[Resize, ...] = ()
    group_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For the node types whose launches need new marks. See `model/group_sizes.py`."""
