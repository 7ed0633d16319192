"""A `ClusterResourceState` in proto3 JSON, as `heliostat snapshot` or grpcurl prints it."""

import json
import re
from pathlib import Path
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.message import Message

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.config.parsing.document import did_you_mean, shown
from heliostat.config.parsing.json_reader import load_json
from heliostat.errors import InvalidInputError
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.wire.ray_state import read_snapshot

MAX_STATE_BYTES = 256 * 2**20

# The replies of Ray's calls hold the state under this key.
_WRAPPERS = ("clusterResourceState", "cluster_resource_state")
_REFUSALS = (json_format.ParseError, TypeError, ValueError, OverflowError)


def load_state(path: Path, time_s: float) -> Snapshot:
    data = load_json(path, MAX_STATE_BYTES)
    try:
        snapshot = read_snapshot(_parse(data), "", time_s)
        _check_ids(snapshot)
    except RecursionError:
        raise InvalidInputError(f"{path}: nested too deeply") from None
    except (InvalidInputError, ValueError) as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return snapshot


def _parse(data: Any) -> ray_pb.ClusterResourceState:
    if not isinstance(data, dict):
        raise InvalidInputError("it must hold one JSON object, a ClusterResourceState")
    data = next((data[key] for key in _WRAPPERS if isinstance(data.get(key), dict)), data)
    try:
        return json_format.ParseDict(data, ray_pb.ClusterResourceState())
    except _REFUSALS:
        raise InvalidInputError(_fault(data, ray_pb.ClusterResourceState, "")) from None


def _check_ids(snapshot: Snapshot) -> None:
    """A plan names nodes, so no two live ones may be without a name of their own."""
    seen: dict[tuple[str, str], int] = {}
    for index, node in enumerate(snapshot.nodes):
        if node.status is NodeStatus.DEAD:
            continue
        if not node.instance_id:
            raise InvalidInputError(f"node_states[{index}] has neither a nodeId nor an instanceId")
        if (first := seen.setdefault((node.id, node.instance_id), index)) != index:
            raise InvalidInputError(
                f"node_states[{index}] has the same ids as node_states[{first}]"
            )


def _fault(data: dict[str, Any], kind: type[Message], place: str) -> str:
    """Find the deepest field that protobuf refuses, since its own errors often do not say."""
    descriptor = kind.DESCRIPTOR
    fields = {name: f for f in descriptor.fields for name in (f.name, f.json_name)}
    for key, value in data.items():
        if key not in fields:
            return f"{place}{key}: unknown field{did_you_mean(key, fields)}"
        if (error := _error({key: value}, kind)) is None:
            continue
        inner = fields[key].message_type
        if inner is not None and not inner.GetOptions().map_entry:
            inner_kind = message_factory.GetMessageClass(inner)  # type: ignore[arg-type]
            listed = isinstance(value, list)
            for index, each in enumerate(value if listed else [value]):
                if isinstance(each, dict) and _error(each, inner_kind):
                    return _fault(each, inner_kind, f"{place}{key}{f'[{index}]' * listed}.")
        if inner is not None and inner.GetOptions().map_entry and isinstance(value, dict):
            is_text = inner.fields[1].type == inner.fields[1].TYPE_STRING
            for name, each in value.items():
                if _error({key: {name: each}}, kind):
                    rule = "text" if is_text else "a finite number"
                    return f"{place}{key}: {shown(name)} must be {rule}, not {shown(each)}"
        return f"{place}{key}: {json.dumps(value)[:80]} is not valid here ({error})"
    return f"{place}: {_error(data, kind)}"


def _error(data: dict[str, Any], kind: type[Message]) -> str | None:
    try:
        json_format.ParseDict(data, kind())
    except _REFUSALS as error:
        cause = re.sub(r"^(Failed to parse \w+ field: )+", "", " ".join(str(error).split()))
        return cause.partition(" at ")[0].rstrip(".")[:120]
    return None
