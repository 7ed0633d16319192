"""A model provider: declarative like the real ones, but synchronous and open to scripting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from heliostat.errors import StaleError, UnavailableError
from heliostat.model.prices import prices_of
from heliostat.model.provider import (
    Capabilities,
    Change,
    GroupChange,
    Observation,
    Phase,
    WaitReason,
)
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.providers import KUBERAY_PROVIDER
from heliostat_sim.cloud.machines import Machines
from heliostat_sim.cloud.supply import SimulatedMachine, Supply
from heliostat_sim.ray.cluster import HEALTH_CHECK_S, ModelRay
from heliostat_sim.virtual_time import Timeline

# How long KubeRay's operator is taken to need to notice a pod that has exited.
OPERATOR_DELAY_S = 2.0

_BY_NAME = Capabilities(multi_host=True)
_LIKE_VERTEX = Capabilities(remove=False, shrink=True)


class Call(NamedTuple):
    """One `apply`."""

    time_s: float
    change: Change
    refusals: Mapping[str, str]
    error: str | None = None


class ModelProvider:
    """The head is the machine `head`. Others are `TYPE-N`, or `TYPE-N-hostM` in a replica."""

    def __init__(
        self,
        timeline: Timeline,
        ray: ModelRay,
        spec: ClusterSpec,
        supplies: Mapping[str, Supply],
        default_supply: Supply,
        seed: int,
    ) -> None:
        self.replaces_lost = False
        """Behave as KubeRay: delete a replica once Ray exits on it, and make up for lost ones.

        Otherwise an exited machine stays until it is removed, and a lost one lowers the target.
        """
        self._probe_fails_after_s = 0.0
        self.reachable = True
        """While False, `observe` and `apply` raise `UnavailableError`."""
        self.undeletable: set[str] = set()
        """Machines whose removal is refused."""
        self.calls: list[Call] = []
        self._timeline = timeline
        self._ray = ray
        self._supplies = dict(supplies)
        self._default_supply = default_supply
        self._machines = Machines(timeline, ray, seed, self.supply, self.lose, self._settle)
        self._targets: dict[str, int] = {}
        self._revision = 0
        self._kinds: dict[str, tuple[NodeType, float]] = {}
        self.capabilities = _BY_NAME
        self._spec: ClusterSpec | None = None
        self.learn(spec)
        ray.on_exit = self._exited
        for name in spec.node_types:
            for after_s, hosts in self.supply(name).capacity_changes:
                timeline.after(after_s, self._set_capacity, name, hosts)
        unnamed = NodeType(spec.head_node_type or "head", {}, 0), 0.0
        [head] = self._machines.create(*self._kinds.get(spec.head_node_type, unnamed), is_head=True)
        self._machines.give_hosts([head])
        self._machines.start_ray(head)

    @property
    def machines(self) -> Mapping[str, SimulatedMachine]:
        """Those that exist, by id."""
        return self._machines.present

    @property
    def history(self) -> Sequence[SimulatedMachine]:
        """Every machine that was ever made, in order."""
        return self._machines.history

    @property
    def targets(self) -> Mapping[str, int]:
        return self._targets

    @property
    def version(self) -> int:
        """Rises whenever an observation may differ from the last."""
        return self._revision + self._machines.version

    # What an autoscaler does. `heliostat_instances.providers.protocol` has the contract.

    def observe(self) -> Observation:
        if not self.reachable:
            raise UnavailableError("the provider cannot be reached")
        listed = tuple(self._machines.listing.values())
        return Observation(str(self._revision), listed, dict(self._targets), self._minimums())

    def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        now_s = self._timeline.now_s
        if not self.reachable or change.revision != str(self._revision) or self.has_started(change):
            stale = StaleError("the provider has changed since it was observed")
            error = stale if self.reachable else UnavailableError("the provider cannot be reached")
            self.calls.append(Call(now_s, change, {}, str(error)))
            raise error
        self.learn(spec)
        self._revision += 1
        answers = {name: self._change(name, group) for name, group in change.groups.items()}
        refusals = {name: cause for name, cause in answers.items() if cause is not None}
        self.calls.append(Call(now_s, change, refusals))
        return refusals

    def has_started(self, change: Change) -> bool:
        """Whether Ray has begun to start on a machine that `change` cancels as pending."""
        return any(
            phase is Phase.PENDING
            and name in self.machines
            and self.machines[name].phase is Phase.UP
            for group in change.groups.values()
            for name, phase in group.unjoined.items()
        )

    def learn(self, spec: ClusterSpec) -> None:
        """Make new machines by this spec, and bill them at its prices."""
        if spec is not self._spec:
            self._spec, prices = spec, prices_of(spec).per_host
            self.capabilities = _LIKE_VERTEX if spec.traits.removes_by_count else _BY_NAME
            # Under KubeRay's default Role, a shortage looks the same as a node autoscaler at work.
            is_told = spec.provider_type != KUBERAY_PROVIDER
            self._machines.shortage = (
                WaitReason.NO_CAPACITY if is_told else WaitReason.UNSCHEDULABLE
            )
            self._kinds |= {name: (kind, prices[name]) for name, kind in spec.node_types.items()}

    # Scripting.

    def supply(self, node_type: str) -> Supply:
        return self._supplies.get(node_type, self._default_supply)

    def set_supply(self, node_type: str, **changes: Any) -> None:
        """Change fields of a type's `Supply`. Setting `hold` also applies to those that it held."""
        self._supplies[node_type] = supply = replace(self.supply(node_type), **changes)
        for machine in list(self.machines.values()) if "hold" in changes else ():
            if machine.node_type == node_type and machine.held and machine.join_s is None:
                self.hold(machine.id, supply.hold, supply.detail)
        self._settle(node_type)

    def keep_drained_pods(self, probe_fails_after_s: float) -> None:
        """As on KubeRay: a pod outlives its drained node, until its liveness probe has failed."""
        self._probe_fails_after_s = probe_fails_after_s
        self._machines.are_restartable = True

    def cancel(self, machine_id: str) -> None:
        """End Ray's container, or keep it from starting. The machine stays until it is removed."""
        self._machines.exit(self.machines[machine_id], "cancelled")
        self._ray.kill(machine_id)

    def add(self, node_type: str, replicas: int = 1) -> list[str]:
        """Raise the target by replicas whose nodes join at once, and return the machines' ids."""
        added = []
        for _ in range(replicas):
            replica = self._machines.create(*self._kinds[node_type])
            self._machines.give_hosts(replica)
            for machine in replica:
                self._machines.start_ray(machine)
                added.append(machine.id)
        self.set_target(node_type, self._targets.get(node_type, 0) + replicas)
        return added

    def set_target(self, node_type: str, replicas: int) -> None:
        """Write a target as someone else would. Lowering it deletes nothing."""
        self._targets[node_type] = replicas
        self._revision += 1
        self._settle(node_type)

    def hold(self, machine_id: str, hindrance: WaitReason | None, detail: str = "") -> None:
        """Stop a machine's boot and show `hindrance`; with None, let it boot afresh.

        A machine whose node has joined only shows the hindrance.
        """
        if hindrance is None:
            self._machines.release(self.machines[machine_id])
        else:
            self._machines.hold(self.machines[machine_id], hindrance, detail)

    def preempt(self, machine_id: str, notice_s: float) -> None:
        """Drain the nodes of the machine's replica, and lose it after the notice."""
        self._machines.preempt(self.machines[machine_id], notice_s)

    def crash(self, machine_id: str) -> None:
        """Kill Ray on a machine. The provider sees that at once, and Ray 15 s later."""
        self._machines.exit(self.machines[machine_id], "killed")
        self._ray.kill(machine_id, HEALTH_CHECK_S)

    def restart_ray(self, machine_id: str) -> None:
        """Replace a machine's node, the head's too, by one with a new id."""
        self._machines.start_ray(self.machines[machine_id])

    def lose(self, machine_id: str) -> None:
        """Take a machine and its replica away without a word."""
        machine = self.machines.get(machine_id)
        if machine is not None and machine.phase is not Phase.DELETING:
            self._machines.delete(machine, abruptly=True)
            if not machine.is_head:
                target = self._targets.get(machine.node_type, 0)
                if self.replaces_lost:
                    self._timeline.after(0.0, self._settle, machine.node_type)
                else:
                    self.set_target(machine.node_type, max(target - 1, 0))

    def _minimums(self) -> dict[str, int]:
        """As on Vertex AI, a count can fall only with the opt-in, once all nodes have joined."""
        if self._spec is None or not self._spec.traits.removes_by_count:
            return {}
        least = dict(self._targets)
        for name in least if self._spec.may_remove_nodes else ():
            if all(hosts[0].join_s for hosts in self._machines.replicas[name].values()):
                least[name] = min(least[name], 1)
        return least

    def _change(self, name: str, group: GroupChange) -> str | None:
        supply, machines = self.supply(name), self._machines
        refusal, kept = None, set()
        for machine_id, dead_node in group.restart.items():
            if machine_id in self.machines:
                machines.restart(self.machines[machine_id], dead_node)
        # Only a pool that is all idle is shrunk, so it does not matter here which nodes go.
        released = group.release[: max(self._targets.get(name, 0) - group.target, 0)]
        for machine in filter(None, map(self.machines.get, (*group.remove, *released))):
            if machine.phase is Phase.DELETING or machine.is_head:
                continue
            hosts = {host.id for host in machines.replica_of(machine)}
            if supply.fails_deletions or hosts & self.undeletable:
                refusal = f"{machine.id} cannot be deleted"
                kept.add(machine.replica_id or machine.id)
            else:
                machines.delete(machine)
        target, have = group.target + len(kept), len(machines.replicas[name])
        refuses = supply.refuses or self.capabilities is _LIKE_VERTEX
        if target > have and name not in self._kinds:
            target, refusal = have, f"there is no node type {name}"
        elif target > have and refuses and supply.capacity is not None:
            size = self._kinds[name][0].hosts_per_replica
            most = have + max(supply.capacity - machines.hosted[name], 0) // size
            if target > most:
                target, refusal = most, supply.detail or f"there is no capacity for {name}"
        self._targets[name] = target
        self._settle(name)
        return refusal

    def _settle(self, name: str) -> None:
        supply, machines = self.supply(name), self._machines
        missing = self._targets.get(name, 0) - len(machines.replicas[name])
        for _ in range(0 if supply.never_creates else missing):
            for machine in machines.create(*self._kinds[name]):
                if supply.hold is not None:
                    machines.hold(machine, supply.hold, supply.detail)
        machines.find_hosts(name)

    def _set_capacity(self, name: str, hosts: int | None) -> None:
        self.set_supply(name, capacity=hosts)

    def _exited(self, machine_id: str) -> None:
        machine = self.machines.get(machine_id)
        if machine is None or machine.booting:
            return
        if self._probe_fails_after_s and machine.phase is Phase.UP and machine.nodes[-1].draining:
            life = machine.boots, len(machine.nodes)
            self._timeline.after(self._probe_fails_after_s, self._probe_failed, machine, life)
        else:
            self._end(machine)

    def _probe_failed(self, machine: SimulatedMachine, life: tuple[int, int]) -> None:
        if machine.phase is Phase.UP and life == (machine.boots, len(machine.nodes)):
            self._end(machine)

    def _end(self, machine: SimulatedMachine) -> None:
        self._machines.exit(machine)
        if self.replaces_lost and not machine.is_head:
            self._timeline.after(OPERATOR_DELAY_S, self._replace, machine)

    def _replace(self, machine: SimulatedMachine) -> None:
        if machine.phase is Phase.EXITED and machine.id not in self.undeletable:
            self._machines.delete(machine)
            self._settle(machine.node_type)
