# Optional permissions for Heliostat's sidecar. It scales without them, on the Role that KubeRay
# makes for every autoscaling cluster. Apply this file in the Ray cluster's namespace:
#
#   kubectl apply -n NAMESPACE -f deploy/kuberay/optional-role.yaml
#
# Then give the Role to the head pod, in one of two ways.
#
# A RayCluster that is running has a service account with the cluster's name. This restarts nothing:
#
#   kubectl create rolebinding heliostat-CLUSTER -n NAMESPACE --role heliostat --serviceaccount NAMESPACE:CLUSTER
#
# The clusters of a RayJob, RayCronJob or RayService have generated names, and so do their service
# accounts. Name the account below in the head pod's template. KubeRay adds its own Role to it.
#
#   headGroupSpec:
#     template:
#       spec:
#         serviceAccountName: heliostat
apiVersion: v1
kind: ServiceAccount
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
rules:
  # Heliostat reads a node autoscaler's events to learn whether a host is coming for a pod, and
  # writes its own launches, removals and problems as events on the RayCluster.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  # It reads why Kueue has not admitted a scale-up. This rule is harmless without Kueue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
  # When a worker group is removed from a RayCluster, KubeRay leaves its pods running. Heliostat
  # needs `delete` for them only if no single-host group is left. `patch` keeps a cancelled pod from
  # starting Ray, and KubeRay's own Role has it from 1.5 on.
  #
  # Kubernetes cannot limit the rule to one cluster's pods, and every container of the head pod has
  # the same service account. So code that runs on the head can delete any pod in the namespace.
  # Remove the rule if that is too much.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: heliostat
  labels: {app.kubernetes.io/name: heliostat}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: heliostat}
subjects:
  # With no namespace, this is the account in the binding's own.
  - {kind: ServiceAccount, name: heliostat}
