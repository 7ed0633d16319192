"""What the limits still allow to be launched, and what the minimums require."""

from collections import Counter

import numpy as np

from heliostat.model.fleet import Fleet
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec
from heliostat.planner.census import Member, workers_by_type
from heliostat.planner.packing.problem import Market
from heliostat.planner.packing.rooms import Floats
from heliostat.planner.prices import Prices

# At equal price a higher priority wins, and then fewer nodes. Both are shares of a price.
PRIORITY_STEP = 1e-5
PER_HOST = 1e-6


def open_market(
    spec: ClusterSpec, fleet: Fleet, members: list[Member], prices: Prices, now_s: float
) -> Market:
    """One offer for each node type, in the spec's order."""
    node_types = list(spec.node_types.values())
    workers = workers_by_type(members)
    resting = {name for name, backoff in fleet.backoffs.items() if now_s < backoff.retry_time_s}
    limits = [
        0 if each.name in resting else each.max_workers - workers[each.name] for each in node_types
    ]
    hosts = np.array([each.hosts_per_replica for each in node_types], dtype=float)
    price = np.array([prices.per_host[each.name] for each in node_types]) * hosts
    priorities = sorted({each.priority for each in node_types}, reverse=True)
    rank = np.array([priorities.index(each.priority) for each in node_types])
    least = min((each for each in price if each > 0), default=1.0)
    return Market(
        price=price,
        cost=price + np.maximum(price, least) * PRIORITY_STEP * rank + least * PER_HOST * hosts,
        hosts=hosts,
        limit=np.floor(np.clip(limits, 0, MAX_HOSTS_PER_PLAN) / hosts),
        slots=min(max(spec.max_workers - workers.total(), 0), MAX_HOSTS_PER_PLAN),
    )


def for_minimums(spec: ClusterSpec, members: list[Member], market: Market) -> Floats:
    """[offer]: the replicas that bring each type to its minimum, as far as the limits allow."""
    serving = Counter(member.node_type for member in members if member.is_serving)
    replicas = np.zeros_like(market.price)
    slots = market.slots
    for offer, node_type in enumerate(spec.node_types.values()):
        size = node_type.hosts_per_replica
        short = -(-max(node_type.min_workers - serving[node_type.name], 0) // size)
        replicas[offer] = min(short, market.limit[offer], slots // size)
        slots -= replicas[offer] * size
    return replicas
