"""Keeps the history of every node type up to date, round by round."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Bundle, DemandKey
from heliostat.model.fleet import CAPACITY_DEADLINE_S, SERVING
from heliostat.model.plan import Plan
from heliostat.model.prices import FAR_MORE
from heliostat.model.reason import Code
from heliostat.model.snapshot import NodeList
from heliostat.planner.history.forecast import Forecast, Rise, forecast, with_rise
from heliostat.planner.history.gaps import note_need
from heliostat.planner.history.headroom import Need, with_need
from heliostat.planner.history.node_type import Turnover, TypeHistory
from heliostat.planner.history.utilization import Measurement, UsualWork, Utilization, measure
from heliostat.planner.supply.node_fit import fit_on_type
from heliostat.planner.supply.substitutes import substitutes

MAX_BOOTS = 20
MAX_BUNDLES = 8
SEEN_BOOTING_S = 1.0
CLOCK_SLACK_S = 60.0
# Run times count for this many boot times of use.
TURNOVER_BOOTS = 2.0
# What has been paid and waited counts for this many boot times of use.
SPENDING_BOOTS = 100.0
# A need for more nodes than in this many boot times is a rise, which a forecast may foresee.
RISE_AFTER_BOOTS = 3.0

_NO_HISTORY = TypeHistory()


@dataclass(frozen=True, slots=True)
class History:
    types: Mapping[str, TypeHistory] = field(default_factory=dict)
    """This part is kept across restarts."""
    since_s: float | None = None
    """When this run of the planner began."""
    stalled: frozenset[str] = frozenset()
    """The launches on their way that have stalled at some time."""
    turnover: Mapping[str, Turnover] = field(default_factory=dict)
    measured: Measurement = field(default_factory=Measurement)
    nodes: NodeList = field(default_factory=NodeList)
    pending: Mapping[DemandKey, int] = field(default_factory=dict)

    def of(self, node_type: str) -> TypeHistory:
        return self.types.get(node_type, _NO_HISTORY)

    def run_s(self, node_type: str) -> float:
        return self.turnover[node_type].run_s if node_type in self.turnover else math.inf

    def utilization(self, node_type: str) -> Utilization:
        return self.measured.by_type.get(node_type, Utilization())


def before_plan(history: History, view: ClusterView, took_room: bool, now_s: float) -> History:
    """`took_room` says that work has just started in room that was free."""
    types = {
        # After the clock was set back, times on record would keep nodes until it had caught up.
        name: each.without_times() if each.latest_s > now_s + CLOCK_SLACK_S else each
        for name, each in history.types.items()
        if name in view.spec.node_types
    }
    stalled = frozenset(
        key
        for key, each in view.fleet.instances.unsettled.items()
        if key in history.stalled or now_s >= each.stall_time_s(view.spec.policy)
    )
    history = replace(history, since_s=min(history.since_s or now_s, now_s))
    for name, boots_s in _new_boots(history, view, now_s).items():
        known = types.get(name, _NO_HISTORY)
        types[name] = replace(known, boots_s=(*known.boots_s, *boots_s)[-MAX_BOOTS:])
    history = replace(history, types=types, stalled=stalled, nodes=view.snapshot.nodes)
    history = replace(history, measured=measure(history.measured, view, _usual_work(history, view)))
    pending = view.snapshot.demand.pending()
    replaced = {} if took_room else _replaced(history, view, pending)
    turnover = {
        name: history.turnover.get(name, Turnover()).after(
            history.utilization(name).in_use,
            replaced.get(name, 0.0),
            TURNOVER_BOOTS * each.boot_s,
            now_s,
        )
        for name, each in types.items()
    }
    return replace(history, turnover=turnover, pending=pending)


def after_plan(history: History, view: ClusterView, plan: Plan, now_s: float) -> History:
    """The work needs the room that it uses, and the empty nodes on which the plan has put it."""
    demand, awaited = view.snapshot.demand, Counter[str]()
    booting, serving = Counter[str](), view.fleet.instances.workers(SERVING)
    launched_for: defaultdict[str, list[Bundle]] = defaultdict(list)
    for each in plan.placements:
        node = view.snapshot.nodes.by_instance.get(each.instance_id or "")
        if node is None or node.idle_since_s is not None:
            awaited[each.node_type] += each.copies
            booting[each.node_type] += each.copies * (node is None)
        if each.instance_id is None:
            bundles = launched_for[each.node_type]
            bundles += [demand.requests[index].bundle for index, _ in each.requests]
            bundles += [demand.gangs[gang].bundles[index] for gang, index in each.gang_bundles]
    types, short = dict(history.types), set[str]()
    if any(each.reason.code == Code.BACKING_OFF for each in plan.unmet):
        stalled = (view.fleet.instances[each].node_type for each in history.stalled)
        short = {*stalled, *view.fleet.backoffs}
    for name in (types.keys() | awaited.keys()) & view.spec.node_types.keys():
        known = history.of(name)
        if name in launched_for:
            latest = list(dict.fromkeys([*launched_for[name], *known.bundles]))[:MAX_BUNDLES]
            known = replace(known, bundles=tuple(latest))
        needed = math.ceil(history.utilization(name).needed - 1e-6) + awaited[name]
        # Work that waits out a shortage is on no node, but it is no gap.
        needed = max(needed, known.gaps.needed) if name in short else needed
        if (state := (max(serving[name], booting[name]), booting[name])) != known.spending[1:3]:
            spending = known.spending.after(*state, SPENDING_BOOTS * known.boot_s, now_s)
            known = replace(known, spending=spending)
        types[name] = _with_need(known, needed, now_s)
    return replace(history, types=types)


def has_fallen(history: History, now_s: float) -> bool:
    gaps = (each.gaps for each in history.types.values() if each.boots_s)
    return any(each.peaks and each.peaks[-1].until_s == now_s for each in gaps)


def forecast_for(known: TypeHistory, now_s: float) -> Forecast:
    return forecast(known.rises, known.slow_boot_s, now_s) if known.boots_s else Forecast()


def _with_need(known: TypeHistory, needed: int, now_s: float) -> TypeHistory:
    if needed == known.gaps.needed:
        return known
    rises, boot_s = known.rises, known.boot_s
    if needed > (lately := known.gaps.most_since(now_s - RISE_AFTER_BOOTS * boot_s)):
        rises = with_rise(rises, Rise(now_s, lately, needed))
    foreseen = forecast_for(known, now_s).nodes if needed > lately else 0
    gaps = note_need(known.gaps, needed, foreseen, boot_s, now_s)
    needs = with_need(known.needs, Need(now_s, needed), boot_s)
    return replace(known, gaps=gaps, rises=rises, needs=needs)


def _new_boots(history: History, view: ClusterView, now_s: float) -> dict[str, list[float]]:
    """Only of launches that were watched throughout, and that never waited out a shortage."""
    nodes, boots_s = view.snapshot.nodes, defaultdict(list)
    for key in nodes.changed_since(history.nodes):
        is_new = key in nodes.by_id and key not in history.nodes.by_id
        new = view.fleet.instances.get(nodes.by_id[key].instance_id) if is_new else None
        if new is None or new.is_head or new.node_type not in view.spec.node_types:
            continue
        boot_s = (new.join_time_s or now_s) - new.create_time_s
        if (
            new.create_time_s >= (history.since_s or now_s)
            and new.id not in history.stalled
            and (new.allocate_time_s or now_s) - new.create_time_s < CAPACITY_DEADLINE_S
            and (new.decision_id or boot_s >= SEEN_BOOTING_S)
        ):
            boots_s[new.node_type].append(max(boot_s, 0.0))
    return boots_s


def _usual_work(history: History, view: ClusterView) -> dict[str, UsualWork]:
    spec, prices, usual_work = view.spec, view.prices, {}
    for name, known in history.types.items():
        cheaper = tuple(
            each.resources
            for each in substitutes(spec, prices, spec.node_types[name], known.bundles)
            if FAR_MORE * prices.per_host[each.name] <= prices.per_host[name]
            if each.name not in view.fleet.backoffs
            if history.of(each.name).gaps.needed < each.max_workers
        )
        usual_work[name] = UsualWork(known.bundles, cheaper)
    return usual_work


def _replaced(
    history: History, view: ClusterView, pending: Mapping[DemandKey, int]
) -> dict[str, float]:
    """On full nodes, the only sign of a task's end is that another has left the queue."""
    replaced: defaultdict[str, float] = defaultdict(float)
    for work, count in history.pending.items():
        if isinstance(work, Bundle) and (started := count - pending.get(work, 0)) > 0:
            in_use = {name: history.utilization(name).in_use for name in history.types}
            fits = {name: fit_on_type(work, view.spec.node_types[name]) for name in in_use}
            running = sum(in_use[name] * fit for name, fit in fits.items())
            for name in (name for name, fit in fits.items() if fit and running):
                replaced[name] += started * in_use[name] / running
    return replaced
