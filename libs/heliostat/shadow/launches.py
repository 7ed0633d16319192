"""Pairs the launches that we want with those that Ray makes.

A *wish* is a node type that our plans keep asking for. A *purchase* is a run of Ray's launches with
no long gap. A wish that a purchase meets gives the lead. One that none meets is a finding itself.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.explain.sentences import hosts_launched
from heliostat.shadow.moves import HostChange
from heliostat.shadow.values import PATIENCE_S, Round, ShadowFinding, in_words

# Ray may have seen demand just before it went, and we see Ray's launch a moment later.
LINGER_S = 8.0
QUIET_S = 12.0
MAX_PURCHASE_S = 300.0


class Wish(NamedTuple):
    hosts: int
    why: str
    since_s: float
    wanted_s: float
    """When a plan last asked for it."""
    told: bool = False


class LaunchPair(NamedTuple):
    start_s: float
    moved_s: float
    theirs: Mapping[str, int]
    ours: Mapping[str, int]
    why: str
    lead_s: float | None


@dataclass(frozen=True, slots=True)
class LaunchPairs:
    wishes: Mapping[str, Wish] = field(default_factory=dict)
    purchase: LaunchPair | None = None

    def unmatched(self) -> dict[str, int]:
        """The hosts that we would have by now, and Ray does not."""
        return {name: wish.hosts for name, wish in self.wishes.items() if wish.told}


def with_move(state: LaunchPairs, move: HostChange, now: Round) -> LaunchPairs:
    wanted, wishes = hosts_launched(now.plan.launches), dict(state.wishes)
    ours, why, lead_s = move.ours, move.why, None
    if +move.theirs:
        met = {k: w for k, w in wishes.items() if ours[k] > 0 or not (wanted[k] or w.told)}
        if not +ours and (gone := {k: w for k, w in met.items() if w.wanted_s < now.time_s}):
            ours = Counter({name: wish.hosts for name, wish in gone.items()})
            why = "; ".join(f"{name}: {wish.why}" for name, wish in gone.items())
        if +ours:
            # A wish that Ray still leaves open is older than the demand that it has just met.
            times_s = [w.since_s for k, w in met.items() if not (w.told and wanted[k])]
            lead_s = now.time_s - min(times_s, default=now.time_s)
        for name, wish in met.items():
            wishes[name] = wish._replace(since_s=now.time_s)
            if not wanted[name]:
                del wishes[name]
    earlier = state.purchase or LaunchPair(now.time_s, now.time_s, {}, {}, why, lead_s)
    purchase = earlier._replace(
        moved_s=now.time_s, theirs=_sum(earlier.theirs, move.theirs), ours=_sum(earlier.ours, ours)
    )
    if earlier.lead_s is None and lead_s is not None:
        purchase = purchase._replace(why=why, lead_s=lead_s)
    # The end of a launch that an earlier purchase counted is no decision of its own.
    return LaunchPairs(wishes, purchase if state.purchase or +move.theirs else None)


def settle(state: LaunchPairs, now: Round) -> tuple[LaunchPairs, list[ShadowFinding], float]:
    """Also returns what the wishes that were settled add to our cost."""
    wishes, findings, cost = _renewed(state.wishes, now), [], 0.0
    for name, wish in list(wishes.items()):
        price = now.price_of({name: wish.hosts})
        has_ended = now.time_s - wish.wanted_s >= LINGER_S
        if not wish.told and (has_ended or wish.wanted_s - wish.since_s >= PATIENCE_S):
            waited = duration(wish.wanted_s - wish.since_s)
            outcome = f"the need ended after {waited}" if has_ended else f"{waited} have passed"
            message = (
                f"Heliostat would have launched {in_words({name: wish.hosts})} ({wish.why}); "
                f"Ray launched none, and {outcome}"
            )
            reason = Reason(Code.WOULD_LAUNCH, message)
            findings.append(ShadowFinding(wish.since_s, reason, {name: wish.hosts}, {}, price))
            wishes[name] = wish._replace(told=True)
            cost += price * (wish.wanted_s - wish.since_s) / 3600
        if has_ended:
            del wishes[name]
            cost += price * now.spec.idle_timeout_of(name) / 3600
    purchase = state.purchase
    if purchase is not None and _is_over(purchase, wishes, now.time_s):
        findings += [finding_of(purchase, now)] if purchase.ours or purchase.theirs else []
        purchase = None
    return replace(state, wishes=wishes, purchase=purchase), findings, cost


def finding_of(purchase: LaunchPair, now: Round) -> ShadowFinding:
    ours, theirs, reason = purchase.ours, purchase.theirs, None
    if ours != theirs:
        has_ours = any(count > 0 for count in ours.values())
        code = Code.WOULD_LAUNCH_OTHERS if has_ours else Code.WOULD_NOT_LAUNCH
        message = f"Ray launched {in_words(theirs)}"
        if short := {name: -count for name, count in ours.items() if count < 0}:
            message += f", which still needs {in_words(short)}"
        message += f"; Heliostat would have launched {in_words(ours)} ({purchase.why})"
        reason = Reason(code if theirs else Code.WOULD_LAUNCH, message)
    price = now.price_of(ours) - now.price_of(theirs)
    return ShadowFinding(purchase.start_s, reason, ours, theirs, price, purchase.lead_s)


def _renewed(wishes: Mapping[str, Wish], now: Round) -> dict[str, Wish]:
    renewed, wanted = dict(wishes), hosts_launched(now.plan.launches)
    for name, _, reason in now.plan.launches:
        wish = renewed.get(name) or Wish(0, reason.message, now.time_s, now.time_s)
        if wish.told or wanted[name] > wish.hosts:
            wish = wish._replace(hosts=wanted[name], why=reason.message)
        renewed[name] = wish._replace(wanted_s=now.time_s)
    return renewed


def _is_over(purchase: LaunchPair, wishes: Mapping[str, Wish], now_s: float) -> bool:
    may_go_on = any(not w.told and w.since_s <= purchase.moved_s for w in wishes.values())
    is_quiet = now_s - purchase.moved_s >= QUIET_S and not may_go_on
    return is_quiet or now_s - purchase.start_s >= MAX_PURCHASE_S


def _sum(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    sums = {name: one.get(name, 0) + other.get(name, 0) for name in (*one, *other)}
    return {name: count for name, count in sums.items() if count}
