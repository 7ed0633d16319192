"""Keeps track of the room and the launches of one plan, as its tiers are served one by one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Demand
from heliostat.model.plan import DemandKind, Launch, Placement
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Reason
from heliostat.model.resize import growth
from heliostat.model.resources import Resources, total
from heliostat.model.spec import NodeType
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.explain import sentences
from heliostat.planner.scale_up.purchase import (
    NO_LOAD,
    Load,
    NewReplicas,
    Purchase,
    less,
    new_replicas,
    purchase,
    room_after,
)
from heliostat.planner.scale_up.rate_limit import replicas_at_once
from heliostat.planner.scale_up.staged_launch import Stage
from heliostat.planner.scale_up.warm_start import last_loads, latest_launches, reuse
from heliostat.planner.supply.capacity import Replica
from heliostat.planner.supply.node_types import labels_of
from heliostat.planner.supply.offers import PurchaseLimits


class Allocation:
    def __init__(self, removals: Removals, stage: Stage) -> None:
        self.inputs, self.removals, self.stage = removals.inputs, removals, stage
        self.launches: list[Launch] = []
        self.price_per_hour = 0.0
        self.bought_for: set[DemandKind] = set()
        self.postponed: list[NewReplicas] = []
        """The launches for work that wait for a back-off to end."""
        self.work: dict[str, Load] = {}
        """By node: the pending work that is to run on it."""
        self._new: list[tuple[NewReplicas, Tier | None, bool]] = []
        """Launches, each with its tier and whether it is to show among the placements."""
        self._planned: dict[str, ClusterNode] = {}
        """Earlier launches host by host, once a later tier has asked for the room left on them."""
        self.gang_nodes: defaultdict[int, list[ClusterNode]] = defaultdict(list)
        self.second_places: Counter[tuple[str, int]] = Counter()
        """By node type and placement group: the hosts that wait for it in another queue as well."""
        self._taken: defaultdict[str, list[tuple[Load, Demand]]] = defaultdict(list)
        self._covered: defaultdict[str, list[tuple[Load, Demand]]] = defaultdict(list)
        """The same for `request_resources`, which counts a node's whole size."""
        self.growing: dict[str, Resources] = {}
        """By node: the room that it gains by a resize, which is planned or under way."""
        self.why_grown: dict[str, Reason] = {}
        for key, resize in self.inputs.view.fleet.resizes.items():
            node = self.inputs.capacity.get(key)
            if node and node.node and (more := growth(node.total, resize.target)):
                self.grow(node, more)

    def room_for(self, tier: Tier, stalled: Sequence[ClusterNode] = ()) -> list[ClusterNode]:
        """The nodes on which `tier` may go, each with the room that earlier passes have left."""
        self._split_launches()
        removed, causes = self.removals.removed, self.inputs.stalls.causes
        by_total = tier.kind is DemandKind.FLOOR
        nodes = self.inputs.capacity.with_room_for(tier.demand, by_total=by_total)
        if self.growing:
            nodes = self._with_growing(nodes)
        if removed or causes:
            nodes = [each for each in nodes if each.id not in removed and each.id not in causes]
        nodes += [*self._planned.values(), *stalled]
        taken = self._covered if by_total else self._taken
        return (
            [loaded(x, taken[x.id], by_total) if x.id in taken else x for x in nodes]
            if taken
            else nodes
        )

    def room_left_on(self, node: ClusterNode, kind: DemandKind) -> ClusterNode:
        by_total = kind is DemandKind.FLOOR
        return loaded(node, (self._covered if by_total else self._taken).get(node.id, []), by_total)

    def grow(self, node: ClusterNode, more: Resources) -> None:
        """Count on `node` to gain this room, and count what that costs."""
        self.growing[node.id] = more
        self.removals.count.surcharge(self.price_of_growing(node, more) * node.is_worker)

    def price_of_growing(self, node: ClusterNode, more: Resources) -> float:
        prices, name = self.inputs.view.prices, node.node_type
        return prices.of(name, total([node.total, more])) - prices.of(name, node.total)

    def pack(
        self,
        tier: Tier,
        terms: PurchaseLimits,
        nodes: list[ClusterNode],
        without: Sequence[Replica] = (),
    ) -> Purchase:
        """Pack as if the replicas `without` were gone, and then use them in place of launches."""
        absent = {host.id: host for hosts in without for host in hosts}
        is_work = tier.kind is DemandKind.REQUEST
        bought = purchase(
            terms,
            self.removals.count.without(absent.values()) if absent else self.removals.count,
            [each for each in nodes if each.id not in absent] if absent else nodes,
            tier.demand,
            self.inputs.memory.unschedulable.avoided() if is_work else {},
            by_total=tier.kind is DemandKind.FLOOR,
        )
        reuse(bought, without, tier.demand)
        return bought

    def pack_steadily(
        self, tier: Tier, terms: PurchaseLimits, nodes: list[ClusterNode]
    ) -> Purchase:
        """Pack afresh. If that buys or leaves something, see whether the last plan did better."""
        fresh = self.pack(tier, terms, nodes)
        if not (fresh.replicas or fresh.left.has_work):
            return fresh
        empty = [n for n in nodes if n.instance and (n.on_the_way or n.idle_since_s is not None)]
        replicas = self.removals.unclaimed(each for each in empty if each.is_worker)
        if not replicas:
            return fresh
        last = self.inputs.memory.assignment
        if last is None or tier.kind is not DemandKind.REQUEST:
            # Without the nodes that it bought, the planner would make the same plan again.
            usable = {each.id for each in empty}
            whole = [hosts for hosts in replicas if all(host.id in usable for host in hosts)]
            for batch in latest_launches(whole, self.inputs.spec, self.removals.count):
                again = self.pack(tier, terms, nodes, batch)
                if again.loads and not again.replicas:
                    return min(again, fresh, key=lambda each: each.rank(terms))
            return fresh
        loads = last_loads(*last, tier.demand, [n for n in empty if n.id not in self._taken])
        if not loads:
            return fresh
        nodes = [
            loaded(n, [(loads[n.id], tier.demand)], False) if n.id in loads else n for n in nodes
        ]
        warm = self.pack(tier._replace(demand=less(tier.demand, loads.values())), terms, nodes)
        warm.loads |= {key: load.plus(warm.loads.get(key, NO_LOAD)) for key, load in loads.items()}
        return min(warm, fresh, key=lambda each: each.rank(terms))

    def commit(
        self,
        tier: Tier,
        terms: PurchaseLimits,
        bought: Purchase,
        making_way: Sequence[Candidate] = (),
        *,
        is_placed: bool = True,
    ) -> None:
        """Carry out a purchase. Without `is_placed`, its work is still reported as waiting."""
        is_work = tier.kind is DemandKind.REQUEST
        avoided = self.inputs.memory.unschedulable.avoided() if is_work else {}
        by_type: defaultdict[str, list[NewReplicas]] = defaultdict(list)
        for each in bought.replicas:
            by_type[each.node_type.name].append(each)
        for replicas in by_type.values():
            reason = sentences.why_launched(terms, tier.kind, tier.demand, replicas, avoided)
            self.launch(replicas, reason, tier, is_placed and is_work)
            self.bought_for.add(tier.kind)
        self.expect_hosts(bought.replicas)
        self.claim(tier, bought.loads, sentences.KEPT_FOR[tier.kind], is_placed and is_work)
        if by_type:
            self.make_way(making_way, by_type.keys(), within_budget=True)

    def claim(
        self, tier: Tier, loads: dict[str, Load], reason: Reason, is_placed: bool = False
    ) -> None:
        for key, load in loads.items():
            self._take(tier, key, load, is_placed)
            self.removals.claims.setdefault(key, reason)
            if tier.kind is DemandKind.REQUEST:
                node = self._planned.get(key) or self.inputs.capacity.get(key)
                assert node is not None
                self.removals.work_expected.add(node.node_type)
                for gang in {gang for gang, _ in load.gang_bundles}:
                    self.gang_nodes[gang].append(node)

    def expect_hosts(self, replicas: list[NewReplicas]) -> None:
        """Note the new hosts for which placement groups have to wait."""
        for each in replicas:
            for size, load in each.hosts:
                for gang in {gang for gang, _ in load.gang_bundles}:
                    self.gang_nodes[gang] += [_new_host("", each.node_type, size)] * each.copies

    def launch(
        self,
        replicas: list[NewReplicas],
        reason: Reason,
        tier: Tier | None = None,
        is_placed: bool = False,
    ) -> None:
        """`replicas` are of one type."""
        node_type, hosts = replicas[0].node_type, sum(each.host_count for each in replicas)
        self._new += [(each, tier, is_placed) for each in replicas]
        self.removals.count.add([_new_host("", node_type, node_type.resources)], hosts)
        self.launches.append(Launch(node_type.name, hosts, reason))
        self.price_per_hour += hosts * self.inputs.view.prices.per_host[node_type.name]

    def launch_up_to(self, name: str, hosts: int, reason: Reason) -> None:
        """Launch for no pending work, as far as the limits allow and that work leaves room."""
        inputs, count = self.inputs, self.removals.count
        if hosts <= 0 or self.postponed or name in inputs.stalls.backing_off:
            return
        node_type, price = inputs.spec.node_types[name], inputs.view.prices.per_host[name]
        size = node_type.hosts_per_replica
        room = min(
            node_type.max_workers - count.of(name),
            count.slots,
            (count.budget + PRICE_SLACK) / price if price else hosts,
            size * replicas_at_once(inputs.spec, count.running[name] // size) - count.coming[name],
        )
        if (replicas := min(math.ceil(hosts / size), int(room // size))) > 0:
            self.launch(new_replicas(node_type, replicas), reason)

    def unclaimed_empty(self, name: str) -> list[ClusterNode]:
        """The idle nodes of a type, and then those on their way, that the plan has no use for."""
        capacity, removals = self.inputs.capacity, self.removals
        return [
            each
            for each in (*capacity.idle, *capacity.just_joined, *capacity.coming)
            if each.node_type == name and each.is_serving
            if each.id not in removals.claims and each.id not in removals.removed
            if each.id not in self.inputs.stalls.causes
        ]

    def make_way(
        self, candidates: Sequence[Candidate], launched: Set[str], *, within_budget: bool
    ) -> None:
        """Remove just enough of `candidates` to keep the launches within the limits."""
        count, types = self.removals.count, self.inputs.spec.node_types
        # What a type must lose anyway also counts for the cluster, so the types go first.
        for cluster_too in (False, True):
            for each in candidates:
                name = each.hosts[0].node_type
                is_over = name in launched and count.of(name) > types[name].max_workers
                if cluster_too:
                    is_over = count.slots < 0 or (within_budget and count.budget < -PRICE_SLACK)
                if is_over and self.removals.unclaimed(each.hosts[:1]):
                    self.removals.remove(each)

    def forget_claims(self) -> None:
        """Keep the launches so far, but leave all nodes free for the tiers that follow."""
        self._split_launches()
        self.removals.claims.clear()
        self._taken.clear()
        self._covered.clear()

    def placements(self) -> Iterator[Placement]:
        new: Counter[tuple[str, Load]] = Counter()
        for key, load in self.work.items():
            if key in self._planned:
                new[self._planned[key].node_type, load] += 1
            elif node := self.inputs.capacity.get(key):
                yield Placement(key, node.node_type, 1, *load)
        for each, _, is_placed in self._new:
            for _, load in each.hosts:
                new[each.node_type.name, load] += each.copies * (is_placed and any(load))
        yield from (Placement(None, name, copies, *load) for (name, load), copies in (+new).items())

    def _with_growing(self, nodes: list[ClusterNode]) -> list[ClusterNode]:
        by_id = {each.id: each for each in nodes}
        for key, more in self.growing.items():
            if node := by_id.get(key) or self.inputs.capacity.get(key):
                by_id[key] = enlarged(node, more)
        return list(by_id.values())

    def _take(self, tier: Tier, key: str, load: Load, is_placed: bool) -> None:
        taken = self._covered if tier.kind is DemandKind.FLOOR else self._taken
        taken[key].append((load, tier.demand))
        if is_placed:
            self.work[key] = self.work.get(key, NO_LOAD).plus(load)

    def _split_launches(self) -> None:
        """A plan may launch 100,000 hosts, so they get records only when something needs them."""
        for each, tier, is_placed in self._new:
            for size, load in each.hosts * each.copies:
                key = f"planned/{len(self._planned)}"
                self._planned[key] = _new_host(key, each.node_type, size)
                if tier is not None and any(load):
                    self._take(tier, key, load, is_placed)
        self._new = []


def enlarged(node: ClusterNode, more: Resources) -> ClusterNode:
    return node._replace(total=total([node.total, more]), free=total([node.free, more]))


def _new_host(key: str, node_type: NodeType, size: Resources) -> ClusterNode:
    labels = labels_of(node_type)
    return ClusterNode(
        key, node_type.name, None, None, True, size, size, labels, False, True, True, None
    )


def loaded(node: ClusterNode, loads: list[tuple[Load, Demand]], by_total: bool) -> ClusterNode:
    room = node.total if by_total else node.free
    for load, demand in loads:
        room = room_after(room, load, demand)
    return node._replace(total=room) if by_total else node._replace(free=room)
