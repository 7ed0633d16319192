"""The resource that marks the first host of a TPU slice, from GKE's node selectors."""

import math
import re
from collections.abc import Mapping

ACCELERATOR_SELECTOR = "cloud.google.com/gke-tpu-accelerator"
TOPOLOGY_SELECTOR = "cloud.google.com/gke-tpu-topology"

# Ray's name for each generation, and its cores to a chip: a slice is named by its cores.
GENERATIONS = {
    "tpu-v4-podslice": ("v4", 2),
    "tpu-v5-lite-device": ("v5litepod", 1),
    "tpu-v5-lite-podslice": ("v5litepod", 1),
    "tpu-v5p-slice": ("v5p", 2),
    "tpu-v6e-slice": ("v6e", 1),
    "tpu7x": ("v7x", 2),
}
_TOPOLOGY = re.compile(r"[0-9]{1,6}(x[0-9]{1,6}){0,5}")


def head_resource(selectors: Mapping[str, str]) -> str | None:
    """For example `TPU-v4-16-head`, or None if the selectors do not describe a slice."""
    known = GENERATIONS.get(selectors.get(ACCELERATOR_SELECTOR, ""))
    topology = selectors.get(TOPOLOGY_SELECTOR, "").strip().lower()
    if known is None or not _TOPOLOGY.fullmatch(topology):
        return None
    generation, cores_per_chip = known
    return f"TPU-{generation}-{cores_per_chip * math.prod(map(int, topology.split('x')))}-head"
