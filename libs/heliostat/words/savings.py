"""What a list of savings comes to."""

from collections.abc import Iterator

from heliostat.api.autoscaler.v1 import savings_pb2
from heliostat.api.hub.v1 import hub_pb2
from heliostat.model.reason import counted
from heliostat.wire.hub_words import NOT_REPORTING

ABOUT_ESTIMATES = "* The price is an estimate. The policy's `prices` gives your own."
NO_COMMANDS = "Commands are left out for clusters that no longer report."


def total(answer: savings_pb2.ListSavingsResponse) -> str:
    if not (count := len(answer.savings) + answer.omitted):
        return "Nothing is worth changing at present."
    return f"{counted(count, 'change')} would save {a_month(answer.per_month, answer.estimated)}."


def hub_total(answer: hub_pb2.ListHubSavingsResponse) -> Iterator[str]:
    count, looked_at = len(answer.savings) + answer.omitted, counted(answer.clusters, "cluster")
    amount = a_month(answer.per_month, answer.estimated)
    if not answer.clusters:
        yield "No savings are on record."
    elif not count:
        yield f"Nothing is worth changing in {looked_at}."
    elif any(each.condition in NOT_REPORTING for each in answer.savings):
        yield f"{looked_at} reported {counted(count, 'change')}."
        if answer.per_month:
            yield f"Those of clusters that still report would save {amount}."
    else:
        yield f"{counted(count, 'change')} in {looked_at} would save {amount}."


def a_month(amount: float, is_estimated: bool) -> str:
    return f"{amount:,.2f}{'*' if is_estimated else ''} a month"
