{{- if include "heliostat.isHub" . }}
{{- if or .Values.rayCluster.name (.Values.reportTo).address }}
{{- fail "a release is either a hub or one cluster's services: with hub.enabled, leave out rayCluster and reportTo" }}
{{- end }}
{{- if .Values.policy }}
{{- fail "a hub's default policy goes in hub.policy, not in policy" }}
{{- end }}
# Both files are always there, so that a first default or budget needs no restart either.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "heliostat.metadata" (list . "hub") | nindent 2 }}
data:
  policy.yaml: {{ .Values.hub.policy | default dict | toYaml | quote }}
  budgets.yaml: {{ .Values.hub.budgets | default dict | toYaml | quote }}
{{- end }}
