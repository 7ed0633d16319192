{{- if not .Values.token.existingSecret }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace (include "heliostat.tokenSecret" .) }}
{{- $token := dig "data" .Values.token.key "" $stored | default (randAlphaNum 48 | b64enc) }}
apiVersion: v1
kind: Secret
metadata: {{- include "heliostat.metadata" (list . "token") | nindent 2 }}
type: Opaque
data:
  {{ quote .Values.token.key }}: {{ quote $token }}
{{- end }}
