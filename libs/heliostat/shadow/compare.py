"""The comparison, round after round."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from heliostat.shadow import costs, launches, removals
from heliostat.shadow.moves import move_between
from heliostat.shadow.values import Round, ShadowFinding

KEPT_DIFFERENCES = 200
# After a longer gap between rounds, what Ray did can no longer be tied to the demand for it.
MAX_GAP_S = 30.0


class Mean(NamedTuple):
    total: float = 0.0
    samples: int = 0

    @property
    def value(self) -> float | None:
        return self.total / self.samples if self.samples else None


@dataclass(frozen=True, slots=True)
class Totals:
    observed_s: float = 0.0
    agreements: int = 0
    differences: int = 0
    launch_lead_s: Mean = field(default_factory=Mean)
    removal_lead_s: Mean = field(default_factory=Mean)
    their_cost: float = 0.0
    our_cost: float = 0.0

    def with_gain(self, before: "Totals", after: "Totals") -> "Totals":
        """Adds what the counts and the costs gained from `before` to `after`."""
        return replace(
            self,
            agreements=self.agreements + after.agreements - before.agreements,
            differences=self.differences + after.differences - before.differences,
            their_cost=self.their_cost + (after.their_cost - before.their_cost),
            our_cost=self.our_cost + (after.our_cost - before.our_cost),
        )


@dataclass(frozen=True, slots=True)
class Comparison:
    totals: Totals = field(default_factory=Totals)
    differences: tuple[ShadowFinding, ...] = ()
    """The latest, oldest first."""
    last: Round | None = None
    buying: launches.LaunchPairs = field(default_factory=launches.LaunchPairs)
    intents: removals.Intents = field(default_factory=dict)
    shares: costs.Shares = field(default_factory=costs.Shares)
    start_time_s: float | None = None
    """That of its first round."""

    def open_difference(self) -> ShadowFinding | None:
        """How a purchase that Ray may not have finished differs so far."""
        if self.last is None or self.buying.purchase is None:
            return None
        finding = launches.finding_of(self.buying.purchase, self.last)
        return finding if finding.reason else None


def compare(state: Comparison, now: Round) -> tuple[Comparison, list[ShadowFinding]]:
    """Also returns the differences that this round has settled."""
    before = state.last
    if before is None or not _follows(before, now):
        # What has been reported is not reported again.
        told = {k: wish for k, wish in state.buying.wishes.items() if wish.told}
        state = replace(
            state,
            buying=replace(state.buying, wishes=told),
            intents={k: intent for k, intent in state.intents.items() if intent.told},
            shares=replace(state.shares, awaited=costs.at_start(now).awaited),
        )
        before = now
    totals = _charged(state, before, now.time_s - before.time_s)
    buying, move = state.buying, move_between(before, now)
    if move is not None:
        buying = launches.with_move(buying, move, now)
    shares = costs.follow(state.shares, move.theirs if move else {}, buying.purchase, before, now)
    buying, about_launches, for_wishes = launches.settle(buying, now)
    intents, about_removals, for_kept = removals.settle(state.intents, before, now)
    findings = [*about_launches, *about_removals]
    different = [each for each in findings if each.reason is not None]
    totals = replace(
        totals,
        agreements=totals.agreements + len(findings) - len(different),
        differences=totals.differences + len(different),
        launch_lead_s=_with_leads(totals.launch_lead_s, about_launches),
        removal_lead_s=_with_leads(totals.removal_lead_s, about_removals),
        our_cost=totals.our_cost + for_wishes + for_kept,
    )
    latest = (*state.differences, *different)[-KEPT_DIFFERENCES:]
    start_s = now.time_s if state.start_time_s is None else state.start_time_s
    return Comparison(totals, latest, now, buying, intents, shares, start_s), different


def _follows(before: Round, now: Round) -> bool:
    is_same_cluster = before.snapshot.cluster_id == now.snapshot.cluster_id
    return is_same_cluster and 0 <= now.time_s - before.time_s <= MAX_GAP_S


def _charged(state: Comparison, before: Round, elapsed_s: float) -> Totals:
    removed = {key for key, intent in state.intents.items() if intent.told}
    theirs, ours = costs.rates(state.shares, removed, before)
    ours += before.price_of(state.buying.unmatched())
    totals = state.totals
    return replace(
        totals,
        observed_s=totals.observed_s + elapsed_s,
        their_cost=totals.their_cost + theirs * elapsed_s / 3600,
        our_cost=totals.our_cost + ours * elapsed_s / 3600,
    )


def _with_leads(mean: Mean, findings: list[ShadowFinding]) -> Mean:
    leads_s = [each.lead_s for each in findings if each.lead_s is not None]
    return Mean(mean.total + sum(leads_s), mean.samples + len(leads_s))
