"""The facts on which one plan is made."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Backoff
from heliostat.model.prices import Prices
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import Mode
from heliostat.planner.memory import Memory
from heliostat.planner.supply.capacity import Capacity
from heliostat.planner.supply.resizable import sizes_to_launch_at
from heliostat.planner.supply.stalled_launches import StalledLaunches, find_stalls
from heliostat.planner.supply.unknown_sizes import assumed_sizes


@dataclass(frozen=True)
class PlanInputs:
    view: ClusterView
    now_s: float
    mode: Mode
    memory: Memory
    is_one_shot: bool
    """No round came before this one and none follows, so work is taken to have waited already."""

    @property
    def has_actor_list(self) -> bool:
        """Whether the snapshot has the list of nodes with actors, if that can be had at all."""
        return self.memory.asked_for_actors and not self.view.snapshot.actor_list_is_late

    @cached_property
    def capacity(self) -> Capacity:
        view = self.view
        # Trying a node type only makes sense if a later round will see the result.
        assumed = {} if self.is_one_shot else assumed_sizes(view)
        capacity = Capacity(view, self.memory.lag.free, assumed, self.now_s)
        if view.can_resize and (grown := sizes_to_launch_at(capacity, self.now_s)):
            return Capacity(view, self.memory.lag.free, assumed | grown, self.now_s)
        return capacity

    @cached_property
    def launch_prices(self) -> Prices:
        """A node that is launched in order to be grown costs what it will once it has."""
        prices, types = self.view.prices, self.spec.node_types
        grown = {name: prices.of(name, types[name].resources) for name in prices.resizable}
        return replace(prices, per_host={**prices.per_host, **grown}) if grown else prices

    @cached_property
    def has_hub_prices(self) -> bool:
        """The hub's rates change the price of a worker that runs, or that could be launched."""
        prices, own = self.view.prices, self.view.own_prices
        if prices.rates == own.rates:
            return False
        present = {name for name, n in self.capacity.count().workers.items() if n}
        return any(
            name not in own.per_host or prices.per_host[name] != own.per_host[name]
            for name in present | prices.estimated
        )

    @cached_property
    def price_lists(self) -> tuple[Prices, ...]:
        """A busy node is closed for its price only if that is right by each of these."""
        view = self.view
        return (view.prices, view.own_prices) if self.has_hub_prices else (view.prices,)

    @cached_property
    def closing_specs(self) -> tuple[ClusterSpec, ...]:
        """Likewise, it is closed only once the `optimize_for` of each of these would close it."""
        spec = self.spec
        return (spec, spec.without_hub) if spec.hub_defaults else (spec,)

    @cached_property
    def spec(self) -> ClusterSpec:
        return self.capacity.spec

    @cached_property
    def stalls(self) -> StalledLaunches:
        return find_stalls(self.capacity, self.now_s)

    @cached_property
    def failing(self) -> dict[str, Backoff]:
        """By node type: its last failure to launch, unless a node of it has been launched since."""

        def has_worked_since(last: Backoff) -> bool:
            groups = (
                nodes
                for one, nodes in self.view.steady.samples()
                if one.node_type == last.node_type
            )
            return any(
                node.node and node.instance and node.instance.create_time_s > last.fail_time_s
                for node in chain(self.capacity.others.values(), *groups)
                if node.node_type == last.node_type
            )

        failures = {**self.memory.failures, **self.view.fleet.backoffs}
        return {name: last for name, last in failures.items() if not has_worked_since(last)}
