"""A stated idle timeout that costs more than the learnt one would.

Heliostat records the gaps in each node type's work even while a stated timeout holds. Both timeouts
are played against those gaps.
"""

from collections.abc import Iterator
from typing import NamedTuple

from heliostat.cost.accounts import Activity
from heliostat.model.reason import counted, duration
from heliostat.planner.disruption.warm_pool import WarmPool
from heliostat.planner.explain.holders import elapsed
from heliostat.planner.history.gaps import LONGEST_GAP_S
from heliostat.savings import steps
from heliostat.savings.bill import Bill
from heliostat.savings.inputs import SavingsInputs
from heliostat.savings.ledger import is_in_use
from heliostat.savings.saving import Kind, Money, Saving, first_few, types_in_words

FEWEST_GAPS = 10
# Learning also launches ahead, which costs a little. A smaller gain could be lost to that.
LEAST_SHARE = 0.1


class _Outcome(NamedTuple):
    saved_nodes: float
    """On average. It is negative where the learnt timeout is the longer one."""
    evidence: str


def idle_timeout(inputs: SavingsInputs, bill: Bill) -> Iterator[Saving]:
    spec, ledger = inputs.spec, inputs.ledger
    if spec.traits.removes_by_count or not ledger.is_long_enough:
        return
    stated = (name for name in spec.node_types if not spec.learns_idle_timeout(name))
    outcomes = {name: found for name in stated if (found := _replay(inputs, name))}
    prices = inputs.view.prices.per_host
    saved = sum(each.saved_nodes * prices[name] for name, each in outcomes.items())
    paid = sum(ledger.mean(ledger.nodes(name, lambda _: True)) * prices[name] for name in outcomes)
    if saved <= LEAST_SHARE * paid:
        return
    money = Money()
    for name, each in outcomes.items():
        money = money.plus(bill.claim_time(name, each.saved_nodes))
    names = sorted(outcomes, key=lambda name: -outcomes[name].saved_nodes * prices[name])
    setting = f"optimize_for: {spec.optimize_for}"
    yield Saving(
        Kind.IDLE_TIMEOUT,
        "The idle timeout in the config keeps nodes for longer than pays",
        money,
        (
            *first_few((outcomes[name].evidence for name in names), len(names)),
            f"the money is from {elapsed(ledger.recorded_s)} on record",
        ),
        (steps.set_policy(spec, "Let Heliostat choose the timeouts", setting),),
    )


def _replay(inputs: SavingsInputs, name: str) -> _Outcome | None:
    spec, known, ledger = inputs.spec, inputs.history.of(name), inputs.ledger
    waited_s = inputs.now_s - known.gaps.since_s
    still_open = [x._replace(length_s=x.length_s + waited_s) for x in known.gaps.still_open()]
    # A minimum keeps its nodes under either timeout.
    least = spec.node_types[name].min_workers
    gaps = [each for each in (*known.gaps.ended, *still_open) if each.level > least]
    stated_s = spec.idle_timeout_of(name)
    # No learnt timeout is as long as that, whatever the gaps are.
    is_too_long = stated_s > LONGEST_GAP_S
    if not known.boots_s or len(gaps) < (1 if is_too_long else FEWEST_GAPS):
        return None
    pool = WarmPool(spec, inputs.history, name)
    stated_cost_s = learnt_cost_s = more_boots = 0.0
    for gap in gaps:
        length_s, learnt_s = min(gap.length_s, LONGEST_GAP_S), pool.timeout(gap.level).seconds
        boots = (length_s > learnt_s) - (length_s > stated_s)
        stated_cost_s += gap.nodes * min(length_s, stated_s)
        learnt_cost_s += gap.nodes * (min(length_s, learnt_s) + boots * known.boot_s)
        more_boots += boots
    span_s = max(inputs.now_s - min(each.end_s - each.length_s for each in gaps), 1.0)
    waiting = ledger.nodes(name, lambda each: each is Activity.IDLE_TIMEOUT)
    by_hour = zip(waiting, ledger.nodes(name, is_in_use), strict=True)
    recorded = ledger.mean([max(idle - max(least - busy, 0), 0) for idle, busy in by_hour])
    if is_too_long:
        # The history does not say how long the longest gaps were, but the ledger has their cost.
        saved_nodes = recorded - learnt_cost_s / span_s
    else:
        # The ledger may be of an earlier timeout, and the gaps of a busier time than usual.
        saved_nodes = min(recorded, stated_cost_s / span_s) * (
            1 - learnt_cost_s / max(stated_cost_s, 1.0)
        )
    learnt = duration(pool.timeout(least + 1).seconds)
    waits = f"; work would wait for a node after {more_boots:,.0f} more of them"
    return _Outcome(
        saved_nodes,
        f"the timeout of {types_in_words([name])} is {duration(stated_s)}, and {learnt} would have "
        f"been best over the last {counted(len(gaps), 'gap')} in its work"
        + (waits if more_boots > 0 else ""),
    )
