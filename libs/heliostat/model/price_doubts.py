"""Where estimated prices may choose the wrong node type, and what the operator can do about it."""

from collections.abc import Iterator
from itertools import combinations

from heliostat.model.prices import (
    OTHER_CURRENCY,
    accelerators_of,
    estimate,
    is_plain,
    is_spot,
    prices_of,
)
from heliostat.model.rate_card import Rates
from heliostat.model.spec import ClusterSpec, NodeType

_MAX_COMPARED = 50
_REMEDY = "give `prices` or `rates` in the policy, or a `priority`"


def unpriced_differences(spec: ClusterSpec) -> Iterator[tuple[str, str]]:
    """Node types, each with a warning. There is none where the price decides nothing."""
    prices = prices_of(spec)
    workers = [each for each in spec.node_types.values() if each.max_workers][:_MAX_COMPARED]
    warned: set[str] = set()
    for pair in combinations(workers, 2):
        if pair[0].priority != pair[1].priority or is_plain(pair[0]) != is_plain(pair[1]):
            continue
        is_tie = prices.per_host[pair[0].name] == prices.per_host[pair[1].name]
        for one, other in (pair, pair[::-1]):
            if one.name not in prices.estimated or one.name in warned:
                continue
            if cause := _doubt(prices.rates, one, other, is_tie and other.name not in warned):
                warned.add(one.name)
                yield one.name, f"{cause}; {_REMEDY}"
    for each in workers if spec.policy.max_price_per_hour is not None else ():
        own = accelerators_of(each)
        is_guess = own.amount and own.rate(prices.rates) is None and each.name in prices.estimated
        if is_guess and each.name not in warned:
            message = (
                f"the accelerator of {each.name} has no known rate, so it counts towards "
                "max_price_per_hour as the most expensive kind; give `prices` or `rates`"
            )
            yield each.name, message
    ratios = [
        each.price_per_hour / guess
        for each in workers
        if each.price_per_hour and (guess := estimate(each, prices.rates, prices.unknown_rate))
    ]
    if prices.estimated and ratios and min(ratios) > OTHER_CURRENCY:
        message = (
            f"`prices` are {min(ratios):,.0f} or more times their estimates in US dollars, so a "
            "node type with no price seems cheap; for another currency, set `rates.multiplier`"
        )
        yield "", message


def spot_preferred(spec: ClusterSpec) -> tuple[str, str] | None:
    """A spot type and an on-demand one that only an estimate puts behind it."""
    workers = [each for each in spec.node_types.values() if each.max_workers]
    on_demand = [each for each in workers if not is_spot(each)][:_MAX_COMPARED]
    pairs = (
        (spot.name, other.name)
        for spot in filter(is_spot, workers)
        for other in on_demand
        if spec.is_estimated(spot.name) and spot.priority == other.priority
        if is_plain(spot) == is_plain(other)
    )
    return next(pairs, None)


def _doubt(rates: Rates, one: NodeType, other: NodeType, is_tie: bool) -> str | None:
    own, others = accelerators_of(one), accelerators_of(other)
    unread = sorted(set(one.hardware.unread) - set(other.hardware.unread))
    if own.amount and own.rate(rates) is None and (unread or own.models != others.models):
        which = f"has no rate ({' or '.join(own.models)})" if own.models else "is not known"
        return (
            f"the accelerator of {one.name} {which}, so it is priced as the most expensive kind, "
            f"although it may cost less than that of {other.name}"
        )
    is_unknown_machine = one.hardware.instance_type and not one.hardware.cpus
    if unread and (is_tie or is_unknown_machine):
        return f"{one.name} differs from {other.name} in {unread[0]}, which Heliostat cannot price"
    return None
