"""Entries of the policy's `spare` whose room no work has taken.

Spare capacity that is used is bought again at once, so its idle time says nothing. What shows that
it is unused is that the number of nodes in use never rose.
"""

import math
from collections.abc import Iterator, Mapping

from heliostat.cost.accounts import Activity
from heliostat.model.resources import describe
from heliostat.model.spec import Spare
from heliostat.planner.explain.holders import elapsed
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.ledger import Ledger, is_in_use
from heliostat.savings.saving import Kind, Money, Saving, Step, listed, types_in_words
from heliostat.savings.unused_minimum import most_needed

# A node that has just joined counts as busy for about a second.
_JOINING_S = 3.0
_FOR_SPARE_OR_MINIMUM = (Activity.IDLE_SPARE, Activity.IDLE_MINIMUM)


def unused_spare(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    spec, ledger = inputs.spec, inputs.ledger
    if not (ledger.is_long_enough and spec.policy.spare):
        return
    paid = [name for name in spec.node_types if max(_spare_nodes(ledger, name)) > 0]
    fits = [_nodes_for(inputs, each, paid) for each in spec.policy.spare]
    used = {name for name in paid if _has_risen(ledger, name)}
    # An entry that stays would go on keeping the nodes that it shares with another.
    for _ in fits:
        used.update(*(each.keys() for each in fits if used & each.keys()))
    unused = [n for n, each in enumerate(fits) if each and not used & each.keys()]
    money, lowered = Money(), list[Step]()
    for name in sorted({name for n in unused for name in fits[n]}):
        minimum, hosts = bill.minimum(name), spec.hosts_per_replica(name)
        # Without the spare capacity, a minimum would keep the same nodes.
        new_minimum = min(minimum, -(-most_needed(inputs, name) // hosts) * hosts)
        most = sum(fits[n].get(name, 0) for n in unused) + minimum - new_minimum
        idle = ledger.nodes(name, _FOR_SPARE_OR_MINIMUM.__contains__)
        in_use = ledger.nodes(name, is_in_use)
        saved = [
            min(max(nodes - max(new_minimum - busy, 0), 0), most)
            for nodes, busy in zip(idle, in_use, strict=True)
        ]
        money = money.plus(bill.claim_time(name, ledger.mean(saved)))
        if new_minimum < minimum:
            bill.lower_minimum(name, new_minimum)
            lowered += steps.set_minimum(spec, name, new_minimum)
    if not unused:
        return
    entries = [spec.policy.spare[n].request for n in unused]
    if len(unused) == len(fits):
        change = steps.set_policy(spec, "Give up the spare capacity", "spare: []")
    else:
        numbers = listed([f"spare[{n}]" for n in unused], len(unused))
        change = Step(f"Delete {numbers} from the policy, counting from 0.")
    yield Saving(
        Kind.UNUSED_SPARE,
        f"The spare capacity on {types_in_words(money.node_types)} is never used",
        money,
        (
            "the policy keeps room for "
            + listed([f"{each.copies:,} x {describe(each.bundle.shape)}" for each in entries]),
            f"in {elapsed(ledger.recorded_s)} on record, no work started on those nodes",
        ),
        (change, *lowered),
    )


def _spare_nodes(ledger: Ledger, name: str) -> list[float]:
    return ledger.nodes(name, lambda each: each is Activity.IDLE_SPARE)


def _nodes_for(inputs: SavingsInputs, entry: Spare, names: list[str]) -> Mapping[str, int]:
    """By node type: how many of its nodes the entry takes, if it fits on them."""
    spec, (bundle, copies) = inputs.spec, entry.request
    fits = {name: fit_on_type(bundle, spec.node_types[name]) for name in names if copies}
    return {
        name: math.ceil(copies / fit / spec.hosts_per_replica(name)) * spec.hosts_per_replica(name)
        for name, fit in fits.items()
        if fit
    }


def _has_risen(ledger: Ledger, name: str) -> bool:
    """A mean that is no whole number shows a change within the hour, which may only be a fall."""
    most = math.inf
    hours = zip(ledger.hours, ledger.nodes(name, is_in_use), strict=True)
    joining_s = _JOINING_S * max(*_spare_nodes(ledger, name), 1)
    for hour, nodes in hours:
        slack = joining_s / hour.recorded_s
        if nodes > most + slack:
            return True
        most = min(most, math.floor(nodes + slack))
    return False
