"""The plan for the running cluster with its config, policy, state or demand changed.

Another config is read as a file alone: no cloud is asked, and the defaults of a VM plugin are left
out.
"""

import time
from dataclasses import replace

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.errors import RefusedError, UnavailableError
from heliostat.feeds.fleet import FleetReading
from heliostat.feeds.snapshot import SnapshotReading
from heliostat.model.learnt import learnt_from, same_machines
from heliostat.model.policy_settings import hub_rate_warnings, with_hub_defaults
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.model.write_status import Mode
from heliostat.planner.history.history import History
from heliostat.planner.offline import fleet_of_nodes
from heliostat.planner.plan import make_plan
from heliostat.rpc.counts import check_count
from heliostat.savings.plan_notes import with_layout_notes
from heliostat.wire.plan import write_plan
from heliostat.wire.ray_state import floor_entries, read_gang, read_request, read_snapshot

MAX_TEXT_CHARS = 2**20
MAX_NODES = 20_000
MAX_SHAPES = 10_000
MAX_BUNDLES = 100_000


def what_if(
    request: autoscaler_pb2.WhatIfRequest,
    view: FleetReading | None,
    reading: SnapshotReading | None,
    learnt: History | None,
    now_s: float,
) -> autoscaler_pb2.WhatIfResponse:
    _check_size(request)
    spec, warnings = _spec(request, view)
    spec = with_hub_defaults(spec, view.spec.hub_defaults if view else None)
    warnings += hub_rate_warnings(spec)
    if request.HasField("state"):
        snapshot = read_snapshot(request.state, "", now_s)
        fleet = fleet_of_nodes(spec, snapshot)
    elif view is None or reading is None or reading.snapshot is None or reading.snapshot.stale:
        raise UnavailableError("there is no fresh snapshot of the cluster; wait, or give `state`")
    else:
        snapshot, fleet = reading.snapshot, view.fleet
    if request.HasField("state"):
        spec = learnt_from(spec, snapshot.nodes)
    elif request.config and view is not None:
        unchanged = same_machines(spec, view.spec)
        spec = learnt_from(spec, (node for node in snapshot.nodes if node.node_type in unchanged))
    snapshot, began = _with_extras(snapshot, request), time.thread_time()
    mode = view.standing.mode if view else Mode.ACTIVE
    # What has been learnt is of the running cluster's nodes and node types.
    is_live = not (request.HasField("state") or request.config)
    plan = make_plan(spec, fleet, snapshot, now_s, mode, learnt if is_live else None)
    cpu_s = time.thread_time() - began
    message = write_plan(with_layout_notes(plan, spec, fleet, snapshot, now_s), now_s, cpu_s)
    return autoscaler_pb2.WhatIfResponse(plan=message, warnings=warnings)


def _check_size(request: autoscaler_pb2.WhatIfRequest) -> None:
    """It is planned in the loop's own process."""
    state = request.state
    check_count(len(request.config) + len(request.policy), MAX_TEXT_CHARS, "characters of config")
    check_count(len(state.node_states), MAX_NODES, "nodes")
    gangs = [*state.pending_gang_resource_requests, *request.extra_gangs]
    shapes = len(state.pending_resource_requests) + len(request.extra_requests)
    shapes += len(floor_entries(state)) + len(gangs)
    check_count(shapes, MAX_SHAPES, "shapes and placement groups")
    bundles = (
        each.bundle_selectors[0].resource_requests if each.bundle_selectors else each.requests
        for each in gangs
    )
    check_count(sum(map(len, bundles)), MAX_BUNDLES, "bundles in placement groups")


def _spec(
    request: autoscaler_pb2.WhatIfRequest, view: FleetReading | None
) -> tuple[ClusterSpec, list[str]]:
    # Imported here so that the service does not hold the config reader unless it is asked to.
    from heliostat.config.loading import parse_config
    from heliostat.config.parsing.document import Document
    from heliostat.config.policy import with_policy

    policy = Document.parse(request.policy, "policy") if request.policy else None
    if request.config:
        config = parse_config(request.config, "config", policy)
        return config.spec, list(config.warnings)
    if view is None:
        raise UnavailableError("the cluster's config is not known yet; wait, or give `config`")
    if view.spec.read_only:
        raise RefusedError("this Heliostat has no config, so the request must give `config`")
    return with_policy(view.spec, policy) if policy else (view.spec, [])


def _with_extras(snapshot: Snapshot, request: autoscaler_pb2.WhatIfRequest) -> Snapshot:
    requests = (
        read_request(x, f"extra_requests[{n}]") for n, x in enumerate(request.extra_requests)
    )
    gangs = (read_gang(each, f"extra_gangs[{n}]") for n, each in enumerate(request.extra_gangs))
    demand = snapshot.demand
    demand = replace(demand, requests=(*demand.requests, *requests), gangs=(*demand.gangs, *gangs))
    return replace(snapshot, demand=demand)
