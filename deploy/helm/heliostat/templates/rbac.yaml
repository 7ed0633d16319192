{{- if not (include "heliostat.isHub" .) }}
{{- $name := include "heliostat.name" . }}
{{- $cluster := include "heliostat.clusterName" . }}
{{- /* `helm upgrade --reuse-values` from the first release has no such values. */}}
{{- $optional := .Values.rbac | default dict }}
{{- $namespace := include "heliostat.clusterNamespace" . }}
{{- $services := list "autoscaler" "instances" }}
{{- range $service := list "state" "telemetry" }}
{{- if and $.Values.gcs.kubernetesAuth (include "heliostat.callsRay" (list $ $service)) }}
{{- $services = append $services $service }}
{{- end }}
{{- end }}
{{- range $service := $services }}
{{- $it := list $ $service }}
{{- $role := include "heliostat.metadata" $it | fromYaml }}
{{- if and (ne $service "autoscaler") (ne $namespace $.Release.Namespace) }}
{{- /* Releases of one name in two namespaces may each scale a cluster in a third. */}}
{{- $role = merge (dict "name" (printf "%s-%s" $role.name $.Release.Namespace) "namespace" $namespace) $role }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "heliostat.metadata" $it | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $role | nindent 2 }}
rules:
  {{- if eq $service "autoscaler" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}-autoscaler]
    verbs: [get, update]
  # Kubernetes cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  {{- else if eq $service "instances" }}
  - apiGroups: [ray.io]
    resources: [rayclusters]
    resourceNames: [{{ quote $cluster }}]
    verbs: [get{{ if ne $.Values.mode "shadow" }}, patch{{ end }}]
  {{- if eq $.Values.mode "active" }}
  # For `idleTerminationOptions` with `policy: Delete`.
  - apiGroups: [ray.io]
    resources: [rayclusters]
    resourceNames: [{{ quote $cluster }}]
    verbs: [delete]
  {{- end }}
  # As in KubeRay's default Role. A patch keeps a cancelled pod from starting Ray.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if ne $.Values.mode "shadow" }}, get, patch{{ end }}]
  {{- if ne $.Values.mode "shadow" }}
  # For the annotation `ray.io/ippr`.
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  {{- end }}
  {{- if dig "eventsAndQueues" true $optional }}
  # To see that a machine is being added for a pod, and to write events on the RayCluster.
  - apiGroups: [""]
    resources: [events]
    verbs: [list{{ if ne $.Values.mode "shadow" }}, create{{ end }}]
  # To see why Kueue has not admitted a scale-up.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list]
  {{- end }}
  {{- if and (dig "deletePods" true $optional) (ne $.Values.mode "shadow") }}
  # To delete the idle pods of a worker group that was removed, which KubeRay leaves running.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  {{- end }}
  {{- else }}
  - apiGroups: [ray.io]
    resources: [rayclusters]
    resourceNames: [{{ quote $cluster }}]
    verbs: ["ray:write"]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $role | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $service }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- if and (include "heliostat.hasHubAccount" (list . "telemetry")) (not (has "telemetry" $services)) }}
---
# It has no permissions. A hub knows it by its token.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "heliostat.metadata" (list . "telemetry") | nindent 2 }}
{{- end }}
{{- $reader := include "heliostat.metadata" (list . "autoscaler") | fromYaml }}
{{- $reader = merge (dict "name" (printf "%s-check-%s" $name .Release.Namespace) "namespace" $namespace) $reader }}
---
# For `heliostat check` in the autoscaler's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $reader | nindent 2 }}
rules:
  - apiGroups: [ray.io]
    resources: [rayclusters]
    resourceNames: [{{ quote $cluster }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $reader | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $reader.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-autoscaler, namespace: {{ quote .Release.Namespace }}}
{{- end }}
