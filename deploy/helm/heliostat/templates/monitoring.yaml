{{- $monitor := .Values.metrics.podMonitor | default dict }}
{{- $rule := .Values.metrics.prometheusRule | default dict }}
{{- $it := list . (include "heliostat.metricsService" .) }}
{{- if and (or $monitor.enabled $rule.enabled) (not .Values.metrics.enabled) }}
{{- fail "metrics.podMonitor and metrics.prometheusRule need metrics.enabled" }}
{{- end }}
{{- if $monitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.scrapers) }}
{{- fail "metrics.podMonitor needs your Prometheus in networkPolicy.scrapers, or no scrape gets in" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- merge (include "heliostat.metadata" $it | fromYaml) (pick $monitor "labels") | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "heliostat.selector" $it | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- if include "heliostat.guardsMetrics" . }}
      authorization:
        credentials:
          name: {{ include "heliostat.readTokenSecret" . | quote }}
          key: {{ include "heliostat.readTokenKey" . | quote }}
      {{- end }}
{{- end }}
{{- if $rule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- merge (include "heliostat.metadata" $it | fromYaml) (pick $rule "labels") | toYaml | nindent 2 }}
{{- $file := include "heliostat.isHub" . | empty | ternary "files/alerts.yaml" "files/hub-alerts.yaml" }}
spec: {{- .Files.Get $file | fromYaml | toYaml | nindent 2 }}
{{- end }}
