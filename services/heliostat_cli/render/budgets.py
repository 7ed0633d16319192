"""The teams' monthly budgets, for people."""

import time
from collections.abc import Iterator

from rich.console import RenderableType

from heliostat.api.hub.v1 import hub_pb2
from heliostat.wire import hub_words as words
from heliostat.wire.times import seconds
from heliostat_cli.render.reports import line, table


def budget_sections(answer: hub_pb2.ListBudgetsResponse) -> Iterator[RenderableType]:
    if not answer.budgets:
        return
    month = time.strftime("%B %Y", time.gmtime(seconds(answer.month_start_time)))
    grid = table(["Team", ">Budget", ">Spent", ">Forecast", "Outlook"], [])
    for column in grid.columns[1:]:
        column.no_wrap = True
    for each in answer.budgets:
        estimated = bool(each.estimated_spent)
        style = "red" if each.spent > each.budget else "yellow" * (each.forecast > each.budget)
        grid.add_row(
            line(each.team),
            words.money(each.budget),
            words.money(each.spent, estimated=estimated),
            words.money(each.forecast, estimated=estimated),
            line((words.budget_outlook(each), style)),
        )
    yield from ("", line((f"Budgets for {month}", "bold")), grid, "")
    yield from map(line, words.budget_notes(answer))
