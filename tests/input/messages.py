"""Requests for any RPC: a sound one, where chance would not find it, with some fields changed."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

from tests.input.samples import LAUNCHER
from tests.input.server import request_of

_BUNDLE = {"resources_bundle": {"CPU": 1}}
_COUNTED = {"request": _BUNDLE, "count": 2}
_GANG = {"requests": [_BUNDLE]}
_GANGS = [_GANG, {"bundle_selectors": [{"resource_requests": [_BUNDLE]}]}]
_FLOOR = {"resource_requests": [_COUNTED]}
_NODE = {"total_resources": {"CPU": 4}, "available_resources": {"CPU": 1}}
_WAITING = [{"resources": {"CPU": 1}, "count": 2}]
_NODE_ID = "A" * 38 + "=="
_TIME = "2026-01-05T08:00:00Z"
_POOL = {"machine_type": "n1-standard-16", "node_count": 1, "boot_disk_size_gb": 100}
_LOCAL = {"config": LAUNCHER, "max_workers": 3, "limits": {"gpu": {"max_workers": 1}}}
_VERTEX = {
    "ref": {"provider": "vertex", "project": "my-project", "location": "us-central1", "name": "a"},
    "vertex": {"head_node_type": _POOL, "worker_node_types": [_POOL]},
}
_CLUSTERS = [
    {"cluster": each, "validate_only": True}
    for each in ({"ref": {"name": "a"}, "process": _LOCAL}, _VERTEX)
]
_MODEL = {"application": "a", "deployment": "d", "tensor_parallel": 2, "gpus_per_replica": 2}

SOUND = {
    "StateService.Heartbeat": [
        _NODE
        | {"node_id": "cpu-1", "node_type": "cpu", "waiting_bundles": _WAITING}
        | {"infeasible_bundles": _WAITING, "pending_placement_groups": [{"bundles": _WAITING}]}
    ],
    "AutoscalerService.WhatIf": [
        {"extra_requests": [_COUNTED], "extra_gangs": _GANGS},
        {
            "config": LAUNCHER,
            "state": {
                "node_states": [_NODE | {"node_id": _NODE_ID, "ray_node_type_name": "small"}],
                "pending_resource_requests": [_COUNTED],
                "pending_gang_resource_requests": _GANGS,
                "cluster_resource_constraints": [_FLOOR],
            },
        },
    ],
    "AutoscalerStateService.ReportAutoscalingState": [
        {
            "autoscaling_state": {
                "pending_instance_requests": [{"count": 1}],
                "failed_instance_requests": [{"count": 1}],
                "infeasible_resource_requests": [_BUNDLE],
                "infeasible_gang_resource_requests": _GANGS,
                "infeasible_cluster_resource_constraints": [_FLOOR],
            }
        }
    ],
    "AutoscalerStateService.ReportClusterConfig": [
        {"cluster_config": {"node_group_configs": [{"name": "cpu", "max_count": 1}]}}
    ],
    "AutoscalerStateService.RequestClusterResourceConstraint": [
        {"cluster_resource_constraint": _FLOOR}
    ],
    "AutoscalerStateService.DrainNode": [
        {"node_id": _NODE_ID, "reason": 2, "deadline_timestamp_ms": 1}
    ],
    "AutoscalerStateService.ResizeRayletResourceInstances": [
        {"node_id": _NODE_ID, "resources": {"CPU": 1}}
    ],
    "InstancesService.ApplyPlan": [
        {"request_id": "a", "launches": [{"node_type": "cpu", "hosts": 1}]}
    ],
    "TelemetryService.RecordEvents": [{"events": [{"id": "a", "time": _TIME, "count": 1}]}],
    "TelemetryService.RecordTimeline": [
        {"samples": [{"point": {"start_time": _TIME}, "end_time": "2026-01-05T08:01:00Z"}]}
    ],
    "CostService.RecordCost": [
        {
            "periods": [
                {
                    "range": {"start_time": _TIME, "end_time": "2026-01-05T08:01:00Z"},
                    "entries": [{"activity": 1, "node_hours": 1, "cost": 1}],
                }
            ]
        }
    ],
    "ModelRegistryService.RecordModels": [
        {"models": [_MODEL | {"fixed_replicas": 1, "lora_adapters": 1}]},
        {"models": [_MODEL | {"autoscaling": {"min_replicas": 1, "max_replicas": 2}}]},
        {"models": [_MODEL | {"bundles": [{"resources": {"GPU": 1}, "count": 2}]}]},
    ],
    "ClusterService.CreateCluster": _CLUSTERS,
    "ClusterService.UpdateCluster": _CLUSTERS,
}

TEXTS = [
    *("", " ", "cpu", "head", "CPU", "memory", "node:__internal_head__", "process", "vertex", "*"),
    *("\0", "\n", "../a", "%s{0}'\"", "é😀", "²", "-1", "9" * 30, "x" * 300, "x" * 20_000),
    *("127.0.0.1:1", "a: [", "{}", "prices: {cpu: 1e-300}", "vertex.labels", "process.limits.a"),
]
FRACTIONS = [0, -0.0, 1, 0.5, 1e-300, 1e-4, 4096, 9e14, 1e308, -1, math.nan, math.inf, -math.inf]
_SMALL = [0, 1, 2, 3, 100, 10_000, 2**31 - 1]
_VALUES = {
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_DOUBLE: FRACTIONS,
    Field.CPPTYPE_FLOAT: FRACTIONS,
    Field.CPPTYPE_ENUM: [*range(7), 99, -1],
    Field.CPPTYPE_INT32: [*_SMALL, -1, -(2**31)],
    Field.CPPTYPE_INT64: [*_SMALL, -1, 10**12, 253_402_300_799, 2**63 - 1, -(2**63)],
    Field.CPPTYPE_UINT32: [*_SMALL, 2**32 - 1],
    Field.CPPTYPE_UINT64: [*_SMALL, 2**64 - 1],
    Field.CPPTYPE_STRING: TEXTS,
}


def sound_requests(name):
    return [request_of(name, fields) for fields in SOUND.get(name, [{}])]


def _value(field, chance):
    is_bytes = field.type == Field.TYPE_BYTES
    return chance.choice([b"", b"\xff", bytes(28)] if is_bytes else _VALUES[field.cpp_type])


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def change(message, chance):
    """Set, add or clear one field, at any depth."""
    fields = [*message.DESCRIPTOR.fields, *(field for field, _ in message.ListFields() * 2)]
    if not fields:
        return
    field = chance.choice(fields)
    held = getattr(message, field.name)
    if chance.random() < 0.1:
        message.ClearField(field.name)
    elif _is_map(field):
        key_field, value_field = field.message_type.fields
        key = chance.choice([*sorted(held), _value(key_field, chance)])
        if value_field.message_type:
            change(held[key], chance)
        else:
            held[key] = _value(value_field, chance)
    elif field.message_type and field.is_repeated:
        change(chance.choice(held) if held and chance.random() < 0.8 else held.add(), chance)
    elif field.message_type:
        held.SetInParent()
        change(held, chance)
    elif field.is_repeated:
        held.append(_value(field, chance))
    else:
        setattr(message, field.name, _value(field, chance))


def numbers(message):
    """For each number that is set: its field, its type and a function that changes it."""
    for field, held in message.ListFields():
        if _is_map(field):
            for key in held:
                if isinstance(held[key], float):
                    yield field, float, lambda new, held=held, key=key: held.update({key: new})
                elif field.message_type.fields[1].message_type:
                    yield from numbers(held[key])
        elif field.message_type:
            for each in held if field.is_repeated else [held]:
                yield from numbers(each)
        elif type(held) in (int, float) and not field.enum_type:
            yield field, type(held), lambda new, name=field.name: setattr(message, name, new)
