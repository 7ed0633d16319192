"""Minimums that keep more nodes than the work has needed in any recorded hour."""

import math
from collections.abc import Iterator

from heliostat.cost.accounts import Activity
from heliostat.model.reason import Code, counted
from heliostat.planner.explain.holders import elapsed
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.ledger import LEAST_RECORDED_S, is_in_use
from heliostat.savings.saving import Kind, Saving, types_in_words

# In nodes. A node that has just joined counts as busy for a moment.
_SLACK = 0.002
_NOT_IN_USE = (Activity.IDLE_MINIMUM, Activity.IDLE_TIMEOUT)


def unused_minimum(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    ledger = inputs.ledger
    for name, node_type in inputs.spec.node_types.items() if ledger.is_long_enough else ():
        idle = bill.unclaimed(inputs.idle_for.get((name, Code.MINIMUM), ()))
        if not idle or name == inputs.spec.head_node_type:
            continue
        needed = most_needed(inputs, name)
        rises = inputs.history.of(name).rises
        if not (rises and rises[0].time_s <= inputs.now_s - LEAST_RECORDED_S):
            # Short peaks are not on record, so only Ray's own idle times can rule them out.
            idle = [each for each in idle if inputs.lasted_s(each) >= LEAST_RECORDED_S]
            needed = max(needed, bill.minimum(name) - len(idle))
        # A pool on Vertex AI cannot be empty.
        least = max(needed, inputs.spec.traits.removes_by_count)
        # A minimum that was raised lately has no record to be judged by.
        usual = ledger.mean(ledger.nodes(name, _NOT_IN_USE.__contains__))
        hosts, minimum = node_type.hosts_per_replica, bill.minimum(name)
        unused = min(minimum - least, len(idle), round(usual)) // hosts * hosts
        if unused <= 0:
            continue
        nodes = sorted(idle, key=lambda each: (str(bill.unit_of(each)), each.id))[:unused]
        bill.lower_minimum(name, minimum - unused)
        yield Saving(
            Kind.UNUSED_MINIMUM,
            f"The minimum of {types_in_words([name])} keeps {counted(unused, 'node')} that the "
            "work does not use",
            bill.claim(nodes),
            (
                f"the minimum is {minimum:,}, and in {elapsed(ledger.recorded_s)} on record the "
                f"work needed {f'at most {needed:,}' if needed else 'none'}",
                "work that needs more will wait for a node to start",
            ),
            (
                *steps.set_minimum(inputs.spec, name, minimum - unused),
                *steps.let_nodes_go(inputs, nodes),
            ),
        )


def most_needed(inputs: SavingsInputs, name: str) -> int:
    """The ledger has the mean of each hour, and the learnt history has the peaks within them."""
    ledger, known = inputs.ledger, inputs.history.of(name)
    by_hour = ledger.nodes(name, lambda x: is_in_use(x) or x is Activity.IDLE_REQUESTED)
    since_s = inputs.now_s - ledger.recorded_s
    peaks = [each.high for each in known.rises if each.time_s >= since_s]
    return max(math.ceil(max(by_hour, default=0) - _SLACK), *peaks, 0)
