"""Counts the workers of each node type, as a plan adds and removes them.

These count towards the maximums:

- Nodes that are live or on their way, also behind a scheduling gate, and LOST machines.
- A stalled launch, only if it cannot be withdrawn.
- A node that is draining with work on it, or that the provider fails to delete. One that is drained
  when idle, or was closed only lately, does not count, but a launch in its place waits until it is
  dead.
- A node that the provider does not list, if its type is in the config.
- A node whose type has left the config: only towards the cluster's maximum, and on KubeRay not even
  towards that.
"""

import math
from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.prices import Prices
from heliostat.model.spec import ClusterSpec


class Headcount:
    def __init__(self, spec: ClusterSpec, prices: Prices) -> None:
        self.workers: Counter[str] = Counter()
        """Those that count towards the maximums."""
        self.unmanaged: Counter[str] = Counter()
        """Nodes of a configured type that the provider does not have. They count towards the
        limits on launches, but nothing is removed to make up for them."""
        self.serving: Counter[str] = Counter()
        """The workers that count towards a minimum."""
        self.running: Counter[str] = Counter()
        self.coming: Counter[str] = Counter()
        self._billed: Counter[float] = Counter()
        self._spec, self._prices = spec, prices

    def add(self, nodes: Iterable[ClusterNode], times: int = 1) -> None:
        """With `times` of -1 they are taken out."""
        for node in nodes:
            name = node.node_type
            if node.is_worker:
                self.workers[name] += times * self._spec.counts_towards_limits(name)
                self.serving[name] += times * node.is_serving
                if node.takes_work:
                    (self.coming if node.on_the_way else self.running)[name] += times
                self._billed[self._prices.of(name, node.total)] += times
            elif not node.is_head and name in self._spec.node_types:
                self.unmanaged[name] += times

    def waive(self, nodes: Iterable[ClusterNode]) -> None:
        """Go on counting these workers, but not their price."""
        self._billed.subtract(self._prices.of(node.node_type, node.total) for node in nodes)

    def surcharge(self, price: float) -> None:
        """Count what a worker costs more once it has grown in place."""
        self._billed[price] += 1

    def without(self, nodes: Iterable[ClusterNode]) -> "Headcount":
        twin = copy(self)
        vars(twin).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, Counter)})
        twin.add(nodes, -1)
        return twin

    def without_spending_limit(self) -> "Headcount":
        twin = self.without(())
        twin._spec = replace(self._spec, policy=replace(self._spec.policy, max_price_per_hour=None))
        return twin

    def of(self, node_type: str) -> int:
        """The hosts that count towards the type's maximum."""
        return self.workers[node_type] + self.unmanaged[node_type]

    @property
    def slots(self) -> int:
        """The room under the cluster's maximum. It is negative beyond that maximum."""
        return self._spec.max_workers - self.workers.total() - self.unmanaged.total()

    @property
    def spending(self) -> float:
        """What the workers cost an hour."""
        return math.fsum(price * count for price, count in self._billed.items())

    @property
    def budget(self) -> float:
        """The room under `max_price_per_hour`."""
        cap = self._spec.policy.max_price_per_hour
        return math.inf if cap is None else cap - self.spending
