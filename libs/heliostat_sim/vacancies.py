"""Which nodes have room for a bundle, found without looking at those that have not changed."""

from dataclasses import dataclass, field

from heliostat.model.demand import Selector, matches
from heliostat.model.resources import Shape
from heliostat_sim.raylet import Raylet


@dataclass(slots=True)
class Vacancy:
    nodes: dict[Raylet, None] = field(default_factory=dict)
    seen: int = 0
    news: int = 0
    """Rises whenever a node that has room changes, so only then can a failed search succeed."""


class Vacancies:
    def __init__(self) -> None:
        self._serial = 0
        self._changed: dict[Raylet, int] = {}
        """Every node, with the serial of its last change and in that order."""
        self._known: dict[tuple[Shape, Selector], Vacancy] = {}

    def note_change(self, node: Raylet) -> None:
        self._serial += 1
        self._changed.pop(node, None)
        self._changed[node] = self._serial

    def find(self, shape: Shape, selector: Selector) -> Vacancy:
        vacancy = self._known.get((shape, selector))
        if vacancy is None:
            vacancy = self._known[shape, selector] = Vacancy()
        for node, serial in reversed(self._changed.items()):
            if serial <= vacancy.seen:
                break
            if node.takes_work and node.room.fits(shape) and matches(selector, node.labels):
                vacancy.nodes[node] = None
                vacancy.news += 1
            else:
                vacancy.nodes.pop(node, None)
        vacancy.seen = self._serial
        return vacancy
