"""`heliostat why` for people."""

import re
import textwrap
import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from heliostat.api.autoscaler.v1 import autoscaler_pb2, chain_pb2
from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_RUNNING
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.model.reason import Code, counted, duration, type_named
from heliostat.wire.times import seconds
from heliostat_cli.render.causes import causes_of, held_up_state, without
from heliostat_cli.render.events import ID_DIGITS, clock, event_table, state_name
from heliostat_cli.render.plan import notes, notices, verdict_sections
from heliostat_cli.render.reports import line
from heliostat_cli.render.write_status import standing_lines

MAX_CHAINS = 5
MAX_DECISIONS = 5
LINES_BEFORE_A_TIME = 20
REPEATED_CHARS = 56

_STAGES = {
    chain_pb2.STAGE_RAY: ("Ray", "cyan"),
    chain_pb2.STAGE_HELIOSTAT: ("Heliostat", "green"),
    chain_pb2.STAGE_PROVIDER: ("Provider", "magenta"),
    chain_pb2.STAGE_NEXT: ("Next", "bold"),
}


def why_view(answer: autoscaler_pb2.ExplainResponse) -> RenderableType:
    return Group(*_sections(answer))


def past_view(page: telemetry_pb2.ListEventsResponse, most: int | None = None) -> RenderableType:
    if not page.events:
        return line(
            "Nothing is on record for that time. A time of day means the last that has passed."
        )
    grid = event_table(reversed(page.events), most)
    is_cut = page.next_page_token or grid.row_count == most
    hint = "For earlier events, give --at an earlier time. " if is_cut else ""
    return Group(grid, line((f"{hint}`heliostat why DECISION` follows one.", "dim")))


def _sections(answer: autoscaler_pb2.ExplainResponse) -> Iterator[RenderableType]:
    yield from standing_lines(answer.standing)
    chains = answer.chains[:MAX_CHAINS]
    steps = [step for chain in chains for step in chain.steps]
    in_chains = [_cause(step, answer) for step in steps if step.stage == chain_pb2.STAGE_PROVIDER]
    causes, said = [*in_chains, *causes_of(answer.backoffs)], set[str]()
    yield _headline(answer, [*causes, *(each.reason.message for each in answer.plan.unmet)])
    for chain in chains:
        yield ""
        yield _chain(chain, causes, said)
    if more := len(answer.chains[MAX_CHAINS:]) + answer.chains_omitted:
        cut = f"... {counted(more, 'more chain')} cut; name a node type, or see --output json"
        yield line((cut, "dim"))
    remarks = [*notices(answer.backoffs, answer.warnings, in_chains)]
    if not (answer.instance_id or answer.decision_id):
        yield from verdict_sections(answer.plan, causes)
        remarks += notes(answer.plan, causes)
        remarks += [line(("Learnt: ", "dim"), each) for each in answer.learnt]
        if answer.history:
            yield ""
            yield event_table(answer.history, MAX_DECISIONS)
    if remarks:
        yield ""
        yield from remarks


def _cause(step: chain_pb2.Step, answer: autoscaler_pb2.ExplainResponse) -> str:
    """The provider's own words in one of its steps, which may have some of ours before them."""
    message = step.reason.message
    failures = (each.message for each in answer.backoffs if message.endswith(each.message))
    return next(failures, re.sub(r"^for [\d,]+ of them: ", "", message))


def _headline(answer: autoscaler_pb2.ExplainResponse, said: Sequence[str]) -> RenderableType:
    if answer.decision_id:
        return line((f"Decision {answer.decision_id}", "bold"))
    if answer.instance_id:
        kind = f" ({answer.node_type})" if answer.node_type else ""
        return line((answer.instance_id, "bold"), f"{kind} {without(said, _standing(answer))}")
    if answer.node_type:
        return line((answer.node_type, "bold"), f" {_type_standing(answer)}")
    label = "If it acted: " if answer.standing.HasField("hold") else "Now: "
    return line((label, "bold"), without(said, answer.plan.summary.message))


def _chain(chain: chain_pb2.Chain, causes: Sequence[str], said: set[str]) -> Table:
    """Only the first provider's step with a cause gives it. `said` has the causes so far."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for number, step in enumerate(chain.steps):
        name, style = _STAGES.get(step.stage, ("", ""))
        message = step.reason.message
        if step.stage != chain_pb2.STAGE_PROVIDER:
            message = without(causes, message)
        elif message in said:
            message = textwrap.shorten(message, REPEATED_CHARS, placeholder=" ... (as above)")
        else:
            message = without(said, message)
            said.update(each for each in causes if each in message)
        grid.add_row(
            line("-> " if number else "   ", (name, style)),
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


def _type_standing(answer: autoscaler_pb2.ExplainResponse) -> str:
    plan, name = answer.plan, answer.node_type
    if plan.launches or plan.unmet:
        return "is wanted by the demand below"
    if any(seconds(each.retry_time) > time.time() for each in answer.backoffs):
        return "is backed off after a failed launch, and other types take its work"
    if any(x.code == Code.UNDERSIZED and type_named(name) in x.message for x in plan.notes):
        return "came up smaller than it declares, and is bought only for work that still fits it"
    return "gets no further launch: nothing needs more of it than is running or on its way"


def _standing(answer: autoscaler_pb2.ExplainResponse) -> str:
    instance = answer.instance
    state = f"is {state_name(instance.state)}" if answer.HasField("instance") else "is a node"
    if instance.hindrance and instance.state < INSTANCE_STATE_RUNNING:
        state = f"is {held_up_state(instance.hindrance, instance.provider_detail)[0]}"
    if answer.plan.removals:
        verb = "would be" if answer.standing.HasField("hold") else "is being"
        return f"{state}, and {verb} removed: {answer.plan.removals[0].reason.message}"
    if answer.plan.kept:
        return f"{state}, and stays: {answer.plan.kept[0].reason.message}"
    if answer.HasField("instance"):
        return f"{state}: {instance.reason.message}"
    return f"is gone: {answer.history[-1].reason.message}"
