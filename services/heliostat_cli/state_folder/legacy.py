"""Whether a cluster wrote the files at the top of a state folder, which do not name their cluster.

They are taken to be its own unless something in them says otherwise.
"""

import asyncio
import contextlib
import ipaddress
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from heliostat.api.instances.v1.instances_pb2 import Instance
from heliostat.cost.accounts import Activity
from heliostat.errors import HeliostatError
from heliostat.storage import is_in_use, open_for_reading
from heliostat_cli.state_folder.identity import READ_TIMEOUT_S, Cluster

# Beyond this length, KubeRay shortens a cluster's name in the names of its pods.
_WHOLE_NAME_CHARS = 40


async def why_not_written_by(cluster: Cluster, top: Path) -> str | None:
    instances = _instances(top)
    heads = [each for each in instances if each.is_head]
    if cluster.namespace is not None:
        if cause := await _why_not_this_raycluster(cluster, top, instances, heads):
            return cause
    elif cluster.gcs and _is_private_ip(cluster.gcs.host):
        ips = {each.ip for each in heads if _is_private_ip(each.ip)}
        if ips and cluster.gcs.host not in ips:
            return f"their head was at {min(ips)}"
    if is_in_use(top / "journal.sqlite") and await _has_another_writer(cluster, top):
        return "the Heliostat that is using them does not scale this cluster"
    query = f"SELECT DISTINCT node_type FROM costs WHERE activity != {int(Activity.HEAD)}"
    types = {each.node_type for each in instances if not each.is_head}
    types.update(_column(top / "ledger.sqlite", query))
    types.update(_column(top / "journal.sqlite", "SELECT node_type FROM backoffs"))
    if types and cluster.node_types and types.isdisjoint(cluster.node_types):
        return f"this cluster has none of their node types, such as {min(types)}"
    return None


async def _why_not_this_raycluster(
    cluster: Cluster, top: Path, instances: Sequence[Instance], heads: Sequence[Instance]
) -> str | None:
    is_named_whole = heads and len(cluster.name) <= _WHOLE_NAME_CHARS
    if is_named_whole and not any(each.id.startswith(f"{cluster.name}-head") for each in heads):
        return f"their head pod was {heads[0].id}"
    times_s = [each.state_time.ToMicroseconds() / 1e6 for each in instances]
    times_s += _column(top / "ledger.sqlite", "SELECT end_us / 1e6 FROM covered")
    if times_s and max(times_s) < cluster.create_time_s:
        return "they were last written before this RayCluster was made"
    # This tells apart two clusters of one name in different namespaces.
    pods = await _pods(cluster) if heads else {}
    if pods.keys().isdisjoint(each.id for each in instances):
        for name, create_time_s in pods.items():
            # A pod's time is cut to whole seconds.
            if create_time_s + 1 < max(times_s):
                return f"they do not know the pod {name}, which is older than they are"
    return None


async def _has_another_writer(cluster: Cluster, top: Path) -> bool:
    """Whether the GCS shows that no run in the journal holds the cluster. False if it is away."""
    from heliostat_state.arbiter import Arbiter
    from heliostat_state.gcs.client import GcsClient

    if cluster.gcs is None:
        return False
    try:
        async with GcsClient(str(cluster.gcs), read_only=True) as client:
            claim = await asyncio.wait_for(Arbiter(client).latest_record(), READ_TIMEOUT_S) or b""
    except (HeliostatError, TimeoutError):
        return False
    runs = _column(top / "journal.sqlite", "SELECT run_id FROM runs")
    return not any(str(run).encode() in claim for run in runs)


async def _pods(cluster: Cluster) -> dict[str, float]:
    """When each was made. Empty if they cannot be listed."""
    from lightkube.resources.core_v1 import Pod

    from heliostat.kubernetes.client import connect, translated
    from heliostat_instances.providers.kuberay.mirror import PAGE_SIZE
    from heliostat_instances.providers.kuberay.pods import CLUSTER_LABEL, read_pod

    client = connect()
    try:
        with translated("list pods"):
            async with asyncio.timeout(READ_TIMEOUT_S):
                pods = client.list(
                    Pod,
                    namespace=cluster.namespace,
                    labels={CLUSTER_LABEL: cluster.name},
                    chunk_size=PAGE_SIZE,
                )
                hosts = [host.instance async for pod in pods if (host := read_pod(pod))]
        return {each.id: each.create_time_s for each in hosts if each.create_time_s}
    except (HeliostatError, TimeoutError):
        return {}
    finally:
        await client.close()


def _instances(top: Path) -> list[Instance]:
    instances = []
    for body in _column(top / "journal.sqlite", "SELECT body FROM instances"):
        with contextlib.suppress(DecodeError, TypeError):
            instances.append(Instance.FromString(body))
    return instances


def _column(path: Path, query: str) -> list[Any]:
    """Empty for a file that is missing or damaged."""
    try:
        with contextlib.closing(open_for_reading(path)) as database:
            return [value for (value,) in database.execute(query)]
    except (sqlite3.Error, OSError):
        return []


def _is_private_ip(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_private and not address.is_loopback
