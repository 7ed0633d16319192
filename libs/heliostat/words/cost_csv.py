"""Costs by owner as rows of CSV. `by` is as in `heliostat cost --by`."""

import itertools
from collections.abc import Iterator, Sequence

from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.model.reason import duration
from heliostat.wire.times import seconds
from heliostat.words.cost import ends, length_s
from heliostat.words.text import as_spreadsheet_text

_AMOUNTS = (
    *("cost", "node_hours", "cpu_hours", "gpu_hours"),
    *("estimated_cost", "sampled_cost", "shared_cost"),
)
# CSV columns, with the fields of `ClusterInfo` and of `Budget` that they hold.
_CLUSTER_COLUMNS = {
    "namespace": "namespace",
    "cluster_name": "name",
    "cluster_uid": "uid",
    "owner_kind": "owner_kind",
    "owner_name": "owner_name",
    "cluster_team": "team",
}
_BUDGET_COLUMNS = {"month_budget": "budget", "month_spent": "spent", "month_forecast": "forecast"}


def csv_rows(answer: cost_pb2.GetCostResponse, by: str) -> Iterator[list[str]]:
    yield ["start", "end", by.replace("-", "_"), "kind", *_AMOUNTS, "currency"]
    for group in answer.groups:
        kind = cost_pb2.GroupKind.Name(group.kind).removeprefix("GROUP_KIND_").lower()
        name = as_spreadsheet_text(group.name) if kind == "named" else group.name
        amounts = (f"{getattr(group, each):.6f}" for each in _AMOUNTS)
        yield [*ends(answer.range), name, kind, *amounts, answer.currency]
    for start, end, remark in gap_rows(answer):
        yield [start, end, remark, "unrecorded", *("" for _ in _AMOUNTS), ""]


def hub_csv_rows(
    answer: cost_pb2.GetCostResponse, by: str, budgets: Sequence[hub_pb2.Budget]
) -> Iterator[list[str]]:
    """The same, and then the cluster of a cluster or a job, or the budget of a team."""
    more = {"cluster": _CLUSTER_COLUMNS, "job": _CLUSTER_COLUMNS, "team": _BUDGET_COLUMNS}
    columns, by_team = more.get(by, {}), {each.team: each for each in budgets}

    def cells(group: cost_pb2.CostGroup) -> list[str]:
        if by != "team":
            return [as_spreadsheet_text(getattr(group.cluster, x)) for x in columns.values()]
        budget = by_team.get(group.name) if group.kind == cost_pb2.GROUP_KIND_NAMED else None
        return [f"{getattr(budget, x):.6f}" if budget else "" for x in columns.values()]

    added = itertools.chain([[*columns]], map(cells, answer.groups))
    for row in csv_rows(answer, by):
        yield row + next(added, [""] * len(columns))


def gap_rows(answer: cost_pb2.GetCostResponse) -> Iterator[tuple[str, str, str]]:
    """For a CSV file: the start and the end of each gap, or else a remark on those not listed.

    A gap is a row with no amounts, so that it cannot be summed as if it had cost nothing.
    """
    yield from ((*ends(gap), "") for gap in answer.gaps)
    if (rest_s := seconds(answer.unrecorded) - sum(map(length_s, answer.gaps))) >= 1:
        yield "", "", f"{duration(rest_s)} in shorter gaps"
