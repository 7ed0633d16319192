"""One RayCluster, RayJob, RayService or RayCronJob as a cluster spec."""

from collections import Counter
from collections.abc import Iterator

from heliostat.config.diagnostics import Config, Diagnostic, DiagnosticCode
from heliostat.config.kuberay.admission import cluster_refusals, name_refusals
from heliostat.config.kuberay.group import read_group
from heliostat.config.kuberay.idle_termination import read_idle_termination
from heliostat.config.kuberay.in_place_resize import with_resize_limits
from heliostat.config.kuberay.manifest import cluster_spec_of, kind_of
from heliostat.config.kuberay.operator import OperatorRules, variables
from heliostat.config.kuberay.owner import owner_of
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.ray_differences import RAY_FAILS
from heliostat.config.kuberay.schema import HEAD_GROUP, CrdSpec, GroupSpec, Metadata, WorkerGroup
from heliostat.config.parsing.document import Document, shown
from heliostat.model.spec import ClusterSpec
from heliostat.providers import KUBERAY_PROVIDER, traits_of

DEFAULT_IDLE_TIMEOUT_S = 60

# Ray's figure for "no limit", which `upscalingMode` gives unless it is Conservative.
_UNLIMITED_SPEED = 1000.0
# The API counts in 64 bits, and the CRD's largest numbers can add up to more.
_MAX_WORKERS = 2**62
_RAY_TUNING = ("AUTOSCALER_", "RAY_AUTOSCALER_", "RAY_KUBERAY_", "KUBERAY_REQUEST_TIMEOUT_S")
LEAST_SIDECAR_MIB = 256
_HONOURED_VARIABLES = ("AUTOSCALER_METRIC_PORT",)


def cluster_config(document: Document) -> Config:
    """The config before any policy. A fault in a group sets it aside; any other is raised."""
    if not isinstance(document.data, dict):
        raise document.error(f"must be a Kubernetes object, not {shown(document.data)}")
    spec = cluster_spec_of(document)
    cluster = spec.validate(CrdSpec)
    metadata = document.part("metadata").validate(Metadata)
    name = metadata.name or (metadata.generate_name or "").rstrip("-")
    if not name:
        raise document.error("this key is required", "metadata", "name")
    rules = OperatorRules(spec, cluster)
    diagnostics = [*name_refusals(document.part("metadata"), name), *cluster_refusals(spec)]
    diagnostics += rules.about_cluster()
    groups = list(_groups(spec))
    uses = Counter(group_name for group_name, _, _ in groups)
    node_types, declared = {}, {}
    for group_name, part, model in groups:
        repeated = bool(group_name) and uses[group_name] > 1
        reading = read_group(part, model, group_name, rules, repeated=repeated)
        diagnostics += reading.diagnostics
        if reading.sound:
            node_types[group_name], declared[group_name] = reading.sound
    diagnostics += [*_remarks(spec, cluster), *_not_honoured(spec)]
    parts = {group_name: part for group_name, part, _ in groups}
    node_types, faults = with_resize_limits(document, parts, node_types)
    diagnostics += faults
    idle_termination, faults = read_idle_termination(spec)
    diagnostics += faults
    options = cluster.autoscaler_options
    idle_s = options.idle_timeout_seconds
    owner_kind, owner_name = owner_of(document)
    cluster_spec = ClusterSpec(
        name=name,
        namespace=metadata.namespace,
        uid=(metadata.uid or "") if kind_of(document) == "RayCluster" else "",
        owner_kind=owner_kind,
        owner_name=owner_name,
        provider_type=KUBERAY_PROVIDER,
        traits=traits_of(KUBERAY_PROVIDER),
        node_types=node_types,
        head_node_type=HEAD_GROUP,
        max_workers=min(sum(each.max_workers for each in node_types.values()), _MAX_WORKERS),
        upscaling_speed=1.0 if options.upscaling_mode == "Conservative" else _UNLIMITED_SPEED,
        idle_timeout_s=float(DEFAULT_IDLE_TIMEOUT_S if idle_s is None or idle_s < 0 else idle_s),
        idle_timeout_is_default=idle_s is None or idle_s < 0,
        set_aside=tuple(each for each in uses if each and each not in node_types),
        idle_termination=None if cluster.is_suspended else idle_termination,
    )
    config = Config(
        cluster_spec, kind=kind_of(document), namespace=metadata.namespace, declared=declared
    )
    return config.noting(diagnostics)


def _groups(spec: Document) -> Iterator[tuple[str, Document, type[GroupSpec]]]:
    """A group with no usable name has an empty one."""
    yield HEAD_GROUP, spec.part("headGroupSpec"), GroupSpec
    for part in spec.part("workerGroupSpecs").entries():
        name = part.part("groupName").data
        yield name if isinstance(name, str) and name.isprintable() else "", part, WorkerGroup


def _remarks(spec: Document, cluster: CrdSpec) -> Iterator[Diagnostic]:
    if cluster.suspend:
        cause = "the cluster is suspended, so it has no pods"
        yield Diagnostic.at(spec.part("suspend"), DiagnosticCode.SUSPENDED, cause)
    if cluster.idle_suspend:
        cause = "the cluster was suspended for being idle; set this to false to start it again"
        yield Diagnostic.at(spec.part("idleSuspend"), DiagnosticCode.SUSPENDED, cause)
    if not cluster.enable_in_tree_autoscaling:
        cause = (
            "it is not true, so the operator starts no autoscaler, "
            "and deletes surplus pods whether or not they are busy"
        )
        yield Diagnostic.at(
            spec.part("enableInTreeAutoscaling"), DiagnosticCode.AUTOSCALING_OFF, cause
        )
    memory = spec.part("autoscalerOptions", "resources", "limits", "memory")
    is_idle = "HELIOSTAT_SIDECAR" in variables(spec.part("autoscalerOptions", "env"))
    if not is_idle and 0 < (parse_quantity(str(memory.data)) or 0) < LEAST_SIDECAR_MIB * 2**20:
        cause = f"the sidecar needs {LEAST_SIDECAR_MIB}Mi, and is not restarted if it runs out"
        yield Diagnostic.at(memory, DiagnosticCode.POD_MAY_FAIL, cause)
    if cluster.worker_group_specs is None:
        cause = f"{RAY_FAILS}: it needs this key, even if the list is empty"
        yield Diagnostic.at(spec.part("workerGroupSpecs"), DiagnosticCode.RAY_FAILS, cause)


def _not_honoured(spec: Document) -> Iterator[Diagnostic]:
    for name, entry in variables(spec.part("autoscalerOptions", "env")).items():
        if name.startswith(_RAY_TUNING) and name not in _HONOURED_VARIABLES:
            cause = f"{name}, which tunes Ray's autoscaler, is not honoured"
            yield Diagnostic.at(entry, DiagnosticCode.NOT_HONOURED, cause)
