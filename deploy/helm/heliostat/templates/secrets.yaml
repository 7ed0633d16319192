{{- /* They are empty, so that every render is the same. The Job in secrets-job.yaml fills them. */}}
{{- range $part := include "heliostat.ownSecrets" . | fromYamlArray }}
{{- $metadata := include "heliostat.metadata" (list $ $part) | fromYaml }}
{{- $kept := "" }}
{{- if eq $part "token" }}
{{- /* An earlier chart rendered the token, and Helm would remove it if it were no longer rendered. */}}
{{- $stored := lookup "v1" "Secret" $.Release.Namespace $metadata.name }}
{{- if not (dig "metadata" "annotations" "heliostat/filled-by" "" $stored) }}
{{- $kept = dig "data" $.Values.token.key "" $stored }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- toYaml $metadata | nindent 2 }}
  {{- if not $kept }}
  annotations:
    heliostat/filled-by: heliostat fill-secrets
    {{- if and (eq $part "ca") (include "heliostat.isHub" $) }}
    # A running head pod trusts only the CA that it started with.
    helm.sh/resource-policy: keep
    {{- end }}
  {{- end }}
type: Opaque
{{- with $kept }}
data:
  {{ quote $.Values.token.key }}: {{ quote . }}
{{- end }}
{{- end }}
