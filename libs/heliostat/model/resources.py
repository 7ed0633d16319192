"""Resource amounts as exact integers of 1/10,000, which is the raylet's own resolution."""

import re
from collections.abc import Iterable, Mapping

from heliostat.errors import InvalidInputError

UNIT = 10_000
# 800 TiB when the amount is bytes. In fixed point it still fits 64 bits.
MAX_AMOUNT = 9e14

HEAD_RESOURCE = "node:__internal_head__"
# Every node has 1 of each such resource, which Ray lists only once some of it is used.
IMPLICIT_PREFIX = "node:__internal_implicit_resource_"
# Accelerators. Ray hands these out by the device, so a fraction must fit on one of them.
DEVICE_RESOURCES = frozenset(
    {"GPU", "TPU", "NPU", "HPU", "neuron_cores", "RBLN", "FURIOSA", "TTNPU", "MBLT", "MLU"}
)
ACCELERATOR_PREFIX = "accelerator_type:"
ACCELERATOR_LABEL = "ray.io/accelerator-type"
# No work can ask for room in it.
OBJECT_STORE = "object_store_memory"
BYTE_RESOURCES = frozenset({"memory", OBJECT_STORE})

# Thousands of nodes then share one copy of each, which is also quicker to look up.
_SHARED_NAMES = {name: name for name in ("CPU", "GPU", "TPU", *BYTE_RESOURCES)}
_GROUP_RESOURCE = re.compile(r"^bundle_group_|_group_([0-9]+_)?[0-9a-f]{36}$")

Resources = Mapping[str, int]
Shape = tuple[tuple[str, int], ...]
"""Resources in hashable form: sorted by name, with no zero amounts."""


def to_fixed(amounts: Mapping[str, float], where: str) -> dict[str, int]:
    """Convert amounts, dropping zeros that say nothing. `where` names their place in an error."""
    fixed = {}
    for name, amount in amounts.items():
        if not 0 <= amount <= MAX_AMOUNT:
            raise InvalidInputError(
                f"{where}: {name!r} is {amount}; an amount must be from 0 to {MAX_AMOUNT:g}"
            )
        if (units := round(amount * UNIT)) or name.startswith(IMPLICIT_PREFIX):
            fixed[_SHARED_NAMES.get(name, name)] = units
    return fixed


def to_floats(resources: Resources) -> dict[str, float]:
    return {name: units / UNIT for name, units in resources.items()}


def to_shape(resources: Resources) -> Shape:
    return tuple(sorted((name, units) for name, units in resources.items() if units))


def amount_of(resources: Resources, name: str) -> int:
    return resources.get(name, UNIT if name.startswith(IMPLICIT_PREFIX) else 0)


def accelerator_types(resources: Iterable[str]) -> tuple[str, ...]:
    """For example `L4`, if there is the resource `accelerator_type:L4`."""
    names = (name for name in resources if name.startswith(ACCELERATOR_PREFIX))
    return tuple(name.removeprefix(ACCELERATOR_PREFIX) for name in names)


def belongs_to_group(name: str) -> bool:
    """Whether Ray made this resource for a placement group's reservation."""
    return "_group_" in name and _GROUP_RESOURCE.search(name) is not None


def is_rays_own(name: str) -> bool:
    """Whether Ray adds this resource for its own ends, so that it says nothing of a node's type."""
    return name.startswith(("node:", OBJECT_STORE)) or belongs_to_group(name)


def size_of(resources: Resources) -> Shape:
    """`resources` less those that Ray adds for its own ends. Nodes of one type are equal in it."""
    return tuple(
        sorted([each for each in resources.items() if each[1] and not is_rays_own(each[0])])
    )


def total(parts: Iterable[Resources]) -> dict[str, int]:
    summed: dict[str, int] = {}
    for part in parts:
        for name, units in part.items():
            summed[name] = summed.get(name, 0) + units
    return summed


def smallest(first: Resources, second: Resources) -> dict[str, int]:
    """The smaller amount of each resource that both have."""
    return {name: min(units, second[name]) for name, units in first.items() if name in second}


def describe_amount(name: str, units: int) -> str:
    """For example `0.5 GPU` or `16 GiB memory`."""
    if name.startswith(IMPLICIT_PREFIX) and units:
        # This is how Ray Serve states `max_replicas_per_node`.
        return f"at most {UNIT // units} on a node"
    if name in BYTE_RESOURCES:
        return f"{_plain(units / UNIT / 2**30)} GiB {name}"
    return f"{_plain(units / UNIT)} {name}"


def describe(shape: Shape) -> str:
    return "{" + ", ".join(describe_amount(name, units) for name, units in shape) + "}"


def _plain(number: float) -> str:
    return f"{number:.4f}".rstrip("0").rstrip(".")
