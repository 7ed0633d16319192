"""Resources that Ray accepts, but that are almost surely not what was meant."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.parsing.document import Document
from heliostat.model import accelerators
from heliostat.model.reason import counted
from heliostat.model.resources import ACCELERATOR_PREFIX, BYTE_RESOURCES, DEVICE_RESOURCES

# No Ray node runs in this little. A figure in GiB or MiB is below it, and most figures in KiB.
LEAST_NODE_BYTES = 64 * 2**20
LEAST_REQUEST_BYTES = 2**20
_LEAST_MILLICORES = 1000


class DeclaredAmount(NamedTuple):
    value: float
    origin: Document


def _stem(name: str) -> str:
    """`num_gpus`, `nvidia.com/gpu` and `GPU` have the same stem."""
    letters = re.sub("[^a-z0-9]", "", name.rpartition("/")[2].casefold())
    return re.sub("^num|(s|count|[kmgt]i?b|bytes)$", "", letters)


_PREDEFINED = {_stem(name): name for name in ("CPU", *BYTE_RESOURCES, *DEVICE_RESOURCES)} | {
    "vcpu": "CPU",
    "mem": "memory",
    "ram": "memory",
}
_MODELS = {name.casefold(): name for name in accelerators.KNOWN}


def predefined_name(name: str) -> str:
    """The name of Ray's own that `name` is a spelling of, or else `name`."""
    prefix, colon, model = name.partition(":")
    if colon and _stem(prefix) == _stem(ACCELERATOR_PREFIX):
        return ACCELERATOR_PREFIX + _MODELS.get(model.casefold(), model)
    return _PREDEFINED.get(_stem(name), name)


def resource_mistakes(
    amounts: Mapping[str, DeclaredAmount], group: str = "", least_bytes: int = LEAST_NODE_BYTES
) -> Iterator[Diagnostic]:
    for name, (value, origin) in amounts.items():
        meant = predefined_name(name)
        if meant != name and not _is_deliberate(amounts[name], amounts.get(meant)):
            cause = f"{name!r} is a custom resource to Ray; {meant!r} was probably meant"
        elif name in BYTE_RESOURCES and 0 < value < least_bytes:
            is_quantity = {"limits", "requests"} & set(origin.keys[-2:-1])
            cause = (
                f"{name} is in bytes, so this is {counted(math.ceil(value), 'byte')}; "
                f"16 GiB, for example, is written {'16Gi' if is_quantity else 16 * 2**30}"
            )
        elif name == "CPU" and value >= _LEAST_MILLICORES and value % 100 == 0:
            cause = f"CPU is in whole CPUs, not millicores; {value / 1000:g} was probably meant"
        else:
            continue
        yield Diagnostic.at(origin, DiagnosticCode.SUSPECT_RESOURCE, cause, group)


def _is_deliberate(custom: DeclaredAmount, predefined: DeclaredAmount | None) -> bool:
    """Some clusters mark their GPU nodes with `gpu: 1`, beside `GPU`."""
    return predefined is not None and (
        custom.value == predefined.value
        or (predefined.value > 0 and custom.origin.keys[:-1] == predefined.origin.keys[:-1])
    )


def amounts_at(part: Document, resources: Mapping[str, float]) -> dict[str, DeclaredAmount]:
    return {name: DeclaredAmount(value, part.part(name)) for name, value in resources.items()}
