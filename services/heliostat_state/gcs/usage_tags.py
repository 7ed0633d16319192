"""Writes usage tags where Ray's reporter reads them.

A key outside Ray's `TagKey` makes that reporter drop other tags, so only releases whose keys we
know are written to. `AUTOSCALER_VERSION` is never written: it is `keys.V2_STARTED`, by which we
notice that Ray's own autoscaler has started.
"""

import re
from collections.abc import Mapping

from heliostat.errors import RefusedError
from heliostat.ray_versions import NEWEST_TESTED
from heliostat_state.gcs.client import ClusterReplacedError, GcsClient
from heliostat_state.keys import usage_tag_key

# Minor releases of Ray 2. A test compares the last one's tags with its `TagKey`.
FIRST_RELEASE, LAST_WITH_JSON_MODE, LAST_RELEASE = 44, 55, NEWEST_TESTED[1]

_JSON_MODE = ("JSON_MODE_MODELS", "JSON_MODE_NUM_REPLICAS")
_LASTING = (
    "SERVE_MULTIPLE_MODELS",
    "SERVE_MULTIPLE_APPS",
    "LORA_BASE_MODELS",
    "INITIAL_NUM_LORA_ADAPTERS",
    "AUTOSCALING_ENABLED_MODELS",
    "AUTOSCALING_MIN_REPLICAS",
    "AUTOSCALING_MAX_REPLICAS",
    "TENSOR_PARALLEL_DEGREE",
    "NUM_REPLICAS",
    "MODELS",
    "GPU_TYPE",
    "NUM_GPUS",
)


def known_tags(ray_version: str) -> list[str]:
    """None for a nightly build or a release candidate, whose number does not tell its keys."""
    release = re.fullmatch(r"2\.([0-9]{1,3})\.[0-9]+", ray_version)
    if release is None or not FIRST_RELEASE <= int(release[1]) <= LAST_RELEASE:
        return []
    names = _LASTING + (_JSON_MODE if int(release[1]) <= LAST_WITH_JSON_MODE else ())
    return [f"LLM_SERVE_{name}" for name in names]


async def write_tags(client: GcsClient, tags: Mapping[str, str]) -> list[str]:
    """Returns the names of the tags that the GCS now holds."""
    version = await client.ray_version()
    cluster_id = client.cluster_id
    if not (known := known_tags(version)):
        raise RefusedError(
            f"the cluster runs Ray {version[:40]!r}, and the usage tags are known only for "
            f"releases 2.{FIRST_RELEASE} to 2.{LAST_RELEASE}"
        )
    names = [name for name in known if name in tags]
    for name in names:
        key, value = usage_tag_key(name), tags[name].encode()
        held = await client.get(key)
        if client.cluster_id != cluster_id:
            raise ClusterReplacedError("the cluster was replaced while its tags were written")
        if held != value:
            await client.put(key, value)
    return names
