{{/* Each takes a list: the root context, and a service's name. */}}

{{- define "heliostat.args" -}}
{{- $root := first . }}{{ $service := last . }}{{ $values := $root.Values }}
{{- $name := include "heliostat.name" $root }}
{{- $ports := include "heliostat.ports" $root | fromYaml }}
{{- $cluster := include "heliostat.clusterName" $root }}
{{- $namespace := include "heliostat.clusterNamespace" $root -}}
- serve
- {{ $service }}
- --listen=0.0.0.0:{{ get $ports $service }}
- --logging-level={{ $values.logLevel }}
{{- range get (include "heliostat.peers" $root | fromYaml) $service }}
- --{{ . }}-address={{ $name }}-{{ . }}:{{ get $ports . }}
{{- end }}
{{- if eq $service "state" }}
{{- $head := printf "%s-head-svc.%s.svc.cluster.local:6379" $cluster $namespace }}
- {{ printf "--gcs-address=%s" ($values.gcs.address | default $head) | quote }}
{{- else if eq $service "autoscaler" }}
- --lease={{ $root.Release.Namespace }}/{{ $name }}-autoscaler
{{- if $values.metrics.enabled }}
- --monitor-ip=$(POD_IP)
{{- end }}
{{- else }}
- --state-dir=/var/lib/heliostat
{{- end }}
{{- if eq $service "instances" }}
- --raycluster={{ $namespace }}/{{ $cluster }}
{{- if $values.policy }}
- --policy=/etc/heliostat/policy/policy.yaml
{{- end }}
{{- end }}
{{- if eq $service "telemetry" }}
{{- with $values.llm.dashboardAddress }}
- {{ printf "--dashboard-address=%s" . | quote }}
{{- end }}
{{- if $values.llm.writeUsageTags }}
- --write-usage-tags
{{- end }}
{{- end }}
{{- range (get $values $service).args }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{- define "heliostat.env" -}}
{{- $values := (first .).Values }}{{ $service := last . -}}
- {name: HELIOSTAT_TOKEN_FILE, value: /etc/heliostat/token/token}
{{- if has $service (list "state" "instances") }}
- {name: HELIOSTAT_MODE, value: {{ $values.mode }}}
{{- end }}
{{- if and (eq $service "autoscaler") $values.metrics.enabled }}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
- {name: AUTOSCALER_METRIC_PORT, value: "{{ $values.metrics.port }}"}
{{- end }}
{{- if include "heliostat.callsRay" . }}
{{- if and $values.gcs.tokenSecret $values.gcs.kubernetesAuth }}
{{- fail "set either gcs.tokenSecret or gcs.kubernetesAuth, not both" }}
{{- else if or $values.gcs.tokenSecret $values.gcs.kubernetesAuth }}
- {name: RAY_AUTH_TOKEN_PATH, value: /etc/heliostat/gcs-token/token}
{{- end }}
{{- if and (eq $service "state") $values.gcs.tlsSecret }}
- {name: RAY_USE_TLS, value: "1"}
- {name: RAY_TLS_SERVER_CERT, value: /etc/heliostat/gcs-tls/tls.crt}
- {name: RAY_TLS_SERVER_KEY, value: /etc/heliostat/gcs-tls/tls.key}
- {name: RAY_TLS_CA_CERT, value: /etc/heliostat/gcs-tls/ca.crt}
{{- end }}
{{- end }}
{{- range concat $values.env ((get $values $service).env | default list) }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{/* The read-only volumes by name. Each is mounted whole, so that changes reach the pod. */}}
{{- define "heliostat.files" -}}
{{- $root := first . }}{{ $service := last . }}{{ $values := $root.Values -}}
token:
  secret:
    secretName: {{ include "heliostat.tokenSecret" $root | quote }}
    items: [{key: {{ quote $values.token.key }}, path: token}]
{{- if and (eq $service "instances") $values.policy }}
policy:
  configMap: {name: {{ include "heliostat.name" $root }}-policy}
{{- end }}
{{- if include "heliostat.callsRay" . }}
{{- if $values.gcs.tokenSecret }}
gcs-token:
  secret:
    secretName: {{ quote $values.gcs.tokenSecret }}
    items: [{key: {{ quote $values.gcs.tokenKey }}, path: token}]
{{- else if $values.gcs.kubernetesAuth }}
gcs-token:
  projected:
    sources: [{serviceAccountToken: {path: token}}]
{{- end }}
{{- if and (eq $service "state") $values.gcs.tlsSecret }}
gcs-tls:
  secret: {secretName: {{ quote $values.gcs.tlsSecret }}}
{{- end }}
{{- end }}
{{- end -}}
