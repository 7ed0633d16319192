"""A config from a file, which its content shows to be a launcher file or a manifest."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from heliostat.config.diagnostics import Config, Diagnostic, DiagnosticCode
from heliostat.config.kuberay.cluster import cluster_config
from heliostat.config.kuberay.kueue import kueue_diagnostics
from heliostat.config.kuberay.manifest import choose_cluster, kubernetes_objects, repeated_keys
from heliostat.config.kuberay.policy import manifest_policies
from heliostat.config.kuberay.sidecar_env import sidecar_env_warnings
from heliostat.config.launcher import hidden_maximum, launcher_config
from heliostat.config.misplaced_settings import misplaced_in_launcher_file, misplaced_in_manifest
from heliostat.config.parsing.document import Document, read_text
from heliostat.config.policy import with_policy
from heliostat.config.policy_sources import (
    POLICY_VARIABLE,
    from_own_environment,
    not_used,
    overridden,
)

LauncherReader = Callable[[Document], Config]
"""Only the instances service has one that knows the defaults of Ray's plugins."""


def load_config(
    path: Path,
    policy_path: Path | None = None,
    name: str | None = None,
    read_launcher: LauncherReader = launcher_config,
) -> Config:
    text, policy = read_text(path), load_policy(policy_path)
    return parse_config(text, str(path), policy, name, read_launcher, policy_variable())


def load_policy(path: Path | None) -> Document | None:
    return Document.parse(read_text(path), str(path)) if path else None


def policy_variable() -> str | None:
    return os.environ.get(POLICY_VARIABLE)


def parse_config(
    text: str,
    source: str,
    policy: Document | None = None,
    name: str | None = None,
    read_launcher: LauncherReader = launcher_config,
    variable: str | None = None,
) -> Config:
    """`policy`, or else `variable`, takes the place of the file's own policy.

    `name` chooses among several clusters.
    """
    if objects := kubernetes_objects(text, source):
        chosen = choose_cluster(objects, name)
        return cluster_config_with_policy(chosen, policy, variable).noting(repeated_keys(chosen))
    document = Document.parse(text, source)
    config = read_launcher(document)
    if name not in (None, config.spec.name):
        raise document.error(f"the cluster is named {config.spec.name!r}, not {name!r}")
    config = config.noting(hidden_maximum(document, config.spec))
    config = config.noting(misplaced_in_launcher_file(document))
    own, others = document.part("provider", "heliostat"), from_own_environment(variable)
    if policy is None and others:
        policy = others.pop().parse()
    if policy is None:
        return _apply(config, own)
    config = config.noting(overridden(others, policy))
    if own.data and own.data != policy.data:
        config = config.noting([not_used(own, policy)])
    return _apply(config, policy).noting(_if_empty(policy))


def cluster_config_with_policy(
    document: Document, policy: Document | None = None, variable: str | None = None
) -> Config:
    """One Kubernetes object, under `policy` or else under the first of its own."""
    config = cluster_config(document).noting(misplaced_in_manifest(document))
    config = config.noting([*sidecar_env_warnings(document), *kueue_diagnostics(document)])
    own, notes = manifest_policies(document, variable)
    if policy is None:
        config = config.noting(notes)
        if not own:
            return _with_team(config, document)
        policy = own.pop(0).parse()
    else:
        config = config.noting(
            [*_if_empty(policy), *(n for n in notes if n.code is DiagnosticCode.MISPLACED)]
        )
    return _with_team(_apply(config.noting(overridden(own, policy)), policy), document)


def _with_team(config: Config, document: Document) -> Config:
    """The operator copies the labels of a RayJob or a RayService to its clusters."""
    label = document.part("metadata", "labels", config.spec.policy.team_key).data
    team = label if isinstance(label, str) else ""
    return replace(config, spec=replace(config.spec, team_label=team))


def _apply(config: Config, policy: Document) -> Config:
    spec, warnings = with_policy(config.spec, policy)
    return replace(config, spec=spec).noting(
        Diagnostic(DiagnosticCode.POLICY, each) for each in warnings
    )


def _if_empty(policy: Document) -> list[Diagnostic]:
    """A failed export leaves such a file, which would lift every budget in silence."""
    message = f"{policy.source} is empty, so the default policy applies"
    return [Diagnostic(DiagnosticCode.POLICY, message)] if policy.data is None else []
