"""Where Ray would put work. It knows nothing of any autoscaler's plan.

The package's docstring lists what is simplified.
"""

from collections.abc import Callable, Iterable
from random import Random

from heliostat.model.demand import Bundle, Strategy, matches
from heliostat.model.resources import BYTE_RESOURCES, Shape, amount_of, to_shape, total
from heliostat_sim.ray.fit_index import FitIndex, NodesThatFit
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.ray.node_resources import NodeResources
from heliostat_sim.ray.raylet import Raylet

TOP_K_FRACTION = 0.2

Layout = dict[int, Raylet]
"""A node for each bundle's index, in the order in which their room is to be taken."""


def choose_node(
    work: Work, vacancy: NodesThatFit, head: Raylet | None, alive: int, random: Random
) -> Raylet:
    """Ray's default policy, for a driver on the head: one of the least used fifth of the nodes."""
    shape, ranked = work.bundles[0].shape, vacancy.ranked
    if work.kind is not JobKind.TASK and not shape:
        return random.choice(ranked)[2]
    avoids_gpus = bool(vacancy.ranked_without_gpu) and "GPU" not in dict(shape)
    if avoids_gpus:
        ranked = vacancy.ranked_without_gpu
    if head in vacancy.nodes and head.score <= ranked[0][0] and not (avoids_gpus and head.has_gpu):
        return head
    return ranked[random.randrange(min(max(int(alive * TOP_K_FRACTION), 1), len(ranked)))][2]


def next_in_turn(vacancy: NodesThatFit, last_id: str) -> Raylet:
    """Ray's SPREAD policy, which Serve uses. Unlike the default, it does not spare GPU nodes."""
    return min(vacancy.nodes, key=lambda node: (node.id <= last_id, node.id))


def lay_out(vacancies: FitIndex, work: Work, placed: Layout) -> Layout | None:
    """Nodes for all of a group's bundles that are not in `placed`, or None."""
    wanted = sorted(
        (index for index in range(len(work.bundles)) if index not in placed),
        key=lambda index: _scarcity(work.bundles[index].shape),
        reverse=True,
    )
    locality = work.locality
    if locality is None or locality.strategy in (Strategy.PACK, Strategy.SPREAD):
        return _Trial(vacancies, work, placed, lambda node: True).run(wanted)
    label, selector = locality.label, locality.selector

    def within(value: str | None) -> Callable[[Raylet], bool]:
        return lambda node: (
            label in node.labels
            and value in (None, node.labels[label])
            and matches(selector, node.labels)
        )

    if locality.strategy is Strategy.STRICT_SPREAD:
        return _Trial(vacancies, work, placed, within(None), label).run(wanted)
    nodes = placed.values() or vacancies.for_bundle(work.bundles[wanted[0]]).nodes
    for value in sorted({node.labels[label] for node in nodes if label in node.labels}):
        if layout := _Trial(vacancies, work, placed, within(value)).run(wanted):
            return layout
    return None


def _scarcity(shape: Shape) -> tuple[object, ...]:
    amounts = dict(shape)
    custom = [each for each in shape if each[0] not in ("CPU", "GPU", *BYTE_RESOURCES)]
    return amounts.get("GPU", 0), custom, amounts.get("memory", 0), amounts.get("CPU", 0)


class _Trial:
    """One greedy attempt, on copies of the nodes' room. Like Ray's, it never backtracks."""

    def __init__(
        self,
        vacancies: FitIndex,
        work: Work,
        placed: Layout,
        allowed: Callable[[Raylet], bool],
        apart_by: str | None = None,
    ) -> None:
        self._vacancies = vacancies
        self._work = work
        self._allowed = allowed
        self._apart_by = apart_by
        self._rooms = {node: node.room.copy() for node in placed.values()}
        """Of the nodes that the group uses so far."""
        self._ranked: dict[Bundle, list[Raylet]] = {}
        self._layout: Layout = {}

    def run(self, wanted: list[int]) -> Layout | None:
        strategy, bundles = self._work.strategy, self._work.bundles
        if strategy is Strategy.STRICT_PACK:
            return self._on_one_node(wanted)
        for index in wanted:
            if index in self._layout:
                continue
            node = self._unused_node(bundles[index])
            if node is None and strategy is not Strategy.STRICT_SPREAD and not self._apart_by:
                used = [each for each in self._rooms if self._fits(bundles[index], each)]
                node = next(reversed(self._by_score(bundles[index].shape, used)), None)
            if node is None:
                return None
            packs = strategy is Strategy.PACK and not self._apart_by
            for other in wanted if packs else [index]:
                if other not in self._layout and self._fits(bundles[other], node):
                    self._put(other, node)
        return self._layout

    def _on_one_node(self, wanted: list[int]) -> Layout | None:
        bundles = self._work.bundles
        whole = to_shape(total(dict(bundle.shape) for bundle in bundles))
        nodes = filter(self._allowed, self._vacancies.for_bundle(bundles[wanted[0]]).nodes)
        for node in reversed(self._by_score(whole, nodes)):
            self._rooms, self._layout = {}, {}
            for index in wanted:
                if not self._fits(bundles[index], node):
                    break
                self._put(index, node)
            else:
                return self._layout
        return None

    def _unused_node(self, bundle: Bundle) -> Raylet | None:
        if bundle not in self._ranked:
            nodes = filter(self._allowed, self._vacancies.for_bundle(bundle).nodes)
            self._ranked[bundle] = self._by_score(bundle.shape, nodes)
        ranked, label = self._ranked[bundle], self._apart_by
        taken = {node.labels.get(label) for node in self._rooms} if label else ()
        while ranked:
            node = ranked.pop()
            if node not in self._rooms and not (label and node.labels[label] in taken):
                return node
        return None

    def _by_score(self, shape: Shape, nodes: Iterable[Raylet]) -> list[Raylet]:
        """Best last: the node that would keep the greatest share of what it has free."""

        def score(node: Raylet) -> tuple[float, str]:
            free = self._room(node).free
            return -sum(units / (amount_of(free, name) or 1) for name, units in shape), node.id

        return sorted(nodes, key=score)

    def _room(self, node: Raylet) -> NodeResources:
        return self._rooms.get(node, node.room)

    def _fits(self, bundle: Bundle, node: Raylet) -> bool:
        return (
            node.takes_work
            and self._room(node).fits(bundle.shape)
            and any(matches(selector, node.labels) for selector in bundle.selectors)
        )

    def _put(self, index: int, node: Raylet) -> None:
        if node not in self._rooms:
            self._rooms[node] = node.room.copy()
        self._rooms[node].take(self._work.bundles[index].shape)
        self._layout[index] = node
