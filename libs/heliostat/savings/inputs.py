"""The facts that all advisers share."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from heliostat.model.cluster_view import ClusterNode, ClusterView
from heliostat.model.holders import Holder
from heliostat.model.plan import Plan
from heliostat.model.reason import Reason
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import WriteStatus
from heliostat.planner.disruption.moves import Move
from heliostat.planner.history.history import History
from heliostat.planner.supply.capacity import Capacity
from heliostat.savings.lasting_use import LastingUse
from heliostat.savings.ledger import Ledger

# A state that has not lasted this long is taken to be passing.
LASTING_S = 900.0


@dataclass(frozen=True)
class SavingsInputs:
    view: ClusterView
    plan: Plan
    now_s: float
    lasting_use: LastingUse | None = None
    """None if there is only one snapshot, whose state is then taken to last."""
    left_over: Sequence[Holder] = ()
    holders: Mapping[str, Sequence[Holder]] = field(default_factory=dict)
    """By Ray's node id: all that holds the node. A node is missing if that is not known."""
    ledger: Ledger = field(default_factory=Ledger)
    history: History = field(default_factory=History)
    moves: Mapping[str, Move] = field(default_factory=dict)
    standing: WriteStatus = field(default_factory=WriteStatus)
    ray_version: str = ""
    gcs_address: str = ""

    @property
    def spec(self) -> ClusterSpec:
        return self.view.spec

    @cached_property
    def nodes(self) -> dict[str, ClusterNode]:
        """By instance id, without those that are leaving."""
        return {each.id: each for each in Capacity(self.view, {}, {}, self.now_s)}

    @cached_property
    def busy_workers(self) -> list[ClusterNode]:
        """Without those that the plan removes, and those that consolidation is about to close."""
        leaving = {each.instance_id for each in self.plan.removals}
        due_s = ((key, each.due_s) for key, each in self.moves.items() if each.due_s < math.inf)
        leaving.update(key for key, each in due_s if self.now_s < each + LASTING_S)
        return [
            each
            for key, each in sorted(self.nodes.items())
            if each.node and each.idle_since_s is None and not each.is_head and key not in leaving
        ]

    @cached_property
    def kept(self) -> dict[str, Reason]:
        return {each.instance_id: each.reason for each in self.plan.kept}

    @cached_property
    def idle_for(self) -> dict[tuple[str, str], list[ClusterNode]]:
        """The idle workers, by their type and the code of the reason why they stay."""
        found = defaultdict(list)
        for key, node in self.nodes.items():
            if node.idle_since_s is not None and not node.is_head and key in self.kept:
                found[node.node_type, self.kept[key].code].append(node)
        return dict(found)

    def price(self, node: ClusterNode) -> float:
        return self.view.prices.of(node.node_type, node.total)

    def holders_of(self, node: ClusterNode) -> Sequence[Holder]:
        return self.holders.get(node.node.id, ()) if node.node else ()

    def lasted_s(self, node: ClusterNode) -> float:
        """For how long a node has been idle, or been used as it is now."""
        if node.idle_since_s is not None:
            return self.now_s - node.idle_since_s
        use = self.lasting_use.get(node.node.id) if self.lasting_use and node.node else None
        return self.now_s - use.since_s if use else 0.0

    def has_lasted(self, node: ClusterNode) -> bool:
        return self.lasting_use is None or self.lasted_s(node) >= LASTING_S
