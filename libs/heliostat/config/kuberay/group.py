"""One group as a node type, or the faults for which it is set aside."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from heliostat.config.diagnostics import Declared, Diagnostic, DiagnosticCode
from heliostat.config.inferred import with_hardware
from heliostat.config.kuberay import tpu
from heliostat.config.kuberay.admission import group_refusals, misspelt_keys
from heliostat.config.kuberay.operator import STOPS_THE_OPERATOR, OperatorRules, fatal_flaws
from heliostat.config.kuberay.pod_hardware import detected_devices, pod_hardware, too_large
from heliostat.config.kuberay.ray_differences import differences_from_ray
from heliostat.config.kuberay.resources import node_resources
from heliostat.config.kuberay.schema import RAY_CONTAINER, GroupSpec, Requirements, WorkerGroup
from heliostat.config.labels import LABEL_RULE, accelerator_label, is_label_value
from heliostat.config.parsing.document import Document, FieldError, shown
from heliostat.config.resource_mistakes import DeclaredAmount
from heliostat.model.resources import to_fixed
from heliostat.model.spec import NodeType


@dataclass(frozen=True, slots=True)
class GroupReading:
    diagnostics: list[Diagnostic]
    sound: tuple[NodeType, Declared] | None = None


def read_group(
    part: Document, model: type[GroupSpec], name: str, rules: OperatorRules, *, repeated: bool
) -> GroupReading:
    faults = list(misspelt_keys(part, model))
    faults += misspelt_keys(part.part(*RAY_CONTAINER, "resources"), Requirements)
    if repeated:
        cause = "another group has this name, so their pods cannot be told apart"
        faults.append((part.part("groupName") if model is WorkerGroup else part, cause))
    notes: list[Diagnostic] = []
    try:
        group = part.validate(model)
        notes += [*group_refusals(part, group, name), *rules.about_group(part, group, name)]
        faults += [(at, f"{cause}; {STOPS_THE_OPERATOR}") for at, cause in fatal_flaws(part, group)]
        faults += _unusable(part, group)
        if group.template.spec.containers:
            amounts, about_resources = node_resources(part, group, name)
            if not faults:
                reading = _sound_group(part, group, name, amounts, rules.cluster.is_suspended)
                return replace(reading, diagnostics=notes + about_resources + reading.diagnostics)
    except FieldError as error:
        faults.append((error.at, error.cause))
    subject = f"group {name!r}" if name else "this group"
    aside = [
        Diagnostic.at(at, DiagnosticCode.GROUP_SET_ASIDE, f"{subject} is set aside: {cause}", name)
        for at, cause in faults
    ]
    return GroupReading(aside + notes)


def _unusable(part: Document, group: GroupSpec) -> Iterator[tuple[Document, str]]:
    """What Kubernetes and the operator accept, although no pod can come of it."""
    if not isinstance(group, WorkerGroup):
        return
    if group.num_of_hosts < 1:
        yield part.part("numOfHosts"), f"must be 1 or more, not {group.num_of_hosts}"
    if not is_label_value(group.group_name):
        cause = f"it labels the pods, so it must be {LABEL_RULE}, not {shown(group.group_name)}"
        yield part.part("groupName"), cause


def _sound_group(
    part: Document,
    group: GroupSpec,
    name: str,
    amounts: Mapping[str, DeclaredAmount],
    all_suspended: bool,
) -> GroupReading:
    each_host = {resource: amount.value for resource, amount in amounts.items()}
    notes = list(_warnings(part, group, name))
    slice_head = {}
    if each_host.get("TPU"):
        if (head := tpu.head_resource(group.template.spec.node_selector)) is None:
            notes.append(_no_tpu_head(part, name))
        elif head not in each_host:
            slice_head[head] = 1
    declared = Declared(each_host | slice_head, group.labels)
    node_type = NodeType(
        name=name,
        resources=to_fixed(declared.resources, name),
        labels=accelerator_label(each_host) | group.labels,
        max_workers=0,
    )
    if isinstance(group, WorkerGroup):
        hosts = 0 if group.suspend or all_suspended else group.num_of_hosts
        idle_s = group.idle_timeout_seconds
        node_type = replace(
            node_type,
            min_workers=group.min_replicas * hosts,
            max_workers=group.max_replicas * hosts,
            idle_timeout_s=None if idle_s is None else float(idle_s),
            priority=group.priority,
            hosts_per_replica=group.num_of_hosts,
        )
    if node_type.hosts_per_replica > 1:
        node_type = replace(
            node_type,
            resources=to_fixed(each_host, name),
            first_host_resources=to_fixed(slice_head, name),
        )
    notes += differences_from_ray(part, group, node_type, declared, amounts)
    hardware = pod_hardware(part, each_host, name)
    devices, about_devices = detected_devices(part, each_host, hardware, name)
    node_type = with_hardware(node_type, each_host, hardware, devices, ["memory"])
    notes += [*about_devices, *too_large(part, name)]
    return GroupReading(notes, (node_type, declared))


def _warnings(part: Document, group: GroupSpec, name: str) -> Iterator[Diagnostic]:
    if isinstance(group, WorkerGroup) and group.suspend:
        cause = "the group is suspended, so it has no pods"
        yield Diagnostic.at(part.part("suspend"), DiagnosticCode.SUSPENDED, cause, name)
    if "_" in name:
        cause = "pods are named after their group, and Kubernetes allows no '_' in a pod's name"
        yield Diagnostic.at(part.part("groupName"), DiagnosticCode.POD_MAY_FAIL, cause, name)
    if "ray start" in " ".join([*group.container.command, *group.container.args]):
        cause = "the container runs its own `ray start`, whose flags are not read"
        yield Diagnostic.at(part.part(*RAY_CONTAINER), DiagnosticCode.OWN_COMMAND, cause, name)


def _no_tpu_head(part: Document, name: str) -> Diagnostic:
    cause = (
        f"work that asks for a TPU slice cannot scale this group without {tpu.TOPOLOGY_SELECTOR} "
        f"(such as 2x2x2) and {tpu.ACCELERATOR_SELECTOR} (one of {', '.join(tpu.GENERATIONS)})"
    )
    return Diagnostic.at(
        part.part("template", "spec", "nodeSelector"), DiagnosticCode.NO_TPU_HEAD, cause, name
    )
