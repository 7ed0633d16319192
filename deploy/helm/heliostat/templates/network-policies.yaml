{{- if .Values.networkPolicy.enabled }}
{{- $peers := include "heliostat.peers" . | fromYaml }}
{{- range $service, $port := include "heliostat.ports" . | fromYaml }}
{{- $callers := $.Values.networkPolicy.clients }}
{{- range $caller, $called := $peers }}
{{- if has $service $called }}
{{- $labels := include "heliostat.selector" (list $ $caller) | fromYaml }}
{{- $callers = append $callers (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- end }}
{{- if eq $service "hub" }}
{{- $callers = concat $callers (include "heliostat.hubCallers" $ | fromYamlArray) }}
{{- end }}
{{- /* A rule with an empty `from` admits everyone, so such a rule is left out. */}}
{{- $rules := list }}
{{- if $callers }}
{{- $rules = append $rules (dict "from" $callers "ports" (list (dict "port" $port))) }}
{{- end }}
{{- if and (eq $service (include "heliostat.metricsService" $)) $.Values.metrics.enabled $.Values.networkPolicy.scrapers }}
{{- $ports := list (dict "port" (include "heliostat.metricsPort" $ | int)) }}
{{- $rules = append $rules (dict "from" $.Values.networkPolicy.scrapers "ports" $ports) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "heliostat.metadata" (list $ $service) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "heliostat.selector" (list $ $service) | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $rules }}
  ingress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
