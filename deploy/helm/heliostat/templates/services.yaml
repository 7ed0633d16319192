{{- range $service, $port := include "heliostat.ports" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata: {{- include "heliostat.metadata" (list $ $service) | nindent 2 }}
spec:
  selector: {{- include "heliostat.selector" (list $ $service) | nindent 4 }}
  ports:
    - {name: grpc, port: {{ $port }}, targetPort: grpc}
    {{- if and (eq $service (include "heliostat.metricsService" $)) $.Values.metrics.enabled }}
    - {name: metrics, port: {{ include "heliostat.metricsPort" $ }}, targetPort: metrics}
    {{- end }}
{{- end }}
