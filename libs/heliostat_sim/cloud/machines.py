"""The life of the model provider's machines: waiting for a host, booting, and ending."""

from collections import Counter, defaultdict
from collections.abc import Callable
from ipaddress import IPv4Address

from heliostat.model.fleet import AWAITING_A_HOST
from heliostat.model.provider import ObservedInstance, Phase, WaitReason
from heliostat.model.resources import HEAD_RESOURCE, UNIT, total
from heliostat.model.spec import NodeType
from heliostat_sim.cloud.boot_schedule import BootSchedule
from heliostat_sim.cloud.supply import SimulatedMachine, Supply
from heliostat_sim.ray.cluster import HEALTH_CHECK_S, ModelRay
from heliostat_sim.virtual_time import Timeline

# The last part of a boot, in which Ray is starting and the machine is no longer PENDING.
RAY_START_S = 5.0

Replica = list[SimulatedMachine]

_FIRST_IP = IPv4Address("10.0.0.1")


class Machines:
    def __init__(
        self,
        timeline: Timeline,
        ray: ModelRay,
        seed: int,
        supply_of: Callable[[str], Supply],
        reclaim: Callable[[str], None],
        freed: Callable[[str], None],
    ) -> None:
        """`reclaim` gets a machine whose notice has run out, `freed` a type that has lost one."""
        self.are_restartable = False
        """Of the hosts of multi-host replicas that are made from now on."""
        self.shortage = WaitReason.UNSCHEDULABLE
        """What a machine shows for which there is no capacity."""
        self.present: dict[str, SimulatedMachine] = {}
        self.history: list[SimulatedMachine] = []
        self.listing: dict[str, ObservedInstance] = {}
        self.version = 0
        self.hosted: Counter[str] = Counter()
        self.replicas: defaultdict[str, dict[str, Replica]] = defaultdict(dict)
        """By type, those that count towards its target."""
        self._timeline = timeline
        self._ray = ray
        self._slots = BootSchedule(seed, timeline.start_s)
        self._supply_of = supply_of
        self._reclaim = reclaim
        self._freed = freed
        self._made: Counter[str] = Counter()
        self._unhosted: defaultdict[str, dict[str, Replica]] = defaultdict(dict)

    def replica_of(self, machine: SimulatedMachine) -> Replica:
        return self.replicas[machine.node_type].get(machine.replica_id or machine.id, [machine])

    def create(self, kind: NodeType, price: float, *, is_head: bool = False) -> Replica:
        self._made[kind.name] += not is_head
        name = "head" if is_head else f"{kind.name}-{self._made[kind.name]}"
        size, replica = 1 if is_head else kind.hosts_per_replica, []
        for host in range(size):
            ids = (f"{name}-host{host}", name) if size > 1 else (name, "")
            ip = str(_FIRST_IP + len(self.history))
            now_s = self._timeline.now_s
            machine = SimulatedMachine(ids[0], kind, price, now_s, ip, ids[1], host == 0, is_head)
            machine.restartable = self.are_restartable and size > 1
            self.present[machine.id] = machine
            self.history.append(machine)
            self.publish(machine)
            replica.append(machine)
        if not is_head:
            self.replicas[kind.name][name] = self._unhosted[kind.name][name] = replica
        return replica

    def publish(self, machine: SimulatedMachine) -> None:
        if (observed := machine.observed()) != self.listing.get(machine.id):
            self.listing[machine.id] = observed
            self.version += 1

    def find_hosts(self, node_type: str) -> None:
        """Give hosts to the replicas that wait for them, oldest first."""
        supply = self._supply_of(node_type)
        for replica in list(self._unhosted[node_type].values()):
            if any(each.held and each.hindrance in AWAITING_A_HOST for each in replica):
                continue
            if supply.capacity is None or self.hosted[node_type] + len(replica) <= supply.capacity:
                self.give_hosts(replica)
                for machine in replica:
                    self._boot(machine)
                continue
            for machine in replica:
                if machine.hindrance is WaitReason.NONE and not machine.held:
                    machine.hindrance = self.shortage
                    machine.detail = supply.detail or f"there is no capacity for {node_type}"
                    self.publish(machine)

    def give_hosts(self, replica: Replica) -> None:
        first, now_s = replica[0], self._timeline.now_s
        for machine in replica:
            machine.host_s = now_s
            self.publish(machine)
        if first.is_head:
            return
        name = first.node_type
        del self._unhosted[name][first.replica_id or first.id]
        self.hosted[name] += len(replica)
        slot = self._slots.take(name)
        for machine in replica:
            machine.slot = slot
        supply = self._supply_of(name)
        time_s = self._slots.next_preemption_s(name, slot, supply.preemptions_per_hour, now_s)
        self._timeline.at(time_s, self.preempt, first, supply.notice_s)

    def hold(self, machine: SimulatedMachine, hindrance: WaitReason, detail: str) -> None:
        machine.held, machine.hindrance, machine.detail = True, hindrance, detail
        machine.booting &= machine.join_s is not None
        if hindrance in (WaitReason.CRASH_LOOP, WaitReason.NOT_READY) and _is_coming(machine):
            machine.phase = Phase.UP
        self.publish(machine)

    def release(self, machine: SimulatedMachine) -> None:
        machine.held, machine.hindrance, machine.detail = False, WaitReason.NONE, ""
        self.publish(machine)
        if machine.host_s is None:
            self.find_hosts(machine.node_type)
        else:
            self._boot(machine)

    def start_ray(self, machine: SimulatedMachine) -> None:
        kind = machine.kind
        actual = None if machine.is_head else self._supply_of(kind.name).resources
        parts = [kind.resources if actual is None else actual]
        parts += [kind.first_host_resources] if machine.is_first else []
        resources = total(parts) | ({HEAD_RESOURCE: UNIT} if machine.is_head else {})
        machine.phase, machine.booting = Phase.UP, False
        if machine.join_s is None:
            machine.join_s = self._timeline.now_s
        self.publish(machine)
        node = self._ray.join(machine.id, kind.name, machine.ip, resources, kind.labels)
        machine.nodes.append(node)
        if machine.preempted:
            self._ray.give_notice(machine.id)

    def restart(self, machine: SimulatedMachine, dead_node: str) -> None:
        """Restart Ray's container, once for each dead node. A node that is alive there ends."""
        if machine.phase is Phase.UP and machine.restarted_after != dead_node:
            machine.restarted_after, machine.booting = dead_node, True
            machine.boots += 1
            self.publish(machine)
            self._ray.kill(machine.id)
            self._timeline.after(RAY_START_S, self._join, machine, machine.boots)

    def exit(self, machine: SimulatedMachine, detail: str = "") -> None:
        if machine.phase in (Phase.PENDING, Phase.UP):
            machine.phase, machine.detail, machine.booting = Phase.EXITED, detail, False
            self.publish(machine)

    def preempt(self, machine: SimulatedMachine, notice_s: float) -> None:
        if machine.phase is Phase.DELETING:
            return
        for host in self.replica_of(machine):
            host.preempted = True
            if notice_s:
                self._ray.give_notice(host.id)
        self._timeline.after(notice_s, self._reclaim, machine.id)

    def delete(self, machine: SimulatedMachine, *, abruptly: bool = False) -> None:
        """The whole replica goes, and whatever runs on it is lost."""
        name, replica = machine.node_type, self.replica_of(machine)
        self.replicas[name].pop(machine.replica_id or machine.id, None)
        self._unhosted[name].pop(machine.replica_id or machine.id, None)
        for host in replica:
            host.phase, host.booting = Phase.DELETING, False
            self.publish(host)
        for host in replica:
            node = self._ray.nodes.get(host.id)
            unannounced = abruptly and node is not None and not node.draining
            self._ray.kill(host.id, HEALTH_CHECK_S if unannounced else 0.0)
        delay_s = 0.0 if abruptly or machine.host_s is None else self._supply_of(name).delete_s
        self._timeline.after(delay_s, self._remove, replica)

    def _remove(self, replica: Replica) -> None:
        for machine in replica:
            machine.gone_s = self._timeline.now_s
            del self.present[machine.id], self.listing[machine.id]
        self.version += 1
        if (first := replica[0]).slot is not None:
            self.hosted[first.node_type] -= len(replica)
            self._slots.give_back(first.node_type, first.slot)
            self._freed(first.node_type)

    def _boot(self, machine: SimulatedMachine) -> None:
        if machine.held or machine.booting or not _is_coming(machine):
            return
        machine.hindrance, machine.detail, machine.booting = WaitReason.NONE, "", True
        machine.boots += 1
        self.publish(machine)
        name, host = machine.node_type, self.replica_of(machine).index(machine)
        boot = self._supply_of(name).boot
        boot_s = self._slots.boot_s(name, machine.slot or 0, host, boot, self._timeline.now_s)
        self._timeline.after(boot_s - RAY_START_S, self._come_up, machine, machine.boots)
        self._timeline.after(boot_s, self._join, machine, machine.boots)

    def _come_up(self, machine: SimulatedMachine, boots: int) -> None:
        if machine.booting and machine.boots == boots:
            machine.phase = Phase.UP
            self.publish(machine)

    def _join(self, machine: SimulatedMachine, boots: int) -> None:
        if not machine.booting or machine.boots != boots:
            return
        if self._supply_of(machine.node_type).crashes:
            self.exit(machine, "exit status 1")
            self._ray.on_exit(machine.id)
        else:
            self.start_ray(machine)


def _is_coming(machine: SimulatedMachine) -> bool:
    return machine.join_s is None and machine.phase in (Phase.PENDING, Phase.UP)
