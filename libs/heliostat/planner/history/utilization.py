"""How many nodes of each type the running work needs, which can be fewer than are busy.

Ray spreads small tasks over all nodes, and gives them to large nodes that happen to be there.
Neither is a reason to keep such nodes.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode, ClusterView
from heliostat.model.demand import Bundle
from heliostat.model.resources import Resources, Shape, size_of
from heliostat.planner.supply.node_fit import MANY, fit_by_size

Yardstick = tuple[tuple[Bundle, ...], tuple[Resources, ...]]
"""For a node type: the work that it is launched for, and the sizes of far cheaper substitutes."""


class Utilization(NamedTuple):
    """Each is in nodes."""

    in_use: float = 0.0
    needed: float = 0.0
    """What is in use, and the free room that is too small for the type's usual work."""
    misused: float = 0.0
    """The same, on nodes whose work a far cheaper node could run. It is not in `needed`."""


_Part = list[tuple[str, Utilization]]


@dataclass(frozen=True, slots=True)
class Measurement:
    by_type: Mapping[str, Utilization] = field(default_factory=dict)
    yardsticks: Mapping[str, Yardstick] = field(default_factory=dict)
    parts: Mapping[Shape, tuple[object, _Part]] = field(default_factory=dict)
    """For each group of `ClusterView.by_room`, so that only changed ones are measured again."""


def measure(
    last: Measurement, view: ClusterView, yardsticks: Mapping[str, Yardstick]
) -> Measurement:
    known = last.parts if yardsticks == last.yardsticks else {}
    parts = {}
    for room, nodes in view.by_room.groups.items():
        old = known.get(room)
        parts[room] = old if old and old[0] is nodes else (nodes, _part(nodes.values(), yardsticks))
    by_type: dict[str, list[Utilization]] = {}
    for _, part in parts.values():
        for name, each in part:
            by_type.setdefault(name, []).append(each)
    sums = {name: Utilization(*map(sum, zip(*x, strict=True))) for name, x in by_type.items()}
    return Measurement(sums, yardsticks, parts)


def used_on(node: ClusterNode) -> Shape:
    return size_of({name: max(n - node.free.get(name, 0), 0) for name, n in node.total.items()})


def _part(nodes: Collection[ClusterNode], yardsticks: Mapping[str, Yardstick]) -> _Part:
    samples, part = {each.node_type: each for each in nodes}, []
    for name, count in Counter([each.node_type for each in nodes]).items():
        node, (bundles, cheaper) = samples[name], yardsticks.get(name, ((), ()))
        used = used_on(node)
        in_use = max((units / node.total[resource] for resource, units in used), default=0.0)
        fits = (
            (fit_by_size(x.shape, node.free), fit_by_size(x.shape, node.total)) for x in bundles
        )
        taken = max((1 - free / most for free, most in fits if 0 < most < MANY), default=1.0)
        is_misused = any(fit_by_size(used, each) for each in cheaper)
        shares = in_use, taken * (not is_misused), taken * is_misused
        part.append((name, Utilization(*(count * each for each in shares))))
    return part
