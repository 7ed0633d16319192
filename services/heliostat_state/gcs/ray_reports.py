"""What Ray's own autoscaler reports: v2 as an `AutoscalingState`, and v1 as JSON in a key."""

import contextlib
import functools
import hashlib
import json
import re
from collections import Counter
from typing import NamedTuple

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.spec import MAX_HOSTS_PER_PLAN

# A monitor without a config makes up a type for each node.
_MADE_UP_TYPE = re.compile(r"node_[0-9a-f]{56}")


class V1Report(NamedTuple):
    read_only: bool
    launches: state_pb.GetRayLaunchesResponse


def v2_mark(state: ray_pb.AutoscalingState) -> str:
    """Differs for each of Ray's reports. It is empty for ours, which leave this field at zero."""
    seen = state.last_seen_cluster_resource_state_version
    return f"{seen}/{state.autoscaler_state_version}" if seen else ""


def v2_launches(state: ray_pb.AutoscalingState) -> state_pb.GetRayLaunchesResponse:
    hosts = Counter(each.ray_node_type_name for each in state.pending_instances)
    for request in state.pending_instance_requests:
        hosts[request.ray_node_type_name] += request.count
    return state_pb.GetRayLaunchesResponse(version=v2_mark(state), hosts=_bounded(hosts))


@functools.lru_cache(maxsize=1)
def read_v1(status: bytes) -> V1Report:
    """A status that cannot be read still shows that an autoscaler runs."""
    version = hashlib.sha256(status).hexdigest()[:16]
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        report = json.loads(status)["autoscaler_report"]
        hosts = Counter(node_type for _, node_type, _ in report["pending_nodes"])
        hosts.update(report["pending_launches"])
        types = report.get("node_type_mapping") or {}
        names = [*report["active_nodes"], *types.values()]
        launches = state_pb.GetRayLaunchesResponse(
            version=version, hosts=_bounded(hosts), node_types_by_ip=types
        )
        return V1Report(bool(names) and all(map(_MADE_UP_TYPE.fullmatch, names)), launches)
    return V1Report(False, state_pb.GetRayLaunchesResponse(version=version))


def _bounded(hosts: Counter[str]) -> dict[str, int]:
    return {name: min(count, MAX_HOSTS_PER_PLAN) for name, count in (+hosts).items()}
