"""Whether a cluster wrote the files at the top of a state folder, which do not name their cluster.

They are taken to be its own unless something in them says otherwise.

They are its own if its GCS lists a node that is in their journal. They are another's if that GCS
was already running when they were last written, if they have none of its node types, if their pods
do not fit its RayCluster, or if a running Heliostat uses them for another cluster. The log line
`state_of_another_cluster` says which. If the GCS does not answer, the next start chooses again.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from heliostat.api.instances.v1.instances_pb2 import Instance
from heliostat.cost.accounts import Activity
from heliostat.errors import HeliostatError
from heliostat.rpc.address import Address
from heliostat.storage import is_in_use, open_for_reading
from heliostat_server.state_folder.identity import READ_TIMEOUT_S, ClusterIdentity

# Beyond this length, KubeRay shortens a cluster's name in the names of its pods.
_WHOLE_NAME_CHARS = 40
# For clocks that differ, and for a head that restarted just before Heliostat was stopped.
_MARGIN_S = 10.0


class GcsAnswer(NamedTuple):
    node_start_times_s: Mapping[str, float]
    """By node id, for dead nodes too. Empty if this version of Ray does not tell."""
    claim: bytes


async def read_gcs(address: Address) -> GcsAnswer | None:
    """None if it does not answer."""
    from heliostat_state.gcs.client import GcsClient
    from heliostat_state.gcs.reflection import UnknownFormError, node_records
    from heliostat_state.writer_lease import WriterLease

    try:
        # It only reads, but a read-only client refuses calls that are built by reflection.
        async with asyncio.timeout(READ_TIMEOUT_S), GcsClient(str(address)) as client:
            claim, started_s = await WriterLease(client).latest_record() or b"", {}
            with contextlib.suppress(HeliostatError, UnknownFormError):
                nodes = await node_records(client, {})
                started_s = {each.node_id.hex(): each.start_time_ms / 1000 for each in nodes}
            return GcsAnswer(started_s, claim)
    except (HeliostatError, TimeoutError):
        return None


async def why_not_written_by(
    cluster: ClusterIdentity, top: Path, gcs: GcsAnswer | None
) -> str | None:
    instances = _instances(top)
    if gcs and any(each.node_id in gcs.node_start_times_s for each in instances):
        return None
    if cluster.namespace is not None and (
        cause := await _why_not_this_raycluster(cluster, top, instances)
    ):
        return cause
    if gcs and (cause := _why_not_this_gcs(gcs, top, instances)):
        return cause
    query = f"SELECT DISTINCT node_type FROM costs WHERE activity != {int(Activity.HEAD)}"
    types = {each.node_type for each in instances if not each.is_head}
    types.update(_column(top / "ledger.sqlite", query))
    types.update(_column(top / "journal.sqlite", "SELECT node_type FROM backoffs"))
    if types and cluster.node_types and types.isdisjoint(cluster.node_types):
        return f"this cluster has none of their node types, such as {min(types)}"
    return None


def _why_not_this_gcs(gcs: GcsAnswer, top: Path, instances: Sequence[Instance]) -> str | None:
    """The journal has none of the GCS's nodes, which is also so after a restart of the head."""
    runs = _column(top / "journal.sqlite", "SELECT run_id FROM runs")
    if is_in_use(top / "journal.sqlite") and not any(str(r).encode() in gcs.claim for r in runs):
        return "the Heliostat that is using them does not scale this cluster"
    joins_s = [each.join_time.ToMicroseconds() / 1e6 for each in instances if each.node_id]
    if joins_s and gcs.node_start_times_s:
        last_seen_s = max(joins_s + _recorded_until_s(top))
        if min(gcs.node_start_times_s.values()) + _MARGIN_S < last_seen_s:
            return "this GCS was running while they were written, and they know none of its nodes"
    return None


async def _why_not_this_raycluster(
    cluster: ClusterIdentity, top: Path, instances: Sequence[Instance]
) -> str | None:
    heads = [each for each in instances if each.is_head]
    is_named_whole = heads and len(cluster.name) <= _WHOLE_NAME_CHARS
    if is_named_whole and not any(each.id.startswith(f"{cluster.name}-head") for each in heads):
        return f"their head pod was {heads[0].id}"
    times_s = [each.state_time.ToMicroseconds() / 1e6 for each in instances]
    times_s += _recorded_until_s(top)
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


async def _pods(cluster: ClusterIdentity) -> dict[str, float]:
    """When each was made. Empty if they cannot be listed."""
    from lightkube.resources.core_v1 import Pod

    from heliostat.kubernetes.client import connect, translated
    from heliostat_instances.providers.kuberay.pod_informer import PAGE_SIZE
    from heliostat_instances.providers.kuberay.pods import CLUSTER_LABEL, read_pod

    client = connect()
    try:
        with translated("list pods"):
            async with client, asyncio.timeout(READ_TIMEOUT_S):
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


def _instances(top: Path) -> list[Instance]:
    instances = []
    for body in _column(top / "journal.sqlite", "SELECT body FROM instances"):
        with contextlib.suppress(DecodeError, TypeError):
            instances.append(Instance.FromString(body))
    return instances


def _recorded_until_s(top: Path) -> list[float]:
    return _column(top / "ledger.sqlite", "SELECT end_us / 1e6 FROM covered")


def _column(path: Path, query: str) -> list[Any]:
    """Empty for a file that is missing or damaged."""
    try:
        with contextlib.closing(open_for_reading(path)) as database:
            return [value for (value,) in database.execute(query)]
    except (sqlite3.Error, OSError):
        return []
