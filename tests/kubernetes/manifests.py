"""Small RayClusters. Further keyword arguments are fields, spelled as in the CRD."""

from typing import Any

IMAGE = "rayproject/ray:2.60.0"

Manifest = dict[str, Any]


def template(limits: Manifest, **pod_spec: object) -> Manifest:
    container = {"name": "ray", "image": IMAGE, "resources": {"limits": limits}}
    return {"spec": {"containers": [container], **pod_spec}}


def group(name: str, cpu: int = 1, limits: Manifest | None = None, **fields: object) -> Manifest:
    return {
        "groupName": name,
        "replicas": 0,
        "minReplicas": 0,
        "maxReplicas": 10,
        "rayStartParams": {},
        "template": template({"cpu": str(cpu), "memory": "1Gi", **(limits or {})}),
        **fields,
    }


def ray_cluster(
    name: str,
    *groups: Manifest,
    gcs_port: int = 6379,
    idle_timeout_s: int = 60,
    annotations: dict[str, str] | None = None,
    **fields: object,
) -> Manifest:
    """With in-tree autoscaling, and a head that takes no tasks."""
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {
            "rayVersion": IMAGE.partition(":")[2],
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": idle_timeout_s},
            "headGroupSpec": {
                "rayStartParams": {"num-cpus": "0", "port": str(gcs_port)},
                "template": template({"cpu": "1", "memory": "2Gi"}),
            },
            "workerGroupSpecs": list(groups),
            **fields,
        },
    }
