{{- $parts := include "heliostat.ownSecrets" . | fromYamlArray }}
{{- if $parts }}
{{- $name := include "heliostat.name" . }}
{{- $metadata := include "heliostat.metadata" (list . "secrets") | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      {{- range $parts }}
      - {{ $name }}-{{ . }}
      {{- end }}
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ quote .Release.Namespace }}}
---
{{- /*
It is no hook, so it runs under any tool. A Job cannot be edited, so a change renames it. So does
each Helm revision, since a forced upgrade empties the Secrets. `helm template` is always revision 1.
*/}}
{{- $spec := include "heliostat.secretsJob" . }}
{{- $jobName := printf "%s-secrets-%s" (trunc 46 $name) (print $spec .Release.Revision | sha256sum | trunc 8) }}
apiVersion: batch/v1
kind: Job
metadata: {{- merge (dict "name" $jobName) $metadata | toYaml | nindent 2 }}
spec: {{- $spec | nindent 2 }}
---
# Renews the certificates, and refills a Secret that was emptied.
apiVersion: batch/v1
kind: CronJob
metadata: {{- merge (dict "name" (include "heliostat.cronJob" .)) $metadata | toYaml | nindent 2 }}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec: {{- $spec | nindent 6 }}
{{- end }}
