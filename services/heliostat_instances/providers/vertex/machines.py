"""What Ray finds on a machine of Vertex AI, and so which pool a node belongs to."""

import re
from collections.abc import Mapping

from heliostat.model.resources import ACCELERATOR_PREFIX, Resources
from heliostat.model.snapshot import Node
from heliostat_instances.providers.vertex.spec.schema import Shape

# The object store takes 30%, and the system some of the rest.
MEMORY_SHARE = 0.65
# Pools whose nodes differ in nothing else must differ by this factor in memory.
MEMORY_APART = 1.3

_GB_PER_CPU = {
    "n1-standard": 3.75,
    "n1-highmem": 6.5,
    "n1-highcpu": 0.9,
    **{f"{series}-standard": 4 for series in ("e2", "n2", "c2", "g2")},
    **{f"{series}-highmem": 8 for series in ("e2", "n2")},
    **{f"{series}-highcpu": 1 for series in ("e2", "n2")},
}
_CPUS_AND_GB_PER_GPU = {
    "a2-highgpu": (12, 85),
    "a2-megagpu": (6, 85),
    "a2-ultragpu": (12, 170),
    "a3-highgpu": (26, 234),
    "a3-megagpu": (26, 234),
    "a3-ultragpu": (28, 369),
    "a4-highgpu": (28, 496),
}
_MACHINE = re.compile(r"([a-z0-9]+-[a-z]+)-([0-9]{1,4})(g?)")
# Ray keeps the model's letters and digits, and drops the memory size after them.
_GPU_MODEL = re.compile(r"NVIDIA_(?:TESLA_)?([A-Z]{1,2}[0-9]+)(?:_.*)?")


def resources_of(shape: Shape) -> dict[str, float]:
    """As much as is known. For a machine type that the tables lack, that may be very little."""
    resources: dict[str, float] = {}
    machine, accelerator, count = shape
    if found := _MACHINE.fullmatch(machine):
        family, size, counts_gpus = found[1], int(found[2]), bool(found[3])
        if counts_gpus and family in _CPUS_AND_GB_PER_GPU:
            cpus, gigabytes = _CPUS_AND_GB_PER_GPU[family]
            resources = {"CPU": cpus * size, "memory": gigabytes * size}
        elif not counts_gpus and family in _GB_PER_CPU:
            resources = {"CPU": size, "memory": _GB_PER_CPU[family] * size}
        elif not counts_gpus and family.endswith(("-standard", "-highmem", "-highcpu")):
            resources = {"CPU": size}
    if "memory" in resources:
        resources["memory"] = int(resources["memory"] * 2**30 * MEMORY_SHARE)
    if count:
        resources["TPU" if accelerator.startswith("TPU") else "GPU"] = count
        if model := _GPU_MODEL.fullmatch(accelerator):
            resources[ACCELERATOR_PREFIX + model[1]] = 1
    return resources


def pool_of(node: Node, shapes: Mapping[str, Resources]) -> str | None:
    """Vertex AI lists no nodes, so a node that does not name its pool is known by its shape."""
    if node.node_type in shapes:
        return node.node_type
    alike = sorted(
        (_memory_ratio(node.total, shape), name)
        for name, shape in shapes.items()
        if _same_devices({"CPU": 0, **node.total}, shape)
    )
    if not alike or any(are_alike(shapes[alike[0][1]], shapes[name]) for _, name in alike[1:]):
        return None
    return alike[0][1]


def are_alike(one: Resources, other: Resources) -> bool:
    return _same_devices(one, other) and _memory_ratio(one, other) < MEMORY_APART


def _same_devices(one: Resources, other: Resources) -> bool:
    models = [{key for key in each if key.startswith(ACCELERATOR_PREFIX)} for each in (one, other)]
    if all(models) and models[0] != models[1]:
        return False
    # An unknown count of CPUs could be any.
    if "CPU" in one and "CPU" in other and one["CPU"] != other["CPU"]:
        return False
    return all(one.get(name, 0) == other.get(name, 0) for name in ("GPU", "TPU"))


def _memory_ratio(one: Resources, other: Resources) -> float:
    least, most = sorted(each.get("memory", 0) for each in (one, other))
    return most / least if least else 1.0
