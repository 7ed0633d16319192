"""Turns each snapshot into what has changed since the last."""

import re
from collections import defaultdict
from collections.abc import Iterable

from heliostat.model.demand import Bundle, PlacementGroup, Request
from heliostat.model.resources import (
    HEAD_RESOURCE,
    IMPLICIT_PREFIX,
    Resources,
    amount_of,
    belongs_to_group,
    to_shape,
)
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat_sim.recording.records import (
    BundleRecord,
    Counts,
    GangRecord,
    LoadRecord,
    NodeRecord,
    Sample,
)

_RESERVATION = re.compile(r"(.+)_group_([0-9]{1,9})_([0-9a-f]{36})")
_NODE_ID_LABEL = "ray.io/node-id"
# Enough of an id to tell nodes apart across a restart of the recorder.
_ID_LENGTH = 12


class Sampler:
    """One session. It leaves out whatever ties work to one node, which a replay will not have."""

    def __init__(self) -> None:
        self._first = True
        self._bundles: dict[Bundle, int] = {}
        self._joined = 0
        self._nodes: dict[str, tuple[Node, LoadRecord]] = {}
        self._requests: Counts = ()
        self._floor: Counts = ()
        self._gangs: dict[str, PlacementGroup] = {}

    def sample(self, snapshot: Snapshot, time_s: float) -> Sample:
        sample, demand = Sample(round(time_s, 2), self._first), snapshot.demand
        self._first = False
        self._note_nodes(sample, [n for n in snapshot.nodes if n.status is not NodeStatus.DEAD])
        if (requests := self._counts(sample, demand.requests)) != self._requests:
            sample.requests = self._requests = requests
        if (floor := self._counts(sample, demand.floor)) != self._floor:
            sample.floor = self._floor = floor
        gangs = {gang.id: gang for gang in demand.gangs if gang.bundles}
        for gang in gangs.values():
            if self._gangs.get(gang.id) != gang:
                bundles = tuple(self._index(sample, bundle) for bundle in gang.bundles)
                record, near = GangRecord(gang.id, gang.strategy.value, bundles), gang.locality
                record.locality = near and (near.label, near.strategy.value, near.selector)
                sample.gangs.append(record)
        sample.gangs_left = [name for name in self._gangs if name not in gangs]
        self._gangs = gangs
        return sample

    def _note_nodes(self, sample: Sample, nodes: list[Node]) -> None:
        earlier, self._nodes = self._nodes, {}
        for node in nodes:
            before, load = earlier.pop(node.id, (None, LoadRecord(self._joined)))
            if before is None:
                sample.joined.append(NodeRecord(node.id[:_ID_LENGTH], node.node_type, node.is_head))
                self._joined += 1
            if node != before and (current := self._load(sample, node, load.node)) != load:
                sample.loads.append(load := current)
            self._nodes[node.id] = node, load
        sample.left = [load.node for _, load in earlier.values()]

    def _load(self, sample: Sample, node: Node, index: int) -> LoadRecord:
        used = {
            name: amount_of(node.total, name) - node.available.get(name, 0)
            for name in sorted({*node.total, *node.available})
            if _is_portable(name) and not belongs_to_group(name)
        }
        reserved: defaultdict[tuple[str, int], dict[str, int]] = defaultdict(dict)
        for name, units in node.total.items():
            if (found := _RESERVATION.fullmatch(name)) and found[1] in used:
                reserved[found[3], int(found[2])][found[1]] = units
                used[found[1]] -= units
        # A draining node leaves as soon as it is not busy.
        busy = node.status is not NodeStatus.IDLE
        bundles = (
            (*key, self._index(sample, Bundle(to_shape(amounts))))
            for key, amounts in sorted(reserved.items())
        )
        return LoadRecord(index, {k: n for k, n in used.items() if n > 0}, busy, tuple(bundles))

    def _counts(self, sample: Sample, requests: Iterable[Request]) -> Counts:
        counts: defaultdict[int, int] = defaultdict(int)
        for bundle, copies in requests:
            if copies and not any(belongs_to_group(name) for name, _ in bundle.shape):
                counts[self._index(sample, bundle)] += copies
        return tuple(sorted(counts.items()))

    def _index(self, sample: Sample, bundle: Bundle) -> int:
        amounts: Resources = {name: n for name, n in bundle.shape if _is_portable(name)}
        selectors = tuple(
            tuple(rule for rule in selector if rule.key != _NODE_ID_LABEL)
            for selector in bundle.selectors
        )
        portable = Bundle(to_shape(amounts), selectors)
        if portable not in self._bundles:
            self._bundles[portable] = len(self._bundles)
            sample.bundles.append(BundleRecord(dict(amounts), selectors))
        return self._bundles[portable]


def _is_portable(name: str) -> bool:
    if name.startswith("node:"):
        return name == HEAD_RESOURCE or name.startswith(IMPLICIT_PREFIX)
    return name != "object_store_memory"
