"""What a Ray cluster is waiting for."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from heliostat.model.resources import Shape, describe

GROUP_LABEL_PREFIX = "_PG_"


class LabelRule(NamedTuple):
    """A node's label must be one of `values` or, when negated, none of them."""

    key: str
    values: tuple[str, ...]
    negated: bool = False

    def __str__(self) -> str:
        return f"{self.key} {'not in' if self.negated else 'in'} ({', '.join(self.values)})"


Selector = tuple[LabelRule, ...]
"""Rules that must all hold. With none, every node matches."""


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all((labels.get(rule.key) in rule.values) != rule.negated for rule in selector)


class Bundle(NamedTuple):
    """Resources that must come from one node: a task, an actor or a placement group's bundle."""

    shape: Shape
    selectors: tuple[Selector, ...] = ((),)
    """Alternatives, most preferred first."""

    def __str__(self) -> str:
        if not any(self.selectors):
            return describe(self.shape)
        choices = (" and ".join(map(str, rules)) or "any node" for rules in self.selectors)
        return f"{describe(self.shape)} on {', else '.join(choices)}"


class Request(NamedTuple):
    bundle: Bundle
    copies: int


class Strategy(Enum):
    PACK = 0
    SPREAD = 1
    STRICT_PACK = 2
    STRICT_SPREAD = 3


class Locality(NamedTuple):
    """A strategy that holds between the values of a node label, such as a rack or a zone."""

    label: str
    strategy: Strategy
    selector: Selector = ()


@dataclass(frozen=True, slots=True)
class PlacementGroup:
    """A placement group's unplaced bundles. They are placed all together or not at all."""

    id: str
    strategy: Strategy
    bundles: tuple[Bundle, ...]
    locality: Locality | None = None

    @property
    def marker(self) -> str:
        """The label that Ray puts on each node that holds one of the group's bundles."""
        return GROUP_LABEL_PREFIX + self.id


NO_GROUP = PlacementGroup("", Strategy.PACK, ())
"""Keeps the index of a placement group that is left out of a list."""

DemandKey = Bundle | str
"""What is the same about some demand from round to round: a request's bundle, or a group's id."""


@dataclass(frozen=True, slots=True)
class Demand:
    """Each sequence keeps Ray's order, so that a plan can refer to an entry by its index."""

    requests: tuple[Request, ...] = ()
    gangs: tuple[PlacementGroup, ...] = ()
    floor: tuple[Request, ...] = ()
    """From `request_resources`: a floor on total capacity, not extra load."""

    def bundles(self) -> set[Bundle]:
        """Those of the requests and the placement groups."""
        asked = {bundle for bundle, copies in self.requests if copies}
        return asked.union(*(gang.bundles for gang in self.gangs))

    @property
    def has_work(self) -> bool:
        return any(each.copies for each in self.requests) or any(g.bundles for g in self.gangs)

    def only(self, is_wanted: Callable[[DemandKey], bool]) -> "Demand":
        """The requests and placement groups that pass the test. The others keep their places."""
        return Demand(
            tuple(
                x if x.copies and is_wanted(x.bundle) else Request(x.bundle, 0)
                for x in self.requests
            ),
            tuple(x if x.bundles and is_wanted(x.id) else NO_GROUP for x in self.gangs),
        )

    def pending(self) -> Counter[DemandKey]:
        pending: Counter[DemandKey] = Counter(gang.id for gang in self.gangs if gang.bundles)
        for bundle, copies in self.requests:
            if copies:
                pending[bundle] += copies
        return pending
