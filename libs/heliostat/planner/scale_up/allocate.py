"""Serves each tier of demand from the best supply that has room for it.

A tier goes down this list, and each step gets only what the steps before it left:

1. Nodes that are live or on their way, nodes that can grow in place, and launches within limits.
2. Launches of types that failed when they were last tried.
3. Launches that have waited long behind a scheduling gate, and further ones in the same queue. At a
   limit, some of their places first go to types that are not known to be gated.
4. The places of nodes that could be removed anyway, such as those past their idle timeout.
5. Accelerator nodes for work that needs none, if it has waited or can run in no other way.
6. For old work, the places of nodes that are in its way.
7. Stalled launches and backed-off types. What lands here is still reported as waiting, but a host
   keeps its place in a queue, and a placement group keeps the nodes that it already has.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Demand, DemandKey, Request
from heliostat.model.fleet import Drain
from heliostat.model.plan import DemandKind
from heliostat.model.prices import PRICE_SLACK
from heliostat.model.reason import Code, Reason, for_minimum
from heliostat.planner.demand.short_backlog import PutOff
from heliostat.planner.demand.tiers import Tier
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.disruption.idle import idle_nodes
from heliostat.planner.disruption.make_room_at_maximum import trades_for
from heliostat.planner.disruption.too_expensive import too_expensive_for
from heliostat.planner.disruption.unneeded_launch import unneeded_launches
from heliostat.planner.explain.sentences import FOR_DEMAND, KEPT_FOR
from heliostat.planner.inputs import PlanInputs
from heliostat.planner.scale_up.accelerators import has_waited, may_use_accelerators
from heliostat.planner.scale_up.allocation import Allocation
from heliostat.planner.scale_up.purchase import (
    Load,
    NewReplicas,
    Purchase,
    held_by,
    less,
    new_replicas,
    price_of,
    purchase,
)
from heliostat.planner.scale_up.queue_places import keep_places, long_gated, places_to_trade
from heliostat.planner.scale_up.rate_limit import hold_back, keep_at_most
from heliostat.planner.scale_up.resize import choose_nodes_to_grow
from heliostat.planner.supply.node_fit import could_hold_any
from heliostat.planner.supply.offers import PurchaseLimits, for_minimums, offers_within

_STAGED = Reason(
    Code.LAUNCH_STAGED,
    "waiting CPU work could fill new accelerator nodes, so they are launched in stages",
)
_FOR_WORK = Reason(
    Code.BACKING_OFF,
    "what the limits still allow is reserved for pending work whose node type is backed off",
)


@dataclass
class Served:
    """What became of one tier."""

    tier: Tier
    """With only the demand that has found no room so far."""
    on_live_nodes: list[Load] = field(default_factory=list)
    without_a_host: list[tuple[str, Load]] = field(default_factory=list)
    """By node type. It is filled only while some launch is gated."""
    held_back: Counter[tuple[int, Reason]] = field(default_factory=Counter)
    """By request and cause: how many have room within the limits, and are launched for later."""
    homeless: set[int] = field(default_factory=set)
    with_accelerators: set[DemandKey] = field(default_factory=set)
    """The demand for which accelerator nodes may be bought."""

    @property
    def waits(self) -> bool:
        return self.tier.demand.has_work


def serve_minimums(allocation: Allocation) -> None:
    spec, count = allocation.inputs.spec, allocation.removals.count
    if all(count.serving[name] >= each.min_workers for name, each in spec.node_types.items()):
        return
    removable = _removable(allocation)
    room = count.without(host for each in removable for host in each.hosts)
    wanted = for_minimums(spec, count, offers_within(_terms(allocation), room))
    launched = set()
    for (name, node_type), replicas in zip(spec.node_types.items(), wanted.tolist(), strict=True):
        if replicas:
            launched.add(name)
            reason = for_minimum(name, node_type.min_workers)
            allocation.launch(new_replicas(node_type, int(replicas)), reason)
    allocation.make_way(removable if launched else (), launched, within_budget=False)


def idle_nodes_limit_launches(inputs: PlanInputs, demand: Demand) -> bool:
    """The cluster's maximum may rule out the cheapest nodes, while idle ones count towards it."""
    count, types = inputs.capacity.count(), inputs.spec.node_types.values()
    bundles = sum(x.copies for x in demand.requests) + sum(len(x.bundles) for x in demand.gangs)
    within_types = sum(max(each.max_workers - count.of(each.name), 0) for each in types)
    if count.slots >= min(bundles, within_types):
        return False
    pending = inputs.view.snapshot.demand.bundles()
    return any(x.is_worker and not could_hold_any(x, pending) for x in inputs.capacity.idle)


def serve(allocation: Allocation, tier: Tier, *, idle_make_way: bool = False) -> Served:
    """With `idle_make_way`, a tier of work may at once replace idle nodes that no work fits on."""
    served, inputs, terms = Served(tier), allocation.inputs, _terms(allocation)
    if not served.waits:
        return served
    terms = replace(
        terms, has_waited=all(has_waited(inputs, tier, x) for x in tier.demand.pending())
    )
    is_work, failed = tier.kind is DemandKind.REQUEST, inputs.stalls.recently_failed
    if inputs.view.can_resize and (is_work or tier.kind is DemandKind.FLOOR):
        choose_nodes_to_grow(allocation, tier, terms)
    unwanted = [] if is_work else _too_expensive(allocation.removals, tier.demand)
    making_way = unwanted
    if idle_make_way:
        pending = inputs.view.snapshot.demand.bundles()
        making_way = [x for x in _removable(allocation) if not could_hold_any(x.hosts[0], pending)]
    _buy(
        allocation,
        served,
        replace(terms, backing_off={**terms.backing_off, **failed}),
        making_way,
        is_first=True,
    )
    if served.waits and failed:
        _buy(allocation, served, terms, unwanted)
    for places, excluded in places_to_trade(allocation) if inputs.stalls.gated else ():
        if served.waits and not any(x in allocation.removals.removed for x in inputs.stalls.gated):
            _buy(allocation, served, replace(terms, excluded=excluded), places)
    terms = replace(terms, backing_off=inputs.stalls.failing)
    if served.waits and inputs.stalls.gated:
        _buy(allocation, served, terms, unwanted, gated_too=True)
    if served.waits and (removable := _removable(allocation)):
        _buy(allocation, served, terms, removable)
    if unwanted:
        _keep_until_replaced(allocation, served, tier.demand, unwanted)
    if served.waits:
        served.with_accelerators = may_use_accelerators(served.tier, allocation.removals)
    if served.with_accelerators:
        anywhere = replace(terms, spares_accelerators=False)
        _buy(allocation, served, anywhere, _removable(allocation), only=served.with_accelerators)
    if served.waits and tier.is_old:
        for trade in trades_for(served.tier, allocation.removals):
            if trade.candidates and trade.node_types:
                excluded = frozenset(inputs.spec.node_types.keys() - trade.node_types)
                waiting, limits = served.tier.demand, replace(terms, excluded=excluded)
                making_way = _closing_no_more_for_the_hub(
                    allocation, served.tier, limits, trade.candidates
                )
                _buy(allocation, served, limits, making_way)
                if served.tier.demand != waiting:
                    break
    if served.waits and terms.backing_off:
        _try_stalled(allocation, served.tier)
    if served.without_a_host:
        stalled = [host for hosts in _stalled_within_limits(allocation) for host in hosts]
        keep_places(allocation, tier, _no_launches(allocation), served.without_a_host, stalled)
    return served


def _closing_no_more_for_the_hub(
    allocation: Allocation, tier: Tier, terms: PurchaseLimits, candidates: list[Candidate]
) -> list[Candidate]:
    """Under a hub's rates, busy nodes give up only the places that own prices would need.

    Otherwise rates that use up `max_price_per_hour`, or that favour many small nodes over a large
    one, would close them.
    """
    inputs, count = allocation.inputs, allocation.removals.count
    busy = [each for each in candidates if each.drain is Drain.CLOSE]
    if not (busy and inputs.has_hub_prices):
        return candidates
    idle = [each for each in candidates if each.drain is not Drain.CLOSE]
    count = count.without(host for each in idle for host in each.hosts)
    room = count.without(each.hosts[0] for each in busy).without_spending_limit()
    own_terms = replace(terms, prices=inputs.view.own_prices)
    bought = purchase(own_terms, room, [], tier.demand, {}, by_total=tier.kind is DemandKind.FLOOR)
    places = sum(each.host_count for each in bought.replicas) - count.slots
    return [*idle, *busy[: max(places, 0)]]


def serve_without_launches(allocation: Allocation, later: PutOff) -> Served:
    """Work for which nothing is bought yet still keeps the nodes that it fits on."""
    tier, terms = Tier(DemandKind.REQUEST, later.demand), _no_launches(allocation)
    served = Served(tier._replace(demand=Demand()))
    if later.reasons:
        held = allocation.pack(tier, terms, allocation.room_for(tier))
        allocation.commit(tier, terms, held)
        for index, reason in later.reasons.items():
            served.held_back[index, reason] = held.left.requests[index].copies
        served.held_back, served.tier = (
            +served.held_back,
            tier._replace(demand=held.left.only(lambda _: False)),
        )
    return served


def keep_launches_for_lagging_work(allocation: Allocation, demand: Demand) -> None:
    """Room that has just been taken still counts as free, which is no ground to cancel a launch.

    While nodes keep joining there is always some, so a few launches would seem unneeded.
    """
    capacity, removals = allocation.inputs.capacity, allocation.removals
    if not allocation.inputs.memory.lag.free or not any(unneeded_launches(removals, warm_too=True)):
        return
    nodes = ((capacity.get(key), load) for key, load in allocation.work.items())
    lagging = [load for node, load in nodes if node and capacity.is_lagging(node)]
    tier = Tier(DemandKind.REQUEST, held_by(demand, lagging))
    room = [each for each in allocation.room_for(tier) if not capacity.is_lagging(each)]
    for key in allocation.pack(tier, _no_launches(allocation), room).loads:
        if key in capacity.others and capacity.others[key].can_be_cancelled:
            removals.claims.setdefault(key, FOR_DEMAND)


def _buy(
    allocation: Allocation,
    served: Served,
    terms: PurchaseLimits,
    making_way: Sequence[Candidate] = (),
    *,
    only: set[DemandKey] | None = None,
    is_first: bool = False,
    gated_too: bool = False,
) -> None:
    """Pack what is left of a tier once. `making_way` are removed if launches need their places."""
    whole = served.tier.demand
    tier = served.tier._replace(demand=whole.only(only.__contains__) if only else whole)
    nodes = allocation.room_for(tier, long_gated(allocation) if gated_too else ())
    making_way = [x for x in making_way if allocation.removals.unclaimed(x.hosts[:1])]
    if is_first and not making_way:
        bought = allocation.pack_steadily(tier, terms, nodes)
    else:
        bought = allocation.pack(tier, terms, nodes, [each.hosts for each in making_way])
    for reason, waiting in _pace(allocation, tier, bought):
        for each in waiting:
            for index, copies in (pair for _, load in each.hosts for pair in load.requests):
                served.held_back[index, reason] += copies * each.copies
    allocation.commit(tier, terms, bought, making_way)
    holders = [(allocation.inputs.capacity.get(key), load) for key, load in bought.loads.items()]
    served.on_live_nodes += [load for node, load in holders if node and node.node]
    if allocation.inputs.stalls.has_gates:
        launches = ((node.instance, load) for node, load in holders if node and node.instance)
        served.without_a_host += [(x.node_type, load) for x, load in launches if not x.has_host]
        for each in bought.replicas:
            served.without_a_host += [(each.node_type.name, x) for _, x in each.hosts] * each.copies
    left, served.homeless = bought.left, served.homeless | bought.homeless
    if only:
        requests, gangs = (
            zip(left.requests, whole.requests, strict=True),
            zip(left.gangs, whole.gangs, strict=True),
        )
        left = Demand(
            tuple(new if old.bundle in only else old for new, old in requests),
            tuple(new if old.id in only else old for new, old in gangs),
        )
    served.tier = tier._replace(demand=left)


def _pace(
    allocation: Allocation, tier: Tier, bought: Purchase
) -> list[tuple[Reason, list[NewReplicas]]]:
    """Take the launches that must wait out of `bought`, and say why."""
    if not bought.replicas:
        return []
    spec, count = allocation.inputs.spec, allocation.removals.count
    held = []
    if tier.kind is not DemandKind.REQUEST and allocation.postponed:
        room = count.slots - sum(each.host_count for each in allocation.postponed)
        price = price_of([*allocation.postponed, *bought.replicas], allocation.inputs.view.prices)
        room *= price <= count.budget + PRICE_SLACK
        held.append((_FOR_WORK, keep_at_most(room, spec.node_types, bought)))
    if tier.kind is DemandKind.FLOOR:
        return held
    speed = f"upscaling_speed is {spec.upscaling_speed:g}, so more nodes follow as others join"
    held.append((Reason(Code.UPSCALING_SPEED, speed), hold_back(spec, count, bought)))
    if (stage := allocation.stage).hosts < math.inf:
        launched = (each for each in allocation.launches if each.node_type in stage.node_types)
        hosts = stage.hosts - sum(each.hosts for each in launched)
        # Once plain work has nodes of its own on their way, those are waited for.
        hosts *= not (stage.plain_first and DemandKind.REQUEST in allocation.bought_for)
        held.append((_STAGED, keep_at_most(hosts, stage.node_types, bought)))
    return held


def _keep_until_replaced(
    allocation: Allocation, served: Served, demand: Demand, unwanted: list[Candidate]
) -> None:
    """Keep unwanted nodes for what waits for a new node, and for what no other node holds.

    A node whose type has left the config is kept only for the first.
    """
    hosts = [host for each in unwanted for host in each.hosts]
    configured = [host for host in hosts if host.node_type in allocation.inputs.spec.node_types]
    pairs = zip(
        less(demand, served.on_live_nodes).requests, served.tier.demand.requests, strict=True
    )
    awaited = Demand(tuple(Request(each.bundle, each.copies - left.copies) for each, left in pairs))
    kept = KEPT_FOR[served.tier.kind]

    def hold(part: Demand, nodes: list[ClusterNode], reason: Reason) -> Tier:
        tier, ids = served.tier._replace(demand=part), {node.id for node in nodes}
        room = [each for each in allocation.room_for(tier) if each.id in ids]
        held = allocation.pack(tier, _no_launches(allocation), room)
        allocation.claim(tier, held.loads, reason)
        return tier._replace(demand=held.left)

    served.tier = hold(served.tier.demand, configured, kept)
    hold(awaited, hosts, kept._replace(message=f"{kept.message}, until other nodes have joined"))


def _try_stalled(allocation: Allocation, tier: Tier) -> None:
    removals, stalls = allocation.removals, allocation.inputs.stalls
    replicas = _stalled_within_limits(allocation)
    stalled = [host for hosts in replicas for host in hosts]
    revived = [host for host in stalled if host.id in removals.uncounted]
    removals.count.add(revived)
    terms = replace(_terms(allocation), backing_off={})
    bought = allocation.pack(
        tier, terms, allocation.room_for(tier, stalled + long_gated(allocation))
    )
    for hosts in replicas:
        if any(host.id in bought.loads or host.id in removals.claims for host in hosts):
            removals.uncounted -= {host.id for host in hosts}
            for host in hosts:
                message = (
                    "the launch has stalled, but no other node type can run its work: "
                    f"{stalls.causes[host.id]}"
                )
                removals.claims[host.id] = Reason(Code.KEEPS_ITS_PLACE, message)
    removals.count.add((host for host in revived if host.id in removals.uncounted), -1)
    # A type whose stalled hosts are about to be withdrawn must not be launched in their place.
    unused = (
        allocation.inputs.capacity.others[x] for x in stalls.queued if x not in removals.claims
    )
    blocked = stalls.blocked | {each.node_type for each in unused}
    if tier.kind is not DemandKind.FLOOR:
        hold_back(terms.spec, removals.count, bought)
    if any(each.node_type.name in blocked for each in bought.replicas):
        allocation.expect_hosts(bought.replicas)
        allocation.postponed += bought.replicas if tier.kind is DemandKind.REQUEST else ()
        bought.replicas = []
    allocation.commit(tier, terms, bought, is_placed=False)


def _stalled_within_limits(allocation: Allocation) -> list[list[ClusterNode]]:
    """Those that could be withdrawn stay only in the room that the fall-back has left."""
    inputs, removals = allocation.inputs, allocation.removals
    slots, budget, staying = removals.count.slots, removals.count.budget + PRICE_SLACK, []
    queued = (x for x in inputs.capacity.coming if x.id in inputs.stalls.queued)
    for replica in inputs.capacity.replicas_of(x for x in queued if x.id not in removals.removed):
        hosts = [host for host in replica if host.on_the_way]
        if hosts[0].id in removals.uncounted:
            price = sum(inputs.view.prices.of(host.node_type, host.total) for host in hosts)
            if len(hosts) > slots or price > budget:
                continue
            slots, budget = slots - len(hosts), budget - price
        staying.append(hosts)
    return staying


def _removable(allocation: Allocation) -> list[Candidate]:
    """Nodes that are only kept in case work comes must not keep out demand that is here."""
    removals = allocation.removals
    candidates = [*unneeded_launches(removals, warm_too=True), *idle_nodes(removals, warm_too=True)]
    return removals.removable(candidates) if candidates else []


def _too_expensive(removals: Removals, demand: Demand) -> list[Candidate]:
    """The price comes first, so that the list of actors is not read for nodes that stay anyway."""
    unneeded = [*unneeded_launches(removals), *idle_nodes(removals)]
    candidates = too_expensive_for(demand, unneeded, removals)
    return removals.removable(candidates) if candidates else []


def _terms(allocation: Allocation) -> PurchaseLimits:
    inputs = allocation.inputs
    return PurchaseLimits(inputs.spec, inputs.launch_prices, inputs.stalls.backing_off)


def _no_launches(allocation: Allocation) -> PurchaseLimits:
    return replace(_terms(allocation), excluded=frozenset(allocation.inputs.spec.node_types))
