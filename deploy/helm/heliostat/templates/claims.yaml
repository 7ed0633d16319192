{{- range $service, $_ := include "heliostat.ports" . | fromYaml }}
{{- with (get $.Values $service).persistence }}
{{- if and .enabled (not .existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "heliostat.metadata" (list $ $service) | nindent 2 }}
  {{- if eq $service "hub" }}
  # It holds the only record of the clusters that have ended.
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
{{- end }}
