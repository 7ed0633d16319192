"""Flags and files as the API's messages. A file is checked here, so that errors name its lines."""

import re
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format

from heliostat.api.clusters.v1.clusters_pb2 import Cluster, ClusterRef
from heliostat.config.parsing.document import Document, did_you_mean, read_text
from heliostat.errors import InvalidInputError
from heliostat.providers import PROCESS_PROVIDER as PROCESS
from heliostat.providers import VERTEX_PROVIDER as VERTEX
from heliostat_cli.commands.cluster.options import Where
from heliostat_instances.providers.vertex.spec.reader import RESOURCE_NAME, read_changes, read_spec

_MOST = 2**31 - 1


class Sizes(NamedTuple):
    counts: list[str]
    minimums: list[str]
    maximums: list[str]
    max_workers: int | None


def ref_of(where: Where, name: str) -> ClusterRef:
    project, location = where.project, where.location
    if not all(text.isprintable() for text in (name, project, location, where.provider or "")):
        raise InvalidInputError("a name, project or location must be printable text")
    if full := RESOURCE_NAME.fullmatch(name):
        if location not in ("", full[2]):
            raise InvalidInputError(f"the cluster is in {full[2]}, but --location is {location}")
        # An id and a number may be the same project.
        if project not in ("", full[1]) and project.isdigit() == full[1].isdigit():
            raise InvalidInputError(f"the cluster is in {full[1]}, but --project is {project}")
        project, location, name = full.groups()
    provider = where.provider or (VERTEX if project or location else PROCESS)
    if provider not in (PROCESS, VERTEX):
        hint = did_you_mean(provider, (PROCESS, VERTEX))
        raise InvalidInputError(f"--provider is {provider!r}{hint}; it must be process or vertex")
    if provider == VERTEX and not (project and location):
        raise InvalidInputError("Vertex AI needs --project and --location")
    return ClusterRef(provider=provider, project=project, location=location, name=name)


def new_cluster(where: Where, name: str, file: Path) -> Cluster:
    cluster = _from_file(where, name, file, is_new=True)
    cluster.ClearField("etag")
    return cluster


def changed_cluster(where: Where, name: str, file: Path | None, sizes: Sizes) -> Cluster:
    if file is None and sizes == Sizes([], [], [], None):
        raise InvalidInputError(
            "say what to change, with --file, --count, --min, --max or --max-workers"
        )
    cluster = Cluster(ref=ref_of(where, name)) if file is None else _from_file(where, name, file)
    if not cluster.ref.name:
        raise InvalidInputError("give the cluster's name")
    if cluster.ref.provider == VERTEX:
        if sizes.minimums or sizes.maximums or sizes.max_workers is not None:
            raise InvalidInputError(
                "Vertex AI cannot change a pool's bounds; use --count POOL=N for a fixed pool"
            )
        if file is not None and sizes.counts:
            raise InvalidInputError("give the counts in --file or with --count, not both")
        for pool, count in _pairs("--count", sizes.counts):
            cluster.vertex.worker_node_types.add(pool_id=pool, node_count=count)
        return cluster
    if sizes.counts:
        raise InvalidInputError("a local cluster scales itself; use --min and --max, not --count")
    for node_type, count in _pairs("--min", sizes.minimums):
        cluster.process.limits[node_type].min_workers = count
    for node_type, count in _pairs("--max", sizes.maximums):
        cluster.process.limits[node_type].max_workers = count
    if sizes.max_workers is not None:
        cluster.process.max_workers = sizes.max_workers
    return cluster


def _from_file(where: Where, name: str, file: Path, *, is_new: bool = False) -> Cluster:
    text = read_text(file)
    document = Document.parse(text, str(file))
    if document.data is None:
        raise document.error("the file is empty")
    keys = document.data if isinstance(document.data, dict) else {}
    if "ref" in keys and (PROCESS in keys or VERTEX in keys):
        return _as_printed(where, name, document)
    full_name = str(keys.get("cluster_resource_name") or "")
    if ref_of(where, name or full_name).provider == VERTEX:
        if "available_node_types" in keys:
            raise document.error("this is a launcher file, and Vertex AI needs a spec of its own")
        spec = read_spec(document) if is_new else read_changes(document)
        cluster = Cluster(ref=ref_of(where, name or spec.name))
        cluster.vertex.SetInParent()
        json_format.ParseDict(spec.as_api(), cluster.vertex)
        return cluster
    if keys and not keys.keys() & {"provider", "available_node_types", "kind"}:
        raise document.error(
            "this is not a launcher file; for Vertex AI, give --project and --location"
        )
    from heliostat.config.loading import parse_config

    own_name = parse_config(text, str(file)).spec.name
    cluster = Cluster(ref=ref_of(where, name or own_name))
    cluster.process.config = text
    return cluster


def _as_printed(where: Where, name: str, document: Document) -> Cluster:
    """What `get --output json` printed. Flags come before the place that it names."""
    try:
        cluster = json_format.ParseDict(document.data, Cluster())
    except (json_format.ParseError, TypeError) as error:
        raise document.error(str(error).partition("\n")[0]) from None
    if where.provider or where.project or where.location or "/" in name:
        cluster.ref.CopyFrom(ref_of(where, name or cluster.ref.name))
    elif name:
        cluster.ref.name = name
    return cluster


def _pairs(flag: str, given: list[str]) -> list[tuple[str, int]]:
    pairs: dict[str, int] = {}
    for text in given:
        found = re.fullmatch(r"(.+)=([0-9]{1,10})", text)
        if not found or not text.isprintable() or int(found[2]) > _MOST:
            raise InvalidInputError(f"{flag} is {text!r}; it must be a name, = and a whole number")
        if found[1] in pairs:
            raise InvalidInputError(f"{flag} names {found[1]!r} twice")
        pairs[found[1]] = int(found[2])
    return list(pairs.items())
