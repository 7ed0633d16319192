"""`heliostat why` for people."""

import re
import textwrap
import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from heliostat.api.autoscaler.v1 import autoscaler_pb2, chain_pb2, explanation_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.reason import duration
from heliostat.wire.times import seconds
from heliostat.words.causes import causes_of, without
from heliostat.words.events import ID_DIGITS
from heliostat.words.explanation import STAGES
from heliostat_cli.render.events import clock, event_table
from heliostat_cli.render.plan import notes, notices, verdict_sections
from heliostat_cli.render.reports import line
from heliostat_cli.render.write_status import standing_lines

MAX_CHAINS = 5
MAX_DECISIONS = 5
MAX_ROWS = 10
MAX_LABEL_CHARS = 40
LINES_BEFORE_A_TIME = 20
REPEATED_CHARS = 56

_HOW_TO_FREE = "`heliostat savings` gives the command that ends left-over work."
_STAGE_STYLES = {"Ray": "cyan", "Heliostat": "green", "Provider": "magenta", "Next": "bold"}


def why_view(answer: autoscaler_pb2.ExplainResponse) -> RenderableType:
    return Group(*_sections(answer))


def past_view(page: telemetry_pb2.ListEventsResponse, most: int | None = None) -> RenderableType:
    if not page.events:
        return line(
            "The history has nothing for that time. A time such as 03:20 means the most recent one."
        )
    grid = event_table(reversed(page.events), most)
    is_cut = page.next_page_token or grid.row_count == most
    hint = "For earlier events, give --at an earlier time. " if is_cut else ""
    where = " --cluster NAME" if page.events[0].HasField("cluster") else ""
    hint += f"`heliostat why DECISION{where}` shows what came of a decision."
    return Group(grid, line((hint, "dim")))


def _sections(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    yield from standing_lines(answer.standing)
    chains = answer.chains[:MAX_CHAINS]
    waits = [each.chain for work in answer.work for each in work.waiting[:MAX_CHAINS]]
    steps = [step for chain in (*chains, *waits) for step in chain.steps]
    in_chains = [_cause(step, answer) for step in steps if step.stage == chain_pb2.STAGE_PROVIDER]
    causes, said = [*in_chains, *causes_of(answer.backoffs)], set[str]()
    is_overview = answer.HasField("plan") and not (answer.instance_id or answer.decision_id)
    if answer.summary:
        below = [each.reason.message for each in answer.plan.unmet]
        if answer.instance_id and any(not each.death_cause for each in answer.drains):
            below.append(answer.instance.reason.message)
        yield _headline(answer, [*causes, *below])
    if answer.instance_id:
        yield from _about_node(answer)
    yield from _holders(answer)
    yield from _chains(chains, len(answer.chains) + answer.chains_omitted, causes, said)
    is_held = answer.standing.HasField("hold")
    remarks = [*notices(answer.backoffs, answer.warnings, in_chains, is_held=is_held)]
    if is_overview:
        yield from _nodes_to_look_at(answer)
        yield from verdict_sections(answer.plan, causes)
        remarks += notes(answer.plan, causes)
        remarks += [line(("Learnt: ", "dim"), each) for each in answer.learnt]
        if answer.history:
            yield ""
            yield event_table(answer.history, MAX_DECISIONS)
    for number, work in enumerate(answer.work):
        if number or answer.summary:
            yield ""
        yield line(
            ("With the same name: " if number or answer.summary else "", "bold"), work.message
        )
        rows = [("head" if x.on_head else x.instance_id, _indented(x)) for x in work.holders]
        yield from _listing("Holds", rows, work.holders_omitted)
        shown = [each.chain for each in work.waiting[:MAX_CHAINS]]
        yield from _chains(shown, len(work.waiting) + work.waiting_omitted, causes, said)
    if remarks:
        yield ""
        yield from remarks


def _about_node(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    for each in answer.drains:
        said = [each.reason.message] * answer.summary.endswith(f"is gone: {each.reason.message}")
        label = "Death: " if each.death_cause else "Drain: "
        yield line((label, "yellow"), without(said, each.message))
    if answer.HasField("objects"):
        yield line(("Objects: ", "yellow"), answer.objects.message)


def _holders(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    rows = [("" if each.in_group else "-", _indented(each)) for each in answer.holders]
    yield from _listing("Held by", rows, answer.holders_omitted)
    if any(each.holder.left_over for each in answer.holders):
        yield line((_HOW_TO_FREE, "dim"))


def _nodes_to_look_at(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    rows = [(each.instance_id, each.message) for each in answer.left_over_nodes]
    yield from _listing("Kept only by left-over work", rows, answer.left_over_nodes_omitted)
    if rows:
        yield line((_HOW_TO_FREE, "dim"))
    rows = [(each.instance_id, each.message) for each in answer.drains]
    yield from _listing("Draining", rows, answer.drains_omitted)


def _indented(holder: explanation_pb2.PricedHolder) -> str:
    return f"  in it: {holder.message}" if holder.in_group else holder.message


def _listing(title: str, rows: Sequence[tuple[str, str]], omitted: int) -> Iterator[RenderableType]:
    if not rows:
        return
    grid = Table.grid(padding=(0, 1))
    grid.add_column(overflow="fold", max_width=MAX_LABEL_CHARS)
    grid.add_column(overflow="fold")
    for label, message in rows[:MAX_ROWS]:
        grid.add_row(line((label, "cyan")), line(message))
    yield from ("", line((title, "bold")), grid)
    yield from _rest(len(rows[MAX_ROWS:]) + omitted)


def _chains(
    chains: Sequence[chain_pb2.Chain], count: int, causes: Sequence[str], said: set[str]
) -> Iterator[RenderableType]:
    for chain in chains:
        if chain.steps:
            yield ""
            yield _chain(chain, causes, said)
    yield from _rest(count - len(chains))


def _rest(count: int) -> Iterator[RenderableType]:
    if count:
        yield line((f"... and {count:,} more; --output json lists more of them", "dim"))


def _cause(step: chain_pb2.Step, answer: autoscaler_pb2.ExplainResponse) -> str:
    """The provider's own words in one of its steps, which may have some of ours before them."""
    message = step.reason.message
    failures = (each.message for each in answer.backoffs if message.endswith(each.message))
    return next(failures, re.sub(r"^for [\d,]+ of them: ", "", message))


def _headline(answer: autoscaler_pb2.ExplainResponse, said: Sequence[str]) -> RenderableType:
    summary = without(said, answer.summary)
    if answer.decision_id:
        return line((summary.capitalize(), "bold"))
    if answer.instance_id:
        return line((answer.instance_id, "bold"), summary.removeprefix(answer.instance_id))
    if answer.node_type:
        return line(summary)
    return line(("If it acted: " if answer.standing.HasField("hold") else "Now: ", "bold"), summary)


def _chain(chain: chain_pb2.Chain, causes: Sequence[str], said: set[str]) -> Table:
    """Only the first provider's step with a cause gives it. `said` has the causes so far."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for number, step in enumerate(chain.steps):
        name = STAGES.get(step.stage, "")
        message = step.reason.message
        if step.stage != chain_pb2.STAGE_PROVIDER:
            message = without(causes, message)
        elif message in said:
            message = textwrap.shorten(message, REPEATED_CHARS, placeholder=" ... (as above)")
        else:
            message = without(said, message)
            said.update(each for each in causes if each in message)
        grid.add_row(
            line("-> " if number else "   ", (name, _STAGE_STYLES.get(name, ""))),
            line((clock(seconds(step.time)) if step.HasField("time") else "", "dim")),
            line(message, (_aside(step), "dim")),
        )
    return grid


def _aside(step: chain_pb2.Step) -> str:
    facts = []
    if step.stage == chain_pb2.STAGE_HELIOSTAT and step.reason.code:
        facts.append(step.reason.code)
    if step.decision_id:
        facts.append(f"decision {step.decision_id[:ID_DIGITS]}")
    if step.HasField("time") and (step.decision_id or step.stage == chain_pb2.STAGE_NEXT):
        ahead_s = round(seconds(step.time) - time.time())
        facts.append(f"in {duration(ahead_s)}" if ahead_s > 0 else f"{duration(-ahead_s)} ago")
    return f" ({', '.join(facts)})" if facts else ""
