"""Takes replicas out of a plan, unless a minimum, a job, the budget or the mode keeps them."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from copy import copy
from typing import NamedTuple

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle
from heliostat.model.fleet import REMOVAL_WINDOW_S, Drain, InstanceState
from heliostat.model.plan import Removal
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason, for_minimum
from heliostat.model.write_status import NEVER_DRAINS, Mode
from heliostat.planner.disruption import count_only_pools, needed_by_job
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.supply.capacity import Replica, order_of_arrival
from heliostat.planner.supply.node_fit import could_hold_any

_CLOCK_SLACK_S = 1.0


class Candidate(NamedTuple):
    hosts: Replica
    reason: Reason
    drain: Drain = Drain.IDLE
    leaving_first: int = 0
    """Hosts of its type that stay for now, but that a minimum should not keep in its place."""
    is_faulty: bool = False
    """A minimum does not keep it, since another node is launched in its place."""
    unchecked_after_s: float = -math.inf
    """If there is no GCS to list the actors, it goes without that check after this time."""


class Removals:
    def __init__(self, inputs: PlanInputs) -> None:
        self.inputs = inputs
        self.count = inputs.capacity.count()
        """The workers as the plan stands. Stalled hosts that can be withdrawn are not counted."""
        self.uncounted = set(inputs.stalls.movable)
        self.claims: dict[str, Reason] = {}
        """By node: the demand that needs it."""
        self.work_expected: set[str] = set()
        """The node types on whose nodes pending work is about to start."""
        self.removed: dict[str, Removal] = {}
        self.stays: dict[str, Reason] = {}
        """Why each candidate that was not removed stays."""
        self.cancelled: Counter[str] = Counter()
        """By node type: the replicas that were removed before they had a node."""
        self.needs_actor_list = self.needs_newer_actor_list = False
        self.due_s = math.inf
        """When the next of the nodes that stay may go."""
        self._drains_left = inputs.view.fleet.drains_allowed(inputs.spec.policy, inputs.now_s)
        self._pool_surplus: Counter[str] = Counter()
        stalled = [inputs.capacity.others[each] for each in inputs.stalls.causes]
        self.count.add((each for each in stalled if each.id in self.uncounted), -1)
        self.count.waive(x for x in stalled if x.id in inputs.stalls.queued - self.uncounted)

    def run(
        self,
        method: Callable[["Removals"], Iterable[Candidate]],
        unless_it_fits: Collection[Bundle] = (),
    ) -> None:
        for each in method(self):
            if not any(could_hold_any(host, unless_it_fits) for host in each.hosts):
                self.remove(each)

    def remove(self, candidate: Candidate) -> bool:
        hosts, name = candidate.hosts, candidate.hosts[0].node_type
        if stays := self._why_it_stays(candidate):
            self.stays |= {x.id: stays for x in hosts if not self.is_kept_for_job(x.id)}
            return False
        needs_drain = any(host.node is not None for host in hosts)
        self._drains_left -= needs_drain
        self.cancelled[name] += not needs_drain and hosts[0].id not in self.inputs.stalls.movable
        self.count.add((host for host in hosts if host.id not in self.uncounted), -1)
        # A node that drains with work on it keeps its place under the maximums.
        if candidate.drain is Drain.GRACEFUL and hosts[0].idle_since_s is None:
            self.count.add(host._replace(node=None, is_serving=False) for host in hosts)
        reason = candidate.reason
        if needs_drain and candidate.drain is not Drain.EVICT:
            reason = needed_by_job.with_warning(reason, self.inputs.view.snapshot)
        self.removed |= {h.id: Removal(h.id, name, reason, candidate.drain) for h in hosts}
        return True

    def removable(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Those of `candidates` that could all be removed together. None is removed yet."""
        trial = copy(self)
        trial.count, trial._pool_surplus = self.count.without(()), self._pool_surplus.copy()
        trial.removed, trial.stays, trial.cancelled = {}, {}, Counter()
        found = [each for each in candidates if trial.remove(each)]
        self.needs_actor_list |= trial.needs_actor_list
        self.needs_newer_actor_list |= trial.needs_newer_actor_list
        self.wake_at(trial.due_s)
        if needed_by_job.MAY_BE_NEEDED in trial.stays.values():
            # The idle node that waits for the list may make closing a busy one needless.
            return [each for each in found if each.drain is not Drain.CLOSE]
        return found

    def is_kept_for_job(self, instance_id: str) -> bool:
        """The node would go, if it were known that no job depends on it."""
        stays = self.stays.get(instance_id)
        return stays is not None and stays.code in (Code.NEEDED_BY_JOB, Code.MAY_BE_NEEDED_BY_JOB)

    def unclaimed(self, nodes: Iterable[ClusterNode]) -> list[Replica]:
        """The replicas of `nodes` that the plan so far neither needs nor removes."""
        claims, removed = self.claims, self.removed
        free = [node for node in nodes if node.id not in claims and node.id not in removed]
        return [
            hosts
            for hosts in self.inputs.capacity.replicas_of(free)
            if len(hosts) == 1 or not any(host.id in claims for host in hosts)
        ]

    def can_go(self, node: ClusterNode, *, busy_too: bool = False) -> bool:
        """It can be cancelled or drained now, as far as its own state goes."""
        instance = node.instance
        assert instance is not None
        if node.node is None:
            # Where the provider picks what goes, lowering a count could take a node that works.
            is_safe = (
                instance.state is InstanceState.QUEUED
                or not self.inputs.spec.traits.removes_by_count
            )
            return node.can_be_cancelled and is_safe
        if instance.hindrance is WaitReason.UNDELETABLE:
            return False
        if instance.keep_until_s is not None and instance.is_held(self.inputs.now_s):
            self.wake_at(instance.keep_until_s)
            return False
        is_empty = node.idle_since_s is not None
        return instance.state is InstanceState.RUNNING and (is_empty or busy_too)

    def wake_at(self, time_s: float) -> None:
        self.due_s = min(self.due_s, time_s)

    def minimum(self, hosts: Replica, leaving_first: int = 0) -> Reason | None:
        """Why a minimum keeps these hosts, if it does."""
        name = hosts[0].node_type
        known = self.inputs.spec.node_types.get(name)
        if known is None or not known.min_workers:
            return None
        serving = sum(host.is_serving and host.id not in self.uncounted for host in hosts)
        if serving and self.count.serving[name] - leaving_first - serving < known.min_workers:
            return for_minimum(name, known.min_workers)
        return None

    def _why_it_stays(self, candidate: Candidate) -> Reason | None:
        hosts, inputs = candidate.hosts, self.inputs
        if not candidate.is_faulty and (minimum := self.minimum(hosts, candidate.leaving_first)):
            return minimum
        if all(host.node is None for host in hosts):
            return None
        # An eviction is meant to end work, and closing a node has stricter rules of its own.
        if candidate.drain in (Drain.EVICT, Drain.CLOSE):
            return self._why_no_drain_is_allowed(hosts)
        self.needs_actor_list |= not inputs.is_one_shot
        if needed_by_job.is_needed_by_job(inputs.view.snapshot, hosts):
            is_listed = inputs.view.snapshot.nodes_with_actors is not None
            return needed_by_job.NEEDED_BY_JOB if is_listed else needed_by_job.WAS_NEEDED_BY_JOB
        if stays := self._why_no_drain_is_allowed(hosts):
            return stays
        return needed_by_job.MAY_BE_NEEDED if self._waits_for_actor_list(candidate) else None

    def _waits_for_actor_list(self, candidate: Candidate) -> bool:
        inputs, snapshot = self.inputs, self.inputs.view.snapshot
        if inputs.is_one_shot:
            return False
        if snapshot.nodes_with_actors is None:
            after_s = candidate.unchecked_after_s
            if inputs.spec.hub_defaults and candidate.drain is Drain.IDLE:
                # They may be why it goes early, and a driver that nobody can see would go with it.
                timeout_s = inputs.spec.idle_timeout_of(candidate.hosts[0].node_type)
                after_s = max(after_s, last_busy_s(candidate.hosts) + timeout_s)
            if inputs.now_s <= after_s:
                self.wake_at(after_s)
                return True
        elif needed_by_job.is_list_too_old(snapshot, candidate.hosts):
            self.needs_newer_actor_list = True
            return True
        return not inputs.has_actor_list

    def _why_no_drain_is_allowed(self, hosts: Replica) -> Reason | None:
        inputs = self.inputs
        name, policy = hosts[0].node_type, inputs.spec.policy
        if stays := count_only_pools.why_pool_stays(inputs, name, name in self.work_expected):
            if known := self.stays.get(hosts[0].id):
                return known
            # Those that the minimum would keep anyway must not be reported as a saving.
            minimum = self.minimum(hosts, self._pool_surplus[name])
            self._pool_surplus[name] += 0 if minimum else len(hosts)
            return minimum or stays
        if inputs.mode is Mode.SCALE_UP_ONLY:
            return NEVER_DRAINS
        if self._drains_left >= 1:
            return None
        if policy.max_removals_per_minute:
            ends_s = (each + REMOVAL_WINDOW_S for each in inputs.view.fleet.removal_times_s)
            later_s = (each for each in ends_s if each > inputs.now_s)
            self.wake_at(min(later_s, default=inputs.now_s + REMOVAL_WINDOW_S))
        budgets = {
            "max_concurrent_drains": policy.max_concurrent_drains,
            "max_removals_per_minute": policy.max_removals_per_minute,
        }
        named = " and ".join(f"{key} is {n}" for key, n in budgets.items() if n is not None)
        return Reason(Code.DRAIN_BUDGET, f"the node waits its turn to be drained, since {named}")


def order_of_leaving(hosts: Replica) -> tuple[object, ...]:
    """Hosts on their way, least advanced first; then nodes never used; then the longest idle."""
    if any(host.node is not None for host in hosts):
        return (
            1,
            not all(map(is_unused, hosts)),
            last_busy_s(hosts),
            hosts[0].id,
        )
    furthest = min(order_of_arrival(host.instance) for host in hosts if host.instance is not None)
    return 0, *(-each for each in furthest)


def last_busy_s(hosts: Replica) -> float:
    """When the last of its idle hosts fell idle, or 0 if none is idle."""
    return max(host.idle_since_s or 0 for host in hosts)


def is_unused(node: ClusterNode) -> bool:
    """It has run nothing yet, so it has none of the images and caches that make a node warm."""
    join_s = node.instance.join_time_s if node.instance else None
    if node.idle_since_s is None or join_s is None:
        return node.on_the_way
    return node.idle_since_s <= join_s + _CLOCK_SLACK_S
