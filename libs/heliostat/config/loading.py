"""A config from a file, which its content shows to be a launcher file or a manifest."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from heliostat.config.document import Document, read_text
from heliostat.config.kuberay.cluster import cluster_config, embedded_policy, policy_annotation
from heliostat.config.kuberay.manifest import choose_cluster, kubernetes_objects, repeated_keys
from heliostat.config.launcher import launcher_config
from heliostat.config.policy import with_policy
from heliostat.config.result import Code, Config, Diagnostic

LauncherReader = Callable[[Document], Config]
"""Only the instances service has one that knows the defaults of Ray's plugins."""


def load_config(
    path: Path,
    policy_path: Path | None = None,
    name: str | None = None,
    read_launcher: LauncherReader = launcher_config,
) -> Config:
    return parse_config(read_text(path), str(path), load_policy(policy_path), name, read_launcher)


def load_policy(path: Path | None) -> Document | None:
    return Document.parse(read_text(path), str(path)) if path else None


def parse_config(
    text: str,
    source: str,
    policy: Document | None = None,
    name: str | None = None,
    read_launcher: LauncherReader = launcher_config,
) -> Config:
    """`policy` takes the place of the file's own. `name` chooses among several clusters."""
    if objects := kubernetes_objects(text, source):
        chosen = choose_cluster(objects, name)
        return cluster_config_with_policy(chosen, policy).noting(repeated_keys(chosen))
    document = Document.parse(text, source)
    config = read_launcher(document)
    if name not in (None, config.spec.name):
        raise document.error(f"the cluster is named {config.spec.name!r}, not {name!r}")
    own = document.part("provider", "heliostat")
    return _apply(config, policy or own, own if policy else None)


def cluster_config_with_policy(document: Document, policy: Document | None = None) -> Config:
    """One Kubernetes object, under `policy` or else under that of its annotation."""
    config = cluster_config(document)
    if policy is not None:
        return _apply(config, policy, policy_annotation(document))
    own = embedded_policy(document)
    return config if own is None else _apply(config, own, None)


def _apply(config: Config, policy: Document, displaced: Document | None) -> Config:
    if displaced is not None and displaced.data:
        message = f"{displaced.place()} is not used, since {policy.source} is given"
        notice = Diagnostic(Code.POLICY, message, line=displaced.line(), field=displaced.field())
        config = config.noting([notice])
    spec, warnings = with_policy(config.spec, policy)
    if policy.data is None and displaced is not None:
        # A failed export leaves such a file, which would lift every budget in silence.
        warnings.append(f"{policy.source} is empty, so the default policy applies")
    return replace(config, spec=spec).noting(Diagnostic(Code.POLICY, each) for each in warnings)
