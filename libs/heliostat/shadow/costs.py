"""What Ray's nodes cost, and what ours would have in their place.

The hosts that we would have bought are taken to live exactly as long as those that Ray bought for
the same demand. So each of Ray's is charged to us at the ratio of the two purchases' prices.

Nodes that only we would have launched count while they are wanted, and for one idle timeout more. A
node that we would have removed is left out once Ray has had its time to do the same. One that we
would have kept counts for the rest of its idle timeout. Neither cost includes boot time or the
lead.
"""

from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from heliostat.shadow.launches import LaunchPair
from heliostat.shadow.values import Round

_UNCOMPARED = -1.0


@dataclass(frozen=True, slots=True)
class Shares:
    """A purchase is known by the time at which it began."""

    awaited: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """By node type: the purchase of each host that has yet to join, oldest first."""
    joined: Mapping[str, float] = field(default_factory=dict)
    """By instance: its purchase."""
    ratios: Mapping[float, float] = field(default_factory=dict)


def at_start(now: Round) -> Shares:
    coming = Counter(x.node_type for x in now.workers.values() if x.id not in now.nodes)
    return Shares({name: (_UNCOMPARED,) * count for name, count in coming.items()})


def follow(
    shares: Shares, added: Mapping[str, int], purchase: LaunchPair | None, before: Round, now: Round
) -> Shares:
    awaited, ratios = dict(shares.awaited), dict(shares.ratios)
    for name, count in added.items():
        queue = awaited.get(name, ())
        bought = (purchase.start_s if purchase else _UNCOMPARED,) * count
        awaited[name] = queue[:count] if count < 0 else queue + bought
    if purchase is not None and (theirs := now.price_of(purchase.theirs)) > 0:
        ratios[purchase.start_s] = max(now.price_of(purchase.ours), 0) / theirs
    joined = {key: value for key, value in shares.joined.items() if key in now.workers}
    for key in sorted(now.live.keys() - before.live.keys() - joined.keys()):
        name = now.workers[key].node_type
        if queue := awaited.get(name, ()):
            joined[key], awaited[name] = queue[0], queue[1:]
    used = set(joined.values()).union(*awaited.values())
    return Shares(awaited, joined, {key: ratios[key] for key in used & ratios.keys()})


def rates(shares: Shares, removed: Set[str], state: Round) -> tuple[float, float]:
    """Ray's price an hour and ours. We would no longer have the instances in `removed`."""
    theirs = ours = 0.0
    for key in state.live:
        price = state.price_of_worker(key)
        theirs += price
        if key not in removed:
            ours += price * shares.ratios.get(shares.joined.get(key, _UNCOMPARED), 1.0)
    return theirs, ours
