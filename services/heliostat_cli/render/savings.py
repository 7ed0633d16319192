"""Savings for people. Commands and config lines are never wrapped, so that they can be copied."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.model.reason import counted
from heliostat_cli.render.reports import line, unbroken

MAX_SHOWN = 20
_INDENT = 3


def savings_view(answer: savings_pb2.ListSavingsResponse) -> RenderableType:
    return Group(*_lines(answer))


def _lines(answer: savings_pb2.ListSavingsResponse) -> Iterator[RenderableType]:
    count = len(answer.savings) + answer.omitted
    if not count:
        yield line("Nothing is worth changing at present.")
    else:
        total = _a_month(answer.per_month, answer.estimated)
        yield line(f"{counted(count, 'change')} would save ", (total, "bold"), ".")
    for number, saving in enumerate(answer.savings[:MAX_SHOWN], 1):
        yield ""
        amount = _a_month(saving.per_month, saving.estimated)
        yield line((f"{number}. {amount}: ", "bold"), f"{saving.summary}.")
        yield from (_indented(f"- {each}") for each in saving.evidence)
        for step in saving.steps:
            yield _indented(step.text)
            texts = filter(None, [step.command, *step.config.split("\n")])
            yield from (unbroken(" " * (_INDENT + 2) + each) for each in texts)
    if count and (answer.estimated or answer.warnings or count > MAX_SHOWN):
        yield ""
    if count > MAX_SHOWN:
        listed = len(answer.savings)
        yield line(f"... and {count - MAX_SHOWN:,} smaller. --output json has the first {listed}.")
    if answer.estimated:
        yield line("* The price is an estimate. The policy's `prices` gives your own.")
    for warning in answer.warnings:
        yield line(("Note: ", "yellow"), warning)


def _a_month(amount: float, is_estimated: bool) -> str:
    return f"{amount:,.2f}{'*' if is_estimated else ''} a month"


def _indented(text: str) -> RenderableType:
    return Padding(line(text), (0, 0, 0, _INDENT), expand=False)
