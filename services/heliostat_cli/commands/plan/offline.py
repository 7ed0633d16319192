"""Plans from files, and writes the plan's JSON form."""

import base64
import gc
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heliostat.config.diagnostics import DiagnosticCode
from heliostat.config.loading import load_config
from heliostat.config.snapshot_file import load_state
from heliostat.config.unsized import refuse_unsized
from heliostat.config.vertex_limits import with_vertex_limits
from heliostat.model.learnt import learnt_from
from heliostat.model.plan import Kept, Plan, Removal
from heliostat.model.price_doubts import unpriced_differences
from heliostat.model.reason import Reason
from heliostat.model.snapshot import Snapshot
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.plan import make_plan
from heliostat.wire.plan import write_plan
from heliostat_cli.options import Output
from heliostat_cli.render import reports
from heliostat_cli.render.plan import plan_view
from heliostat_cli.render.text import plain
from heliostat_instances.providers.ray_plugin.launcher import read_launcher

# Only differences between times matter, and a fixed one keeps the output the same on every run.
NOW_S = 1e9


def print_plan(
    config_path: Path, policy_path: Path | None, name: str | None, state_path: Path, output: Output
) -> None:
    config = load_config(config_path, policy_path, name, read_launcher)
    snapshot = load_state(state_path, NOW_S)
    spec = learnt_from(with_vertex_limits(config.spec), snapshot.nodes)
    # A plan needs neither the size nor the price of a type that it cannot launch.
    refuse_unsized(spec, [name for name, each in spec.node_types.items() if not each.max_workers])
    warnings = config.without(DiagnosticCode.UNSIZED).warnings
    warnings += tuple(text for _, text in unpriced_differences(spec))
    for warning in warnings:
        print(f"heliostat: warning: {plain(warning)}", file=sys.stderr)
    fleet = fleet_of_nodes(spec, snapshot)
    # The modules and the input stay to the end, so the collector need not go through them again.
    gc.freeze()
    began = time.process_time()
    plan = make_plan(spec, fleet, snapshot, NOW_S)
    cpu_s = time.process_time() - began
    if output is Output.JSON:
        reports.print_json(
            plan_data(plan, snapshot) | {"plan_seconds": cpu_s, "warnings": warnings}
        )
    else:
        reports.console().print(plan_view(write_plan(plan, NOW_S, cpu_s)))


def plan_data(plan: Plan, snapshot: Snapshot) -> dict[str, Any]:
    """Nodes are named as in the state file: by `instanceId`, or else by `nodeId`."""
    names = {node.id: base64.b64encode(bytes.fromhex(node.id)).decode() for node in snapshot.nodes}
    launch: Counter[str] = Counter()
    for each in plan.launches:
        launch[each.node_type] += each.hosts

    def verdicts(entries: Sequence[Kept | Removal]) -> list[dict[str, str]]:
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
            {"node_type": name, "hosts": hosts, **_reason(reason)}
            for name, hosts, reason, _ in plan.launches
        ],
        "removals": verdicts(plan.removals),
        "kept": verdicts(plan.kept),
        "notes": list(map(_reason, plan.notes)),
        "unmet": [
            {
                "kind": each.kind.name.lower(),
                "index": each.position,
                "count": each.copies,
                "description": each.description,
                "infeasible": each.infeasible,
                **_reason(each.reason),
            }
            for each in plan.unmet
        ],
        "placements": [
            {
                "node": each.instance_id and names.get(each.instance_id, each.instance_id),
                "node_type": each.node_type,
                "count": each.copies,
                "bundles": [{"request": index, "count": count} for index, count in each.requests]
                + [{"gang": gang, "bundle": bundle} for gang, bundle in each.gang_bundles],
            }
            for each in plan.placements
        ],
    }


def _reason(reason: Reason) -> dict[str, str]:
    return {"code": str(reason.code), "reason": reason.message}
