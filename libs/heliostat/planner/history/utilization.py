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
from heliostat.model.resources import Resources, Shape
from heliostat.planner.supply.node_fit import MANY, fit_by_size


class UsualWork(NamedTuple):
    """Of one node type."""

    bundles: tuple[Bundle, ...] = ()
    """The work that it is launched for."""
    cheaper_sizes: tuple[Resources, ...] = ()
    """Those of the far cheaper types that could stand in for it."""


class Utilization(NamedTuple):
    """Each is in nodes."""

    in_use: float = 0.0
    needed: float = 0.0
    """What is in use, and the free room that is too small for the type's usual work."""
    oversized: float = 0.0
    """The same, on nodes whose work a far cheaper node could run. It is not in `needed`."""


_Part = list[tuple[str, Utilization]]


@dataclass(frozen=True, slots=True)
class Measurement:
    by_type: Mapping[str, Utilization] = field(default_factory=dict)
    usual_work: Mapping[str, UsualWork] = field(default_factory=dict)
    parts: Mapping[Shape, tuple[object, _Part]] = field(default_factory=dict)
    """For each group of `ClusterView.by_room`, so that only changed ones are measured again."""


def measure(
    last: Measurement, view: ClusterView, usual_work: Mapping[str, UsualWork]
) -> Measurement:
    known = last.parts if usual_work == last.usual_work else {}
    parts = {}
    for room, nodes in view.by_room.groups.items():
        old = known.get(room)
        parts[room] = old if old and old[0] is nodes else (nodes, _part(nodes.values(), usual_work))
    by_type: dict[str, list[Utilization]] = {}
    for _, part in parts.values():
        for name, each in part:
            by_type.setdefault(name, []).append(each)
    sums = {name: Utilization(*map(sum, zip(*x, strict=True))) for name, x in by_type.items()}
    return Measurement(sums, usual_work, parts)


def _part(nodes: Collection[ClusterNode], usual_work: Mapping[str, UsualWork]) -> _Part:
    samples, part = {each.node_type: each for each in nodes}, []
    for name, count in Counter([each.node_type for each in nodes]).items():
        node, (bundles, cheaper) = samples[name], usual_work.get(name, UsualWork())
        used = node.used
        in_use = max((units / node.total[resource] for resource, units in used), default=0.0)
        fits = (
            (fit_by_size(x.shape, node.free), fit_by_size(x.shape, node.total)) for x in bundles
        )
        taken = max((1 - free / most for free, most in fits if 0 < most < MANY), default=1.0)
        is_oversized = any(fit_by_size(used, each) for each in cheaper)
        shares = in_use, taken * (not is_oversized), taken * is_oversized
        part.append((name, Utilization(*(count * each for each in shares))))
    return part
