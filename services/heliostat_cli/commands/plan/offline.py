"""Plans in this process, on the nodes and demand of a state file."""

import base64
import gc
import time
from pathlib import Path

from heliostat.config.diagnostics import DiagnosticCode
from heliostat.config.loading import load_config
from heliostat.config.snapshot_file import load_state
from heliostat.config.unsized import refuse_unsized
from heliostat.config.vertex_limits import with_vertex_limits
from heliostat.model.learnt import learnt_from
from heliostat.model.price_doubts import unpriced_differences
from heliostat.model.snapshot import Snapshot
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.plan import make_plan
from heliostat.savings.plan_notes import with_layout_notes
from heliostat.wire.plan import write_plan
from heliostat_cli.commands.plan.report import print_plan, print_warnings
from heliostat_cli.live_raycluster import read_live_raycluster
from heliostat_cli.options import Output
from heliostat_instances.providers.ray_plugin.launcher import read_launcher

# Only differences between times matter, and a fixed one keeps the output the same on every run.
NOW_S = 1e9


def plan_offline(
    config_path: Path | None,
    policy_path: Path | None,
    name: str | None,
    state_path: Path,
    output: Output,
) -> None:
    if config_path is None:
        config = read_live_raycluster(policy_path, name, "--state needs --config").config()
    else:
        config = load_config(config_path, policy_path, name, read_launcher)
    snapshot = load_state(state_path, NOW_S)
    spec = learnt_from(with_vertex_limits(config.spec), snapshot.nodes)
    # A plan needs neither the size nor the price of a type that it cannot launch.
    refuse_unsized(spec, [name for name, each in spec.node_types.items() if not each.max_workers])
    warnings = config.without(DiagnosticCode.UNSIZED).warnings
    warnings += tuple(text for _, text in unpriced_differences(spec))
    print_warnings(warnings)
    fleet = fleet_of_nodes(spec, snapshot)
    # The modules and the input stay to the end, so the collector need not go through them again.
    gc.freeze()
    began = time.process_time()
    plan = make_plan(spec, fleet, snapshot, NOW_S)
    cpu_s = time.process_time() - began
    plan = with_layout_notes(plan, spec, fleet, snapshot, NOW_S)
    print_plan(write_plan(plan, NOW_S, cpu_s), node_names(snapshot), warnings, output)


def node_names(snapshot: Snapshot) -> dict[str, str]:
    """A node with no `instanceId` is named by its `nodeId`, as the state file writes that."""
    return {node.id: base64.b64encode(bytes.fromhex(node.id)).decode() for node in snapshot.nodes}
