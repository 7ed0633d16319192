"""Runs Ray's v2 scheduler on a case: `python -m benchmarks.planning.peer CASE CAP`.

It prints Ray's decision as the referee reads it, with the CPU time of `schedule()` alone. That
scheduler does not clip demand, so one round is its whole answer. No Ray process is started.
"""

import json
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from google.protobuf import json_format
from ray.autoscaler.v2 import scheduler as v2
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import ClusterResourceState, NodeStatus
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

Json = dict[str, Any]
Scheduler = v2.ResourceDemandScheduler


class OutOfTime(BaseException):
    """Not an Exception, so that no handler inside Ray swallows it."""


def make_request(config: Json, state: Any) -> v2.SchedulingRequest:
    head = config["head_node_type"]
    types = {
        name: NodeTypeConfig(
            name=name,
            min_worker_nodes=spec.get("min_workers", 0),
            max_worker_nodes=spec["max_workers"] + (name == head),
            resources=spec["resources"],
            labels=spec.get("labels", {}),
        )
        for name, spec in config["available_node_types"].items()
    }
    instances = [
        AutoscalerInstance(
            cloud_instance_id=node.instance_id,
            ray_node=node,
            im_instance=Instance(
                instance_id=node.instance_id,
                cloud_instance_id=node.instance_id,
                instance_type=node.ray_node_type_name,
                node_id=node.node_id.hex(),
                node_kind=NodeKind.HEAD if node.ray_node_type_name == head else NodeKind.WORKER,
                status=Instance.RAY_RUNNING,
            ),
        )
        for node in state.node_states
        if node.status not in (NodeStatus.DEAD, NodeStatus.DRAINING)
    ]
    return v2.SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=types,
        max_num_nodes=config["max_workers"] + 1,
        idle_timeout_s=config.get("idle_timeout_minutes", 5) * 60,
        resource_requests=state.pending_resource_requests,
        gang_resource_requests=state.pending_gang_resource_requests,
        cluster_resource_constraints=state.cluster_resource_constraints,
        current_instances=instances,
    )


def schedule(request: v2.SchedulingRequest, cap: float) -> tuple[Any, list[Any], float]:
    """One round: the reply, the nodes as Ray packed them, and the CPU seconds it took."""

    def interrupt(*_: object) -> None:
        raise OutOfTime

    # The reply does not say where requests went; the context of the last step does.
    last_step = Scheduler._enforce_idle_termination
    with mock.patch.object(Scheduler, last_step.__name__, side_effect=last_step) as spy:
        signal.signal(signal.SIGPROF, interrupt)
        signal.setitimer(signal.ITIMER_PROF, max(cap, 1e-3), 0.1)
        try:
            start = time.process_time()
            reply = Scheduler().schedule(request)
            seconds = time.process_time() - start
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return reply, spy.call_args.args[0]._nodes, seconds


def identity(request: Any) -> object:
    """Ray copies requests and merges STRICT_PACK bundles, so match them by content."""
    for constraint in request.placement_constraints:
        if constraint.HasField("affinity"):
            selectors = [s.SerializeToString(deterministic=True) for s in request.label_selectors]
            return constraint.affinity.label_name, *selectors
    return request.SerializeToString(deterministic=True)


def certificate(state: Any, reply: Any, nodes: list[Any]) -> list[Json]:
    refused = {gang.details for gang in reply.infeasible_gang_resource_requests}
    gang_bundles: defaultdict[object, list[Json]] = defaultdict(list)
    for g, gang in enumerate(state.pending_gang_resource_requests):
        if gang.details not in refused:
            selectors = gang.bundle_selectors
            for b, bundle in enumerate(
                selectors[0].resource_requests if selectors else gang.requests
            ):
                gang_bundles[identity(bundle)].append({"gang": g, "bundle": b})
    slots: defaultdict[object, list[int]] = defaultdict(list)
    for index, entry in enumerate(state.pending_resource_requests):
        slots[identity(entry.request)] += [index] * entry.count

    placements = []
    for node in nodes:
        bundles: list[Json] = []
        counts: Counter[int] = Counter()
        for request in node.get_sched_requests(v2.ResourceRequestSource.PENDING_DEMAND):
            key = identity(request)
            if isinstance(key, tuple):
                bundles += gang_bundles.pop(key)
            elif gang_bundles[key]:
                bundles.append(gang_bundles[key].pop())
            else:
                counts[slots[key].pop()] += 1
        bundles += [{"request": index, "count": n} for index, n in counts.items()]
        if bundles:
            existing = node.im_instance_id if node.ray_node_id else None
            placements.append(
                {"node": existing, "node_type": node.node_type, "count": 1, "bundles": bundles}
            )
    return placements


def run(folder: Path, cap: float) -> Json | None:
    """None if it has not finished within `cap` CPU seconds."""
    config = yaml.safe_load((folder / "cluster.yaml").read_text())
    state = json_format.Parse((folder / "state.json").read_text(), ClusterResourceState())
    try:
        reply, nodes, seconds = schedule(make_request(config, state), cap)
    except OutOfTime:
        return None
    return {
        "launch": {order.instance_type: order.count for order in reply.to_launch},
        "terminate": [order.instance_id for order in reply.to_terminate],
        "plan_seconds": seconds,
        "placements": certificate(state, reply, nodes),
    }


if __name__ == "__main__":
    print(json.dumps(run(Path(sys.argv[1]), float(sys.argv[2]))))
