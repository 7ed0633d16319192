"""Finds the cluster among the objects of a manifest."""

import re
from collections.abc import Iterator, Sequence

import yaml

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.kubectl_yaml import KubernetesLoader
from heliostat.config.parsing.document import Document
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
    # Spares nearly every launcher file from being parsed twice.
    if not re.search(r"\b(kind|apiVersion)\b", text):
        return []
    objects = []
    for document in Document.parse_all(text, source, KubernetesLoader):
        is_list = _text(document, "kind").endswith("List")
        items = document.part("items") if is_list else document
        objects += items.entries() or [document]
    marked = any(_text(each, "kind") or _text(each, "apiVersion") for each in objects)
    return objects if marked else []


def choose_cluster(objects: Sequence[Document], name: str | None) -> Document:
    source = objects[0].source
    rays = [each for each in objects if _is_kuberay(each)]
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
        chosen = [each for each in rays if name.lower() in map(str.lower, _names(each))]
    if len(chosen) == 1:
        return chosen[0]
    choices = _listed([_names(each)[0] for each in chosen or rays])
    if not chosen:
        raise InvalidInputError(f"{source} holds no cluster named {name!r}, only: {choices}")
    raise InvalidInputError(
        f"{source} holds {len(chosen)} clusters: {choices}. "
        "Keep one, or name it with --name for `check` and `plan`"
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
    selector = document.part(*CLUSTER_SPEC_KEYS[kind_of(document)][:-1], "clusterSelector")
    if selector.data:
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


def _is_kuberay(document: Document) -> bool:
    group = _text(document, "apiVersion").partition("/")[0]
    return _text(document, "kind") in CLUSTER_SPEC_KEYS and group in ("ray.io", "")


def _own_spec(document: Document) -> Document:
    return document.part(*CLUSTER_SPEC_KEYS[kind_of(document)])


def _names(document: Document) -> list[str]:
    """The ways to name an object, the fullest first."""
    kind, metadata = kind_of(document), document.part("metadata")
    name = _text(metadata, "name") or _text(metadata, "generateName").rstrip("-")
    short = [f"{kind}/{name}", name]
    namespace = _text(metadata, "namespace")
    return [f"{namespace}/{each}" for each in short if namespace] + short


def _text(document: Document, key: str) -> str:
    value = document.part(key).data
    return value if isinstance(value, str) else ""


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
