"""Keeps track of the room and the launches of one plan, as its tiers are served one by one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Demand
from heliostat.model.plan import DemandKind, Launch, Placement
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Reason
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.explain import sentences
from heliostat.planner.scale_up.purchase import (
    NO_LOAD,
    Load,
    NewReplica,
    Purchase,
    less,
    purchase,
    room_after,
)
from heliostat.planner.scale_up.staged_launch import Stage
from heliostat.planner.scale_up.warm_start import last_loads, reuse
from heliostat.planner.supply.capacity import Replica
from heliostat.planner.supply.node_types import labels_of
from heliostat.planner.supply.offers import PurchaseLimits


class Allocation:
    def __init__(self, removals: Removals, stage: Stage) -> None:
        self.inputs, self.removals, self.stage = removals.inputs, removals, stage
        self.launches: list[Launch] = []
        self.price_per_hour = 0.0
        self.bought_for: set[DemandKind] = set()
        self.planned: dict[str, ClusterNode] = {}
        """The hosts that this plan launches. Later tiers can use the room that is left on them."""
        self.work: dict[str, Load] = {}
        """By node: the pending work that is to run on it."""
        self.gang_nodes: defaultdict[int, list[ClusterNode]] = defaultdict(list)
        self._taken: defaultdict[str, list[tuple[Load, Demand]]] = defaultdict(list)
        self._covered: defaultdict[str, list[tuple[Load, Demand]]] = defaultdict(list)
        """The same for `request_resources`, which counts a node's whole size."""

    def room_for(self, tier: Tier, stalled: Sequence[ClusterNode] = ()) -> list[ClusterNode]:
        """The nodes on which `tier` may go, each with the room that earlier passes have left."""
        removed, causes = self.removals.removed, self.inputs.stalls.causes
        by_total = tier.kind is DemandKind.FLOOR
        nodes = self.inputs.capacity.with_room_for(tier.demand, by_total=by_total)
        if removed or causes:
            nodes = [each for each in nodes if each.id not in removed and each.id not in causes]
        nodes += [*self.planned.values(), *stalled]
        taken = self._covered if by_total else self._taken
        return (
            [_loaded(x, taken[x.id], by_total) if x.id in taken else x for x in nodes]
            if taken
            else nodes
        )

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
            # Without its empty nodes, the planner would make the plan that bought them.
            usable = {each.id for each in empty}
            whole = [hosts for hosts in replicas if all(host.id in usable for host in hosts)]
            again = self.pack(tier, terms, nodes, whole)
            is_same = len(again.loads) and not again.replicas
            return min(again, fresh, key=lambda each: each.rank(terms)) if is_same else fresh
        loads = last_loads(*last, tier.demand, [n for n in empty if n.id not in self._taken])
        if not loads:
            return fresh
        nodes = [
            _loaded(n, [(loads[n.id], tier.demand)], False) if n.id in loads else n for n in nodes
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
    ) -> dict[str, Load]:
        """Carry out a purchase, and return its loads by node, those on new hosts included."""
        loads = dict(bought.loads)
        avoided = (
            self.inputs.memory.unschedulable.avoided() if tier.kind is DemandKind.REQUEST else {}
        )
        by_type: defaultdict[str, list[NewReplica]] = defaultdict(list)
        for replica in bought.replicas:
            by_type[replica.node_type.name].append(replica)
        for replicas in by_type.values():
            loads |= self.launch(
                replicas, sentences.why_launched(terms, tier.kind, tier.demand, replicas, avoided)
            )
            self.bought_for.add(tier.kind)
        self.claim(tier, loads, sentences.KEPT_FOR[tier.kind])
        if by_type:
            self.make_way(making_way, by_type.keys(), within_budget=True)
        return loads

    def claim(self, tier: Tier, loads: dict[str, Load], reason: Reason) -> None:
        taken = self._covered if tier.kind is DemandKind.FLOOR else self._taken
        for key, load in loads.items():
            taken[key].append((load, tier.demand))
            self.removals.claims.setdefault(key, reason)
            if tier.kind is DemandKind.REQUEST:
                node = self.planned.get(key) or self.inputs.capacity.get(key)
                assert node is not None
                self.removals.work_expected.add(node.node_type)
                for gang in {gang for gang, _ in load.gang_bundles}:
                    self.gang_nodes[gang].append(node)

    def launch(self, replicas: list[NewReplica], reason: Reason) -> dict[str, Load]:
        """`replicas` are of one type. Returns the loads of their hosts."""
        node_type, loads = replicas[0].node_type, {}
        name, labels = node_type.name, labels_of(node_type)
        for size, load in (host for each in replicas for host in each.hosts):
            key = f"planned/{len(self.planned)}"
            node = ClusterNode(
                key, name, None, None, True, size, size, labels, False, True, True, None
            )
            self.planned[key] = node
            if load is not NO_LOAD:
                loads[key] = load
        hosts = len(replicas) * node_type.hosts_per_replica
        self.removals.count.add([node], hosts)
        self.launches.append(Launch(name, hosts, reason))
        self.price_per_hour += hosts * self.inputs.view.prices.per_host[name]
        return loads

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
        self.removals.claims.clear()
        self._taken.clear()
        self._covered.clear()

    def placements(self) -> Iterator[Placement]:
        new: Counter[tuple[str, Load]] = Counter()
        for key, load in self.work.items():
            if key in self.planned:
                new[self.planned[key].node_type, load] += 1
            elif node := self.inputs.capacity.get(key):
                yield Placement(key, node.node_type, 1, *load)
        yield from (Placement(None, name, copies, *load) for (name, load), copies in new.items())


def _loaded(node: ClusterNode, loads: list[tuple[Load, Demand]], by_total: bool) -> ClusterNode:
    room = node.total if by_total else node.free
    for load, demand in loads:
        room = room_after(room, load, demand)
    return node._replace(total=room) if by_total else node._replace(free=room)
