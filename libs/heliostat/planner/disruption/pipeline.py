"""Which members go, and why each of the others stays. A node that holds work never goes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from functools import lru_cache

from heliostat.model.fleet import REMOVAL_WINDOW_S, Fleet, InstanceState
from heliostat.model.plan import Verdict
from heliostat.model.reason import ONLY_OBSERVES, Code, Reason, counted, duration
from heliostat.model.resources import OBJECT_STORE
from heliostat.model.snapshot import Node
from heliostat.model.spec import ClusterSpec
from heliostat.planner.supply.capacity import ClusterNode, order_of_arrival, workers_by_type

Replica = list[ClusterNode]

_HEAD = Reason(Code.HEAD, "it is the head")
_UNMANAGED = Reason(Code.UNMANAGED, "the provider does not have it, so it is never removed")
_LEFT_ALONE = Reason(Code.UNMANAGED, "its group is faulty or gone, so it is never removed")
_BUSY = Reason(Code.BUSY, "it holds work")
_OBJECTS = Reason(Code.HOLDING_OBJECTS, "it runs nothing, but holds objects that are in use")
_GANG_DEADLINE = Reason(Code.GANG_DEADLINE, "its placement group did not get all its nodes in time")
_REPLICA_IN_USE = Reason(Code.REPLICA_IN_USE, "another host of its replica has to stay")
_POOL_IN_USE = Reason(
    Code.REPLICA_IN_USE,
    "Vertex AI chooses which node a shrink removes, and another node of the pool has to stay; "
    "a pool is shrunk only when all of it is idle and the policy sets shrink_without_drain",
)
_SHRINK_NOT_ALLOWED = Reason(
    Code.SHRINK_NOT_ALLOWED,
    "Vertex AI chooses which node a shrink removes, so work that starts meanwhile could be lost; "
    "to accept that risk, set shrink_without_drain in the policy",
)
HEADS_POOL = Reason(Code.MINIMUM, "it is in the head's pool, which is never shrunk")


class Removals:
    """Takes members out one replica at a time, keeping count of the minimums and the budget.

    Those that are beyond a maximum are out from the start.
    """

    def __init__(
        self, spec: ClusterSpec, fleet: Fleet, members: list[ClusterNode], now_s: float
    ) -> None:
        self.removed: dict[str, Verdict] = {}
        self.due_s = math.inf
        """When the next of the members that stay may go."""
        self.unneeded: Counter[str] = Counter()
        """By node type: the replicas on their way that nothing needs, and that stay for now."""
        self._spec = spec
        self._members = members
        self._now_s = now_s
        self._workers = workers_by_type(members)
        self._serving = Counter([member.node_type for member in members if member.is_serving])
        self._stays: dict[str, Reason] = {}
        self._pinned: set[str] = set()
        """Node types of which none can go, since the provider might pick one that has to stay."""
        self._surplus: defaultdict[str, set[str]] = defaultdict(set)
        """By node type: nodes that stay only because the provider cannot be told to take them."""
        if spec.shrinks_blindly:
            self._pinned = {each.node_type for each in members if each.idle_since_s is None}
        self._drains_left = fleet.drains_allowed(spec.policy, now_s)
        ends_s = (each + REMOVAL_WINDOW_S for each in fleet.removal_times_s)
        self._budget_grows_s = min(
            (s for s in ends_s if s > now_s), default=now_s + REMOVAL_WINDOW_S
        )
        self._enforce_maximums()

    def remaining(self) -> list[ClusterNode]:
        if not self.removed:
            return self._members
        return [member for member in self._members if member.id not in self.removed]

    def _enforce_maximums(self) -> None:
        """Cancel launches, then drain idle nodes whatever their timeout, down to the limits."""
        if not any(map(self._excess, self._workers)):
            return
        replicas = [hosts for hosts in self._replicas() if all(map(self._can_go, hosts))]
        replicas.sort(key=_order_of_leaving)
        # What a type must lose anyway also counts for the cluster, so the types go first.
        for cluster_too in (False, True):
            for hosts in replicas:
                excess = self._excess(hosts[0].node_type, cluster_too)
                if excess and hosts[0].id not in self.removed:
                    self._remove(hosts, Reason(Code.OVER_MAXIMUM, excess))

    def withdraw(self, causes: Mapping[str, str]) -> None:
        """Cancel these stalled members, which make up whole replicas."""
        for hosts in self._replicas() if causes else ():
            if all(host.id in causes for host in hosts):
                self._remove(hosts, Reason(Code.STALLED, f"it is withdrawn: {causes[hosts[0].id]}"))

    def count_launches(self, launched: Counter[str]) -> None:
        self._serving += launched

    def cancel_unneeded(self, needed: Mapping[str, Reason], overdue: Mapping[str, int]) -> None:
        """Cancel up to `overdue` replicas of each type, of those that no member of is `needed`."""
        if not any(member.on_the_way and member.id not in needed for member in self._members):
            return
        grace_s, due = self._spec.policy.unneeded_launch_grace_s, Counter(overdue)
        replicas = [
            hosts
            for hosts in self._replicas()
            if all(self._can_cancel(host) and host.id not in needed for host in hosts)
        ]
        for hosts in sorted(replicas, key=_order_of_leaving):
            name = hosts[0].node_type
            if due[name] > 0 or not grace_s:
                due[name] -= 1
                message = f"nothing has needed it for {duration(grace_s)}"
                self._remove(hosts, Reason(Code.NOT_NEEDED, message))
            elif minimum := self._minimum(hosts, self.unneeded[name] * len(hosts)):
                self._keep(hosts, minimum)
            else:
                self.unneeded[name] += 1
                message = f"nothing needs it, and it is cancelled if that lasts {duration(grace_s)}"
                self._keep(hosts, Reason(Code.WITHIN_GRACE, message))

    def remove_idle(self, needed: Mapping[str, Reason], released: Set[str]) -> None:
        """Remove each replica that is idle past its timeout and has no member in `needed`.

        Those in `released` do not wait for the timeout.
        """
        expired = []
        if self._spec.shrinks_blindly:
            self._pinned |= {m.node_type for m in self._members if self._expects_work(m, needed)}
        for hosts in self._replicas():
            idle_s = [host.idle_since_s for host in hosts if host.idle_since_s is not None]
            # A replica that only partly came up goes when the hosts that did are idle.
            waiting = sum(host.can_be_cancelled for host in hosts)
            if (
                not idle_s
                or len(idle_s) + waiting < len(hosts)
                or any(h.id in needed for h in hosts)
            ):
                continue
            timeout_s, since_s = self._spec.idle_timeout_of(hosts[0].node_type), max(idle_s)
            is_released = any(host.id in released for host in hosts)
            if self._now_s <= since_s + timeout_s and not is_released:
                self.due_s = min(self.due_s, since_s + timeout_s)
                message = f"it has been idle for less than the timeout of {duration(timeout_s)}"
                self._keep(hosts, Reason(Code.IDLE_WITHIN_TIMEOUT, message))
            elif all(map(self._can_go, hosts)):
                idle = duration(self._now_s - since_s)
                message = f"idle for {idle}, past the timeout of {duration(timeout_s)}"
                reason = _GANG_DEADLINE if is_released else Reason(Code.IDLE_TIMEOUT, message)
                expired.append((since_s, reason, hosts))
        for _, reason, hosts in sorted(expired, key=lambda entry: entry[0]):
            self._remove(hosts, reason)

    def _expects_work(self, member: ClusterNode, needed: Mapping[str, Reason]) -> bool:
        if member.idle_since_s is None:
            return False
        if member.id in needed and needed[member.id].code in (Code.DEMAND, Code.WAITING_FOR_GANG):
            return True
        due_s = member.idle_since_s + self._spec.idle_timeout_of(member.node_type)
        if self._now_s <= due_s:
            self.due_s = min(self.due_s, due_s)
        return self._now_s <= due_s

    def kept(self, needed: Mapping[str, Reason]) -> list[Verdict]:
        over = {name: self._excess(name) for name in self._workers}
        return [
            Verdict(member.id, member.node_type, self._why_kept(member, needed, over))
            for member in self.remaining()
        ]

    def _why_kept(
        self, member: ClusterNode, needed: Mapping[str, Reason], over: Mapping[str, str | None]
    ) -> Reason:
        if member.is_head:
            return _HEAD
        if self._spec.read_only:
            return ONLY_OBSERVES
        if member.instance is None:
            return _UNMANAGED if self._spec.manages(member.node_type) else _LEFT_ALONE
        if member.node is not None and member.node.idle_since_s is None:
            if excess := over[member.node_type]:
                return Reason(Code.BUSY_OVER_MAXIMUM, f"{excess}, but it holds work")
            if member.node.activity:
                return _why_active(member.node.activity)
            return _OBJECTS if _uses_only_its_store(member.node) else _BUSY
        if reason := needed.get(member.id) or self._stays.get(member.id):
            return reason
        if member.node is None or member.instance.is_held(self._now_s):
            return member.instance.reason
        return _REPLICA_IN_USE if member.instance.replica_id else member.instance.reason

    def _replicas(self) -> Iterable[Replica]:
        replicas: dict[tuple[str, str], Replica] = {}
        for member in () if self._spec.read_only else self.remaining():
            busy = member.node is not None and member.idle_since_s is None
            if member.instance is None or member.is_head:
                continue
            if member.instance.replica_id or not busy:
                replicas.setdefault(member.instance.replica, []).append(member)
        return replicas.values()

    def _can_go(self, member: ClusterNode) -> bool:
        instance = member.instance
        assert instance is not None
        if member.node is None:
            return self._can_cancel(member)
        if instance.keep_until_s is not None and instance.is_held(self._now_s):
            self.due_s = min(self.due_s, instance.keep_until_s)
            return False
        return instance.state is InstanceState.RUNNING and member.idle_since_s is not None

    def _can_cancel(self, member: ClusterNode) -> bool:
        """Where the provider picks what goes, lowering a count could take a node that works."""
        is_unsent = member.instance is not None and member.instance.state is InstanceState.QUEUED
        return member.can_be_cancelled and (is_unsent or not self._spec.shrinks_blindly)

    def _why_pool_stays(self, name: str) -> Reason | None:
        if self._spec.shrinks_blindly and name == self._spec.head_node_type:
            return HEADS_POOL
        if name in self._pinned:
            return _POOL_IN_USE
        return None if self._spec.may_remove_nodes else _SHRINK_NOT_ALLOWED

    def _excess(self, name: str, cluster_too: bool = True) -> str | None:
        """The maximum that a worker of this type is beyond, as a sentence."""
        node_type, workers = self._spec.node_types.get(name), self._workers
        if node_type is not None and workers[name] > node_type.max_workers:
            have = counted(workers[name], "worker")
            return f"{name} has {have} against a maximum of {node_type.max_workers}"
        if cluster_too and workers.total() > self._spec.max_workers and not self._spec.read_only:
            have = counted(workers.total(), "worker")
            return f"the cluster has {have} against a maximum of {self._spec.max_workers}"
        return None

    def _minimum(self, hosts: Replica, others_going: int = 0) -> Reason | None:
        name = hosts[0].node_type
        least = self._spec.node_types[name].min_workers if name in self._spec.node_types else 0
        serving = sum(host.is_serving for host in hosts)
        is_needed = serving and self._serving[name] - others_going - serving < least
        return Reason(Code.MINIMUM, f"{name} has a minimum of {least}") if is_needed else None

    def _remove(self, hosts: Replica, reason: Reason) -> None:
        name = hosts[0].node_type
        needs_drain = any(host.node is not None for host in hosts)
        if minimum := self._minimum(hosts):
            self._keep(hosts, minimum)
        elif needs_drain and (stays := self._why_pool_stays(name)):
            # Those that the minimum would keep anyway must not be reported as a saving.
            surplus, ids = self._surplus[name], {host.id for host in hosts}
            if minimum := self._minimum(hosts, len(surplus) - len(ids & surplus)):
                self._keep(hosts, minimum)
            else:
                surplus |= ids
                self._keep(hosts, stays)
        elif needs_drain and self._drains_left < 1:
            policy = self._spec.policy
            budgets = {
                "max_concurrent_drains": policy.max_concurrent_drains,
                "max_removals_per_minute": policy.max_removals_per_minute,
            }
            named = " and ".join(f"{key} is {n}" for key, n in budgets.items() if n is not None)
            self._keep(hosts, Reason(Code.DRAIN_BUDGET, f"it waits its turn, since {named}"))
            if policy.max_removals_per_minute:
                self.due_s = min(self.due_s, self._budget_grows_s)
        else:
            self._drains_left -= needs_drain
            self._serving[name] -= sum(host.is_serving for host in hosts)
            self._workers[name] -= len(hosts)
            self.removed |= {host.id: Verdict(host.id, name, reason) for host in hosts}

    def _keep(self, hosts: Replica, reason: Reason) -> None:
        self._stays |= {host.id: reason for host in hosts}


def _order_of_leaving(hosts: Replica) -> tuple[float, ...]:
    """Hosts on their way, the least advanced first; then the longest idle."""
    if any(host.node is not None for host in hosts):
        return 1, max(host.idle_since_s or 0.0 for host in hosts)
    furthest = min(order_of_arrival(host.instance) for host in hosts if host.instance is not None)
    return 0, *(-each for each in furthest)


@lru_cache(maxsize=256)
def _why_active(activity: tuple[str, ...]) -> Reason:
    if all(OBJECT_STORE in each for each in activity):
        return _OBJECTS
    return Reason(Code.BUSY, f"it holds work: {' '.join(activity)}")


def _uses_only_its_store(node: Node) -> bool:
    holds_objects = node.available.get(OBJECT_STORE, 0) < node.total.get(OBJECT_STORE, 0)
    return holds_objects and not node.has_room_in_use
