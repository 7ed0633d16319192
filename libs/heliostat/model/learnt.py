"""What running nodes have shown of their type and the file leaves out, for scaling from zero.

A type is taken to have what its last few nodes all had. So a label that differs from node to node
is not counted on, and a change of machines under the same file is followed after a few launches.

Some things are not learnt, because the next node might lack them: labels that name one node,
replica or TPU slice, the small size of one odd node, fewer GPUs than the machine should have, and
GPUs that a pod sees without asking for any. If the nodes differ in their accelerator type, the most
expensive one sets the price.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from heliostat.model.accelerators import detected_as, model_in
from heliostat.model.demand import GROUP_LABEL_PREFIX
from heliostat.model.resources import (
    ACCELERATOR_LABEL,
    ACCELERATOR_PREFIX,
    DEVICE_RESOURCES,
    UNIT,
    Resources,
    accelerator_types,
    is_rays_own,
)
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.model.spec import ClusterSpec, NodeType, Source

REMEMBERED_NODES = 5
# Equal machines report slightly different memory. Following that would change the spec each time.
MEMORY_JITTER = 1.02

COUNTED_EXACTLY = frozenset({"GPU", "TPU"})
"""A node that has fewer of these than its type is faulty. Other amounts depend on its set-up."""

_ODD_BELOW = 0.9
_SIZES = DEVICE_RESOURCES | {"CPU", "memory"}
# Ray's other labels name one node, one replica or one TPU slice.
_RAY_LABELS_OF_A_TYPE = frozenset(
    f"ray.io/{name}"
    for name in (
        *("market-type", "availability-region", "availability-zone"),
        *("tpu-pod-type", "tpu-topology"),
    )
)


class NodeSample(NamedTuple):
    """What one node had beyond what the file stated."""

    resources: Resources
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class LearntType:
    node_type: str
    fingerprint: str
    """Of the machine that the file asked for. What was learnt of another one does not count."""
    since_s: float = 0.0
    """An instance from before this time is of that other machine."""
    samples: tuple[NodeSample, ...] = ()
    """Oldest first."""


def with_learnt(spec: ClusterSpec, learnt: Mapping[str, LearntType]) -> ClusterSpec:
    """`spec` must be as the file has it."""
    changed = {
        name: _completed(each, known.samples)
        for name, each in spec.node_types.items()
        if (known := learnt.get(name)) and known.samples and known.fingerprint == _fingerprint(each)
    }
    return replace(spec, node_types={**spec.node_types, **changed}) if changed else spec


def learnt_from(spec: ClusterSpec, nodes: Iterable[Node]) -> ClusterSpec:
    """`spec` with what all of these nodes show, for a plan that has only a snapshot."""
    samples: dict[str, list[NodeSample]] = {}
    for node in nodes:
        known = spec.node_types.get(node.node_type)
        if known and not _is_other_machine(known, node) and (sample := _sample(known, node)):
            samples.setdefault(node.node_type, []).append(sample)
    changed = {name: _completed(spec.node_types[name], each) for name, each in samples.items()}
    return replace(spec, node_types={**spec.node_types, **changed})


def note_node(
    learnt: dict[str, LearntType], node_type: NodeType, node: Node, create_time_s: float
) -> None:
    """Update `learnt` with a node that has joined. Its instance was made at `create_time_s`."""
    known = learnt.get(node_type.name) or LearntType(node_type.name, _fingerprint(node_type))
    if create_time_s < known.since_s or (sample := _sample(node_type, node)) is None:
        return
    least = min((each.resources.get("memory", 0) for each in known.samples), default=0)
    if least < sample.resources.get("memory", 0) <= least * MEMORY_JITTER:
        sample = sample._replace(resources={**sample.resources, "memory": least})
    learnt[node_type.name] = replace(known, samples=(*known.samples, sample)[-REMEMBERED_NODES:])


def forget_changed(learnt: dict[str, LearntType], spec: ClusterSpec, now_s: float) -> None:
    for name, known in list(learnt.items()):
        if (node_type := spec.node_types.get(name)) is not None:
            if known.fingerprint != (fingerprint := _fingerprint(node_type)):
                learnt[name] = LearntType(name, fingerprint, now_s)
        # A spec has no node types until its source has been read.
        elif spec.node_types and name not in spec.set_aside:
            del learnt[name]


def same_machines(one: ClusterSpec, other: ClusterSpec) -> set[str]:
    """The node types for which both name the same machine."""
    return {
        name
        for name in one.node_types.keys() & other.node_types.keys()
        if _machine(one.node_types[name]) == _machine(other.node_types[name])
    }


def _machine(node_type: NodeType) -> object:
    hardware = node_type.hardware
    return hardware.instance_type, hardware.models, hardware.spot, hardware.unread


def _fingerprint(node_type: NodeType) -> str:
    """It is the same with and without what has been learnt."""
    stated = sorted(
        (name, node_type.resources.get(name, 0))
        for name in {*node_type.resources, *node_type.sources}
        if name in _SIZES and node_type.source_of(name) is Source.FILE
    )
    return hashlib.sha256(repr((stated, _machine(node_type))).encode()).hexdigest()[:16]


def _sample(node_type: NodeType, node: Node) -> NodeSample | None:
    """None for a node that says nothing of the next one."""
    if not node.total or node.status is NodeStatus.DEAD or (node.is_head and node_type.max_workers):
        return None
    resources = {name: n for name, n in node.total.items() if _can_learn(node_type, name)}
    if _has_other_accelerator(node_type, node):
        resources = {k: n for k, n in resources.items() if not k.startswith(ACCELERATOR_PREFIX)}
    own_names = (node.id, node.instance_id, node.ip)
    labels = {
        key: value
        for key, value in node.labels.items()
        if (key in _RAY_LABELS_OF_A_TYPE or not key.startswith(("ray.io/", GROUP_LABEL_PREFIX)))
        and not (key.endswith("hostname") or (value and value in own_names))
        and (key not in node_type.labels or key in node_type.learnt_labels)
    }
    return NodeSample(resources, labels)


def _is_other_machine(node_type: NodeType, node: Node) -> bool:
    """The file must have changed since it was launched. `--num-cpus` alone leaves the memory."""
    cpus, memory = (
        node.total.get(name, 0) / node_type.resources[name]
        if node_type.source_of(name) is Source.HARDWARE
        else 1.0
        for name in ("CPU", "memory")
    )
    is_other_size = cpus != 1 and memory > 0 and not 2 / 3 < memory < 3 / 2
    return is_other_size or _has_other_accelerator(node_type, node)


def _has_other_accelerator(node_type: NodeType, node: Node) -> bool:
    """It has a well-known model that the file rules out."""
    allowed = set(map(detected_as, node_type.hardware.models))
    found = {each for each in accelerator_types(node.total) if model_in(each)}
    return bool(allowed and found) and None not in allowed and found.isdisjoint(allowed)


def _can_learn(node_type: NodeType, name: str) -> bool:
    hardware = node_type.hardware
    if node_type.source_of(name) is Source.FILE or is_rays_own(name):
        return False
    if name in COUNTED_EXACTLY and node_type.source_of(name) is Source.HARDWARE:
        return False
    if name in DEVICE_RESOURCES or name.startswith(ACCELERATOR_PREFIX):
        # A pod with no device limit can see the GPUs of a machine that it lands on by chance.
        has_devices = any(node_type.source_of(each) is Source.FILE for each in DEVICE_RESOURCES)
        return bool(hardware.accelerators or has_devices or not hardware.cpus)
    # A custom resource often names one node or one TPU slice. Bare hosts have no other way to say.
    return name in _SIZES or not (hardware.cpus or node_type.source_of("CPU") is Source.FILE)


def _completed(node_type: NodeType, samples: Sequence[NodeSample]) -> NodeType:
    shown: dict[str, int] = {}
    for name in sorted({name for each in samples for name in each.resources}):
        amounts = [each.resources[name] for each in samples if name in each.resources]
        # A node that lacks its devices has a fault, which `undersized.py` deals with.
        is_shown = len(amounts) == len(samples) or name in DEVICE_RESOURCES
        if is_shown and _can_learn(node_type, name) and not name.startswith(ACCELERATOR_PREFIX):
            shown[name] = max(amounts) if name in DEVICE_RESOURCES else _least_usual(amounts)
    labels = {
        key: value
        for key, value in samples[-1].labels.items()
        if key not in node_type.labels and all(each.labels.get(key) == value for each in samples)
    }
    sources = {k: v for k, v in node_type.sources.items() if v is not Source.UNKNOWN}
    sources |= dict.fromkeys(shown, Source.NODES)
    if "memory" in shown and _is_in_doubt([each.resources["memory"] for each in samples]):
        sources["memory"] = Source.FEW_NODES
    completed = replace(
        node_type,
        resources={**node_type.resources, **shown},
        labels={**labels, **node_type.labels},
        sources=sources,
        learnt_labels=node_type.learnt_labels.union(labels),
    )
    seen = sorted({name for each in samples for name in accelerator_types(each.resources)})
    return _with_accelerator(completed, tuple(seen))


def _least_usual(amounts: list[int]) -> int:
    """One odd node among several must not keep large work from ever getting another."""
    least, *others = sorted(amounts)
    return others[0] if len(others) > 1 and least < _ODD_BELOW * others[0] else least


def _is_in_doubt(amounts: list[int]) -> bool:
    """Ray counts only the memory that is free when it starts, so one node can have too little."""
    least, *others = sorted(amounts)
    return not others or (len(others) == 1 and least < _ODD_BELOW * others[0])


def _with_accelerator(node_type: NodeType, seen: tuple[str, ...]) -> NodeType:
    """Nodes that differ in their accelerator give the type a price, and no accelerator type."""
    old = {ACCELERATOR_PREFIX + each for each in accelerator_types(node_type.resources)}
    is_stated = any(node_type.source_of(each) is Source.FILE for each in old)
    if is_stated or not seen or DEVICE_RESOURCES.isdisjoint(node_type.resources):
        return node_type
    if "neuron_cores" not in node_type.resources:
        node_type = replace(node_type, hardware=replace(node_type.hardware, likely_models=seen))
    if len(seen) > 1:
        return node_type
    name, labels = ACCELERATOR_PREFIX + seen[0], dict(node_type.labels)
    if ACCELERATOR_LABEL not in labels or ACCELERATOR_PREFIX + labels[ACCELERATOR_LABEL] in old:
        labels[ACCELERATOR_LABEL] = seen[0]
    return replace(
        node_type,
        resources={k: n for k, n in node_type.resources.items() if k not in old} | {name: UNIT},
        labels=labels,
        sources={k: v for k, v in node_type.sources.items() if k not in old} | {name: Source.NODES},
    )
