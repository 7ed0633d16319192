"""The RayCluster that this pod scales, as the config of a command that is given no file."""

import asyncio
import os
from pathlib import Path
from typing import Any, NamedTuple

from heliostat.config.diagnostics import Config
from heliostat.config.loading import cluster_config_with_policy, load_policy, policy_variable
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat_cli.discovery import own_raycluster


class LiveRayCluster(NamedTuple):
    document: Document
    policy: Document | None

    def config(self) -> Config:
        return cluster_config_with_policy(self.document, self.policy, policy_variable())


def read_live_raycluster(policy: Path | None, name: str | None, otherwise: str) -> LiveRayCluster:
    """`otherwise` is the error outside such a pod. Without `policy`, the chart's is used."""
    if (own := own_raycluster()) is None:
        raise InvalidInputError(otherwise)
    if name is not None:
        raise InvalidInputError("--name chooses among the clusters of a file, and none is given")
    if policy is None and (mounted := os.environ.get("HELIOSTAT_CHART_POLICY")):
        policy = Path(mounted)
    document = Document(f"RayCluster {'/'.join(own)}", asyncio.run(_get(*own)), None)
    return LiveRayCluster(document, load_policy(policy))


async def _get(namespace: str, name: str) -> dict[str, Any]:
    from heliostat.kubernetes.client import RayCluster, connect, translated

    with translated(f"read the RayCluster {namespace}/{name}"):
        async with connect() as client:
            return dict(await client.get(RayCluster, name, namespace=namespace))
