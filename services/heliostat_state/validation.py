"""Checks that stand between any caller and Ray.

A GCS aborts on a node id of the wrong length, a raylet aborts on a drain without a reason, and a
drained head takes the cluster with it. The fourth fatal call, a read with too high a version,
needs no check: reads are answered from the mirror and never passed on.
"""

import re

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import holders_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.errors import InvalidInputError, NotFoundError, RefusedError
from heliostat.model.holders import MAX_HOLDER_NODES, MAX_TEAM_KEY_CHARS
from heliostat.model.resources import to_fixed
from heliostat.rpc.counts import check_count
from heliostat.wire.ray_state import read_gang, read_request

NODE_ID_BYTES = 28
# The end of the year 9999, which is as far as a `Timestamp` goes.
MAX_DEADLINE_MS = 253_402_300_799_999
MAX_REASON_CHARS = 10_000
MAX_FLOOR_SHAPES = 10_000

_HEX = re.compile("[0-9a-fA-F]+")
_REASONS = (ray_pb.DRAIN_NODE_REASON_IDLE_TERMINATION, ray_pb.DRAIN_NODE_REASON_PREEMPTION)


def check_drain(request: ray_pb.DrainNodeRequest) -> None:
    _check_node_id(request.node_id)
    check_count(len(request.reason_message), MAX_REASON_CHARS, "characters in reason_message")
    if request.reason not in _REASONS:
        names = " or ".join(map(ray_pb.DrainNodeReason.Name, _REASONS))
        raise InvalidInputError(f"reason is {request.reason}; it must be {names}")
    if not 0 <= request.deadline_timestamp_ms <= MAX_DEADLINE_MS:
        raise InvalidInputError(
            f"deadline_timestamp_ms is {request.deadline_timestamp_ms}; it must be milliseconds "
            "since the epoch, or 0 for none"
        )


def check_resize(request: ray_pb.ResizeRayletResourceInstancesRequest) -> None:
    _check_node_id(request.node_id)
    if not request.resources:
        raise InvalidInputError("resources is empty; name at least one total to set")
    for name in request.resources:
        if not name:
            raise InvalidInputError("resources: a resource has no name")
        if name.startswith("node:"):
            raise InvalidInputError(
                f"resources: {name!r} cannot be set, as `node:` resources identify nodes"
            )
    to_fixed(request.resources, "resources")


def check_floor(request: ray_pb.RequestClusterResourceConstraintRequest) -> None:
    _check_constraint(request.cluster_resource_constraint, "cluster_resource_constraint")


def check_report(state: ray_pb.AutoscalingState) -> None:
    """`ray status` and the dashboard add these up as they are."""
    for index, request in enumerate(state.infeasible_resource_requests):
        to_fixed(request.resources_bundle, f"infeasible_resource_requests[{index}]")
    for index, gang in enumerate(state.infeasible_gang_resource_requests):
        read_gang(gang, f"infeasible_gang_resource_requests[{index}]")
    for index, constraint in enumerate(state.infeasible_cluster_resource_constraints):
        _check_constraint(constraint, f"infeasible_cluster_resource_constraints[{index}]")
    for name in ("pending_instance_requests", "failed_instance_requests"):
        for index, launch in enumerate(getattr(state, name)):
            if launch.count < 0:
                raise InvalidInputError(f"{name}[{index}].count must not be negative")


def check_config(config: ray_pb.ClusterConfig) -> None:
    for index, group in enumerate(config.node_group_configs):
        if group.max_count < -1:
            raise InvalidInputError(
                f"node_group_configs[{index}].max_count must be 0 or more, or -1 for no limit"
            )


def _check_constraint(constraint: ray_pb.ClusterResourceConstraint, where: str) -> None:
    at = f"{where}.resource_requests"
    check_count(len(constraint.resource_requests), MAX_FLOOR_SHAPES, f"entries in {at}")
    for index, entry in enumerate(constraint.resource_requests):
        read_request(entry, f"{at}[{index}]")


def check_claim(request: state_pb.ClaimClusterRequest) -> None:
    if not 0 < len(request.claimant_id) <= 128:
        raise InvalidInputError("claimant_id must have from 1 to 128 characters")
    if len(request.description) > 256:
        raise InvalidInputError("description can have at most 256 characters")
    if len(request.predecessor_ids) > 16:
        raise InvalidInputError("predecessor_ids can have at most 16 entries")


def check_tags(request: state_pb.WriteUsageTagsRequest) -> None:
    if request.ByteSize() > 2 * 2**20:
        raise InvalidInputError("tags can have at most 2 MiB in all")


def check_lines(request: state_pb.TellDriversRequest) -> None:
    if not 0 < len(request.lines) <= 100:
        raise InvalidInputError("lines must have from 1 to 100 entries")
    if any(len(line) > 1000 for line in request.lines):
        raise InvalidInputError("each of lines can have at most 1,000 characters")


def check_holder_filters(request: holders_pb2.ListHoldersRequest) -> None:
    check_count(len(request.node_ids), MAX_HOLDER_NODES, "entries in node_ids")
    for index, node_id in enumerate(request.node_ids):
        if not _HEX.fullmatch(node_id):
            raise InvalidInputError(f"node_ids[{index}] must be a node's id in hex")


def check_team_key(team_key: str) -> None:
    check_count(len(team_key), MAX_TEAM_KEY_CHARS, "characters in team_key")


def unknown_node(node_id: bytes) -> NotFoundError:
    return NotFoundError(f"node {node_id.hex()} is not in the cluster")


def head_refusal(node_id: bytes) -> RefusedError:
    return RefusedError(f"node {node_id.hex()} is the head, which is never drained")


def _check_node_id(node_id: bytes) -> None:
    if len(node_id) != NODE_ID_BYTES:
        raise InvalidInputError(
            f"node_id is {len(node_id)} bytes long; it must be {NODE_ID_BYTES} raw bytes, "
            "not hex text"
        )
