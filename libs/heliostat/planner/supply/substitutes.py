"""Which cheaper node types could take over the work of a node."""

from collections.abc import Sequence

from heliostat.model.demand import Bundle
from heliostat.model.prices import Prices, is_plain
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.planner.supply.node_fit import fit_by_size, fit_on_type


def substitutes(
    spec: ClusterSpec, prices: Prices, old: NodeType, bundles: Sequence[Bundle]
) -> list[NodeType]:
    """The cheaper types, from the cheapest, that the planner would not pass over for `old`.

    Ray does not say which labels running work asked for, so `bundles` stand for it: the work that
    nodes of `old` were launched for. With none, a substitute must have all the labels of `old`.
    """

    def is_allowed(new: NodeType) -> bool:
        is_guess = not prices.estimated.isdisjoint((old.name, new.name))
        if new.priority < old.priority and (spec.policy.strict_priority or is_guess):
            return False
        if is_plain(old) and not is_plain(new):
            return False
        small_enough = [each for each in bundles if fit_by_size(each.shape, new.resources)]
        # Of a bundle's selectors, the later ones are only what it settles for.
        first_choices = (Bundle(each.shape, each.selectors[:1]) for each in small_enough)
        if not all(fit_on_type(each, new) for each in first_choices):
            return False
        return bool(bundles) or old.labels.items() <= new.labels.items()

    price = prices.per_host
    cheaper = (
        each
        for each in spec.node_types.values()
        if price[each.name] < price[old.name] and each.max_workers and each.hosts_per_replica == 1
    )
    return sorted(filter(is_allowed, cheaper), key=lambda each: price[each.name])
