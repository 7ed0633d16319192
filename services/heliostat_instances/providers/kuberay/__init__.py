"""The `kuberay` provider: worker groups of a RayCluster, scaled through KubeRay's operator.

It needs no more than the Role that the operator gives its autoscaler sidecar, so it polls the
RayCluster, watches pods, and deletes a pod only by naming it in `workersToDelete`.
"""
