"""What the operator allows: node types, limits and the policy."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated

from heliostat.model.demand import Request
from heliostat.model.hardware import Hardware
from heliostat.model.optimize_for import DEFAULT, TRADE_OFFS, OptimizeFor, TradeOff
from heliostat.model.rate_card import Rates
from heliostat.model.resize import ResizeLimits
from heliostat.model.resources import Resources
from heliostat.model.schedule import Schedule

# Each host gets a record, so a plan's size is bounded even where the config sets no maximum.
MAX_HOSTS_PER_PLAN = 100_000


class Source(StrEnum):
    """How we know that a node type has some amount of a resource."""

    FILE = "file"
    HARDWARE = "hardware"
    """It follows from the instance type or the node selectors."""
    NODES = "nodes"
    FEW_NODES = "few_nodes"
    """No two nodes have agreed on it yet, so the next one may have more."""
    UNKNOWN = "unknown"
    """Ray will find out the amount when a node starts."""


@dataclass(frozen=True, slots=True)
class NodeType:
    """Counts and the price are per host. The head is not a worker and is never counted."""

    name: str
    resources: Resources
    max_workers: int
    min_workers: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    idle_timeout_s: float | None = None
    priority: int = 0
    price_per_hour: float | None = None
    hosts_per_replica: int = 1
    """Hosts that come and go together, such as a TPU slice."""
    first_host_resources: Resources = field(default_factory=dict)
    """What the first host of each replica has in addition."""
    hardware: Hardware = field(default_factory=Hardware)
    sources: Mapping[str, Source] = field(default_factory=dict)
    """For each resource that the file does not state, or states as 0."""
    learnt_labels: frozenset[str] = frozenset()
    """The keys of `labels` that come from the type's nodes."""
    resize: ResizeLimits | None = None
    """How far its running nodes may be grown in place. `resources` is what they start with."""

    def source_of(self, resource: str) -> Source | None:
        return self.sources.get(resource, Source.FILE if resource in self.resources else None)

    @property
    def unknown(self) -> list[str]:
        """The resources of which only a running node can show the amount."""
        return [name for name, source in self.sources.items() if source is Source.UNKNOWN]


@dataclass(frozen=True, slots=True)
class Spare:
    """Room to keep free, beyond what the work needs."""

    request: Request
    schedule: Schedule | None = None


PositiveSeconds = Annotated[float, "above 0"]
SecondsOrNever = Annotated[float, "infinity for never, which a file writes as null"]
HourlyPrice = Annotated[float, "in the currency of the policy's prices"]
LabelKey = Annotated[str, "as long as the key of a Kubernetes label at most"]


@dataclass(frozen=True, slots=True)
class Policy:
    """Heliostat's own settings. `docs/configuration.md` says what each one means.

    The policy file's keys, defaults and checks are made from these fields, and so is the
    conversion to the `Policy` message. A new setting needs a field here and in that message.
    A deadline that is None follows from `optimize_for` and from what Heliostat sees.
    """

    optimize_for: OptimizeFor | None = None
    """None is like `balanced`, except that it leaves the config's idle timeouts in force."""
    start_timeout_s: PositiveSeconds = 3600.0
    node_grace_s: float = 60.0
    load_lag_s: float = 2.5
    max_concurrent_drains: int | None = None
    fit_patience_s: PositiveSeconds = 30.0
    strict_priority: bool = False
    max_price_per_hour: HourlyPrice | None = None
    capacity_deadline_s: PositiveSeconds | None = None
    provisioning_deadline_s: PositiveSeconds = 900.0
    capacity_retry_s: PositiveSeconds | None = None
    unneeded_launch_grace_s: float | None = None
    gang_deadline_s: PositiveSeconds | None = None
    replace_preempted: bool = True
    not_ready_grace_s: PositiveSeconds = 300.0
    over_maximum_deadline_s: float | None = None
    max_removals_per_minute: int | None = None
    shrink_without_drain: bool = False
    accelerator_wait_s: SecondsOrNever = 300.0
    close_busy_nodes: bool = True
    team_key: LabelKey = "team"
    spare: tuple[Spare, ...] = ()
    rates: Rates = field(default_factory=Rates)


@dataclass(frozen=True, slots=True)
class HubDefaults:
    """What a hub gives its clusters, for the keys that their own policies leave out.

    It is kept apart from `Policy`, so it has an effect only where code asks for it, through
    `ClusterSpec.trade_off` or `prices_of`. Code that closes a busy node must find that right under
    `ClusterSpec.without_hub` too, so that a hub's defaults are never the ground for it.
    """

    hub_address: str
    optimize_for: OptimizeFor | None = None
    rates: Rates = field(default_factory=Rates)


@dataclass(frozen=True, slots=True)
class PolicySetting:
    """One setting of the policy in words, and where it was given."""

    key: str
    """Such as `optimize_for` or `rates.accelerators.H100`."""
    value: str
    source: str
    from_hub: bool = False


@dataclass(frozen=True, slots=True)
class ProviderTraits:
    """What a plan has to know about a kind of provider. `heliostat.providers` has the values."""

    title: str = "the provider"
    read_only: bool = False
    removes_by_count: bool = False
    """It picks which nodes of a type go, so none can go until all are idle."""
    removes_through_group: bool = False
    """It deletes only through a group of the config, so that group must be there and be sound."""
    removes_without_group: bool = False
    """All the same, it has a way to delete what is left of a group that was removed."""
    has_own_addresses: bool = False
    """Each machine has an IP address to itself, by which its node can be found."""
    readable_in_shadow: bool = False
    """Otherwise shadow mode knows of launches only from the reports of Ray's autoscaler."""


@dataclass(frozen=True, slots=True)
class IdleTermination:
    """The whole cluster is ended once nobody has used it for `timeout_s`."""

    timeout_s: float
    deletes: bool = False
    """Otherwise it is suspended."""

    @property
    def outcome(self) -> str:
        return "deleted" if self.deletes else "suspended"


@dataclass(frozen=True, slots=True)
class ClusterSpec:
    name: str
    provider_type: str
    node_types: Mapping[str, NodeType] = field(default_factory=dict)
    head_node_type: str = ""
    max_workers: int = 0
    upscaling_speed: float = 1.0
    idle_timeout_s: float = 300.0
    """What Ray's autoscaler would use. See `learns_idle_timeout`."""
    policy: Policy = field(default_factory=Policy)
    set_aside: tuple[str, ...] = ()
    """Node types that the config has, but with a fault. They are not in `node_types`."""
    traits: ProviderTraits = ProviderTraits()
    idle_timeout_is_default: bool = False
    """The config states no idle timeout for the cluster, so `idle_timeout_s` is Ray's default."""
    idle_termination: IdleTermination | None = None
    team_label: str = ""
    """The value of the RayCluster's label `policy.team_key`."""
    namespace: str = ""
    """That of a RayCluster, if its manifest states one."""
    uid: str = ""
    """That of a live RayCluster."""
    owner_kind: str = ""
    """`RayJob` or `RayService`, if the operator made the RayCluster for one."""
    owner_name: str = ""
    settings: tuple[PolicySetting, ...] = field(default=(), compare=False)
    """For `status`. Two specs are equal wherever their policies were written."""
    hub_defaults: HubDefaults | None = None

    @property
    def without_hub(self) -> "ClusterSpec":
        return replace(self, hub_defaults=None) if self.hub_defaults else self

    @property
    def optimize_for(self) -> OptimizeFor:
        from_hub = self.hub_defaults.optimize_for if self.hub_defaults else None
        return self.policy.optimize_for or from_hub or DEFAULT

    @property
    def trade_off(self) -> TradeOff:
        return TRADE_OFFS[self.optimize_for]

    @property
    def team(self) -> str:
        """Of jobs that name none."""
        return self.team_label or self.namespace

    @property
    def read_only(self) -> bool:
        return self.traits.read_only

    @property
    def may_remove_nodes(self) -> bool:
        """Where the provider picks, no drain can protect work, so the policy must accept that."""
        return not self.traits.removes_by_count or self.policy.shrink_without_drain

    def manages(self, node_type: str) -> bool:
        """Otherwise its instances are left alone."""
        if self.counts_towards_limits(node_type):
            return True
        # Until a config has been read, every group would seem to have been removed from it.
        is_removed = bool(self.head_node_type) and node_type not in self.set_aside
        return is_removed and self.traits.removes_without_group

    def counts_towards_limits(self, node_type: str) -> bool:
        """Where the cluster's maximum is the sum of its groups', a group that is gone has none."""
        return node_type in self.node_types or not self.traits.removes_through_group

    def under_limits(self, workers: Counter[str]) -> Counter[str]:
        return Counter({name: n for name, n in workers.items() if self.counts_towards_limits(name)})

    def is_over_maximum(self, workers: Counter[str], node_type: str, extra: int = 0) -> bool:
        """Whether a worker of this type is one too many, given `extra` more of them."""
        known, count = self.node_types.get(node_type), workers[node_type] + extra
        if known is not None and count > known.max_workers:
            return True
        is_above_minimum = known is None or count > known.min_workers
        return is_above_minimum and workers.total() + extra > self.max_workers

    def is_estimated(self, node_type: str) -> bool:
        """Whether the policy has no price for it."""
        known = self.node_types.get(node_type)
        return known is None or known.price_per_hour is None

    def hosts_per_replica(self, node_type: str) -> int:
        known = self.node_types.get(node_type)
        return known.hosts_per_replica if known else 1

    def learns_idle_timeout(self, node_type: str) -> bool:
        """Otherwise `idle_timeout_of` holds exactly, whatever a hub's `optimize_for` is."""
        known = self.node_types.get(node_type)
        if known is None or self.traits.removes_by_count:
            return False
        is_stated = known.idle_timeout_s is not None or not self.idle_timeout_is_default
        return self.policy.optimize_for is not None or not is_stated

    def idle_timeout_of(self, node_type: str) -> float:
        known = self.node_types.get(node_type)
        if known is None or known.idle_timeout_s is None:
            return self.idle_timeout_s
        return known.idle_timeout_s
