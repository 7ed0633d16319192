# An Argo CD Application that leaves alone what Heliostat writes. Copy `ignoreDifferences` and
# `syncOptions` into the Application that holds your RayCluster or the Helm chart.
#
# A RayJob or a RayService needs none of this. Heliostat writes only to the RayCluster that KubeRay
# makes from it, which is not in Git.
#
# Argo CD cannot merge a list in a custom resource, so a sync with RespectIgnoreDifferences keeps all
# of `workerGroupSpecs` as it is. A sync without it resets `replicas`, which ends no pod, and
# Heliostat corrects the count. `minReplicas` is not hidden, since Heliostat changes it only for
# seconds at a time.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: ray
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform.git
    path: ray
  destination:
    server: https://kubernetes.default.svc
    namespace: ray
  ignoreDifferences:
    - group: ray.io
      kind: RayCluster
      jqPathExpressions:
        - .spec.workerGroupSpecs[]?.replicas
        - .spec.workerGroupSpecs[]?.scaleStrategy
        # Heliostat sets it under `idleTerminationOptions`. Resume such a cluster with kubectl.
        - .spec.idleSuspend
    # Only for the Helm chart, whose Job fills these. The names are for a release named `heliostat`.
    # A hub has the first four.
    - {kind: Secret, name: heliostat-token, jsonPointers: [/data]}
    - {kind: Secret, name: heliostat-read-token, jsonPointers: [/data]}
    - {kind: Secret, name: heliostat-ca, jsonPointers: [/data]}
    - {kind: Secret, name: heliostat-tls, jsonPointers: [/data]}
    - {kind: Secret, name: heliostat-client-tls, jsonPointers: [/data]}
  syncPolicy:
    syncOptions:
      # Without this, every sync would put `replicas` back to the number in Git.
      #
      # Argo CD cannot keep just one field of a list's entries in a custom resource, so it keeps all
      # of `workerGroupSpecs` as it is in the cluster. An edit of a group in Git then shows as
      # OutOfSync, and is not applied. To apply it, sync once with this option off. That resets
      # `replicas`, which ends no pod, and Heliostat corrects the count.
      - RespectIgnoreDifferences=true
