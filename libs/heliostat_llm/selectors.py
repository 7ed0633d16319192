"""Which GPUs a pod may land on, by its node selector and its required node affinity."""

import re
from collections.abc import Iterator, Mapping, Sequence

from heliostat.config.parsing.document import Document
from heliostat.model.accelerators import in_product_name

_PRODUCT_KEYS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "karpenter.azure.com/sku-gpu-name",
)
_MACHINE_KEYS = (
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
    "karpenter.k8s.aws/instance-family",
    "eks.amazonaws.com/instance-family",
    "cloud.google.com/machine-family",
    "karpenter.azure.com/sku-name",
)
# The start of an AWS, GCP or Azure machine type. Newer ones have the GPU in their name.
_MACHINES = {
    "K80": r"p2",
    "M60": r"g3s?",
    "P100": r"standard_nc\d+r?s_v2",
    "V100": r"p3|p3dn|standard_nc\d+r?s_v3|standard_nd40rs_v2",
    "T4": r"g4dn",
    "A10G": r"g5",
    "L4": r"gr?6f?|g2(?=-|$)",
    "L40S": r"g6e",
    "A100": r"p4de?|a2|standard_nd96asr_v4",
    "H100": r"p5|a3-(high|mega|edge)gpu",
    "H200": r"p5en?|a3-ultragpu",
    "B200": r"a4",
    "GB200": r"a4x-highgpu",
    "RTX-PRO-6000": r"g7e|g4",
}
_REQUIRED = ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")


def selected_gpus(selector: Mapping[str, str], pod: Document) -> frozenset[str] | None:
    """Ray's names, or the product's own where we know none. None if it could be any GPU."""
    fixed = [(key, [value]) for key, value in selector.items()]
    found: set[str] = set()
    # A node must meet the selector, and all of any one term.
    for term in pod.part(*_REQUIRED, "nodeSelectorTerms").entries() or [pod.part(*_REQUIRED)]:
        named = (_gpus(key, values) for key, values in (*fixed, *_listed(term, "In")))
        limits = [each for each in named if each is not None]
        if not limits:
            return None
        found |= set.intersection(*limits)
    return frozenset(found)


def _listed(term: Document, operator: str) -> Iterator[tuple[object, list[str]]]:
    for each in term.part("matchExpressions").entries():
        if each.part("operator").data == operator:
            yield each.part("key").data, [str(one.data) for one in each.part("values").entries()]


def _gpus(key: object, values: Sequence[str]) -> set[str] | None:
    if key in _PRODUCT_KEYS:
        return {in_product_name(each) or each for each in values}
    if key in _MACHINE_KEYS:
        names = [_in_machine(each) for each in values]
        return set(filter(None, names)) if all(names) else None
    return None


def _in_machine(machine: str) -> str | None:
    starts = (n for n, start in _MACHINES.items() if re.match(rf"({start})\b", machine.lower()))
    return next(starts, None) or in_product_name(machine)
