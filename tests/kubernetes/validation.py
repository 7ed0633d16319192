"""The specs that KubeRay's operator refuses to reconcile."""

from collections.abc import Iterator

from tests.kubernetes.manifests import Manifest


def faults(spec: Manifest) -> Iterator[str]:
    in_tree = spec.get("enableInTreeAutoscaling", False)
    head = spec["headGroupSpec"]
    env = {
        e["name"]: e.get("value") for e in head["template"]["spec"]["containers"][0].get("env", [])
    }
    v2_by_env = env.get("RAY_enable_autoscaler_v2") in ("1", "true")
    v2 = v2_by_env or spec.get("autoscalerOptions", {}).get("version") == "v2"
    version = tuple(int(n) for n in spec.get("rayVersion", "").split(".")[:2] if n.isdigit())
    if v2_by_env and not in_tree:
        yield "RAY_enable_autoscaler_v2 needs enableInTreeAutoscaling"
    for group in [head, *spec.get("workerGroupSpecs", [])]:
        name = group.get("groupName", "the head")
        flags = group.get("rayStartParams") or {}
        if "labels" in flags:
            yield f"{name} has labels in rayStartParams"
        if group.get("resources") and flags.keys() & {
            "num-cpus",
            "num-gpus",
            "memory",
            "resources",
        }:
            yield f"{name} has resources both in rayStartParams and in resources"
        if group.get("minReplicas", 0) > group.get("maxReplicas", 0):
            yield f"{name} has minReplicas above maxReplicas"
        if group.get("suspend") and in_tree:
            yield f"{name} cannot be suspended with in-tree autoscaling"
        if "idleTimeoutSeconds" in group and not v2:
            yield f"idleTimeoutSeconds of {name} needs autoscaler v2"
        if group.get("priority") and not (v2 and version >= (2, 56)):
            yield f"priority of {name} needs autoscaler v2 and Ray 2.56"
