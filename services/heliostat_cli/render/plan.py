"""A plan for people."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.words import notices as words
from heliostat.words.causes import without
from heliostat_cli.render.reports import line, styled, table

MAX_ROWS = 20
MAX_IDS = 3
MAX_ID_CHARS = 64

DEMAND_KINDS = {
    plan_pb2.DEMAND_KIND_REQUEST: "tasks and actors",
    plan_pb2.DEMAND_KIND_GANG: "placement groups",
    plan_pb2.DEMAND_KIND_FLOOR: "request_resources",
    plan_pb2.DEMAND_KIND_SPARE: "spare capacity",
    plan_pb2.DEMAND_KIND_REPLACEMENT: "work on a draining node",
}


def plan_view(plan: plan_pb2.Plan) -> RenderableType:
    return Group(line(("Plan: ", "bold"), plan.summary.message), *_sections(plan))


def _sections(plan: plan_pb2.Plan) -> Iterator[RenderableType]:
    launches = [
        [f"{x.hosts:,}", x.node_type, x.reason.code, x.reason.message] for x in plan.launches
    ]
    yield from _section([">Launch", "Node type", "Reason", ""], launches)
    if launches:
        basis = ", at estimated prices" if plan.prices_estimated else ""
        yield line(f"The launches cost {plan.price_per_hour:,.2f} an hour{basis}.")
    yield from verdict_sections(plan)
    waiting: dict[tuple[str, ...], int] = {}
    for each in plan.unmet:
        never = " (infeasible with this config)" if each.infeasible else ""
        what = f"{DEMAND_KINDS.get(each.kind, '')}: {each.description}"
        key = what, each.reason.code, each.reason.message + never
        waiting[key] = waiting.get(key, 0) + each.count
    yield from _section(
        [">Unmet", "Demand", "Reason", ""], [[f"{n:,}", *k] for k, n in waiting.items()]
    )
    if plan.notes:
        yield ""
    yield from notes(plan)


def verdict_sections(plan: plan_pb2.Plan, said: Sequence[str] = ()) -> Iterator[RenderableType]:
    """Here and below, `said` has the causes that other lines give."""
    yield from _section([">Grow", "Instances", "Reason", ""], _by_reason(plan.resizes, said))
    yield from _section([">Remove", "Instances", "Reason", ""], _by_reason(plan.removals, said))
    yield from _section([">Keep", "Instances", "Reason", ""], _by_reason(plan.kept, said))


def notes(plan: plan_pb2.Plan, said: Sequence[str] = ()) -> Iterator[Text]:
    return map(styled, words.notes(plan, said))


def notices(
    backoffs: Iterable[instances_pb2.Backoff],
    warnings: Iterable[str],
    said: Sequence[str] = (),
    *,
    is_held: bool = False,
) -> Iterator[Text]:
    return map(styled, words.notices(backoffs, warnings, said, is_held=is_held))


def _section(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[RenderableType]:
    if rows:
        yield ""
        grid = table(headings, rows[:MAX_ROWS])
        # A narrow terminal must not break the count or the code.
        grid.columns[0].no_wrap = grid.columns[2].no_wrap = True
        yield grid
    if len(rows) > MAX_ROWS:
        yield line(f"... and {len(rows) - MAX_ROWS:,} more rows; --output json has them all")


def _by_reason(
    verdicts: Iterable[instances_pb2.Removal | instances_pb2.Resize | plan_pb2.Kept],
    said: Sequence[str],
) -> list[list[str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for each in verdicts:
        groups.setdefault((each.reason.code, each.reason.message), []).append(each.instance_id)
    return [
        [f"{len(ids):,}", _examples(ids), code, without(said, message)]
        for (code, message), ids in groups.items()
    ]


def _examples(ids: Sequence[str]) -> str:
    """A pod's name is long, and the reason needs the room."""
    count = MAX_IDS if sum(map(len, ids[:MAX_IDS])) <= MAX_ID_CHARS else 1
    return ", ".join(ids[:count]) + (", ..." if ids[count:] else "")
