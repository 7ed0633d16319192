"""Reads every cluster that `check` is given. One that cannot be read hides none of the others."""

from dataclasses import dataclass, field
from typing import NamedTuple

from heliostat.config.diagnostics import Config
from heliostat.config.kuberay import manifest
from heliostat.config.kuberay.object_stream import read_objects
from heliostat.config.loading import cluster_config_with_policy, parse_config, policy_variable
from heliostat.config.parsing.document import Document, FieldError
from heliostat.errors import InvalidInputError
from heliostat_cli.commands.check.hardware import price_notes
from heliostat_instances.providers.ray_plugin.launcher import read_launcher


class Unreadable(NamedTuple):
    """A cluster, or with no `kind` a document that may have been one."""

    error: InvalidInputError
    kind: str = ""
    namespace: str = ""
    name: str = ""


@dataclass
class Clusters:
    source: str
    found: list[Config | Unreadable] = field(default_factory=list)
    is_list: bool = False
    """How many there are is chance, so programs get the same keys for one as for several."""
    visiting_jobs: int = 0
    """RayJobs that run on an existing cluster, and so describe none."""


def read_clusters(text: str, source: str, policy: Document | None, name: str | None) -> Clusters:
    clusters = Clusters(source)
    others: list[Document] = []
    for each in read_objects(text, source) if manifest.may_be_a_manifest(text) else ():
        if isinstance(each, InvalidInputError):
            clusters.found.append(Unreadable(each))
        elif name is None and (error := manifest.misspelt_type(each)):
            clusters.found.append(Unreadable(error))
        elif manifest.is_list(each):
            clusters.is_list = name is None
        elif not (manifest.is_kuberay(each) and (name is None or manifest.has_name(each, name))):
            others.append(_without_spec(each))
        elif manifest.runs_on_another_cluster(each) and name is None:
            clusters.visiting_jobs += 1
        else:
            clusters.found.append(read_cluster(each, policy))
    is_empty_list = clusters.is_list and (clusters.visiting_jobs or not others)
    if not (clusters.found or is_empty_list):
        if any(map(manifest.is_kubernetes, others)) and not clusters.visiting_jobs:
            # It raises, and says what the file holds instead.
            manifest.choose_cluster(others, name)
        config = parse_config(text, source, policy, name, read_launcher, policy_variable())
        clusters.found.append(config.noting(price_notes(config.spec)))
    return clusters


def read_cluster(document: Document, policy: Document | None) -> Config | Unreadable:
    try:
        config = cluster_config_with_policy(document, policy, policy_variable())
    except InvalidInputError as error:
        if isinstance(error, FieldError):
            # It would keep the whole object in memory.
            error = InvalidInputError(str(error))
        return Unreadable(error.with_traceback(None), *manifest.identity(document))
    return config.noting([*manifest.repeated_keys(document), *price_notes(config.spec)])


def _without_spec(document: Document) -> Document:
    kept = {key: document.part(key).data for key in ("apiVersion", "kind", "metadata")}
    return Document(document.source, kept, None)
