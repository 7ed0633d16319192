"""Finds entries of `autoscalerOptions.env` that would not do what their author meant."""

from collections.abc import Iterator

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.manifest import cluster_spec_of
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.config.policy_sources import POLICY_VARIABLE

_PREFIX = "HELIOSTAT_"
# A misspelt `HELIOSTAT_POLICY` is found with the other misplaced policies.
SERVER_VARIABLES = frozenset(
    _PREFIX + name
    for name in (
        *("CLUSTER_SERVICE", "HEALTH_LISTEN", "LISTEN", "MODE", "SIDECAR", "STATE_DIR"),
        *("READ_TOKEN", "READ_TOKEN_FILE", "TOKEN", "TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY"),
    )
)


def sidecar_env_warnings(document: Document) -> Iterator[Diagnostic]:
    options = cluster_spec_of(document).part("autoscalerOptions")
    env, image = options.part("env"), str(options.part("image").data)
    # In a running cluster, `status` says whether anything scales it.
    is_a_file = document.root is not None
    for entry in env.entries():
        name, value = str(entry.part("name").data), entry.part("value").data
        if name not in SERVER_VARIABLES and (hint := _meant(name)):
            yield Diagnostic.at(entry, DiagnosticCode.MISPLACED, f"nothing reads {name}{hint}")
        elif is_a_file and (name, value) == ("HELIOSTAT_MODE", "shadow"):
            cause = (
                "in shadow mode this sidecar changes nothing, and it replaces Ray's autoscaler, so "
                "nothing scales the cluster; run shadow mode in a third container instead"
            )
            yield Diagnostic.at(entry, DiagnosticCode.AUTOSCALING_OFF, cause)
        elif is_a_file and name == POLICY_VARIABLE and "rayproject/" in image:
            cause = (
                f"the sidecar's image is Ray's, which ignores {name}; set "
                f"{options.field('image')} to Heliostat's image"
            )
            yield Diagnostic.at(entry, DiagnosticCode.MISPLACED, cause)


def _meant(name: str) -> str:
    """The shared prefix makes all these names alike, so only a near match counts."""
    return did_you_mean(name, SERVER_VARIABLES, cutoff=0.92)
