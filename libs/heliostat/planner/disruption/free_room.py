"""Tries out whether the work of some nodes fits in the free room of others, by first fit."""

from collections.abc import Iterable, Mapping, Sequence

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle
from heliostat.model.resources import DEVICE_RESOURCES, UNIT, Resources, amount_of
from heliostat.planner.supply.node_fit import fit_on_node

# After this many looks at a node, nothing more is said to fit. It bounds the time taken.
MAX_LOOKS = 300_000


class FreeRoom:
    def __init__(self, rooms: Iterable[tuple[str, Resources, Mapping[str, str]]]) -> None:
        """Each node's id, free resources and labels, in the order in which they get work."""
        self._rooms = list(rooms)
        self._first: dict[Bundle, int] = {}
        """Room only shrinks, so a search for a bundle can skip the nodes that were full before."""
        self._emptied: set[str] = set()
        self._looks = 0
        self.taking: set[str] = set()
        """The nodes that have been given work. None of them can be emptied."""

    def take(self, node_id: str, bundles: Sequence[Bundle]) -> list[str] | None:
        """Move all of a node's work or none of it. Returns where each bundle goes."""
        if node_id in self.taking:
            return None
        trial: dict[int, Resources] = {}
        places = []
        for bundle in bundles:
            if (index := self._find(bundle, node_id, trial)) is None:
                return None
            key, room, _ = self._rooms[index]
            trial[index] = less(trial.get(index, room), bundle)
            places.append(key)
        for index, room in trial.items():
            key, _, labels = self._rooms[index]
            self._rooms[index] = key, room, labels
        self._emptied.add(node_id)
        self.taking.update(places)
        return places

    def _find(self, bundle: Bundle, own: str, trial: Mapping[int, Resources]) -> int | None:
        for index in range(self._first.setdefault(bundle, 0), len(self._rooms)):
            self._looks += 1
            if self._looks > MAX_LOOKS:
                break
            key, room, labels = self._rooms[index]
            if key in self._emptied or not fit_on_node(bundle, room, labels):
                self._first[bundle] += self._first[bundle] == index
            elif key != own and (index not in trial or fit_on_node(bundle, trial[index], labels)):
                return index
        return None


def less(room: Resources, bundle: Bundle) -> Resources:
    """A fraction of a GPU must come from one device, so only the largest rest of one is kept."""
    left = dict(room)
    for name, units in bundle.shape:
        had = amount_of(room, name)
        left[name] = had - units
        if name in DEVICE_RESOURCES and had % UNIT < units < UNIT:
            left[name] = had // UNIT * UNIT - UNIT + max(had % UNIT, UNIT - units)
    return left


def emptiest_first(node: ClusterNode) -> tuple[float, str]:
    return max((units / node.total[name] for name, units in node.used), default=0.0), node.id


def largest_first(bundles: Iterable[Bundle], node: ClusterNode) -> tuple[Bundle, ...]:
    def share(bundle: Bundle) -> float:
        return max((n / (amount_of(node.total, name) or n) for name, n in bundle.shape), default=0)

    return tuple(sorted(bundles, key=lambda each: (-share(each), each)))
