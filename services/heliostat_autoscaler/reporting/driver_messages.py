"""What Ray's drivers have yet to be told, as a few lines however much has happened."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from heliostat.model.fleet import Fleet
from heliostat.model.plan import DemandKind, Plan
from heliostat.model.reason import Code, Reason, counted, duration
from heliostat.model.resources import DEVICE_RESOURCES, describe_amount
from heliostat.model.snapshot import NodeList, NodeStatus, Snapshot
from heliostat.words.holds import why_unmet

MAX_LINES_OF_A_KIND = 4
# Drivers that have connected since then have not seen it.
REPEAT_S = 300.0

_LIMITS = (Code.TYPE_MAXIMUM, Code.CLUSTER_MAXIMUM, Code.SPENDING_CAP)


class Changes:
    """Hosts that plans have added or removed, summed by node type, with the first reason."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._hosts: Counter[str] = Counter()
        self._reasons: dict[str, str] = {}

    def add(self, node_type: str, hosts: int, reason: str) -> None:
        self._hosts[node_type] += hosts
        if self._reasons.setdefault(node_type, reason) != reason:
            first = self._reasons[node_type].removesuffix(", among others")
            self._reasons[node_type] = f"{first}, among others"

    def take(self) -> list[str]:
        lines = [
            f"{self._verb} {counted(hosts, 'node')} of type {name}: {self._reasons[name]}."
            for name, hosts in self._hosts.most_common()
        ]
        self._hosts, self._reasons = Counter(), {}
        return _few(lines, f"{self._verb} nodes of", "more type")


class Decided:
    def __init__(self) -> None:
        self._added, self._removed = Changes("Adding"), Changes("Removing")
        self._grown = Changes("Growing")

    def add(self, plan: Plan) -> None:
        for name, hosts, reason in plan.launches:
            self._added.add(name, hosts, reason.message)
        for _, name, reason in plan.resizes:
            self._grown.add(name, 1, reason.message)
        # Reasons of one code differ only in their figures, so one speaks for the others.
        firsts: dict[tuple[str, str], str] = {}
        for _, name, reason, _ in plan.removals:
            self._removed.add(name, 1, firsts.setdefault((name, reason.code), reason.message))

    def take(self) -> list[str]:
        return self._grown.take() + self._added.take() + self._removed.take()


class Observed:
    """Remembers what was said of the cluster, so that only news is said."""

    def __init__(self) -> None:
        self._size: str | None = None
        self._nodes, self._alive, self._totals = NodeList(), 0, Counter[str]()
        self._failures_s: dict[str, float] | None = None
        self._infeasible_told_s: dict[tuple[str, str], float] = {}
        self._limits_told_s: dict[str, float] = {}

    def news(
        self, fleet: Fleet, snapshot: Snapshot, plan: Plan, now_s: float, hold: Reason | None = None
    ) -> list[str]:
        limits = list(self._at_a_limit(plan, now_s, hold))
        return [
            *self._resized(snapshot),
            *_few(list(self._failures(fleet, now_s)), "Warning: launches fail for", "more type"),
            *_few(list(self._infeasible(plan, now_s)), "Error: nothing can run", "more shape"),
            *_few(limits, "Warning: a limit holds up", "more shape"),
        ]

    def _resized(self, snapshot: Snapshot) -> list[str]:
        earlier, self._nodes = self._nodes, snapshot.nodes
        for key in self._nodes.changed_since(earlier):
            for sign, node in ((-1, earlier.by_id.get(key)), (1, self._nodes.by_id.get(key))):
                if node and node.status is not NodeStatus.DEAD:
                    self._alive += sign
                    for name in node.total.keys() & {"CPU", *DEVICE_RESOURCES}:
                        self._totals[name] += sign * node.total[name]
        totals = {"CPU": 0, **+self._totals}
        amounts = ", ".join(describe_amount(*each) for each in sorted(totals.items()))
        before, self._size = self._size, f"{counted(self._alive, 'node')}: {amounts}"
        return [] if before in (None, self._size) else [f"Resized to {self._size}."]

    def _failures(self, fleet: Fleet, now_s: float) -> Iterator[str]:
        told_s = self._failures_s
        self._failures_s = {name: each.fail_time_s for name, each in fleet.backoffs.items()}
        for name, backoff in fleet.backoffs.items():
            wait_s = backoff.retry_time_s - now_s
            # A back-off is kept after its retry time, so one that a new run finds may be long over.
            if wait_s > 0 if told_s is None else told_s.get(name) != backoff.fail_time_s:
                then = (
                    f" The type is backed off for {duration(math.ceil(wait_s))}."
                    if wait_s > 0
                    else ""
                )
                yield (
                    f"Warning: failed to launch {counted(backoff.hosts, 'node')} of type {name}: "
                    f"{backoff.message.rstrip('. ')}.{then}"
                )

    def _infeasible(self, plan: Plan, now_s: float) -> Iterator[str]:
        copies: Counter[tuple[str, str]] = Counter()
        for each in plan.unmet:
            if each.infeasible:
                copies[each.description, each.reason.message] += each.copies
        told_s, self._infeasible_told_s = self._infeasible_told_s, {}
        for key, count in copies.items():
            last_s = told_s.get(key, -math.inf)
            if now_s >= last_s + REPEAT_S:
                last_s = now_s
                yield f"Error: {counted(count, 'request')} for {key[0]} can never run: {key[1]}."
            self._infeasible_told_s[key] = last_s

    def _at_a_limit(self, plan: Plan, now_s: float, hold: Reason | None) -> Iterator[str]:
        """A shape stays told when it stops waiting, since a full cluster's queue comes and goes."""
        told_s = {k: s for k, s in self._limits_told_s.items() if now_s < s + REPEAT_S}
        self._limits_told_s = told_s
        for each in plan.unmet:
            is_rays = each.kind in (DemandKind.REQUEST, DemandKind.GANG) and not each.infeasible
            if is_rays and each.reason.code in _LIMITS and each.description not in told_s:
                told_s[each.description] = now_s
                why = why_unmet(each, plan, hold).message
                yield f"Warning: work that needs {each.description} waits: {why}."


def _few(lines: Sequence[str], opening: str, noun: str) -> list[str]:
    if len(lines) <= MAX_LINES_OF_A_KIND:
        return list(lines)
    shown = lines[: MAX_LINES_OF_A_KIND - 1]
    return [*shown, f"{opening} {counted(len(lines) - len(shown), noun)}; see `heliostat status`."]
