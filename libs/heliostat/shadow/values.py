"""What goes into a comparison, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from heliostat.model.fleet import STAYING, Fleet, Instance
from heliostat.model.plan import Plan
from heliostat.model.prices import Prices, prices_of
from heliostat.model.reason import Reason
from heliostat.model.snapshot import WORKING, Node, Snapshot
from heliostat.model.spec import ClusterSpec

# Ray's loop takes 5 s by default. What it has not done after six turns, it does not mean to do.
PATIENCE_S = 30.0


@dataclass(frozen=True)
class Round:
    """The real cluster at one moment, with our plan for it."""

    spec: ClusterSpec
    fleet: Fleet
    snapshot: Snapshot
    plan: Plan
    time_s: float

    @cached_property
    def prices(self) -> Prices:
        return prices_of(self.spec)

    @cached_property
    def workers(self) -> dict[str, Instance]:
        """Those that are here or on their way."""
        instances = self.fleet.instances.values()
        return {each.id: each for each in instances if each.state in STAYING and not each.is_head}

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return self.snapshot.nodes.by_instance

    @cached_property
    def live(self) -> dict[str, Node]:
        """The workers' nodes that take work."""
        return {k: n for k, n in self.nodes.items() if k in self.workers and n.status in WORKING}

    def price_of(self, hosts: Mapping[str, int]) -> float:
        return sum(self.prices.of(name, {}) * count for name, count in hosts.items())

    def price_of_worker(self, instance_id: str) -> float:
        node = self.nodes.get(instance_id)
        return self.prices.of(self.workers[instance_id].node_type, node.total if node else {})


class ShadowFinding(NamedTuple):
    """One decision. `shadow.proto` describes the fields."""

    time_s: float
    reason: Reason | None
    """None if both do the same."""
    ours: Mapping[str, int]
    theirs: Mapping[str, int]
    price_per_hour: float = 0.0
    lead_s: float | None = None
    instance_id: str = ""


def in_words(hosts: Mapping[str, int]) -> str:
    named = [
        f"{count:,} x {name or '(no type)'}" for name, count in sorted(hosts.items()) if count > 0
    ]
    return ", ".join(named) or "nothing"
