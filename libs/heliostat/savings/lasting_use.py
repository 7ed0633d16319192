"""Remembers since when each busy node has been used as it is now.

Ray says for how long a node has been idle, but not for how long it has been a quarter full. Without
this, the last minutes of every job would look like a month of waste.
"""

from collections.abc import Mapping
from typing import NamedTuple

from heliostat.model.resources import OBJECT_STORE
from heliostat.model.snapshot import Node, NodeList, NodeStatus


class Use(NamedTuple):
    node: Node
    since_s: float


LastingUse = Mapping[str, Use]
"""By Ray's node id."""


def note_use(before: LastingUse, nodes: NodeList, now_s: float) -> LastingUse:
    after = {}
    for node in nodes:
        if node.status is NodeStatus.RUNNING:
            old = before.get(node.id)
            if old is None or old.node is not node:
                is_same = old is not None and _is_same(old.node, node)
                old = Use(node, old.since_s if old and is_same else now_s)
            after[node.id] = old
    return after


def _is_same(old: Node, new: Node) -> bool:
    others = {OBJECT_STORE: 0}
    is_equal = {**old.available, **others} == {**new.available, **others}
    return is_equal and old.holds_only_objects == new.holds_only_objects
