"""How the model provider supplies one node type, and the machines that come of it."""

from dataclasses import dataclass, field

from heliostat.model.provider import ObservedInstance, Phase, WaitReason
from heliostat.model.resources import Resources
from heliostat.model.spec import NodeType
from heliostat_sim.random_streams import Span
from heliostat_sim.ray.raylet import Raylet


@dataclass(frozen=True, slots=True)
class Supply:
    boot: Span = field(default=Span(60.0))
    """From getting a host until the node joins."""
    delete_s: float = 0.0
    """From the request until the machine is gone and no longer billed."""
    capacity: int | None = None
    """The most hosts at once. Lowering it takes no host away."""
    capacity_changes: tuple[tuple[float, int | None], ...] = ()
    """Pairs of seconds after the start and the capacity from then on."""
    refuses: bool = False
    """Beyond the capacity, `apply` refuses. Otherwise machines wait for a host."""
    preemptions_per_hour: float = 0.0
    """For each replica that has its hosts."""
    notice_s: float = 120.0

    # Faults. Each applies to the machines that are made, or that boot, while it is set.
    hold: WaitReason | None = None
    """New machines do not boot, and show this. NONE is one that pulls its image for ever."""
    detail: str = ""
    """The provider's words for a hold, a refusal or a lack of capacity."""
    never_creates: bool = False
    """Targets are accepted, but no machine appears."""
    crashes: bool = False
    """Ray exits where it would have joined."""
    resources: Resources | None = None
    """What nodes join with, in place of what their type declares."""
    fails_deletions: bool = False


@dataclass(eq=False, slots=True)
class SimulatedMachine:
    """`ModelProvider` keeps it up to date; others only read it."""

    id: str
    kind: NodeType
    """Its type as it was when the machine was made."""
    price_per_hour: float
    create_s: float
    ip: str
    replica_id: str = ""
    is_first: bool = True
    is_head: bool = False
    phase: Phase = Phase.PENDING
    hindrance: WaitReason = WaitReason.NONE
    detail: str = ""
    held: bool = False
    booting: bool = False
    boots: int = 0
    slot: int | None = None
    """Which of its type's places its replica has, and so which pre-emptions it meets."""
    host_s: float | None = None
    """Billing runs from this until `gone_s`."""
    join_s: float | None = None
    gone_s: float | None = None
    preempted: bool = False
    restartable: bool = False
    restarted_after: str = ""
    nodes: list[Raylet] = field(default_factory=list)
    """Each node that has run on it."""

    @property
    def node_type(self) -> str:
        return self.kind.name

    def observed(self) -> ObservedInstance:
        return ObservedInstance(
            self.id,
            self.kind.name,
            self.phase,
            self.create_s,
            self.replica_id,
            "" if self.host_s is None else self.ip,
            self.detail,
            self.is_head,
            self.hindrance,
            restartable=self.restartable and self.phase is Phase.UP,
            restarted_after=self.restarted_after,
        )
