"""A cluster config as a place for models: its real bounds, and the accelerator of each node type.

Configs rarely declare an accelerator, because Ray detects it when a node starts.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from heliostat.config.document import Document
from heliostat.config.kuberay import tpu
from heliostat.config.kuberay.manifest import choose_cluster, cluster_spec_of, kubernetes_objects
from heliostat.config.kuberay.schema import HEAD_GROUP, Cluster, Group, WorkerGroup
from heliostat.config.loading import cluster_config_with_policy, parse_config
from heliostat.config.result import Config
from heliostat.llm import accelerators
from heliostat.llm.deployment import Deployment
from heliostat.model.resources import ACCELERATOR_LABEL, ACCELERATOR_PREFIX, UNIT
from heliostat.model.spec import ClusterSpec, NodeType

_PRODUCT_SELECTORS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "karpenter.azure.com/sku-gpu-name",
)


@dataclass(frozen=True, slots=True)
class Site:
    spec: ClusterSpec
    """Each type has the resource of its accelerator, whether declared or worked out."""
    warnings: tuple[str, ...] = ()
    undeclared: Mapping[str, str] = field(default_factory=dict)
    """By node type: how we came by an accelerator that its resources do not name."""
    unscaled: Mapping[str, bool] = field(default_factory=dict)
    """The groups that no autoscaler grows: True if only `replicas` bounds the group."""

    def of_unknown_kind(self) -> list[NodeType]:
        return [
            each
            for each in self.spec.node_types.values()
            if device_of(each) and not accelerators_of(each) and self._may_run(each)
        ]

    def with_accelerator(self, node_type: str, name: str, basis: str) -> Self:
        old = self.spec.node_types[node_type]
        new = replace(old, resources={**old.resources, ACCELERATOR_PREFIX + name: UNIT})
        spec = replace(self.spec, node_types={**self.spec.node_types, node_type: new})
        return replace(self, spec=spec, undeclared={**self.undeclared, node_type: basis})

    def with_inferred_type(self, deployment: Deployment) -> Deployment:
        """A model that names no accelerator gets the cluster's, if it can only be that one."""
        asked = {name for bundle in deployment.bundles or () for name, _ in bundle}
        hosts = [
            each
            for each in self.spec.node_types.values()
            if device_of(each) in asked and self._may_run(each)
        ]
        names = {name for each in hosts for name in accelerators_of(each) or [""]}
        if deployment.gpu_type or len(names) != 1:
            return deployment
        return replace(deployment, gpu_type=accelerators.infer(names, tpu="TPU" in asked))

    def _may_run(self, node_type: NodeType) -> bool:
        return node_type.max_workers > 0 or node_type.name == self.spec.head_node_type


def device_of(node_type: NodeType) -> str | None:
    return next((name for name in ("GPU", "TPU") if node_type.resources.get(name)), None)


def accelerators_of(node_type: NodeType) -> list[str]:
    names = (name for name in node_type.resources if name.startswith(ACCELERATOR_PREFIX))
    return [name.removeprefix(ACCELERATOR_PREFIX) for name in names]


def parse_site(text: str, source: str, policy: Document | None, name: str | None) -> Site:
    if objects := kubernetes_objects(text, source):
        return site_of_manifest(choose_cluster(objects, name), policy)
    return _labelled(parse_config(text, source, policy))


def site_of_manifest(document: Document, policy: Document | None) -> Site:
    site = _labelled(cluster_config_with_policy(document, policy))
    spec = cluster_spec_of(document)
    autoscaled = spec.validate(Cluster).enable_in_tree_autoscaling
    for name, part, group in _sound_groups(spec, site.spec):
        node_type = site.spec.node_types[name]
        if node_type in site.of_unknown_kind() and (found := _selected(node_type, group)):
            site = site.with_accelerator(name, found, "from its node selector")
        if isinstance(group, WorkerGroup) and not autoscaled:
            site = _at_its_replicas(site, name, part)
    return site


def _labelled(config: Config) -> Site:
    site = Site(config.spec, config.warnings)
    for each in site.of_unknown_kind():
        if label := each.labels.get(ACCELERATOR_LABEL):
            site = site.with_accelerator(each.name, label, "from its label")
    return site


def _sound_groups(manifest: Document, spec: ClusterSpec) -> Iterator[tuple[str, Document, Group]]:
    if HEAD_GROUP in spec.node_types:
        head = manifest.part("headGroupSpec")
        yield HEAD_GROUP, head, head.validate(Group)
    for index in range(len(manifest.part("workerGroupSpecs").data or ())):
        part = manifest.part("workerGroupSpecs", index)
        name = part.part("groupName").data
        if isinstance(name, str) and name in spec.node_types:
            yield name, part, part.validate(WorkerGroup)


def _selected(node_type: NodeType, group: Group) -> str | None:
    selectors = group.template.spec.node_selector
    if device_of(node_type) == "TPU":
        head = tpu.GENERATIONS.get(selectors.get(tpu.ACCELERATOR_SELECTOR, ""))
        return f"TPU-{head[0].upper()}" if head else None
    products = (selectors[key] for key in _PRODUCT_SELECTORS if key in selectors)
    return next(filter(None, map(accelerators.in_product_name, products)), None)


def _at_its_replicas(site: Site, name: str, part: Document) -> Site:
    """With autoscaling off, `replicas` pods run whatever the load, and a missing `maxReplicas` is
    no promise of more. One that is written still counts, since Heliostat can run beside a cluster.
    """
    old, replicas = site.spec.node_types[name], part.part("replicas").data
    hosts = replicas * old.hosts_per_replica if isinstance(replicas, int) else 0
    hosts = min(max(hosts, old.min_workers), old.max_workers)
    fixed = part.part("maxReplicas").data is None
    new = replace(old, min_workers=hosts, max_workers=hosts if fixed else old.max_workers)
    spec = replace(site.spec, node_types={**site.spec.node_types, name: new})
    return replace(site, spec=spec, unscaled={**site.unscaled, name: fixed})
