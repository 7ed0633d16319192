"""How a command with no flags finds the running Heliostat and its RayCluster.

In the sidecar, KubeRay's own variables name the cluster, and all four services share one port. In
the Helm chart's pods, the chart sets a variable for each thing that the pod is allowed to reach.
"""

import os
import shlex
import sys

from heliostat.errors import InvalidInputError, UnavailableError
from heliostat.rpc.address import DEFAULT_ADDRESS, LOOPBACK_FOR, Address, address_of

_ADDRESS_VARIABLES = {
    "the autoscaler service": "HELIOSTAT_AUTOSCALER_ADDRESS",
    "the state service": "HELIOSTAT_STATE_ADDRESS",
    "the telemetry service": "HELIOSTAT_TELEMETRY_ADDRESS",
}
# KubeRay sets the first in every Ray pod, and the chart or the user sets the others.
_CLUSTER_VARIABLES = (
    *("RAY_CLUSTER_NAME", "HELIOSTAT_RAYCLUSTER", "HELIOSTAT_SIDECAR"),
    *("HELIOSTAT_AUTOSCALER_DEPLOYMENT", *_ADDRESS_VARIABLES.values()),
)


def service_address(given: str | None, service: str) -> Address:
    if given is not None:
        return address_of(given, "--address")
    if text := os.environ.get(variable := _ADDRESS_VARIABLES[service]):
        return address_of(text, variable)
    _refuse_in_other_pod(f"the chart's NetworkPolicy keeps this pod from {service}")
    listen = address_of(os.environ.get("HELIOSTAT_LISTEN") or DEFAULT_ADDRESS, "HELIOSTAT_LISTEN")
    return listen._replace(host=LOOPBACK_FOR.get(listen.host, listen.host))


def is_in_a_clusters_pod() -> bool:
    return any(map(os.environ.get, _CLUSTER_VARIABLES))


def own_raycluster() -> tuple[str, str] | None:
    """The namespace and name of the RayCluster that this pod scales, if this is such a pod."""
    refuse_in_idle_sidecar()
    if text := os.environ.get("HELIOSTAT_RAYCLUSTER"):
        namespace, _, name = text.partition("/")
        if not (namespace and name):
            raise InvalidInputError(f"HELIOSTAT_RAYCLUSTER must be NAMESPACE/NAME, not {text!r}")
        return namespace, name
    _refuse_in_other_pod("this pod has no permission to read the RayCluster")
    namespace, name = (os.environ.get(f"RAY_CLUSTER_{x}", "") for x in ("NAMESPACE", "NAME"))
    return (namespace, name) if namespace and name else None


def refuse_in_idle_sidecar() -> None:
    """Call it before any large import, since an idle sidecar is given very little memory."""
    if os.environ.get("HELIOSTAT_SIDECAR") == "idle":
        raise UnavailableError(
            "this sidecar is idle, because the Helm chart scales the cluster; run "
            f"kubectl exec deploy/RELEASE-autoscaler -- {_this_command()}"
        )


def _refuse_in_other_pod(cause: str) -> None:
    """The chart sets this variable in its other pods. In the autoscaler's, every command works."""
    if workload := os.environ.get("HELIOSTAT_AUTOSCALER_DEPLOYMENT"):
        namespace, _, name = workload.partition("/")
        raise UnavailableError(
            f"{cause}; run kubectl exec -n {namespace} deploy/{name} -- {_this_command()}"
        )


def _this_command() -> str:
    return shlex.join(["heliostat", *sys.argv[1:]])
