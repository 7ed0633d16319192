"""The resources that a group's Ray node gets from the flags that the operator writes."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay import start_params
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.schema import RAY_CONTAINER, GroupSpec
from heliostat.config.parsing.document import Document, shown
from heliostat.config.resource_mistakes import DeclaredAmount, predefined_name, resource_mistakes
from heliostat.model.resources import MAX_AMOUNT, OBJECT_STORE

FLAGS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"}
TPU_KEY = "google.com/tpu"

_GPU_KEY = re.compile(r"(gpu|nvidia\.com/mig-[0-9]+g\.[0-9]+gb)$")
_CONTAINER_KEYS = {
    "cpu": "CPU",
    "memory": "memory",
    TPU_KEY: "TPU",
    "aws.amazon.com/neuroncore": "neuron_cores",
}


def node_resources(
    part: Document, group: GroupSpec, name: str
) -> tuple[dict[str, DeclaredAmount], list[Diagnostic]]:
    """Each resource comes from the first of: `resources`, `rayStartParams`, limits, requests."""
    amounts = _from_group(part.part("resources"), group)
    notes = list(_unread_params(part.part("rayStartParams"), group, name))
    for resource, amount in _from_params(part.part("rayStartParams"), group):
        if group.resources and (resource in amounts or resource not in FLAGS):
            cause = f"{resource} is not read from here, since the group's `resources` comes first"
            notes.append(Diagnostic.at(amount.origin, DiagnosticCode.CONFLICT, cause, name))
        else:
            amounts[resource] = amount
    requirements = part.part(*RAY_CONTAINER, "resources")
    given = group.container.resources
    for section, quantities in (("limits", given.limits), ("requests", given.requests)):
        for resource, amount in _from_container(requirements.part(section), quantities):
            if amounts.setdefault(resource, amount) is not amount:
                continue
            if (resource, section) == ("memory", "requests"):
                cause = "the request is assumed, but with no limit Ray takes what memory it detects"
                notes.append(
                    Diagnostic.at(amount.origin, DiagnosticCode.MEMORY_ASSUMED, cause, name)
                )
        notes += _unread_keys(requirements.part(section), quantities, name)
    if "CPU" not in amounts:
        raise requirements.error(
            "the number of CPUs is not known; set a cpu limit or request above 0, "
            "or num-cpus in rayStartParams"
        )
    for resource, (value, origin) in amounts.items():
        if not 0 <= value <= MAX_AMOUNT:
            raise origin.error(f"{resource} must be from 0 to {MAX_AMOUNT:g}, not {shown(value)}")
        if value % 1:
            cause = f"{resource} is {value:g}, and `ray start` in Ray 2.61 refuses a fraction"
            notes.append(Diagnostic.at(origin, DiagnosticCode.POD_MAY_FAIL, cause, name))
    notes += resource_mistakes(amounts | _object_store(part, group), name)
    return amounts, notes


def _object_store(part: Document, group: GroupSpec) -> dict[str, DeclaredAmount]:
    """No work asks for room in it, so it is read only to check its unit."""
    digits = group.ray_start_params.get("object-store-memory", "").strip("'\" ")
    origin = part.part("rayStartParams", "object-store-memory")
    is_number = re.fullmatch("[0-9]{1,18}", digits)
    return {OBJECT_STORE: DeclaredAmount(int(digits), origin)} if is_number else {}


def _unread_keys(part: Document, quantities: dict[str, str], group: str) -> Iterator[Diagnostic]:
    """Such as `Memory` or `nvidia.com/GPU`, with which no pod can start."""
    for key in quantities:
        meant = key.lower().removesuffix("s")
        if not _ray_name(key) and _ray_name(meant):
            cause = f"Kubernetes has no such resource; {meant!r} was probably meant"
            yield Diagnostic.at(part.part(key), DiagnosticCode.SUSPECT_RESOURCE, cause, group)


def _unread_params(part: Document, group: GroupSpec, name: str) -> Iterator[Diagnostic]:
    """Such as `num_gpus`, with which `ray start` fails."""
    for key in group.ray_start_params:
        if (flag := FLAGS.get(predefined_name(key), key)) != key:
            cause = f"`ray start` has no such flag; {flag!r} was probably meant"
            yield Diagnostic.at(part.part(key), DiagnosticCode.SUSPECT_RESOURCE, cause, name)


def _from_group(part: Document, group: GroupSpec) -> dict[str, DeclaredAmount]:
    amounts: dict[str, DeclaredAmount] = {}
    for key, text in group.resources.items():
        origin = part.part(key)
        quantity = _quantity(origin, text)
        # The operator ignores case for the three resources that have flags of their own.
        resource = _ray_name(key.lower())
        if resource in FLAGS:
            amount = DeclaredAmount(math.ceil(quantity), origin)
        else:
            resource = _custom(key, origin)
            amount = DeclaredAmount(int(quantity) if quantity % 1 == 0 else float(quantity), origin)
        if (other := amounts.setdefault(resource, amount)).value != amount.value:
            raise origin.error(f"{other.origin.keys[-1]!r} sets {resource} too, to another amount")
    return amounts


def _from_params(part: Document, group: GroupSpec) -> Iterator[tuple[str, DeclaredAmount]]:
    params = group.ray_start_params
    for resource, flag in FLAGS.items():
        if flag in params:
            origin = part.part(flag)
            yield resource, DeclaredAmount(start_params.whole_number(origin, params[flag]), origin)
    if "resources" in params:
        origin = part.part("resources")
        for resource, value in start_params.custom_resources(origin, params["resources"]).items():
            yield _custom(resource, origin), DeclaredAmount(value, origin)


def _from_container(
    part: Document, quantities: dict[str, str]
) -> Iterator[tuple[str, DeclaredAmount]]:
    """The operator goes through the keys in order, and takes a zero for no value."""
    for key, text in sorted(quantities.items()):
        quantity = _quantity(part.part(key), text)
        if quantity and (resource := _ray_name(key)):
            yield resource, DeclaredAmount(math.ceil(quantity), part.part(key))


def _ray_name(key: str) -> str:
    return "GPU" if _GPU_KEY.search(key) else _CONTAINER_KEYS.get(key, "")


def _custom(resource: str, origin: Document) -> str:
    if flag := {**FLAGS, "object_store_memory": "object-store-memory"}.get(resource):
        raise origin.error(
            f"`ray start` refuses {resource} as a custom resource; set {flag} in rayStartParams"
        )
    return resource


def _quantity(origin: Document, text: str) -> Fraction:
    if (quantity := parse_quantity(text)) is None:
        raise origin.error(f"must be a quantity such as 2, 500m or 4Gi, not {shown(text)}")
    if not 0 <= quantity < 2**63:
        raise origin.error(f"must be 0 or more and below 8Ei, not {shown(text)}")
    return quantity
