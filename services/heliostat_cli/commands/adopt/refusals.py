"""Why a swap would end work or would not last, and what to do instead. It does no I/O."""

import re
from collections import Counter
from collections.abc import Iterator

from heliostat.config.diagnostics import Config, DiagnosticCode, Severity
from heliostat.config.kuberay.cluster import LEAST_SIDECAR_MIB
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.kuberay.schema import MAX_INT32
from heliostat.config.loading import cluster_config_with_policy
from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat.model.reason import counted
from heliostat_cli.commands.adopt.cluster import SIDECAR, Cluster, HeadPod, Manifest

FIELD = "spec.autoscalerOptions.image"
NEW_HEAD = "delete the head pod when its work may end"

_KUBERAY = "ray.io/kuberay-operator"
_BY_HAND = f"Change {FIELD} yourself, and {NEW_HEAD}"
_OWNERS = {
    "RayService": (
        "which overwrites a change to the RayCluster, and answers a change to itself by rolling "
        "out a new cluster. Change spec.rayClusterConfig.autoscalerOptions.image in the RayService "
        "when you want that roll-out"
    ),
    "RayJob": (
        "which makes a new cluster from its own spec for each retry and each run. Change "
        "spec.rayClusterSpec.autoscalerOptions.image in the job's manifest, for its next run"
    ),
}
# Both images answer to KubeRay's own command. Another may name programs that only one of them has.
_STOCK_COMMAND = re.compile(
    r"((/bin/)?bash -l?c (-- )?)?(ulimit( [\w-]+)+ ?; ?)?(exec )?"
    r"(ray kuberay-autoscaler( --(cluster-name|cluster-namespace|gcs-address)[ =][^\s;&|]+)+"
    r"|\$KUBERAY_GEN_AUTOSCALER_START_CMD)"
)
_KEEPS_FROM_SCALING = {"HELIOSTAT_SIDECAR": "idle", "HELIOSTAT_MODE": "shadow"}
_GITOPS_PREFIXES = {
    "argocd.argoproj.io/": "Argo CD",
    "argocd-controller": "Argo CD",
    "kustomize.toolkit.fluxcd.io/": "Flux",
    "helm.toolkit.fluxcd.io/": "Flux",
    "meta.helm.sh/": "Helm",
}


def against_any_swap(cluster: Cluster) -> Iterator[str]:
    """If it yields nothing, the cluster has one head pod, and that has a sidecar."""
    yield from _managed_by_others(cluster.resource)
    spec, heads = cluster.resource["spec"], cluster.heads
    if "deletionTimestamp" in cluster.resource["metadata"]:
        yield "the RayCluster is being deleted"
    elif not spec.get("enableInTreeAutoscaling"):
        yield (
            "autoscaling is off, and a running pod cannot be given an autoscaler container. Set "
            f"spec.enableInTreeAutoscaling: true and {FIELD}, and {NEW_HEAD}"
        )
    elif spec.get("suspend") or not heads:
        state = "is suspended" if spec.get("suspend") else "has no head pod"
        yield f"the cluster {state}. Change {FIELD} yourself, and its next head pod has that image"
    elif len(heads) > 1:
        yield (
            f"the cluster has {len(heads)} head pods ({', '.join(each.name for each in heads)}), "
            "and KubeRay does not scale such a cluster. Delete those that are not in use"
        )
    elif not heads[0].sidecar:
        yield (
            f"head pod {heads[0].name} was made before autoscaling was turned on, and has no "
            f"autoscaler container. {_BY_HAND}"
        )
    else:
        yield from _against_head_pod(heads[0], spec.get("autoscalerOptions", {}))


def against_changing_the_spec(cluster: Cluster) -> Iterator[str]:
    if cluster.resource["spec"].get("upgradeStrategy", {}).get("type") == "Recreate":
        yield (
            "spec.upgradeStrategy.type is Recreate, so KubeRay would delete every pod when the "
            "image changes. Set the type to None first, which restarts nothing. Set it back only "
            "when the cluster's work may end, because KubeRay then deletes the pods"
        )


def against_heliostat(cluster: Cluster) -> Iterator[str]:
    head = cluster.heads[0]
    try:
        config = _config(cluster)
    except InvalidInputError as error:
        yield str(error)
    else:
        yield from (each.sentence for each in config.diagnostics if each.severity is Severity.ERROR)
    if "RAY_CLOUD_INSTANCE_ID" not in _variables(head.ray):
        yield (
            "the head pod lacks RAY_CLOUD_INSTANCE_ID, without which Heliostat cannot tell which "
            "pod a node is. Upgrade to KubeRay 1.1 or later, and make the cluster again"
        )
    for name, value in _KEEPS_FROM_SCALING.items():
        if value in (_variables(each).get(name) for each in (head.sidecar, _options(cluster))):
            yield (
                f"the autoscaler container has {name}={value}, so Heliostat would not scale from "
                "there. Remove it from spec.autoscalerOptions.env. If the running head pod has it "
                f"too, {NEW_HEAD}"
            )


def against_ray(cluster: Cluster) -> Iterator[str]:
    """Ray's autoscaler ends busy nodes in cases where Heliostat waits until they are idle."""
    try:
        diagnostics = _config(cluster).diagnostics
    except InvalidInputError:
        # A policy that Heliostat cannot read is no reason to stay with Heliostat.
        diagnostics = ()
    yield from (each.sentence for each in diagnostics if each.code is DiagnosticCode.RAY_FAILS)
    most = {
        each["groupName"]: each.get("maxReplicas", MAX_INT32) * each.get("numOfHosts", 1)
        for each in cluster.groups
    }
    leaving = cluster.workers_to_delete
    staying = (each["metadata"] for each in cluster.workers)
    counts = Counter(x["labels"].get("ray.io/group") for x in staying if x["name"] not in leaving)
    for group, count in counts.items():
        if group not in most:
            yield (
                f"group {group} has {counted(count, 'pod')} but is no longer in the RayCluster. "
                "Ray's autoscaler would end any work there. Put the group back, or delete its pods"
            )
        elif count > most[group]:
            yield (
                f"group {group} has {counted(count, 'pod')} and a maximum of {most[group]}, and "
                "Ray's autoscaler would remove the rest even if they are busy. Raise its "
                "maxReplicas, or wait until Heliostat has removed them"
            )


def heliostat_warnings(cluster: Cluster) -> Iterator[str]:
    """For a cluster with nothing `against_heliostat`."""
    yield from _config(cluster).warnings
    running = _variables(cluster.heads[0].sidecar)
    for name, value in _variables(_options(cluster)).items():
        if name.startswith("HELIOSTAT_") and (name not in running or running[name] != value):
            yield (
                f"{name} in spec.autoscalerOptions.env applies only from the next head pod, since "
                "a running pod's variables cannot change"
                + ". The annotation heliostat/policy applies at once"
                * name.endswith("_POLICY")
            )


def deployment_tool(resource: Manifest) -> str | None:
    """The one that would put the RayCluster back as its own source has it."""
    metadata = resource["metadata"]
    managers = (each.get("manager", "") for each in metadata.get("managedFields", ()))
    marks = [*metadata.get("labels", ()), *metadata.get("annotations", ()), *managers]
    tools = _GITOPS_PREFIXES.items()
    return next((tool for prefix, tool in tools if any(x.startswith(prefix) for x in marks)), None)


def _managed_by_others(resource: Manifest) -> Iterator[str]:
    for owner in resource["metadata"].get("ownerReferences", ()):
        if owner.get("controller"):
            advice = _OWNERS.get(owner["kind"], "which may undo the change. Change the image there")
            yield f"the cluster belongs to {owner['kind']} {owner['name']}, {advice}"
    if (manager := resource["spec"].get("managedBy", _KUBERAY)) != _KUBERAY:
        yield (
            f"the cluster is managed by {manager}, which runs its pods elsewhere. Change {FIELD} "
            "in its manifest, for the next time that it is made"
        )
    if "kueue.x-k8s.io/multikueue-origin" in resource["metadata"].get("labels", {}):
        yield (
            "the cluster is MultiKueue's copy of one in another Kubernetes cluster. Change "
            f"{FIELD} in the manifest of the original, for the next time that it is made"
        )


def _against_head_pod(head: HeadPod, options: Manifest) -> Iterator[str]:
    if not head.runs(head.ray["name"]):
        yield f"Ray is not running in head pod {head.name}. Try again when it is"
    elif head.final_exit:
        yield (
            f"the autoscaler container of {head.name} has ended ({head.final_exit}), and under "
            f"restartPolicy: {head.spec['restartPolicy']} no new image starts it again. {_BY_HAND}"
        )
    if head.manifest["metadata"]["labels"].get("kueue.x-k8s.io/managed") == "true":
        yield (
            f"Kueue admitted head pod {head.name} by itself, and deletes such a pod when it no "
            f"longer matches its Workload. {_BY_HAND}"
        )
    for container in (head.sidecar, {**head.sidecar, **options}):
        words = " ".join([*container.get("command", ()), *container.get("args", ())]).split()
        if not _STOCK_COMMAND.fullmatch(command := " ".join(words)):
            yield (
                f"the {SIDECAR} container has a command of your own ({command}), which another "
                f"image may not be able to run. Remove command and args from "
                f"spec.autoscalerOptions. If the running head pod has them too, {NEW_HEAD}"
            )
            break
    memory = head.sidecar.get("resources", {}).get("limits", {}).get("memory")
    if 0 < (parse_quantity(str(memory)) or 0) < LEAST_SIDECAR_MIB * 2**20:
        yield (
            f"the autoscaler container's memory limit is {memory}, and an autoscaler needs "
            f"{LEAST_SIDECAR_MIB}Mi. Raise it in spec.autoscalerOptions.resources, and {NEW_HEAD}"
        )


def _config(cluster: Cluster) -> Config:
    metadata = cluster.resource["metadata"]
    source = f"RayCluster {metadata['namespace']}/{metadata['name']}"
    return cluster_config_with_policy(Document(source, dict(cluster.resource), None))


def _options(cluster: Cluster) -> Manifest:
    options: Manifest = cluster.resource["spec"].get("autoscalerOptions", {})
    return options


def _variables(container: Manifest) -> dict[str, str | None]:
    return {each["name"]: each.get("value") for each in container.get("env", ())}
