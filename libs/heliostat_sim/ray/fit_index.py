"""Which nodes have room for a bundle, found without looking at those that have not changed."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field

from heliostat.model.demand import Bundle, Selector, matches
from heliostat.model.resources import Shape
from heliostat_sim.ray.raylet import Raylet

Ranked = tuple[float, str, Raylet]


@dataclass(slots=True)
class NodesThatFit:
    nodes: dict[Raylet, Ranked] = field(default_factory=dict)
    ranked: list[Ranked] = field(default_factory=list)
    """The same nodes, as Ray's default scheduling prefers them."""
    ranked_without_gpu: list[Ranked] = field(default_factory=list)
    seen: int = 0
    news: int = 0
    """Rises whenever a node that has room changes, so only then can a failed search succeed."""

    def update(self, node: Raylet, has_room: bool) -> None:
        rankings = [self.ranked] if node.has_gpu else [self.ranked, self.ranked_without_gpu]
        if (before := self.nodes.pop(node, None)) is not None:
            for ranking in rankings:
                del ranking[bisect_left(ranking, before)]
        if has_room:
            self.nodes[node] = entry = node.score, node.id, node
            self.news += 1
            for ranking in rankings:
                insort(ranking, entry)


class FitIndex:
    def __init__(self) -> None:
        self._serial = 0
        self._changed: dict[Raylet, int] = {}
        """Every node, with the serial of its last change and in that order."""
        self._known: dict[tuple[Shape, Selector], NodesThatFit] = {}

    def note_change(self, node: Raylet) -> None:
        self._serial += 1
        self._changed.pop(node, None)
        self._changed[node] = self._serial

    def for_bundle(self, bundle: Bundle) -> NodesThatFit:
        """Under the first of its selectors for which any node has room."""
        for selector in bundle.selectors or ((),):
            if (vacancy := self.find(bundle.shape, selector)).nodes:
                break
        return vacancy

    def find(self, shape: Shape, selector: Selector) -> NodesThatFit:
        vacancy = self._known.get((shape, selector))
        if vacancy is None:
            vacancy = self._known[shape, selector] = NodesThatFit()
        for node, serial in reversed(self._changed.items()):
            if serial <= vacancy.seen:
                break
            fits = node.takes_work and node.room.fits(shape) and matches(selector, node.labels)
            if fits or node in vacancy.nodes:
                vacancy.update(node, fits)
        vacancy.seen = self._serial
        return vacancy
