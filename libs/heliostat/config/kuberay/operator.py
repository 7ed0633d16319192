"""The operator's own checks that bear on scaling. One failure stops it for the whole cluster.

They are taken from KubeRay's source. Its checks on other topics, such as fault tolerance and TLS,
are not repeated.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.schema import RAY_CONTAINER, CrdSpec, GroupSpec, WorkerGroup
from heliostat.config.labels import LABEL_RULE, is_label_key, is_label_value
from heliostat.config.parsing.document import Document, shown

STOPS_THE_OPERATOR = "the operator rejects this, and stops reconciling the whole cluster"

_V2_VARIABLE = "RAY_enable_autoscaler_v2"
_RESOURCE_PARAMS = ("num-cpus", "num-gpus", "memory", "resources")
_FIRST_RAY_WITH_PRIORITY = (2, 56)


def variables(env: Document) -> dict[str, Document]:
    """A container's environment: each entry by its name."""
    return {name: each for each in env.entries() if isinstance(name := each.part("name").data, str)}


def fatal_flaws(part: Document, group: GroupSpec) -> Iterator[tuple[Document, str]]:
    """What the operator rejects and also leaves the group with no meaning."""
    if not group.template.spec.containers:
        yield part.part(*RAY_CONTAINER[:-1]), "there must be a container for Ray"
    for key, value in group.labels.items():
        if not is_label_key(key):
            rule = f"{LABEL_RULE}, after an optional lower-case DNS name and '/'"
            yield part.part("labels", key), f"a label's key must be {rule}"
        elif not is_label_value(value):
            yield part.part("labels", key), f"must be {LABEL_RULE}, not {shown(value)}"
    if isinstance(group, WorkerGroup):
        least, most = group.min_replicas, group.max_replicas
        numbers = {"minReplicas": least, "maxReplicas": most}
        for key, number in (numbers | {"idleTimeoutSeconds": group.idle_timeout_seconds}).items():
            if number is not None and number < 0:
                yield part.part(key), f"must be 0 or more, not {number}"
        if least > most >= 0:
            yield part.part("minReplicas"), f"{least} is above maxReplicas, {most}"


@dataclass(frozen=True, slots=True)
class OperatorRules:
    """What the operator rejects although its meaning is clear."""

    spec: Document
    cluster: CrdSpec

    def about_cluster(self) -> Iterator[Diagnostic]:
        options = self.cluster.autoscaler_options
        if (idle_s := options.idle_timeout_seconds or 0) < 0:
            field = self.spec.part("autoscalerOptions", "idleTimeoutSeconds")
            yield _rejection(field, f"must be 0 or more, not {idle_s}")
        if (variable := self._v2_variable()) is None:
            return
        if self.cluster.enable_in_tree_autoscaling:
            if options.version is not None:
                yield _rejection(
                    variable, f"{_V2_VARIABLE} is set beside autoscalerOptions.version"
                )
        elif self._v2_by_variable():
            yield _rejection(variable, f"{_V2_VARIABLE} needs enableInTreeAutoscaling: true")

    def about_group(self, part: Document, group: GroupSpec, name: str) -> Iterator[Diagnostic]:
        params = group.ray_start_params
        if "labels" in params:
            cause = "these labels are not read; move them to the group's `labels`"
            yield _rejection(part.part("rayStartParams", "labels"), cause, name)
        if group.resources and (both := [key for key in _RESOURCE_PARAMS if params.get(key)]):
            cause = f"rayStartParams sets resources too ({', '.join(both)}); keep one of the two"
            yield _rejection(part.part("resources"), cause, name)
        autoscaled = self.cluster.enable_in_tree_autoscaling
        restarts = group.template.spec.restart_policy not in ("", "Never")
        if autoscaled and restarts and self.cluster.autoscaler_options.version == "v2":
            cause = "must be Never or absent with autoscalerOptions.version: v2"
            yield _rejection(part.part("template", "spec", "restartPolicy"), cause, name)
        if not isinstance(group, WorkerGroup):
            return
        if autoscaled and group.suspend:
            cause = "a group cannot be suspended with enableInTreeAutoscaling: true"
            yield _rejection(part.part("suspend"), cause, name)
        for key, need in self._unmet_needs(group):
            rejection = _rejection(part.part(key), f"needs {need}", name)
            # Without autoscaling these are among the settings that turning it on still needs.
            code = rejection.code if autoscaled else DiagnosticCode.NEEDS_V2
            yield Diagnostic.at(part.part(key), code, rejection.message, name)

    def _unmet_needs(self, group: WorkerGroup) -> Iterator[tuple[str, str]]:
        if self.cluster.autoscaler_options.version != "v2" and not self._v2_by_variable():
            if group.idle_timeout_seconds is not None:
                yield "idleTimeoutSeconds", "autoscalerOptions.version: v2"
            if group.priority:
                yield "priority", "autoscalerOptions.version: v2"
        version = re.match(r"\s*v?([0-9]{1,9})\.([0-9]{1,9})", self.cluster.ray_version)
        release = tuple(map(int, version.groups())) if version else ()
        if group.priority and release < _FIRST_RAY_WITH_PRIORITY:
            yield "priority", "a rayVersion of 2.56.0 or later"

    def _v2_variable(self) -> Document | None:
        return variables(self.spec.part("headGroupSpec", *RAY_CONTAINER, "env")).get(_V2_VARIABLE)

    def _v2_by_variable(self) -> bool:
        variable = self._v2_variable()
        return variable is not None and variable.part("value").data in ("1", "true")


def _rejection(part: Document, cause: str, group: str = "") -> Diagnostic:
    return Diagnostic.at(
        part, DiagnosticCode.OPERATOR_REJECTS, f"{cause}; {STOPS_THE_OPERATOR}", group
    )
