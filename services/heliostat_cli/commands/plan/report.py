"""Prints a plan, and writes its JSON form."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.reason.v1 import reason_pb2
from heliostat.words.text import plain
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_cli.render.plan import plan_view


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"heliostat: warning: {plain(warning)}", file=sys.stderr)


def print_plan(
    plan: plan_pb2.Plan, names: Mapping[str, str], warnings: Sequence[str], output: Output
) -> None:
    if output is Output.JSON:
        cpu_s = plan.plan_duration.ToNanoseconds() / 1e9
        reports.print_json(
            plan_data(plan, names) | {"plan_seconds": cpu_s, "warnings": [*warnings]}
        )
    else:
        reports.console().print(plan_view(plan))


def plan_data(plan: plan_pb2.Plan, names: Mapping[str, str]) -> dict[str, Any]:
    """`names` has the instances that are to be called something other than their id."""
    launch: Counter[str] = Counter()
    for each in plan.launches:
        launch[each.node_type] += each.hosts

    def verdicts(
        entries: Iterable[plan_pb2.Kept | instances_pb2.Removal | instances_pb2.Resize],
    ) -> list[dict[str, str]]:
        return [
            {
                "node": names.get(x.instance_id, x.instance_id),
                "node_type": x.node_type,
                **_reason(x.reason),
            }
            for x in entries
        ]

    return {
        "summary": _reason(plan.summary),
        "launch": launch,
        "terminate": [each["node"] for each in verdicts(plan.removals)],
        "price_per_hour": plan.price_per_hour,
        "prices_estimated": plan.prices_estimated,
        "launches": [
            {"node_type": each.node_type, "hosts": each.hosts, **_reason(each.reason)}
            for each in plan.launches
        ],
        "removals": verdicts(plan.removals),
        "resizes": verdicts(plan.resizes),
        "kept": verdicts(plan.kept),
        "notes": list(map(_reason, plan.notes)),
        "unmet": [
            {
                "kind": plan_pb2.DemandKind.Name(each.kind).removeprefix("DEMAND_KIND_").lower(),
                "index": each.index,
                "count": each.count,
                "description": each.description,
                "infeasible": each.infeasible,
                **_reason(each.reason),
            }
            for each in plan.unmet
        ],
        "placements": [
            {
                "node": names.get(each.instance_id, each.instance_id) or None,
                "node_type": each.node_type,
                "count": each.count,
                "bundles": [{"request": x.index, "count": x.count} for x in each.requests]
                + [{"gang": x.gang, "bundle": x.bundle} for x in each.gang_bundles],
            }
            for each in plan.placements
        ],
    }


def _reason(reason: reason_pb2.Reason) -> dict[str, str]:
    return {"code": reason.code, "reason": reason.message}
