"""The policies in a manifest, and whether the operator passes them on to the RayCluster.

A variable is part of the cluster's spec, so it reaches every kind. An annotation is copied from a
RayJob when its cluster is made, and never from a RayCronJob. From a RayService it is copied only
when a cluster is made, a group is appended or the operator is upgraded, and the last two undo an
edit of the RayCluster's own annotation.
"""

import re
from collections.abc import Iterator

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.manifest import cluster_spec_of, kind_of
from heliostat.config.kuberay.owner import ORIGIN_KIND_LABEL
from heliostat.config.parsing.document import Document
from heliostat.config.policy_sources import (
    POLICY_ANNOTATION,
    POLICY_VARIABLE,
    PolicyText,
    from_own_environment,
)

# The kubelet replaces `$(NAME)` in a value with another variable's.
_REFERENCE = re.compile(r"\$\([A-Za-z_][\w.-]*\)")


def policy_annotation(document: Document) -> Document:
    return document.part("metadata", "annotations", POLICY_ANNOTATION)


def policy_variables(document: Document) -> list[Document]:
    """The entries of `autoscalerOptions.env` that set the policy. The last one counts."""
    entries = _options(document).part("env").entries()
    return [each for each in entries if each.part("name").data == POLICY_VARIABLE]


def place_that_works(document: Document) -> str:
    """The advice for a policy that would not reach the cluster."""
    variable = f"the variable {POLICY_VARIABLE} in {_options(document).field('env')}"
    if _origin(document) in ("RayCronJob", "RayService"):
        return variable
    return f"the annotation {POLICY_ANNOTATION!r} in metadata.annotations, or {variable}"


def manifest_policies(
    document: Document, own_variable: str | None
) -> tuple[list[PolicyText], list[Diagnostic]]:
    """The policies that reach the cluster, the one that counts first, and what to say of them.

    A value that the manifest spells out comes before `own_variable`, the value in this process.
    A sidecar's environment is fixed when its pod starts, so only then can a policy be edited
    without a new head pod.
    """
    entries = policy_variables(document)[::-1]
    notes = []
    is_unseen = False
    if entries and not _is_indirect(entries[0]):
        values = (each.part("value") for each in entries if not _is_indirect(each))
        is_empty = entries[0].part("value").data in (None, "")
        found = [] if is_empty else [PolicyText(each) for each in values]
    else:
        found = from_own_environment(own_variable)
        is_unseen = not found
    # A file is read for the sidecar that it will start, and that sidecar will have the value.
    is_live = document.root is None
    if is_unseen and entries:
        notes.append(_unseen(entries[0], is_live))
    elif is_unseen and not is_live and (env_from := _options(document).part("envFrom")).data:
        cause = f"if one of these sets {POLICY_VARIABLE}, the sidecar uses that policy instead"
        notes.append(Diagnostic.at(env_from, DiagnosticCode.POLICY_UNSEEN, cause))
    annotation = policy_annotation(document)
    if annotation.data is None:
        return found, notes
    if kind_of(document) == "RayCronJob":
        cause = (
            "this policy is lost, because the operator does not copy a RayCronJob's annotations "
            f"to its clusters; use {place_that_works(document)}"
        )
        return found, [*notes, Diagnostic.at(annotation, DiagnosticCode.MISPLACED, cause)]
    if is_unseen and entries and not is_live:
        cause = f"this policy is not used, since {POLICY_VARIABLE} is given"
        return found, [*notes, Diagnostic.at(annotation, DiagnosticCode.POLICY, cause)]
    if not found:
        notes += _about_a_rayservice(document)
    return [*found, PolicyText(annotation)], notes


def _about_a_rayservice(document: Document) -> Iterator[Diagnostic]:
    if _origin(document) == "RayService":
        where = "the RayService's spec.rayClusterConfig.autoscalerOptions.env"
        cause = (
            "the operator copies a RayService's annotations only when it makes a cluster, adds a "
            "group or is upgraded, so a later edit of this policy on the RayService is lost until "
            f"then; use {POLICY_VARIABLE} in {where}"
        )
        yield Diagnostic.at(policy_annotation(document), DiagnosticCode.POLICY, cause)


def _unseen(entry: Document, is_live: bool) -> Diagnostic:
    how = "valueFrom" if entry.part("valueFrom").data else "a $(NAME) reference"
    if is_live:
        cause = (
            f"this policy is not used: {POLICY_VARIABLE} comes from {how}, and this process does "
            "not have it. Only the sidecar of a head pod that started after it was added does"
        )
    else:
        cause = (
            f"{POLICY_VARIABLE} comes from {how}, so its value cannot be seen here, and this "
            "result is without it. To include it, put the policy in a file and give --policy"
        )
    return Diagnostic.at(entry, DiagnosticCode.POLICY, cause)


def _is_indirect(entry: Document) -> bool:
    value = entry.part("value").data
    return bool(entry.part("valueFrom").data or _REFERENCE.search(str(value)))


def _options(document: Document) -> Document:
    return cluster_spec_of(document).part("autoscalerOptions")


def _origin(document: Document) -> object:
    """The kind that the user wrote, also for a RayCluster that the operator has made from it."""
    label = document.part("metadata", "labels", ORIGIN_KIND_LABEL)
    return label.data or kind_of(document)
