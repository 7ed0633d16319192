{{- if .Values.policy }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "heliostat.metadata" (list . "policy") | nindent 2 }}
data:
  policy.yaml: {{ toYaml .Values.policy | quote }}
{{- end }}
