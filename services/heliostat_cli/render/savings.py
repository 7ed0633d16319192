"""Savings for people. Commands and config lines are never wrapped, so that they can be copied."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.api.hub.v1 import hub_pb2
from heliostat.wire import hub_words as words
from heliostat.wire.times import seconds
from heliostat.words.savings import ABOUT_ESTIMATES, NO_COMMANDS, a_month, hub_total, total
from heliostat_cli.render.reports import line, unbroken

MAX_SHOWN = 20
_INDENT = 3


def savings_view(answer: savings_pb2.ListSavingsResponse) -> RenderableType:
    return Group(*_lines(answer))


def _lines(answer: savings_pb2.ListSavingsResponse) -> Iterator[RenderableType]:
    count = len(answer.savings) + answer.omitted
    yield line((total(answer), "bold"))
    for number, saving in enumerate(answer.savings[:MAX_SHOWN], 1):
        yield from _saving(number, saving, "", saving.steps)
    if count and (answer.estimated or answer.warnings or count > MAX_SHOWN):
        yield ""
    if count > MAX_SHOWN:
        listed = len(answer.savings)
        yield line(f"... and {count - MAX_SHOWN:,} smaller. --output json has the first {listed}.")
    if answer.estimated:
        yield line(ABOUT_ESTIMATES)
    for warning in answer.warnings:
        yield line(("Note: ", "yellow"), warning)


def hub_savings_view(
    answer: hub_pb2.ListHubSavingsResponse, warnings: Sequence[str] = ()
) -> RenderableType:
    return Group(*_hub_lines(answer, warnings))


def _hub_lines(
    answer: hub_pb2.ListHubSavingsResponse, warnings: Sequence[str]
) -> Iterator[RenderableType]:
    count, shown = len(answer.savings) + answer.omitted, answer.savings[:MAX_SHOWN]
    yield from (line((each, "bold")) for each in hub_total(answer))
    label, has_commands = words.ClusterLabels(each.cluster for each in shown), False
    for number, each in enumerate(shown, 1):
        where = label(each.cluster)
        if each.condition in words.NOT_REPORTING:
            age = words.span(time.time() - seconds(each.report_time))
            where += f" ({words.condition_name(each.condition)}; as of {age} ago)"
        steps = list(words.steps_from_outside(each))
        has_commands |= any(step.command for step in steps)
        yield from _saving(number, each.saving, f" in {where}", steps)
    notes = [line(("Note: ", "yellow"), each) for each in warnings]
    if any(x.condition in words.NOT_REPORTING for x in shown for s in x.saving.steps if s.command):
        notes.insert(0, line(NO_COMMANDS))
    if has_commands:
        notes.insert(0, line(words.ABOUT_COMMANDS))
    if any(each.saving.estimated for each in shown) or answer.estimated:
        notes.insert(0, line(ABOUT_ESTIMATES))
    if count > len(shown):
        more, listed = count - len(shown), len(answer.savings)
        notes.insert(0, line(f"... and {more:,} more. --output json has the first {listed}."))
    if notes:
        yield ""
        yield from notes


def _saving(
    number: int, saving: savings_pb2.Saving, where: str, steps: Iterable[savings_pb2.SavingStep]
) -> Iterator[RenderableType]:
    yield ""
    amount = a_month(saving.per_month, saving.estimated)
    yield line((f"{number}. {amount}{where}: ", "bold"), f"{saving.summary}.")
    yield from (_indented(f"- {each}") for each in saving.evidence)
    for step in steps:
        yield _indented(step.text)
        texts = filter(None, [step.command, *step.config.split("\n")])
        yield from (unbroken(" " * (_INDENT + 2) + each) for each in texts)


def _indented(text: str) -> RenderableType:
    return Padding(line(text), (0, 0, 0, _INDENT), expand=False)
