"""Which members go, and why each of the others stays. A node that holds work never goes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from heliostat.model.fleet import BEING_DRAINED, Fleet, InstanceState
from heliostat.model.plan import Verdict
from heliostat.model.reason import ONLY_OBSERVES, Code, Reason, counted, duration
from heliostat.model.spec import ClusterSpec
from heliostat.planner.census import Member, workers_by_type

Replica = list[Member]

_HEAD = Reason(Code.HEAD, "it is the head")
_UNMANAGED = Reason(Code.UNMANAGED, "the provider does not have it, so it is never removed")
_LEFT_ALONE = Reason(Code.UNMANAGED, "its group is faulty or gone, so it is never removed")
_BUSY = Reason(Code.BUSY, "it holds work")
_REPLICA_IN_USE = Reason(Code.REPLICA_IN_USE, "another host of its replica has to stay")


class Removals:
    """Takes members out one replica at a time, keeping count of the minimums and the budget.

    Those that are beyond a maximum are out from the start.
    """

    def __init__(
        self, spec: ClusterSpec, fleet: Fleet, members: list[Member], now_s: float
    ) -> None:
        self.removed: dict[str, Verdict] = {}
        self.due_s = math.inf
        """When the next of the members that stay may go."""
        self._spec = spec
        self._members = members
        self._now_s = now_s
        self._workers = workers_by_type(members)
        self._serving = Counter([member.node_type for member in members if member.is_serving])
        self._stays: dict[str, Reason] = {}
        budget = spec.policy.max_concurrent_drains
        draining = {
            each.replica for each in fleet.instances.values() if each.state in BEING_DRAINED
        }
        self._drains_left = math.inf if budget is None else budget - len(draining)
        self._enforce_maximums()

    def remaining(self) -> list[Member]:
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

    def remove_idle(self, needed: Mapping[str, Reason], launched: Counter[str]) -> None:
        """Remove each replica that is idle past its timeout and has no member in `needed`."""
        self._serving += launched
        expired = []
        for hosts in self._replicas():
            if any(host.id in needed or host.idle_since_s is None for host in hosts):
                continue
            timeout_s = self._spec.idle_timeout_of(hosts[0].node_type)
            since_s = max(host.idle_since_s or 0.0 for host in hosts)
            if self._now_s <= since_s + timeout_s:
                self.due_s = min(self.due_s, since_s + timeout_s)
                message = f"it has been idle for less than the timeout of {duration(timeout_s)}"
                self._keep(hosts, Reason(Code.IDLE_WITHIN_TIMEOUT, message))
            elif all(map(self._can_go, hosts)):
                expired.append((since_s, timeout_s, hosts))
        for since_s, timeout_s, hosts in sorted(expired, key=lambda entry: entry[0]):
            idle = duration(self._now_s - since_s)
            message = f"idle for {idle}, past the timeout of {duration(timeout_s)}"
            self._remove(hosts, Reason(Code.IDLE_TIMEOUT, message))

    def kept(self, needed: Mapping[str, Reason]) -> list[Verdict]:
        over = {name: self._excess(name) for name in self._workers}
        return [
            Verdict(member.id, member.node_type, self._why_kept(member, needed, over))
            for member in self.remaining()
        ]

    def _why_kept(
        self, member: Member, needed: Mapping[str, Reason], over: Mapping[str, str | None]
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
                return Reason(Code.BUSY, f"it holds work: {' '.join(member.node.activity)}")
            return _BUSY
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

    def _can_go(self, member: Member) -> bool:
        instance = member.instance
        assert instance is not None
        if member.node is None:
            return member.on_the_way and instance.can_be_cancelled
        if instance.keep_until_s is not None and instance.is_held(self._now_s):
            self.due_s = min(self.due_s, instance.keep_until_s)
            return False
        return instance.state is InstanceState.RUNNING and member.idle_since_s is not None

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

    def _remove(self, hosts: Replica, reason: Reason) -> None:
        name = hosts[0].node_type
        least = self._spec.node_types[name].min_workers if name in self._spec.node_types else 0
        needs_drain = any(host.node is not None for host in hosts)
        if self._serving[name] - len(hosts) < least:
            self._keep(hosts, Reason(Code.MINIMUM, f"{name} has a minimum of {least}"))
        elif needs_drain and self._drains_left < 1:
            budget = self._spec.policy.max_concurrent_drains
            message = f"it waits its turn, since max_concurrent_drains is {budget}"
            self._keep(hosts, Reason(Code.DRAIN_BUDGET, message))
        else:
            self._drains_left -= needs_drain
            self._serving[name] -= len(hosts)
            self._workers[name] -= len(hosts)
            self.removed |= {host.id: Verdict(host.id, name, reason) for host in hosts}

    def _keep(self, hosts: Replica, reason: Reason) -> None:
        self._stays |= {host.id: reason for host in hosts}


def _order_of_leaving(hosts: Replica) -> tuple[int, float]:
    """Launches with no machine, then machines with no node, newest first; then the longest idle."""
    instances = [host.instance for host in hosts if host.instance is not None]
    if any(host.node is not None for host in hosts):
        return 2, max(host.idle_since_s or 0.0 for host in hosts)
    return any(each.has_machine for each in instances), -instances[0].create_time_s
