"""The accelerator names that Ray 2.61 accepts in an LLM config, and which one a cluster has."""

import re
from collections.abc import Iterable

UNSPECIFIED = "UNSPECIFIED"

_FAMILIES = {
    "": "K80 P4 P100 V100 T4 A10G L4 L40S A100 A100-40G A100-80G H20 H100 H200 B200 B300 GB200 "
    "GB300 RTX-PRO-6000 aws-neuron-core Ascend910B Ascend910B4 MXC500 MXC550 FURIOSA_RNGD "
    "Apple-Silicon M1 M2 M3",
    "AMD-Instinct-": "MI100 MI210 MI250X MI250X-MI250 MI300A MI300X-HF MI300X-OAM MI308X "
    "MI325X-OAM MI350X-OAM MI355X-OAM",
    "AMD-Radeon-": "HD-7900 R9-200-HD-7900",
    "Intel-": "GAUDI GPU-Max-1100 GPU-Max-1550",
    "M1-": "Pro Max Ultra",
    "M2-": "Pro Max Ultra",
    "M3-": "Pro Max",
    "MOBILINT_": "ARIES REGULUS",
    "TPU-": "V2 V3 V4 V5LITEPOD V5P V6E V7X",
}
KNOWN = frozenset(prefix + name for prefix, names in _FAMILIES.items() for name in names.split())
NEVER_DETECTED = frozenset({"A100-40G", "A100-80G"})


def canonical(name: str) -> str | None:
    """The name as Ray reads it in an LLM config, or None if Ray refuses it."""
    name = "A10G" if name == "A10" else name
    return name if name in KNOWN else None


def is_tpu(name: str | None) -> bool:
    return name is not None and name.startswith("TPU-")


def infer(hardware: Iterable[str], *, tpu: bool = False) -> str | None:
    """The one known accelerator among a cluster's hardware names, which may include CPU models.

    With several, a replica could land on any, so the answer is unknown. Ray picks one by chance.
    """
    found = {name for name in hardware if name in KNOWN and is_tpu(name) == tpu}
    return found.pop() if len(found) == 1 else None


def in_product_name(product: str) -> str | None:
    """What Ray detects on a card that Kubernetes calls, say, `nvidia-tesla-t4` or `NVIDIA-L40S`.

    Ray sees no memory size, so an 80 GB A100 is `A100`; and an A10 is `A10`, not `A10G`.
    """
    found = [name for name in KNOWN | {"A10"} if is_named_in(name, product)]
    return max(sorted(found), key=len, default=None)


def is_named_in(name: str, product: str) -> bool:
    """As whole words, since an L40 is no L4."""
    ours, theirs = (f"-{re.sub(r'[^A-Z0-9]+', '-', each.upper())}-" for each in (name, product))
    return name not in NEVER_DETECTED and ours in theirs
