{{- if include "heliostat.isHub" . }}
{{- $account := include "heliostat.metadata" (list . "hub") | fromYaml }}
{{- $role := dict "name" (printf "%s-%s" $account.name .Release.Namespace) "labels" $account.labels }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $account | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $role | nindent 2 }}
rules:
  # To learn which namespace a sender's token is from.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $role | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account.name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
