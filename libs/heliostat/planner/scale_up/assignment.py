"""Turns counts of items on rows into named requests and gang bundles on named nodes."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from heliostat.model.cluster_view import ClusterNode
from heliostat.planner.demand.items import DemandItems, GroupKind, GroupPart
from heliostat.planner.scale_up.matrices import Matrices
from heliostat.planner.scale_up.placement_groups import Packed


@dataclass(slots=True)
class Assigned:
    """One existing node, or several equal new hosts, and what each is to hold."""

    origin: int
    existing: ClusterNode | None
    copies: int
    requests: list[tuple[int, int]] = field(default_factory=list)
    gang_bundles: list[tuple[int, int]] = field(default_factory=list)


def assign(matrices: Matrices, workload: DemandItems, packed: Packed) -> list[Assigned]:
    claims = _Claims(workload, packed.admitted)
    unused = [iter(origin.nodes) for origin in matrices.origins]
    bins, copies = packed.layout.bins, packed.layout.copies
    assigned = []
    for row in np.flatnonzero((copies > 0) & bins.load.any(axis=1)).tolist():
        origin, left = int(bins.origin[row]), int(copies[row])
        items = np.flatnonzero(bins.load[row])
        load = list(zip(items.tolist(), map(int, bins.load[row, items]), strict=True))
        while left:
            existing = next(unused[origin], None)
            node = Assigned(origin, existing, 1 if existing else claims.repeats(load, left))
            for item, count in load:
                claims.hand_out(item, count, node)
            assigned.append(node)
            left -= node.copies
    claims.spread_gangs()
    return assigned


def unplaced(workload: DemandItems, assigned: list[Assigned]) -> Counter[int]:
    """How many of each request are on no node."""
    left = Counter({index: workload.requests[index].copies for index in workload.request_items})
    for node in assigned:
        for index, count in node.requests:
            left[index] -= count * node.copies
    return +left


class _Claims:
    """Who is next in line for each item: admitted gangs, then requests in Ray's order."""

    def __init__(self, workload: DemandItems, admitted: list[int]) -> None:
        self._items = workload.items
        self._gangs: defaultdict[int, deque[tuple[int, GroupPart]]] = defaultdict(deque)
        self._requests: defaultdict[int, deque[list[int]]] = defaultdict(deque)
        self._spread_kinds: list[tuple[GroupKind, int]] = []
        self._spread_nodes: defaultdict[int, list[Assigned]] = defaultdict(list)
        for kind, count in zip(workload.kinds, admitted, strict=True):
            if kind.spread >= 0:
                self._spread_kinds.append((kind, count))
                continue
            for gang in kind.gangs[:count]:
                for part in kind.parts:
                    self._gangs[part.item].append((gang, part))
        for index, item in workload.request_items.items():
            self._requests[item].append([index, workload.requests[index].copies])

    def repeats(self, load: list[tuple[int, int]], limit: int) -> int:
        """How many nodes in a row would get the very same requests."""
        for item, count in load:
            if self._gangs[item] or not self._requests[item]:
                return 1
            limit = min(limit, self._requests[item][0][1] // count)
        return max(limit, 1)

    def hand_out(self, item: int, count: int, node: Assigned) -> None:
        if self._items[item].spread >= 0:
            self._spread_nodes[item] += [node] * count
            return
        gangs, requests = self._gangs[item], self._requests[item]
        while count and gangs:
            gang, part = gangs.popleft()
            node.gang_bundles += [(gang, bundle) for bundle in part.bundles]
            count -= 1
        while count:
            claim = requests[0]
            taken = min(count, claim[1])
            node.requests.append((claim[0], taken))
            claim[1] -= taken * node.copies
            count -= taken
            if not claim[1]:
                requests.popleft()

    def spread_gangs(self) -> None:
        for kind, count in self._spread_kinds:
            nodes = {item: iter(self._spread_nodes[item]) for item in kind.needs}
            slots = [[next(nodes[part.item]) for _ in range(count)] for part in kind.parts]
            for slot, gang, node in _keep_apart(slots):
                node.gang_bundles.append((kind.gangs[gang], kind.parts[slot].bundles[0]))


def _keep_apart(slots: list[list[Assigned]]) -> Iterator[tuple[int, int, Assigned]]:
    """Share each slot's places out among the gangs so that no gang meets a node twice.

    This is the edge colouring of a bipartite graph. It always exists, because no node holds more
    bundles of the kind than there are gangs.
    """
    node_of: list[dict[int, Assigned]] = [{} for _ in slots]
    slot_of: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for slot, nodes in enumerate(slots):
        for gang, node in enumerate(nodes):
            if gang in slot_of[id(node)]:
                # Swap this gang with one that the node lacks, along the chain that joins the two.
                other = next(each for each in range(len(nodes)) if each not in slot_of[id(node)])
                at, chain = node, []
                while (link := slot_of[id(at)].get(gang)) is not None:
                    chain.append(link)
                    at = node_of[link][other]
                for link in chain:
                    del slot_of[id(node_of[link][gang])][gang]
                    del slot_of[id(node_of[link][other])][other]
                for link in chain:
                    row = node_of[link]
                    row[gang], row[other] = row[other], row[gang]
                    slot_of[id(row[gang])][gang] = slot_of[id(row[other])][other] = link
            node_of[slot][gang] = node
            slot_of[id(node)][gang] = slot
    for slot, row in enumerate(node_of):
        for gang, node in row.items():
            yield slot, gang, node
