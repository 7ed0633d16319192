"""What tells one cluster from another. None of it changes when a cluster's head restarts."""

import asyncio
import contextlib
import hashlib
import json
import re
from dataclasses import dataclass, replace
from datetime import datetime

from heliostat.config.diagnostics import Config
from heliostat.errors import HeliostatError
from heliostat.providers import KUBERAY_PROVIDER, PROCESS_PROVIDER
from heliostat.rpc.address import Address

READ_TIMEOUT_S = 5.0
# The keys of a launcher file's `provider` within which a `cluster_name` is unique.
_PLACES = (
    "region",
    "location",
    "project",
    "project_id",
    "subscription_id",
    "resource_group",
    "head_ip",
    "coordinator_address",
    "module",
)


@dataclass(frozen=True, slots=True)
class ClusterIdentity:
    stem: str
    """Its subfolder's name, before any uid."""
    name: str = ""
    gcs: Address | None = None
    node_types: frozenset[str] = frozenset()
    namespace: str | None = None
    """Set for a RayCluster, as the rest is once the API server has answered."""
    uid: str = ""
    create_time_s: float = 0.0

    @property
    def folder_name(self) -> str:
        return f"{self.stem}_{self.uid}" if self.uid else self.stem

    @property
    def is_certain(self) -> bool:
        return self.namespace is None or bool(self.uid)


def folder_name(*words: str, unique: object = None) -> str:
    """Such as `aws_train_1f0c93ab`. The hash keeps apart what the words alone would not."""
    digest = hashlib.sha256(json.dumps([words, unique], default=str).encode()).hexdigest()
    return f"{re.sub(r'[^a-zA-Z0-9_.-]', '-', '_'.join(words))[:120]}_{digest[:8]}"


def described_by(subfolder: str) -> tuple[str, str, str]:
    """The namespace, name and uid in a subfolder's name. Only a RayCluster's has all three."""
    kind, *words = subfolder.split("_")
    if kind == KUBERAY_PROVIDER and len(words) == 4:
        return words[0], words[1], words[3]
    return "", "_".join(words[:-1]), ""


def unnamed(gcs: Address | None) -> ClusterIdentity:
    """A cluster that is observed without a config."""
    return ClusterIdentity(folder_name("unnamed", str(gcs or "heartbeats")), gcs=gcs)


def of_launcher_file(config: Config, gcs: Address | None) -> ClusterIdentity:
    spec, provider = config.spec, config.launcher.get("provider", {})
    place = {key: provider[key] for key in _PLACES if key in provider}
    if spec.provider_type == "gcp":
        # On AWS this key lists the zones in which one cluster may launch, and can change.
        place["zone"] = provider.get("availability_zone")
    if spec.provider_type == PROCESS_PROVIDER:
        place["gcs"] = str(gcs)
    stem = folder_name(spec.provider_type, spec.name, unique=place)
    return ClusterIdentity(stem, spec.name, gcs, frozenset([*spec.node_types, *spec.set_aside]))


async def of_raycluster(namespace: str, name: str, gcs: Address | None) -> ClusterIdentity:
    """It has no uid if the API server does not answer, or has no such RayCluster yet."""
    from heliostat.kubernetes.client import RayCluster, connect, translated

    client = connect()
    namespace = namespace or client.namespace
    cluster = ClusterIdentity(
        folder_name(KUBERAY_PROVIDER, namespace, name), name, gcs, namespace=namespace
    )
    async with client:
        with contextlib.suppress(HeliostatError, TimeoutError), translated("read the RayCluster"):
            async with asyncio.timeout(READ_TIMEOUT_S):
                stored = await client.get(RayCluster, name, namespace=namespace)
            groups = stored.get("spec", {}).get("workerGroupSpecs") or ()
            created = datetime.fromisoformat(stored["metadata"]["creationTimestamp"])
            cluster = replace(
                cluster,
                node_types=frozenset(each.get("groupName") for each in groups),
                uid=stored["metadata"]["uid"],
                create_time_s=created.timestamp(),
            )
    return cluster
