"""Finds the cluster among the objects of a manifest.

A RayJob with only a `clusterSelector` describes none, and a job's own `suspend` is not read.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import yaml

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.kubectl_yaml import KubernetesLoader
from heliostat.config.parsing.document import Document, did_you_mean, shown
from heliostat.errors import InvalidInputError

CLUSTER_SPEC_KEYS = {
    "RayCluster": ("spec",),
    "RayJob": ("spec", "rayClusterSpec"),
    "RayService": ("spec", "rayClusterConfig"),
    "RayCronJob": ("spec", "jobTemplate", "rayClusterSpec"),
}
_MAX_LISTED = 10


def kubernetes_objects(text: str, source: str) -> list[Document]:
    """All the documents and the items of lists, or nothing if this is not a manifest."""
    if not may_be_a_manifest(text):
        return []
    objects = []
    for document in Document.parse_all(text, source, KubernetesLoader):
        items = document.part("items") if is_list(document) else document
        objects += items.entries() or [document]
    return objects if any(map(is_kubernetes, objects)) else []


def may_be_a_manifest(text: str) -> bool:
    """Spares nearly every launcher file from being parsed twice."""
    return bool(re.search(r"\b(kind|apiVersion)\b", text))


def is_kubernetes(document: Document) -> bool:
    return bool(_text(document, "kind") or _text(document, "apiVersion"))


def is_list(document: Document) -> bool:
    return _text(document, "kind").endswith("List")


def is_kuberay(document: Document) -> bool:
    group = _text(document, "apiVersion").partition("/")[0]
    return _text(document, "kind") in CLUSTER_SPEC_KEYS and group in ("ray.io", "")


def misspelt_type(document: Document) -> InvalidInputError | None:
    """For an object that was meant to hold a cluster, and would be passed over as another kind."""
    kind = _text(document, "kind")
    hint = did_you_mean(unicodedata.normalize("NFKC", kind), CLUSTER_SPEC_KEYS, cutoff=0.85)
    if is_kuberay(document) or is_list(document):
        return None
    if kind in CLUSTER_SPEC_KEYS:
        cause = f"must be ray.io/v1, not {shown(_text(document, 'apiVersion'))}"
        return document.error(cause, "apiVersion")
    if hint or (not kind and _text(document, "apiVersion").startswith("ray.io/")):
        return document.error(f"{shown(kind)} is no kind of KubeRay{hint}", "kind")
    return None


def identity(document: Document) -> tuple[str, str, str]:
    """The kind, the namespace and the name. The last two may be empty."""
    metadata = document.part("metadata")
    name = _text(metadata, "name") or _text(metadata, "generateName").rstrip("-")
    return kind_of(document), _text(metadata, "namespace"), name


def has_name(document: Document, name: str) -> bool:
    return name.lower() in map(str.lower, _names(document))


def runs_on_another_cluster(document: Document) -> bool:
    return _own_spec(document).data is None and bool(_cluster_selector(document).data)


def choose_cluster(objects: Sequence[Document], name: str | None) -> Document:
    source = objects[0].source
    rays = [each for each in objects if is_kuberay(each)]
    if not rays:
        kinds = {
            f"{_text(each, 'apiVersion')} {_text(each, 'kind') or 'with no kind'}".strip(): None
            for each in objects
        }
        raise InvalidInputError(
            f"{source} holds no RayCluster, RayJob, RayService or RayCronJob of ray.io, "
            f"only: {_listed(list(kinds))}"
        )
    if name is None:
        # A job that runs on another cluster is passed over, unless it is all there is to explain.
        chosen = [each for each in rays if _own_spec(each).data is not None] or rays[:1]
    else:
        chosen = [each for each in rays if has_name(each, name)]
    if len(chosen) == 1:
        return chosen[0]
    choices = _listed([_names(each)[0] for each in chosen or rays])
    if not chosen:
        raise InvalidInputError(f"{source} holds no cluster named {name!r}, only: {choices}")
    raise InvalidInputError(
        f"{source} holds {len(chosen)} clusters: {choices}. Keep one, or name it with --name"
    )


def kind_of(document: Document) -> str:
    kind = _text(document, "kind") or "RayCluster"
    if kind not in CLUSTER_SPEC_KEYS:
        raise document.error(f"must be one of {', '.join(CLUSTER_SPEC_KEYS)}, not {kind!r}", "kind")
    return kind


def cluster_spec_of(document: Document) -> Document:
    spec = _own_spec(document)
    if spec.data is not None:
        return spec
    if (selector := _cluster_selector(document)).data:
        raise selector.error(
            "this job runs on an existing cluster and describes none; give that RayCluster"
        )
    raise spec.error("this key is required")


def repeated_keys(document: Document) -> Iterator[Diagnostic]:
    """Templates often repeat a key and kubectl takes the last, so it is no error here."""
    start = document.root
    for key in document.keys:
        if isinstance(start, yaml.MappingNode):
            start = {name.value: value for name, value in start.value}.get(key)
        elif start is not None:
            start = start.value[key]
    waiting, visited = [(start, document)], set()
    while waiting:
        node, part = waiting.pop()
        if id(node) in visited:
            continue
        visited.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, part.part(index)) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for name, value in node.value:
                # Merged keys stand elsewhere in the file, and are meant to be overridden.
                if name.start_mark.index < node.start_mark.index:
                    continue
                if name.value in seen:
                    cause = "this key is given twice, and the last one counts"
                    yield Diagnostic.at(part.part(name.value), DiagnosticCode.CONFLICT, cause)
                seen.add(name.value)
                waiting.append((value, part.part(name.value)))


def _cluster_selector(document: Document) -> Document:
    return document.part(*CLUSTER_SPEC_KEYS[kind_of(document)][:-1], "clusterSelector")


def _own_spec(document: Document) -> Document:
    return document.part(*CLUSTER_SPEC_KEYS[kind_of(document)])


def _names(document: Document) -> list[str]:
    """The ways to name an object, the fullest first."""
    kind, namespace, name = identity(document)
    short = [f"{kind}/{name}", name]
    return [f"{namespace}/{each}" for each in short if namespace] + short


def _text(document: Document, key: str) -> str:
    value = document.part(key).data
    return value if isinstance(value, str) else ""


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
